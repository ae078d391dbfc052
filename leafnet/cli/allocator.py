"""A process-wide setting, so it is made by the command line and never by the library."""

import ctypes
import platform


def keep_freed_memory() -> None:
    """Have glibc keep large freed blocks. By default it returns each activation, and the next step faults it back."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(mmap_threshold, 1 << 30)
        mallopt(trim_threshold, (1 << 31) - 1)
