"""Hand freed memory back to the system, which glibc would keep after one large request."""

import ctypes

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_libc = ctypes.CDLL(None)
_IS_GLIBC = hasattr(_libc, "malloc_trim")


def keep_little(largest_block: int) -> None:
    """Larger blocks go straight back. Unless it is set, that size rises to 32 MiB as they do."""
    if _IS_GLIBC:
        _libc.mallopt(_M_TRIM_THRESHOLD, 2 * largest_block)
        _libc.mallopt(_M_MMAP_THRESHOLD, largest_block)


def release() -> None:
    """Free the unused pages in the midst of the heap. It lets go of the GIL."""
    if _IS_GLIBC:
        _libc.malloc_trim(0)
