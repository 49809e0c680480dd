"""Process-wide settings that make torch faster. They are for fedsim's own processes, and never for a user's program."""

import ctypes
import gc
import platform
import sys
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def first_import_of_torch() -> Iterator[None]:
    """Pauses garbage collection while the block imports torch, and exempts all objects so far from it.

    The import makes a great many objects that stay for good, which the collector would search again and again.
    """
    if "torch" in sys.modules:  # nothing is left to gain, and the collector may be that of a user's program
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def keep_freed_memory() -> None:
    """Keeps glibc from handing large freed blocks back to the kernel, or each step would fault them in again."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3  # mallopt's names for them
        ctypes.CDLL(None).mallopt(trim_threshold, 512 * 2**20)
        ctypes.CDLL(None).mallopt(mmap_threshold, 32 * 2**20)  # the most that it takes
