"""Matching names as people type them."""

import difflib
import re
from collections.abc import Iterable
from functools import lru_cache


def match(typed: str, known: Iterable[str]) -> str | None:
    """The known name that `typed` spells, in any letter case and with or without hyphens."""
    return next((name for name in known if _plain(name) == _plain(typed)), None)


def suggest(typed: str, known: Iterable[str]) -> str:
    """A sentence that offers the known name nearest to `typed`, or else lists all known names."""
    by_spelling = {_plain(name): name for name in known}
    nearest = difflib.get_close_matches(_plain(typed), by_spelling, n=1)
    if nearest:
        return f"Did you mean '{by_spelling[nearest[0]]}'?"
    return f"Choose from: {', '.join(sorted(by_spelling.values()))}."


@lru_cache(4096)
def _plain(name: str) -> str:
    return re.sub(r"[-_\s]", "", name).lower()
