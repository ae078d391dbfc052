"""Process-wide settings, so they are made by the command line and never by the library."""

import atexit
import ctypes
import gc
import os
import platform
import sys


def keep_freed_memory() -> None:
    """Have glibc keep large freed blocks. By default it returns each activation, and the next step faults it back."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3
        mallopt = ctypes.CDLL(None).mallopt
        # glibc up to 2.34 ignores a value over 32 MiB. Setting the other threshold would then fix this one at 128 KiB.
        for size in (32 << 20, 1 << 30):
            mallopt(mmap_threshold, size)
        mallopt(trim_threshold, (1 << 31) - 1)


def share_one_heap() -> None:
    """Have threads that start later use glibc's main heap, the only one that `return_freed_memory` empties fully."""
    if platform.libc_ver()[0] == "glibc":
        arena_max = -8
        ctypes.CDLL(None).mallopt(arena_max, 1)


def return_freed_memory() -> None:
    """Hand back what `keep_freed_memory` kept, as a server must between its requests."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def collect_garbage_seldom() -> None:
    """Importing torch and Lightning makes a million lasting objects. Searching them again and again takes seconds."""
    gc.set_threshold(50_000)
    atexit.register(_leave_objects_to_the_system)


def _leave_objects_to_the_system() -> None:
    """Skip Python's last collection, which takes a second. This runs after every library's own exit handler."""
    gc.freeze()
    if "triton" in sys.modules:  # As the process ends, it would list each of its objects as a leak.
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
