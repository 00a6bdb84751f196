"""Compiles the kernels with NVRTC, loads them on a card, and launches them through the driver."""

import ctypes
from collections.abc import Sequence
from functools import cache, partial
from typing import Any

from cuda.bindings import driver, nvrtc

from cache_manager.pools.driver import call, enter
from ipc.errors import Refused
from worker.ops.cuda.kernels import Kernels
from worker.ops.cuda.programs import WARPS, Launch, Program
from worker.ops.interface import Geometry

OLDEST_ARCHITECTURE = 80  # the first with bfloat16 on its tensor cores
_MOST_ARGUMENTS = 16


def load_kernels(geometry: Geometry, card: int, stream: int) -> Kernels:
    """The card's primary context, which is Paddle's too, becomes this thread's."""
    enter(card)
    _require_loadable_code()
    return Kernels(geometry, partial(_load, _architecture(card), stream))


def _load(architecture: int, stream: int, program: Program) -> Launch:
    module = call(driver.cuModuleLoadData, compile_program(program, architecture))
    on_stream = driver.CUstream(stream)
    # A launch copies its arguments, also into a graph, so one array serves them all.
    values = (ctypes.c_int64 * _MOST_ARGUMENTS)()
    addresses = (ctypes.c_void_p * _MOST_ARGUMENTS)(*(ctypes.addressof(values) + 8 * i for i in range(len(values))))

    @cache
    def function(name: str) -> Any:
        return call(driver.cuModuleGetFunction, module, name.encode())

    def launch(name: str, grid: tuple[int, int, int], arguments: Sequence[int]) -> None:
        values[: len(arguments)] = list(arguments)
        block, shared_bytes = (32 * WARPS, 1, 1), 0
        parameters = ctypes.addressof(addresses)
        call(driver.cuLaunchKernel, function(name), *grid, *block, shared_bytes, on_stream, parameters, 0)

    return launch


def compile_program(source: Program, architecture: int) -> bytes:
    """A cubin, which unlike PTX loads on any driver of the same major CUDA version. This needs no card."""
    program = _checked(*nvrtc.nvrtcCreateProgram(source.text().encode(), b"kernels.cu", 0, [], []))
    try:
        options = [f"--gpu-architecture=sm_{architecture}".encode(), b"--std=c++17", b"--use_fast_math"]
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            log = bytearray(_checked(*nvrtc.nvrtcGetProgramLogSize(program)))
            _checked(*nvrtc.nvrtcGetProgramLog(program, log))
            raise RuntimeError(f"NVRTC could not compile for sm_{architecture}: {log[:-1].decode(errors='replace')}")
        cubin = bytearray(_checked(*nvrtc.nvrtcGetCUBINSize(program)))
        _checked(*nvrtc.nvrtcGetCUBIN(program, cubin))
        return bytes(cubin)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _require_loadable_code() -> None:
    """The bindings load the newest NVRTC that is installed, whatever their own version."""
    compiler, runs = _checked(*nvrtc.nvrtcVersion()[:2]), call(driver.cuDriverGetVersion) // 1000
    if compiler > runs:
        raise Refused(
            f"NVRTC {compiler} is installed, but the driver runs only code for CUDA {runs}: update the driver, or run "
            "`pip uninstall -y nvidia-cuda-nvrtc && pip install nvidia-cuda-nvrtc-cu12` for one of CUDA 12."
        )


def _architecture(card: int) -> int:
    device, attributes = call(driver.cuDeviceGet, card), driver.CUdevice_attribute
    major: int = call(driver.cuDeviceGetAttribute, attributes.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, device)
    minor: int = call(driver.cuDeviceGetAttribute, attributes.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, device)
    if 10 * major + minor < OLDEST_ARCHITECTURE:
        raise Refused(
            f"gpu:{card} has compute capability {major}.{minor}, but bfloat16 needs 8.0 (Ampere) or later: "
            "choose another card with --device-ids, or use --device cpu."
        )
    return 10 * major + minor


def _checked(status: Any, result: Any = None) -> Any:
    if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
        raise RuntimeError(f"NVRTC failed with {status.name}")
    return result
