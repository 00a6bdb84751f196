"""Compiles the kernels with NVRTC, loads them on a card, and launches them through the driver."""

import ctypes
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

from cuda.bindings import driver, nvrtc

from cache_manager.pools.driver import call, enter
from ipc.errors import Refused
from worker.ops.cuda.cubins import kept_or_compiled
from worker.ops.cuda.programs import Launch, Program

OLDEST_ARCHITECTURE = 80  # the first with bfloat16 on its tensor cores
_MOST_ARGUMENTS = 16
_OPTIONS = (b"--std=c++17", b"--use_fast_math")


class Modules:
    """The programs that are loaded on a card."""

    def __init__(self, card: int, stream: int) -> None:
        """The card's primary context, which is Paddle's too, becomes this thread's."""
        enter(card)
        _require_loadable_code()
        self._architecture, self._stream = _architecture(card), stream
        self._loaded: dict[Program, Launch] = {}

    def load(self, program: Program) -> Launch:
        if program not in self._loaded:
            self._loaded[program] = _load(program, self._cubin(program), self._stream)
        return self._loaded[program]

    @contextmanager
    def compiling(self, programs: Sequence[Program]) -> Iterator[None]:
        """Each is compiled by a thread of its own while the body runs, as NVRTC lets go of the GIL, and then loaded."""
        with ThreadPoolExecutor(len(programs), "nvrtc") as threads:
            cubins = [threads.submit(self._cubin, program) for program in programs]
            yield
        for program, cubin in zip(programs, cubins, strict=True):
            self._loaded[program] = _load(program, cubin.result(), self._stream)

    def _cubin(self, program: Program) -> bytes:
        key = repr((nvrtc.nvrtcVersion()[1:], self._architecture, _OPTIONS, program.text()))
        return kept_or_compiled(key, partial(compile_program, program, self._architecture))


def _load(program: Program, cubin: bytes, stream: int) -> Launch:
    module = call(driver.cuModuleLoadData, cubin)
    on_stream, block, shared_bytes = driver.CUstream(stream), (32 * program.warps, 1, 1), 0
    # A launch copies its arguments, also into a graph, so one array serves them all.
    values = (ctypes.c_int64 * _MOST_ARGUMENTS)()
    addresses = (ctypes.c_void_p * _MOST_ARGUMENTS)(*(ctypes.addressof(values) + 8 * i for i in range(len(values))))

    @cache
    def function(name: str) -> Any:
        return call(driver.cuModuleGetFunction, module, name.encode())

    def launch(name: str, grid: tuple[int, int, int], arguments: Sequence[int]) -> None:
        values[: len(arguments)] = list(arguments)
        parameters = ctypes.addressof(addresses)
        call(driver.cuLaunchKernel, function(name), *grid, *block, shared_bytes, on_stream, parameters, 0)

    return launch


def compile_program(source: Program, architecture: int) -> bytes:
    """A cubin, which unlike PTX loads on any driver of the same major CUDA version. This needs no card."""
    program = _checked(*nvrtc.nvrtcCreateProgram(source.text().encode(), b"kernels.cu", 0, [], []))
    try:
        options = [f"--gpu-architecture=sm_{architecture}".encode(), *_OPTIONS]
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
