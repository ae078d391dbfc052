"""Turning what a user points at (images, folders, tables, arrays) into a flat list of images."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from leafnet import tables
from leafnet.data.readers.folders import find_images
from leafnet.data.readers.naming import group_key
from leafnet.data.readers.photo_table import PhotoTable, find_table
from leafnet.data.readers.table import CLASS_COLUMNS, OTHER_CLASS_COLUMNS
from leafnet.errors import LeafnetError, listing
from leafnet.images import ImageSource
from leafnet.taxonomy import KNOWN_RANKS, clean_name, loose_name

PoolBy = str | Sequence[str] | None


class Pool(NamedTuple):
    """Images with equal `key`s get one answer. `table` is set where the key comes from its cells."""

    key: tuple[str, ...]
    name: str
    table: Path | None = None


class Picture(NamedTuple):
    """One image to answer.

    Attributes:
        claims: The cells of a table's class columns, by column.
        cells: The rest of its row in a table, by heading, to be carried into the output.
    """

    name: str
    source: ImageSource
    pool: Pool | None = None
    claims: tuple[tuple[str, str], ...] = ()
    cells: tuple[tuple[str, str], ...] = ()


Inputs = ImageSource | Iterable[ImageSource] | Iterable[Picture]


def expand(
    inputs: Inputs,
    pool_by: PoolBy = None,
    path_column: str = "path",
    encoding: str = "utf-8-sig",
    class_columns: Sequence[str] = (),
) -> tuple[list[Picture], list[str]]:
    """Every image, in order, and a note on whatever was left out or could not be pooled.

    `pool_by` names `folder`, `all` or a table's columns. `class_columns` hold claimed classes, as the usual ones do.
    A list of `Picture`s has been expanded already, and is given back as it is.
    """
    if isinstance(inputs, list) and inputs and all(isinstance(item, Picture) for item in inputs):
        return inputs, []
    is_one = isinstance(inputs, str | os.PathLike | bytes | Image.Image) or getattr(inputs, "ndim", 4) < 4
    given: Iterable[ImageSource] = [inputs] if is_one else inputs  # type: ignore[assignment,list-item]
    pictures: list[Picture] = []
    notes: list[str] = []
    for number, item in enumerate(given):
        if not isinstance(item, str | os.PathLike):
            if not isinstance(item, bytes | Image.Image | np.ndarray):
                raise LeafnetError(
                    f"Input {number} is a {type(item).__name__}. Give paths, PIL images or uint8 arrays."
                )
            pictures.append(Picture(f"<image {number}>", item, _pool(_names(pool_by), None)))
            continue
        path = Path(item).expanduser()
        if path.is_dir():
            pictures += _folder_pictures(path, pool_by, path_column, encoding, class_columns, notes)
        elif path.suffix.lower() in tables.SUFFIXES:
            pictures += table_pictures(PhotoTable(path, path_column, encoding), pool_by, class_columns, notes)
        else:
            pictures.append(Picture(os.fspath(item), path, _pool(_names(pool_by), path)))
    pictures = _name_pools(pictures)
    _check_claims(pictures, _names(pool_by))
    return pictures, notes


def _names(pool_by: PoolBy) -> list[str]:
    if not pool_by:
        return []
    return [name.strip() for name in (pool_by.split(",") if isinstance(pool_by, str) else pool_by)]


def _pool(
    names: list[str], file: Path | None, table: Path | None = None, cells: dict[str, str] | None = None
) -> Pool | None:
    """An image's pool. It has none if there are no `names`, or if one of its `cells` is empty."""
    cells = cells or {}
    if not names or not all(cells.values()):
        return None
    # Plant 1 of one table is not plant 1 of another.
    key, parts = [str(table) if cells else ""], []
    for name in names:
        if name in cells:
            parts.append(cells[name])
            key.append(group_key(cells[name]))
        elif name == "folder" and file:
            parts.append(str(file.parent))
            key.append(str(file.parent.absolute()))
        elif name == "all":
            parts.append(name)
        else:
            raise LeafnetError(
                f"{file or 'An image in memory'} has no '{name}' to pool by. Use 'all', 'folder' or a table."
            )
    return Pool(tuple(key), "/".join(parts), table if cells else None)


