"""Makes the memory that a large request has freed go back to the system. Two allocators would each keep it."""

import ctypes
import os
import sys
from functools import cache

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_RAW_DOMAIN, _OBJECT_DOMAINS = 0, (1, 2)
_LIBC = ctypes.CDLL(None)


class _Allocator(ctypes.Structure):
    _fields_ = [(name, ctypes.c_void_p) for name in ("context", "malloc", "calloc", "realloc", "free")]


def map_large_allocations() -> None:
    """Left alone, glibc learns to keep freed blocks of up to 32 MiB, separately for each thread."""
    _LIBC.mallopt(_M_MMAP_THRESHOLD, 1 << 20)
    _LIBC.mallopt(_M_TRIM_THRESHOLD, 4 << 20)


@cache
def allocate_objects_with_malloc() -> None:
    """Make Python take new objects from malloc, which is a little slower but gives memory back page by page.

    Python's own allocator keeps a whole megabyte for one live object, and open streams leave such objects in each
    megabyte that a large request has filled. That allocator still frees all objects: it can tell its own blocks from
    malloc's, since it has always used malloc for large ones.
    """
    if os.environ.get("PYTHONMALLOC") or sys.flags.dev_mode:
        return
    raw = _allocator(_RAW_DOMAIN)
    for domain in _OBJECT_DOMAINS:
        if not (allocator := _allocator(domain)).context:  # Otherwise a tool such as tracemalloc has hooked it.
            allocator.malloc, allocator.calloc = raw.malloc, raw.calloc
            ctypes.pythonapi.PyMem_SetAllocator(domain, ctypes.byref(allocator))


def return_free_pages() -> None:
    _LIBC.malloc_trim(0)


def _allocator(domain: int) -> _Allocator:
    ctypes.pythonapi.PyMem_GetAllocator(domain, ctypes.byref(allocator := _Allocator()))
    return allocator
