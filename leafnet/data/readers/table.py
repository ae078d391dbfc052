"""Which of a table's columns give the class, the plant, the sitting and the split."""

from collections.abc import Sequence
from pathlib import Path

from leafnet import tables
from leafnet.data.index import SPLIT_NAMES, Index, Record
from leafnet.data.readers.crops import Crops
from leafnet.data.readers.naming import PLANT_HEADERS, build_index, ranks_among
from leafnet.data.readers.photo_table import PhotoTable
from leafnet.errors import LeafnetError, listing
from leafnet.taxonomy import KNOWN_RANKS, Lineage, clean_name, tree_conflicts

CLASS_COLUMNS = ("label", "cultivar", "species")
OTHER_CLASS_COLUMNS = ("variety", "subspecies", "accession", "genotype", "clone", "class", "class_name", "category")
BELOW_SPECIES = ("subspecies", "variety")
OTHER_SPLIT_COLUMNS = ("set", "subset", "partition", "dataset")


def read_table(
    file: Path,
    levels: Sequence[str] | None = None,
    group_by: str | None = None,
    path_column: str = "path",
    split_column: str | None = None,
    encoding: str = "utf-8-sig",
    sitting_by: str | None = None,
) -> Index:
    """Read a table whose paths start from its own folder. `levels` names the rank columns, coarsest first."""
    table = PhotoTable(file, path_column, encoding)
    ranks = ranks_among(levels, group_by, sitting_by) if levels else _rank_columns(table, group_by)
    # A column that the user named must exist; one that is only the default may be absent.
    split_column = split_column or ("split" if "split" in table else None)
    group_by = group_by or ("group" if "group" in table else None)
    taken = {tables.column_key(name) for name in (path_column, *ranks, split_column, group_by, sitting_by) if name}
    spare = set(table.header) - taken

    # Deleting a crop is how a user corrects the leaf finder.
    crops = Crops(file.parent)
    deleted = table.drop(lambda path: bool(crops.sheet_of(path)) and not (file.parent / path).exists())

    finer = [name for name in BELOW_SPECIES if name in spare and not levels and ranks[-1] == "species"]
    ranks, warnings = _add_finer_ranks(table, ranks, finer)
    if deleted:
        warnings.append(f"Crops that have been deleted or moved were left out: {listing(deleted)}.")
    taxa = [table.filled(rank, table.names(rank)) for rank in ranks]
    classes, blank = taxa[-1], [""] * len(table)
    layout = f"table {file.name}, class in '{ranks[-1]}'"

    groups = table.names(group_by) if group_by else blank
    plants = next((name for name in PLANT_HEADERS if name in spare and not group_by), None)
    if plants and any(table.cells(plants)):
        # "plant 1" of one cultivar is not "plant 1" of another.
        found = [plant and f"{name}/{plant}" for name, plant in zip(classes, table.names(plants), strict=True)]
        if "" in found or len(set(found)) > len(set(classes)):
            group_by, groups = plants, found
        else:  # The column may hold the crop's name, and as a group it would leave nothing to test on.
            warnings.append(
                f"No class has two values of '{plants}', so it is not used as the group. If it names single "
                "plants, no score can say how the model does on another plant."
            )
    for role, column in (("grouped by", group_by), ("sitting in", sitting_by)):
        if column:
            layout += f", {role} '{column}'"
            warnings += _check_blank_groups(table, column, classes)
    if crops:
        groups = [group or crops.sheet_of(cell) for group, cell in zip(groups, table.cells(path_column), strict=True)]

    if not split_column and (split_column := _column_of_splits(table, [n for n in OTHER_SPLIT_COLUMNS if n in spare])):
        layout += f", split in '{split_column}'"
    splits = _splits(table, split_column) if split_column else blank

    table.filled(path_column, table.cells(path_column))
    lineages, sittings = list(zip(*taxa, strict=True)), table.names(sitting_by) if sitting_by else blank
    _check_one_label(table, table.paths, lineages)
    records = list(map(Record, table.paths, lineages, splits, groups, sittings, strict=True))
    index = build_index(file.parent, ranks, records, layout)
    index.warnings += warnings + table.unlisted_warnings()
    return index


