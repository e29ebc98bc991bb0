"""The process's own memory, in which a CPU's arrays live."""

import ctypes
import platform


def trim_heap() -> None:
    """Give freed memory back to the system. glibc keeps it, for the thread that used it."""
    library, _ = platform.libc_ver()
    if library == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