def _folder_pictures(
    folder: Path, pool_by: PoolBy, path_column: str, encoding: str, class_columns: Sequence[str], notes: list[str]
) -> list[Picture]:
    """Every image in a folder, with its row of the folder's labels table if it has one, and any others listed there."""
    file, rows = find_table(folder), {}
    if file:
        table = PhotoTable(file, path_column, encoding)
        listed = table_pictures(table, pool_by, class_columns, notes) if len(table) else []
        paths = table.finder.as_in_folder(table.paths)
        rows = {os.path.normpath(folder / path): each for path, each in zip(paths, listed, strict=True)}
    found, warnings = find_images(folder, [file.name] if file else [])
    notes += [f"{folder}: {warning}" for warning in warnings]
    pictures = []
    for image in (folder / name for name in found):
        if row := rows.pop(os.path.normpath(image), None):
            pictures.append(row._replace(name=str(image)))
        else:  # Beside a table, an image that it does not list has no cells to be pooled by.
            is_poolable = not file or set(_names(pool_by)) <= {"all", "folder"}
            pictures.append(Picture(str(image), image, _pool(_names(pool_by), image) if is_poolable else None))
    if missing := [row.name for path, row in rows.items() if not Path(path).is_file()]:
        notes.append(f"{file} lists images that are not there: {listing(missing)}.")
    pictures += [row._replace(name=path) for path, row in rows.items() if Path(path).is_file()]
    if not pictures:
        raise LeafnetError(" ".join([f"{folder} holds no images. Check the path.", *warnings]))
    return pictures


def pooling_names(pool_by: PoolBy, table: PhotoTable) -> list[str]:
    """The names in `pool_by`. A heading that holds a comma is one name."""
    return [pool_by] if isinstance(pool_by, str) and pool_by and pool_by in table else _names(pool_by)


def table_pictures(table: PhotoTable, pool_by: PoolBy, class_columns: Sequence[str], notes: list[str]) -> list[Picture]:
    """A picture for each row. Any note on them is added to `notes`."""
    if not len(table):
        raise LeafnetError(f"{table.file} lists no images. Add a row for each, below the header.")
    names = pooling_names(pool_by, table)
    pooling = {name: table.names(name) for name in names if name in table or name not in ("all", "folder")}
    # The classes in a table of earlier answers are the model's, and no claim.
    has_claims = bool(names) and not ("verdict" in table and "confidence" in table)
    usual = [*CLASS_COLUMNS, *OTHER_CLASS_COLUMNS, *class_columns]
    claiming = {name: list(map(clean_name, table.cells(name))) for name in usual if has_claims and name in table}
    pictures = []
    for row, (typed, cells) in enumerate(zip(table.cells(table.path_column), table.own_cells(), strict=True)):
        typed = typed or f"<line {table.line(row)} names no image>"
        path = table.file.parent / (table.paths[row] or typed)
        pool = _pool(names, path, table.file, {name: values[row] for name, values in pooling.items()})
        claims = tuple((name, values[row]) for name, values in claiming.items() if values[row])
        pictures.append(Picture(typed, path, pool, claims, cells))
    if pool_by and (alone := [each.name for each in pictures if each.pool is None]):
        notes.append(f"{table.file}: Rows with an empty cell to pool by were answered one by one: {listing(alone)}.")
    return _name_pools(pictures)


def _name_pools(pictures: list[Picture]) -> list[Picture]:
    """Give each pool one name: its first spelling, after its table's path if there are several tables."""
    pools = {picture.pool.key: picture.pool for picture in reversed(pictures) if picture.pool}
    if len({pool.table for pool in pools.values() if pool.table}) > 1:
        for key, pool in pools.items():
            pools[key] = pool._replace(name=f"{pool.table}: {pool.name}") if pool.table else pool
    return [picture._replace(pool=pools[picture.pool.key]) if picture.pool else picture for picture in pictures]


def _check_claims(pictures: list[Picture], names: list[str]) -> None:
    """Refuse a pool whose rows claim different classes: those are different plants, such as each class's plant 1."""
    first: dict[tuple[Pool, str], str] = {}
    for picture in pictures:
        if picture.pool is None:
            continue
        for column, claim in picture.claims:
            other = first.setdefault((picture.pool, column), claim)
            if loose_name(other) != loose_name(claim):
                raise LeafnetError(
                    f"The pool '{picture.pool.name}' would join images whose {column} is '{other}' and '{claim}' "
                    f"({picture.name}). If they are different plants, use --pool_by {','.join([column, *names])}. "
                    "Otherwise correct the table."
                )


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
