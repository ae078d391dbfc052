"""A user's own collection, whichever way it is laid out."""

import os
from collections.abc import Sequence
from pathlib import Path

from leafnet.data.archives import is_archive, unpack_to_cache, without_outer_folder
from leafnet.data.index import Index
from leafnet.data.readers.folders import is_image, read_folders, walk
from leafnet.data.readers.naming import build_index
from leafnet.data.readers.photo_table import PhotoTable, find_table
from leafnet.data.readers.table import read_table
from leafnet.errors import LeafnetError

EACH_COLLECTION = "collection"  # As `sitting_by`, it makes each of several collections a sitting.
PAGE_KEY = "page_id"  # The column that ties a row from `leafnet serve --save` to a plant in a browser.
SAVED_COLUMNS = ("named_on", "file_sent", PAGE_KEY)  # Together they tell its table from a user's own.


def read_collection(
    root: Path,
    levels: Sequence[str] | str | None = None,
    group_by: str | None = None,
    path_column: str = "path",
    split_column: str | None = None,
    encoding: str = "utf-8-sig",
    label_pattern: str | None = None,
    sitting_by: str | None = None,
) -> Index:
    """Read class folders, a folder with `labels.csv`, a table, or an archive of one of them.

    With `label_pattern`, a regular expression such as `([^_]+)_`, the labels come from the images' file names.
    """
    if not root.exists():
        raise LeafnetError(
            f"{root} does not exist. Give class folders, a folder with labels.csv, or a table. "
            "Put quotes around a path that has spaces."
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
        return read_table(table, levels, group_by, path_column, split_column, encoding, sitting_by)
    return read_folders(root, levels, group_by, label_pattern, sitting_by)


def read_saved(root: Path, ranks: Sequence[str], group_by: str | None, sitting_by: str | None) -> Index | None:
    """A folder of `leafnet serve --save`, under the `ranks` of the collection that it joins. None for any other.

    The options that say how a user laid out her own photos do not describe it.
    """
    file = root / "labels.csv"
    contents = file.read_bytes().lower().replace(b" ", b"_") if file.is_file() else b""
    if not all(column.encode() in contents for column in SAVED_COLUMNS):
        return None
    table = PhotoTable(file)
    levels = ranks if all(rank in table for rank in ranks) else None
    return read_table(file, levels, group_by if group_by and group_by in table else None, sitting_by=sitting_by)


def join_collections(parts: Sequence[Index], as_sittings: bool) -> Index:
    """Several collections as one. Equal names are one class, plant or sitting, whichever collection they are in.

    Where some give a split, the others are for training.
    """
    first, roots = parts[0], [part.root.resolve() for part in parts]
    for part in parts:
        if part.taxonomy.ranks[:-1] != first.taxonomy.ranks[:-1]:
            raise LeafnetError(
                f"{first.root} has the ranks {', '.join(first.taxonomy.ranks)}, but {part.root} has "
                f"{', '.join(part.taxonomy.ranks)}. Give both the same, or choose among them with --data.levels."
            )
    # Folders on two drives have none in common. Their paths stay whole.
    common = Path(os.path.commonpath([root for root in roots if root.anchor == roots[0].anchor]))
    records, unsplit = [], "train" if any(part.is_split for part in parts) else ""
    for number, (part, root) in enumerate(zip(parts, roots, strict=True), start=1):
        folder = root.relative_to(common) if root.is_relative_to(common) else root
        for each in part.records():
            sitting = f"{EACH_COLLECTION} {number}" if as_sittings else each.sitting
            path = (folder / each.path).as_posix()
            records.append(each._replace(path=path, split=each.split or unsplit, sitting=sitting))
    index = build_index(common, first.taxonomy.ranks, records, " and ".join(part.layout for part in parts))
    index.warnings[:] = dict.fromkeys([*index.warnings, *(warning for part in parts for warning in part.warnings)])
    return index


def _is_class_folder(folder: Path, levels: Sequence[str] | None) -> bool:
    """Whether an archive's only folder is its first level, since no image lies deep enough without it."""
    return all(path.count("/") < len(levels or ["label"]) for path in filter(is_image, walk(folder)))
