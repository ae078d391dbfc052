"""A table with a row for each image."""

import unicodedata
from collections.abc import Iterator, Sequence
from pathlib import Path

from leafnet import tables
from leafnet.data.index import SPLIT_NAMES, Index, Record
from leafnet.errors import LeafnetError, listing
from leafnet.taxonomy import KNOWN_RANKS, Lineage, clean_name

CLASS_COLUMNS = ("label", "cultivar", "species")


def find_table(root: Path) -> Path | None:
    """The table that `root` is, or holds as `labels.csv`, `.tsv` or `.xlsx`."""
    if root.is_file():
        return root
    found = sorted(file for file in root.glob("[lL][aA][bB][eE][lL][sS].*") if file.suffix.lower() in tables.SUFFIXES)
    if len(found) > 1:
        raise LeafnetError(f"{root} holds {listing(file.name for file in found)}. Give the path of the one to use.")
    return found[0] if found else None


def path_on_disk(folder: Path, cell: str) -> str:
    """A table's path as the disk spells it: tables travel between systems that differ in slashes and accents."""
    path = cell.replace("\\", "/")
    if path.isascii():
        return path
    spellings = [path, unicodedata.normalize("NFC", path), unicodedata.normalize("NFD", path)]
    return next((spelling for spelling in spellings if (folder / spelling).exists()), path)


def read_table(
    file: Path,
    levels: Sequence[str] | None = None,
    group_by: str | None = None,
    path_column: str = "path",
    split_column: str | None = None,
    encoding: str = "utf-8-sig",
) -> Index:
    """Read a table whose paths start from its own folder. `levels` names the rank columns, coarsest first."""
    table = tables.open_table(file, [path_column], encoding)
    # A column that the user named must exist; one that is only the default may be absent.
    split_column = split_column or ("split" if "split" in table else None)
    group_by = group_by or ("group" if "group" in table else None)
    ranks = [level for level in levels if level != group_by] if levels else _rank_columns(table)
    extras = [column for column in (split_column, group_by) if column]

    def records() -> Iterator[Record]:
        first_seen: dict[str, tuple[int, Lineage]] = {}
        for line, (cell, *cells) in table.select([path_column, *ranks, *extras]):
            values = dict(zip([*ranks, *extras], map(clean_name, cells), strict=True))
            if blank := [name for name in ranks if not values[name]] + [path_column] * (not cell):
                raise LeafnetError(f"{file}, line {line}: '{blank[0]}' is empty. Fill it in, or remove the row.")
            split = SPLIT_NAMES.get(values[split_column].casefold()) if split_column else ""
            if split is None:
                given = values[split_column or ""]
                raise LeafnetError(f"{file}, line {line}: the split is '{given}'. Write train, val or test.")
            path, lineage = path_on_disk(file.parent, cell), tuple(values[rank] for rank in ranks)
            other_line, other = first_seen.setdefault(path, (line, lineage))
            if other[-1] != lineage[-1]:
                raise LeafnetError(
                    f"{file} labels {path} twice. Keep one: "
                    f"'{other[-1]}' on line {other_line} and '{lineage[-1]}' on line {line}."
                )
            yield Record(path, lineage, split, values[group_by] if group_by else "")

    layout = f"table {file.name}, class in '{ranks[-1]}'" + (f", grouped by '{group_by}'" if group_by else "")
    # A row that was pasted twice is still one image.
    return Index.from_records(file.parent, ranks, dict.fromkeys(records()), layout)


def _rank_columns(table: tables.Table) -> list[str]:
    finest = next((column for column in CLASS_COLUMNS if column in table), None)
    if finest is None:
        raise LeafnetError(
            f"{table.path} has no column called label, cultivar or species; it has {listing(table.header, 20)}. "
            "Rename one, or name the class column with --data.levels."
        )
    return [rank for rank in KNOWN_RANKS[: KNOWN_RANKS.index(finest) + 1] if rank in table]
