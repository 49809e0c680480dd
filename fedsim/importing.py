"""Importing torch sooner, in the processes that are fedsim's own."""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def first_import_of_torch() -> Iterator[None]:
    """It makes a great many objects that stay for good, which the collector would search again and again."""
    if "torch" in sys.modules:  # then this is a user's program, and its collector is left alone
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
