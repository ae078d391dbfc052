"""Turning what a user points at (images, folders, tables, arrays) into a flat list of images."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from leafnet import tables
from leafnet.data.readers.folders import find_images
from leafnet.data.readers.table import path_on_disk
from leafnet.errors import LeafnetError
from leafnet.images import ImageSource
from leafnet.taxonomy import KNOWN_RANKS, clean_name

Inputs = ImageSource | Iterable[ImageSource]


class Picture(NamedTuple):
    name: str
    source: ImageSource
    group: str | None = None


def expand(
    inputs: Inputs, pool_by: str | None = None, path_column: str = "path", encoding: str = "utf-8-sig"
) -> Iterator[Picture]:
    """Every image, in order. `pool_by` is `folder`, `all` or a table's column, and sets each one's group."""
    is_one = isinstance(inputs, str | os.PathLike | bytes | Image.Image) or getattr(inputs, "ndim", 4) < 4
    given: Iterable[ImageSource] = [inputs] if is_one else inputs  # type: ignore[assignment,list-item]
    for number, item in enumerate(given):
        if not isinstance(item, str | os.PathLike):
            if not isinstance(item, bytes | Image.Image | np.ndarray):
                raise LeafnetError(
                    f"Input {number} is a {type(item).__name__}. Give paths, PIL images or uint8 arrays."
                )
            yield Picture(f"<image {number}>", item, _group(pool_by, None))
            continue
        path = Path(item).expanduser()
        if path.is_dir():
            if not (found := find_images(path)[0]):
                raise LeafnetError(f"{path} holds no images. Check the path.")
            yield from (Picture(str(path / name), path / name, _group(pool_by, path / name)) for name in found)
        elif path.suffix.lower() in tables.SUFFIXES:
            yield from _table_rows(path, pool_by, path_column, encoding)
        else:
            yield Picture(os.fspath(item), path, _group(pool_by, path))


def _group(pool_by: str | None, file: Path | None) -> str | None:
    if pool_by in (None, "all"):
        return pool_by
    if pool_by == "folder" and file:
        return str(file.parent)
    raise LeafnetError(f"{file or 'An image in memory'} has no '{pool_by}' to pool by. Use 'all', 'folder' or a table.")


def _table_rows(file: Path, pool_by: str | None, path_column: str, encoding: str) -> Iterator[Picture]:
    table = tables.open_table(file, [path_column], encoding)
    column = [pool_by] if pool_by and (pool_by in table or pool_by not in ("all", "folder")) else []
    for _, (cell, *group) in table.select([path_column, *column]):
        path = file.parent / path_on_disk(file.parent, cell)
        yield Picture(cell, path, clean_name(group[0]) or None if group else _group(pool_by, path))


def read_taxa(entry: str, encoding: str = "utf-8-sig") -> list[str]:
    """A name; or the names in a text file, one a line; or those in a table's column of the finest rank."""
    file = Path(entry)
    if file.suffix.lower() in tables.SUFFIXES:
        table = tables.open_table(file, KNOWN_RANKS, encoding)
        return [name for _, (name,) in table.select([rank for rank in KNOWN_RANKS if rank in table][-1:]) if name]
    if file.suffix.lower() != ".txt":
        return [entry]
    with tables.open_text(file, encoding) as lines:
        return [line.strip() for line in lines if line.strip()]
