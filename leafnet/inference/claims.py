"""What each photo is said to be: the tag in a table's class column, or the name of its folder."""

import os
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from leafnet.data.index import SPLIT_NAMES
from leafnet.data.readers.table import CLASS_COLUMNS, OTHER_CLASS_COLUMNS, find_table
from leafnet.errors import LeafnetError, listing
from leafnet.inference.inputs import Picture, PoolBy, list_pictures
from leafnet.tables import SUFFIXES, column_key
from leafnet.taxonomy import Taxonomy, binomial, clean_name, loose_name


class ClassFinder:
    """Finds the class that a tag names, whatever its case and spacing. A near miss is never taken for a match.

    >>> finder = ClassFinder(Taxonomy.flat(["Gamay", "Pinot noir"]))
    >>> finder.find("PINOT_NOIR"), finder.find("Gammay")
    (1, None)
    """

    def __init__(self, taxonomy: Taxonomy) -> None:
        self._exact = {name: label for label, name in enumerate(taxonomy.classes)}
        spellings = Counter(map(loose_name, taxonomy.classes))
        self._loose = {
            loose_name(name): label for name, label in self._exact.items() if spellings[loose_name(name)] == 1
        }

    def find(self, tag: str) -> int | None:
        return self._exact.get(clean_name(tag), self._loose.get(loose_name(clean_name(tag))))


def read_claims(
    source: str | os.PathLike[str],
    taxonomy: Taxonomy,
    pool_by: PoolBy = None,
    claim_column: str | None = None,
    path_column: str = "path",
    encoding: str = "utf-8-sig",
) -> tuple[list[Picture], list[str], list[str]]:
    """The photos of a table or a folder, the tag of each, and notes on how they were read."""
    path = Path(source).expanduser()
    if not (path.is_dir() or (path.is_file() and path.suffix.lower() in SUFFIXES)):
        raise LeafnetError(f"{path} is not a table or a folder. Give a table of photos and tags, or class folders.")
    table = find_table(path)
    if claim_column and not table:
        raise LeafnetError(f"{path} has no labels.csv, so it has no column '{claim_column}'. Give the table's path.")
    pictures, notes = list_pictures(table or path, pool_by, path_column, encoding)
    if table is None:
        return pictures, _folder_claims(path, pictures, ClassFinder(taxonomy)), notes
    rows = [{column_key(heading): clean_name(text) for heading, text in each.cells} for each in pictures]
    claims, note = _table_claims(table, rows, taxonomy, claim_column)
    return pictures, claims, notes + note


def _table_claims(
    table: Path, rows: list[dict[str, str]], taxonomy: Taxonomy, claim_column: str | None
) -> tuple[list[str], list[str]]:
    """The tags from the first of the usual class columns that names any class of the model."""
    finder, headings = ClassFinder(taxonomy), list(rows[0])
    usual = ["claim", "tag", column_key(taxonomy.ranks[-1]), *CLASS_COLUMNS, *OTHER_CLASS_COLUMNS]
    if "label" in headings and {"verdict", "outcome"} & set(headings):
        # In a table of earlier answers, `label` is the model's own opinion.
        usual = ["your_label" if name == "label" else name for name in usual]
    wanted = [column_key(claim_column)] if claim_column else dict.fromkeys(usual)
    candidates = [name for name in wanted if name in headings]
    if not candidates:
        missing = f"'{claim_column}'" if claim_column else "called tag, label, cultivar or species"
        raise LeafnetError(
            f"{table} has no column {missing}; beside the photos it has {listing(headings, 20) or 'none'}. "
            "Name the column of the tags with --claim_column."
        )

    def claim(row: dict[str, str], column: str) -> str:
        tag = row.get(column, "")
        if column == "species" and tag and row.get("genus") and finder.find(tag) is None:
            return binomial(row["genus"], tag)
        return tag

    known = (name for name in candidates if any(finder.find(claim(row, name)) is not None for row in rows))
    column = next(known, candidates[0])
    note = f"The tags were read from the column '{column}'. To check another, give --claim_column."
    return [claim(row, column) for row in rows], [note] if len(candidates) > 1 else []


def _folder_claims(root: Path, pictures: Sequence[Picture], finder: ClassFinder) -> list[str]:
    """Folders may be nested, as in genus/species/plant. The tags are at the depth that names the most classes."""
    folders = []
    for picture in pictures:
        parts = [clean_name(part) for part in Path(picture.name).relative_to(root).parts[:-1]]
        is_split = bool(parts) and parts[0].casefold() in SPLIT_NAMES and finder.find(parts[0]) is None
        folders.append([clean_name(root.resolve().name), *(parts[1:] if is_split else parts)])
    matches = Counter(depth for names in folders for depth, name in enumerate(names) if finder.find(name) is not None)
    depth = max(matches, key=lambda depth: (matches[depth], depth)) if matches else min(max(map(len, folders)) - 1, 1)
    return [names[depth] if depth < len(names) else "" for names in folders]