def _rank_columns(table: PhotoTable, group_by: str | None) -> list[str]:
    if finest := next((column for column in CLASS_COLUMNS if column in table), None):
        return [rank for rank in KNOWN_RANKS[: KNOWN_RANKS.index(finest) + 1] if rank in table]
    found = [name for name in OTHER_CLASS_COLUMNS if name in table and name != tables.column_key(group_by or "")]
    above = [rank for rank in KNOWN_RANKS if rank in table and rank not in OTHER_CLASS_COLUMNS]
    # Beside other ranks, `class` may be the rank of that name.
    if len(found) != 1 or (found == ["class"] and above):
        raise LeafnetError(
            f"{table.file} has no column called label, cultivar or species; it has {listing(table.header, 20)}. "
            "Rename one, or name the class column with --data.levels."
        )
    return above + found


def _add_finer_ranks(table: PhotoTable, ranks: list[str], finer: Sequence[str]) -> tuple[list[str], list[str]]:
    """Add the ranks below the species that can be classes, and warn of those that cannot."""
    ranks, warnings = list(ranks), []
    for rank in finer:
        if not any(table.cells(rank)):
            continue
        pairs = dict.fromkeys(zip(table.names(ranks[-1]), table.names(rank), strict=True))
        if conflicts := tree_conflicts([ranks[-1], rank], pairs):
            cause = "It is empty on some rows." if "" in table.names(rank) else conflicts[0]
            warnings.append(
                f"The column '{rank}' of {table.file.name} is not used. {cause} To use it, give every row a {rank} "
                f"that belongs to one {ranks[-1]}."
            )
        else:
            ranks.append(rank)
    return ranks, warnings


def _column_of_splits(table: PhotoTable, candidates: Sequence[str]) -> str | None:
    """The candidate that holds train, val or test. A `set` column may as well number the batches of photos."""
    found = [name for name in candidates if any(cell.casefold() in SPLIT_NAMES for cell in set(table.cells(name)))]
    if len(found) > 1:
        raise LeafnetError(f"{table.file}: the split could be {' or '.join(found)}. Choose with --data.split_column.")
    return found[0] if found else None


def _splits(table: PhotoTable, column: str) -> list[str]:
    cells = table.cells(column)
    splits = {cell: SPLIT_NAMES.get(clean_name(cell).casefold(), "") for cell in dict.fromkeys(cells)}
    for cell, split in splits.items():
        if not split:
            raise table.error(cells.index(cell), f"the split is '{cell}'. Write train, val or test in '{column}'.")
    return [splits[cell] for cell in cells]


def _check_blank_groups(table: PhotoTable, column: str, classes: list[str]) -> list[str]:
    """Refuse groups that are typed only on their first row, and warn of any other blank."""
    table.check_groups(column, classes)
    groups = table.names(column)
    if all(groups) or not any(groups):
        return []
    return [
        f"'{column}' is empty on {groups.count(''):,} rows of {table.file.name}, first on line "
        f"{table.line(groups.index(''))}. Each of those images counts as a {column} of its own, which may "
        "flatter the score. Fill it in."
    ]


def _check_one_label(table: PhotoTable, paths: list[str], lineages: list[Lineage]) -> None:
    first_row: dict[str, int] = {}
    for row, path in enumerate(paths):
        if (other := first_row.setdefault(path, row)) == row:
            continue
        for before, name in zip(reversed(lineages[other]), reversed(lineages[row]), strict=True):
            if before != name:
                raise LeafnetError(
                    f"{table.file} labels {path} twice. Keep one: "
                    f"'{before}' on line {table.line(other)} and '{name}' on line {table.line(row)}."
                )
