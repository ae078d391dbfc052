"""A user's own collection, whichever way it is laid out."""

from collections.abc import Sequence
from pathlib import Path

from leafnet.data.archives import unpacked
from leafnet.data.index import Index
from leafnet.data.readers.folders import read_folders
from leafnet.data.readers.table import find_table, read_table
from leafnet.errors import LeafnetError


def read_collection(
    root: Path,
    levels: Sequence[str] | str | None = None,
    group_by: str | None = None,
    path_column: str = "path",
    split_column: str | None = None,
    encoding: str = "utf-8-sig",
) -> Index:
    """Read class folders, a folder with `labels.csv`, a table, or an archive of one of them."""
    if not root.exists():
        raise LeafnetError(
            f"{root} does not exist. Give --data.root class folders, a folder with labels.csv, or a table."
        )
    if isinstance(levels, str):
        levels = [level.strip() for level in levels.split(",")]
    root = unpacked(root)
    if table := find_table(root):
        return read_table(table, levels, group_by, path_column, split_column, encoding)
    return read_folders(root, levels, group_by)
