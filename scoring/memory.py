"""How a process that owns its model keeps and returns the CPU's memory."""

import ctypes
import os
import platform

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3  # glibc's names for mallopt's settings


def prepare_for_scoring() -> None:
    # oneDNN would keep the code for a thousand shapes, at 0.6 MB each. A batch needs about ten.
    os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "64")
    os.environ.setdefault("LRU_CACHE_CAPACITY", "64")
    if libc := _glibc():
        # It would return each large buffer to the system, and every page of the next would fault.
        libc.mallopt(_TRIM_THRESHOLD, 2**29)
        libc.mallopt(_MMAP_THRESHOLD, 2**27)


def return_freed_memory() -> None:
    """Weights load on other threads, which cannot reuse what the model before them has left."""
    if libc := _glibc():
        libc.malloc_trim(0)


def _glibc() -> ctypes.CDLL | None:
    return ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
