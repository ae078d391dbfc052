"""A user's own collection, whichever way it is laid out."""

from collections.abc import Sequence
from pathlib import Path

from leafnet.data.archives import is_archive, unpack_to_cache, without_outer_folder
from leafnet.data.index import Index
from leafnet.data.readers.folders import is_image, read_folders, walk
from leafnet.data.readers.table import find_table, read_table
from leafnet.errors import LeafnetError


def read_collection(
    root: Path,
    levels: Sequence[str] | str | None = None,
    group_by: str | None = None,
    path_column: str = "path",
    split_column: str | None = None,
    encoding: str = "utf-8-sig",
    label_pattern: str | None = None,
) -> Index:
    """Read class folders, a folder with `labels.csv`, a table, or an archive of one of them.

    With `label_pattern`, a regular expression such as `([^_]+)_`, the labels come from the images' file names.
    """
    if not root.exists():
        raise LeafnetError(
            f"{root} does not exist. Give --data.root class folders, a folder with labels.csv, or a table."
        )
    if isinstance(levels, str):
        levels = [level.strip() for level in levels.split(",")]
    if is_archive(root):
        contents = unpack_to_cache(root)
        root = without_outer_folder(contents)
        if not label_pattern and not find_table(root) and _is_class_folder(root, levels):
            root = contents
    if label_pattern:
        if root.is_file():
            raise LeafnetError(f"{root} is a table. Give --data.label_pattern a folder of images, or leave it out.")
    elif table := find_table(root):
        return read_table(table, levels, group_by, path_column, split_column, encoding)
    return read_folders(root, levels, group_by, label_pattern)


def _is_class_folder(folder: Path, levels: Sequence[str] | None) -> bool:
    """Whether an archive's only folder is its first level, since no image lies deep enough without it."""
    return all(path.count("/") < len(levels or ["label"]) for path in filter(is_image, walk(folder)))
