"""How the scoring process keeps and returns the CPU's memory."""

import ctypes
import os
import platform

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3  # glibc's names for mallopt's settings


def cap_onednn_caches() -> None:
    """They would keep the code for a thousand shapes, at 0.6 MB each. A batch needs dozens."""
    os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "64")
    os.environ.setdefault("LRU_CACHE_CAPACITY", "64")


def reuse_freed_memory() -> None:
    """glibc returns each large buffer to the system, and every page of the next one then faults."""
    if libc := _glibc():
        libc.mallopt(_TRIM_THRESHOLD, 2**29)
        if not libc.mallopt(_MMAP_THRESHOLD, 2**27):
            libc.mallopt(_MMAP_THRESHOLD, 2**25)  # the most that older versions take


def return_freed_memory() -> None:
    """Weights load on other threads, which cannot reuse what the model before them has left."""
    if libc := _glibc():
        libc.malloc_trim(0)


def _glibc() -> ctypes.CDLL | None:
    return ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
