"""Kunlunxin's management library, which counts cards in an order of its own. Paddle's readings take its index."""

import ctypes
from functools import cache
from pathlib import Path

DEVICE_FILES = Path("/dev")


@cache
def management_index(number: int) -> int:
    """For a card's number in XPU_VISIBLE_DEVICES, which counts the device files that this process can see.

    Import Paddle first, which loads its own copy of the library. Where that names no such file, the number must do.
    """
    try:
        library = ctypes.CDLL("libxpuml.so.1")
    except OSError:
        return number
    files = sorted(int(path.name[3:]) for path in DEVICE_FILES.glob("xpu*") if path.name[3:].isdecimal())
    count, handle, file = ctypes.c_uint(), ctypes.c_void_p(), ctypes.c_int()
    if library.xpumlInit() or library.xpumlDeviceGetCount(ctypes.byref(count)):
        return number
    for index in range(count.value):
        if library.xpumlDeviceGetHandleByIndex(index, ctypes.byref(handle)):
            continue  # A container was not given this card.
        if not library.xpumlDeviceGetId(handle, ctypes.byref(file)) and file.value in files[number : number + 1]:
            return index
    return number
