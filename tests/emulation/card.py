"""A card made of the CPU: the CUDA kernels' own source, compiled by g++ over warp.h."""

import ctypes
import mmap
import re
import shutil
import subprocess
import tempfile
import threading
from functools import cache
from pathlib import Path

import numpy as np
import pytest

from worker.ops.cuda.kernels import Kernels

_PROT_NONE = 0
_ONE_AT_A_TIME = threading.Lock()  # Ranks may be threads, and a library has one set of fibers.


def kernel_names(program):
    """Those that are left once its macros and conditions are worked out."""
    text = subprocess.check_output(["g++", "-E", "-x", "c++", "-"], input=program.text(), text=True)
    return re.findall(r"__global__ void (?:__launch_bounds__\(.*?\) )?(\w+)\(", text)


@cache
def load_emulated(program):
    if not shutil.which("g++"):
        pytest.skip("needs: apt-get install g++")
    text = program.text(Path(__file__).with_name("warp.h"))
    text += "".join(f"\nEXPORT({name})" for name in kernel_names(program))
    with tempfile.TemporaryDirectory() as folder:
        flags = [
            "-std=c++17",
            "-O1",
            "-shared",
            "-fPIC",
            "-U_FORTIFY_SOURCE",
            "-fno-strict-aliasing",
            "-fno-gnu-unique",
        ]
        subprocess.run(["g++", *flags, "-x", "c++", "-", "-o", f"{folder}/kernels.so"], input=text.encode(), check=True)
        library = ctypes.CDLL(f"{folder}/kernels.so")

    def launch(name, grid, arguments):
        assert min(grid) > 0 and max(grid[1:]) < 65536
        function = getattr(library, f"launch_{name}")
        function.restype = ctypes.c_bool
        values = (ctypes.c_int64 * len(arguments))(*arguments)
        with _ONE_AT_A_TIME:
            assert function(*grid, values, len(arguments)), "wrong argument count"

    return launch


class EmulatedCard:
    """Each array ends at a page that may not be touched, so that an access past its end is a fault."""

    def __init__(self):
        self._arrays = {}

    def kernels(self, geometry):
        return Kernels(geometry, load_emulated)

    def put(self, array):
        size = array.nbytes + -array.nbytes % mmap.PAGESIZE
        memory = np.frombuffer(mmap.mmap(-1, size + mmap.PAGESIZE), np.uint8)
        assert not ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.ctypes.data + size), mmap.PAGESIZE, _PROT_NONE)
        copy = memory[size - array.nbytes : size].view(array.dtype).reshape(array.shape)
        copy[:] = array
        self._arrays[copy.ctypes.data] = copy
        return copy.ctypes.data

    def get(self, address):
        return self._arrays[address].copy()
