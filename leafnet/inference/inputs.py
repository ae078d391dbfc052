"""Turning what a user points at (images, folders, tables, arrays) into a flat list of images."""

import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from leafnet import tables
from leafnet.data.readers.folders import find_images
from leafnet.data.readers.paths import ImageFinder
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
    pictures, notes = list_pictures(inputs, pool_by, path_column, encoding, class_columns)
    _check_claims(pictures, _names(pool_by))
    return pictures, notes


def list_pictures(
    inputs: Inputs, pool_by: PoolBy, path_column: str, encoding: str, class_columns: Sequence[str] = ()
) -> tuple[list[Picture], list[str]]:
    """`expand`, without refusing a pool whose rows claim different classes."""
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
            found, warnings = find_images(path)
            if not found:
                raise LeafnetError(" ".join([f"{path} holds no images. Check the path.", *warnings]))
            files = [path / name for name in found]
            pictures += [Picture(str(file), file, _pool(_names(pool_by), file)) for file in files]
            notes += [f"{path}: {warning}" for warning in warnings]
        elif path.suffix.lower() in tables.SUFFIXES:
            rows = list(_table_rows(path, pool_by, path_column, encoding, class_columns))
            if not rows:
                raise LeafnetError(f"{path} lists no images. Add a row for each, below the header.")
            if pool_by and (alone := [row.name for row in rows if row.pool is None]):
                notes.append(f"{path}: Rows with an empty cell to pool by were answered one by one: {listing(alone)}.")
            pictures += rows
        else:
            pictures.append(Picture(os.fspath(item), path, _pool(_names(pool_by), path)))
    return _name_pools(pictures), notes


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
            key.append(loose_name(cells[name]))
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


def _table_rows(
    file: Path, pool_by: PoolBy, path_column: str, encoding: str, class_columns: Sequence[str]
) -> Iterator[Picture]:
    table = tables.open_table(file, [path_column], encoding)
    names = [pool_by] if isinstance(pool_by, str) and pool_by and pool_by in table else _names(pool_by)
    pooling = [name for name in names if name in table or name not in ("all", "folder")]
    # The classes in a table of earlier answers are the model's, and no claim.
    has_claims = bool(names) and not ("verdict" in table and "confidence" in table)
    claiming = [
        name
        for name in dict.fromkeys([*CLASS_COLUMNS, *OTHER_CLASS_COLUMNS, *class_columns])
        if has_claims and name in table
    ]
    finder = ImageFinder(file.parent)
    places = table.places([path_column, *pooling, *claiming])
    carried = _carried_columns(table, places[0])
    for line, row in table.whole_rows():
        cell, *others = (row[place].strip() for place in places)
        cell = cell or f"<line {line} names no image>"
        values = dict(zip([*pooling, *claiming], map(clean_name, others), strict=True))
        path = file.parent / finder.find(cell)
        pool = _pool(names, path, file, {name: values[name] for name in pooling})
        claims = tuple((name, values[name]) for name in claiming if values[name])
        cells = tuple((title, row[place]) for title, place in carried.items() if table.titles[place] or row[place])
        yield Picture(cell, path, pool, claims, cells)


def _carried_columns(table: tables.Table, path_place: int) -> dict[str, int]:
    """The place of each column under a heading of its own. The output has a `path` column already."""
    carried: dict[str, int] = {}
    for place, title in enumerate(table.titles):
        if place != path_place or tables.column_key(title) != "path":
            carried[title if title and title not in carried else f"{title or 'column'} {place + 1}"] = place
    return carried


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
