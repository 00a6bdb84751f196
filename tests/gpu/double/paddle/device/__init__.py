"""Places, and the one stream on which all of a card's ops run."""

import ctypes
from types import SimpleNamespace

import torch


class CPUPlace:
    device = torch.device("cpu")

    def write(self, address, array):
        ctypes.memmove(address, array.ctypes.data, array.nbytes)


class CUDAPlace:
    def __init__(self, index):
        self.device = torch.device("cuda", index)

    def write(self, address, array):
        _call_driver("cuMemcpyHtoD", address, array.ctypes.data, array.nbytes)


_place = CPUPlace()


def current_place():
    return _place


def set_device(name):
    global _place
    kind, _, index = name.partition(":")
    _place = CPUPlace() if kind == "cpu" else CUDAPlace(int(index))
    if kind != "cpu":
        torch.cuda.set_device(_place.device)
        # Paddle's stream waits for CUDA's legacy stream, which those that PyTorch makes do not.
        torch.cuda.set_stream(torch.cuda.ExternalStream(int(_call_driver("cuStreamCreate", 0))))


def current_stream():
    return SimpleNamespace(stream_base=torch.cuda.current_stream())


def synchronize():
    torch.cuda.synchronize()


def is_compiled_with_cuda():
    return torch.version.cuda is not None


def is_compiled_with_xpu():
    return False


def _call_driver(name, *arguments):
    from cuda.bindings import driver  # A run on the CPU does without it.

    status, *results = getattr(driver, name)(*arguments)
    assert status == driver.CUresult.CUDA_SUCCESS, f"{name} failed with {status.name}"
    return results[0] if results else None
