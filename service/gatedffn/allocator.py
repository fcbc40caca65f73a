"""Two hints to glibc's malloc. Under any other C library they do nothing."""

import ctypes
import platform

GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3  # from malloc.h


def reuse_buffers() -> None:
    """Keep freed buffers for the next request. Faulting in fresh pages takes a third of a long JSON request's time."""
    if GLIBC:
        GLIBC.mallopt(M_MMAP_THRESHOLD, 32 << 20)
        GLIBC.mallopt(M_TRIM_THRESHOLD, 64 << 20)


def release_free_pages() -> None:
    """Loading leaves holes between the packed weights, where the unpacked ones were."""
    if GLIBC:
        GLIBC.malloc_trim(0)
