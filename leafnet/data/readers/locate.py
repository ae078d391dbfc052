"""Finding a benchmark's files, whether it was unpacked with or without its outer folder."""

from collections.abc import Callable, Collection, Iterator
from pathlib import Path

from leafnet.data.readers.folders import subfolders


def nearby(root: Path, depth: int = 3) -> Iterator[Path]:
    """`root`, then the folders below it, nearest first. A folder of many folders is data, and is not entered."""
    level = [root] if root.is_dir() else []
    for remaining in range(depth, -1, -1):
        yield from level
        children = (subfolders(folder) for folder in level if remaining)
        level = [child for family in children if len(family) <= 50 for child in family]


def locate(root: Path, names: Collection[str], holds_data: Callable[[Path], bool]) -> Path | None:
    """The nearest folder that holds the data: `root` itself, or one with a known name on the way down to it."""
    known = {name.casefold() for name in names}
    for folder in nearby(root):
        parts = folder.relative_to(root).parts
        if (not parts or known.intersection(part.casefold() for part in parts)) and holds_data(folder):
            return folder
    return None
