"""The error that stands for a user's mistake."""

from collections.abc import Iterable


class LeafnetError(Exception):
    """Something the user can put right. The message names the file, the cause and the remedy."""


def listing(names: Iterable[object], limit: int = 5) -> str:
    """Name the first few of many things.

    >>> listing("abcd", limit=2)
    'a, b and 2 more'
    """
    texts = [str(name) for name in names]
    rest = f" and {len(texts) - limit} more" if len(texts) > limit else ""
    return ", ".join(texts[:limit]) + rest
