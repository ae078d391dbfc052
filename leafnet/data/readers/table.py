"""A table with a row for each image."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from itertools import compress
from pathlib import Path

from leafnet import tables
from leafnet.data.index import SPLIT_NAMES, Index, Record
from leafnet.data.readers.crops import Crops
from leafnet.data.readers.naming import PLANT_HEADERS, build_index, ranks_among
from leafnet.data.readers.paths import ImageFinder
from leafnet.errors import LeafnetError, listing
from leafnet.taxonomy import KNOWN_RANKS, Lineage, clean_name, tree_conflicts

CLASS_COLUMNS = ("label", "cultivar", "species")
OTHER_CLASS_COLUMNS = ("variety", "subspecies", "accession", "genotype", "clone", "class", "class_name", "category")
BELOW_SPECIES = ("subspecies", "variety")
OTHER_SPLIT_COLUMNS = ("set", "subset", "partition", "dataset")
# A formula's error, in Excel's commoner languages or LibreOffice; or a ditto mark.
NOT_A_NAME = re.compile(r"#(N/A|N/D|NV|[^\s#]+[!?])|Err:\d+|\"|''|\N{DITTO MARK}|[Dd]itto")
WHOLE_NUMBER = re.compile(r"(-?\d+)(?:[.,]0+)?")


class _Columns:
    """Some of a table's columns, read once, with each row's line for messages."""

    def __init__(self, table: tables.Table, names: Sequence[str]) -> None:
        self.file = table.path
        self.lines: list[int] = []
        self.cells: dict[str, list[str]] = {name: [] for name in names}
        for line, cells in table.select(list(self.cells)):
            self.lines.append(line)
            for column, cell in zip(self.cells.values(), cells, strict=True):
                column.append(cell)

    def drop(self, column: str, is_unwanted: Callable[[str], bool]) -> list[str]:
        """Remove the rows whose cell in `column` is unwanted, and return those cells."""
        kept = [not is_unwanted(cell) for cell in self.cells[column]]
        dropped = [cell for cell, is_kept in zip(self.cells[column], kept, strict=True) if not is_kept]
        self.lines = list(compress(self.lines, kept))
        self.cells = {name: list(compress(cells, kept)) for name, cells in self.cells.items()}
        return dropped

    def error(self, row: int, message: str) -> LeafnetError:
        return LeafnetError(f"{self.file}, line {self.lines[row]}: {message}")

    def check_filled(self, column: str, values: list[str]) -> None:
        if "" in values:
            raise self.error(values.index(""), f"'{column}' is empty. Fill it in, or remove the row.")

    def names(self, column: str) -> list[str]:
        """A column of taxa or groups. What a spreadsheet put there in place of a name is refused."""
        cells = self.cells[column]
        cleaned = {cell: clean_name(cell) for cell in dict.fromkeys(cells)}
        numbers: dict[str, str] = {}
        for cell, name in cleaned.items():
            if NOT_A_NAME.fullmatch(name):
                raise self.error(cells.index(cell), f"'{column}' holds {name}. Write the name, or remove the row.")
            if (number := WHOLE_NUMBER.fullmatch(name)) and (other := numbers.setdefault(number[1], name)) != name:
                raise self.error(
                    cells.index(cell),
                    f"'{column}' holds both '{other}' and '{name}'. Write them alike, or give one another name.",
                )
        return [cleaned[cell] for cell in cells]


def find_table(root: Path) -> Path | None:
    """The table that `root` is, or holds as `labels.csv`, `.tsv` or `.xlsx`."""
    if root.is_file():
        return root
    found = sorted(file for file in root.glob("[lL][aA][bB][eE][lL][sS].*") if file.suffix.lower() in tables.SUFFIXES)
    if len(found) > 1:
        raise LeafnetError(f"{root} holds {listing(file.name for file in found)}. Give the path of the one to use.")
    return found[0] if found else None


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
    ranks = ranks_among(levels, group_by) if levels else _rank_columns(table, group_by)
    # A column that the user named must exist; one that is only the default may be absent.
    split_column = split_column or ("split" if "split" in table else None)
    group_by = group_by or ("group" if "group" in table else None)
    taken = {tables.column_key(name) for name in (path_column, *ranks, split_column, group_by) if name}
    spare = set(table.header) - taken
    finer = [name for name in BELOW_SPECIES if name in spare and not levels and ranks[-1] == "species"]
    plants = [name for name in PLANT_HEADERS if name in spare and not group_by][:1]
    sets = [name for name in OTHER_SPLIT_COLUMNS if name in spare and not split_column]
    columns = _Columns(
        table, [name for name in (path_column, *ranks, split_column, group_by, *finer, *plants, *sets) if name]
    )

    # Deleting a crop is how a user corrects the leaf finder.
    crops = Crops(file.parent)
    deleted = columns.drop(path_column, lambda path: bool(crops.sheet_of(path)) and not (file.parent / path).exists())

    ranks, warnings = _add_finer_ranks(columns, ranks, finer)
    if deleted:
        warnings.append(f"Crops that have been deleted or moved were left out: {listing(deleted)}.")
    taxa = [columns.names(rank) for rank in ranks]
    for rank, names in zip(ranks, taxa, strict=True):
        columns.check_filled(rank, names)
    classes = taxa[-1]
    layout = f"table {file.name}, class in '{ranks[-1]}'"

    groups = columns.names(group_by) if group_by else [""] * len(classes)
    if plants and any(columns.cells[plants[0]]):
        # "plant 1" of one cultivar is not "plant 1" of another.
        found = [plant and f"{name}/{plant}" for name, plant in zip(classes, columns.names(plants[0]), strict=True)]
        if "" in found or len(set(found)) > len(set(classes)):
            group_by, groups = plants[0], found
        else:  # The column may hold the crop's name, and as a group it would leave nothing to test on.
            warnings.append(
                f"No class has two values of '{plants[0]}', so it is not used as the group. If it names single "
                "plants, no score can say how the model does on another plant."
            )
    if group_by:
        layout += f", grouped by '{group_by}'"
        warnings += _check_blank_groups(columns, group_by, classes, groups)

    if crops:
        groups = [group or crops.sheet_of(cell) for group, cell in zip(groups, columns.cells[path_column], strict=True)]

    split_column = split_column or _column_of_splits(columns, sets)
    if split_column in sets:
        layout += f", split in '{split_column}'"
    splits = _splits(columns, split_column) if split_column else [""] * len(classes)

    finder = ImageFinder(file.parent)
    columns.check_filled(path_column, columns.cells[path_column])
    paths = [finder.find(cell) for cell in columns.cells[path_column]]
    lineages = list(zip(*taxa, strict=True))
    _check_one_label(columns, paths, lineages)
    # Any other table was chosen by its path, and may be meant to list only a part of its folder.
    if file.stem.lower() == "labels" and (unlisted := finder.unlisted(paths)):
        warnings.append(
            f"{file.name} does not list {len(unlisted):,} of the images in its folder, so they were left out: "
            f"{listing(unlisted)}. Add a row for each that you need."
        )
    index = build_index(file.parent, ranks, list(map(Record, paths, lineages, splits, groups)), layout)
    index.warnings += warnings + finder.warnings
    return index


def _rank_columns(table: tables.Table, group_by: str | None) -> list[str]:
    if finest := next((column for column in CLASS_COLUMNS if column in table), None):
        return [rank for rank in KNOWN_RANKS[: KNOWN_RANKS.index(finest) + 1] if rank in table]
    found = [name for name in OTHER_CLASS_COLUMNS if name in table and name != tables.column_key(group_by or "")]
    above = [rank for rank in KNOWN_RANKS if rank in table and rank not in OTHER_CLASS_COLUMNS]
    # Beside other ranks, `class` may be the rank of that name.
    if len(found) != 1 or (found == ["class"] and above):
        raise LeafnetError(
            f"{table.path} has no column called label, cultivar or species; it has {listing(table.header, 20)}. "
            "Rename one, or name the class column with --data.levels."
        )
    return above + found


def _add_finer_ranks(columns: _Columns, ranks: list[str], finer: Sequence[str]) -> tuple[list[str], list[str]]:
    """Add the ranks below the species that can be classes, and warn of those that cannot."""
    ranks, warnings = list(ranks), []
    for rank in finer:
        if not any(columns.cells[rank]):
            continue
        pairs = dict.fromkeys(zip(columns.names(ranks[-1]), columns.names(rank), strict=True))
        if conflicts := tree_conflicts([ranks[-1], rank], pairs):
            cause = "It is empty on some rows." if "" in columns.names(rank) else conflicts[0]
            warnings.append(
                f"The column '{rank}' of {columns.file.name} is not used. {cause} To use it, give every row a {rank} "
                f"that belongs to one {ranks[-1]}."
            )
        else:
            ranks.append(rank)
    return ranks, warnings


def _column_of_splits(columns: _Columns, candidates: Sequence[str]) -> str | None:
    """The candidate that holds train, val or test. A `set` column may as well number the batches of photos."""
    found = [name for name in candidates if any(cell.casefold() in SPLIT_NAMES for cell in set(columns.cells[name]))]
    if len(found) > 1:
        raise LeafnetError(f"{columns.file}: the split could be {' or '.join(found)}. Choose with --data.split_column.")
    return found[0] if found else None


def _splits(columns: _Columns, column: str) -> list[str]:
    cells = columns.cells[column]
    splits = {cell: SPLIT_NAMES.get(clean_name(cell).casefold(), "") for cell in dict.fromkeys(cells)}
    for cell, split in splits.items():
        if not split:
            raise columns.error(cells.index(cell), f"the split is '{cell}'. Write train, val or test in '{column}'.")
    return [splits[cell] for cell in cells]


def _check_blank_groups(columns: _Columns, column: str, classes: list[str], groups: list[str]) -> list[str]:
    """Refuse groups that are typed only on their first row, and warn of any other blank."""
    if all(groups) or not any(groups):
        return []
    sizes = Counter((name, group) for name, group in zip(classes, groups, strict=True) if group)
    if max(sizes.values()) == 1:
        for row in range(1, len(groups)):
            if groups[row - 1] and not groups[row] and classes[row - 1] == classes[row]:
                raise columns.error(
                    row,
                    f"'{column}' is empty below '{columns.cells[column][row - 1]}', and each {column} is typed only "
                    "once. Fill it in on every row, so that a plant's images stay on one side of the split.",
                )
    return [
        f"'{column}' is empty on {groups.count(''):,} rows of {columns.file.name}, first on line "
        f"{columns.lines[groups.index('')]}. Each of those images counts as a plant of its own, which may flatter "
        "the score. Fill it in."
    ]


def _check_one_label(columns: _Columns, paths: list[str], lineages: list[Lineage]) -> None:
    first_row: dict[str, int] = {}
    for row, path in enumerate(paths):
        if (other := first_row.setdefault(path, row)) == row:
            continue
        for before, name in zip(reversed(lineages[other]), reversed(lineages[row]), strict=True):
            if before != name:
                raise LeafnetError(
                    f"{columns.file} labels {path} twice. Keep one: "
                    f"'{before}' on line {columns.lines[other]} and '{name}' on line {columns.lines[row]}."
                )
