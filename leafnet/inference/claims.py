"""What each photo is said to be: the tag in a table's class column, or the name of its folder."""

import os
from collections import Counter
from collections.abc import Sequence
from itertools import zip_longest
from pathlib import Path

from leafnet.data.index import SPLIT_NAMES
from leafnet.data.readers.photo_table import PhotoTable, find_table
from leafnet.data.readers.table import CLASS_COLUMNS, OTHER_CLASS_COLUMNS
from leafnet.errors import LeafnetError, listing
from leafnet.inference.inputs import Picture, PoolBy, expand, pooling_names, table_pictures
from leafnet.tables import SUFFIXES, column_key
from leafnet.taxonomy import Taxonomy, binomial, clean_name, loose_name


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
    if table is None:
        pictures, notes = expand(path, pool_by, path_column, encoding)
        return pictures, _folder_claims(path, pictures, taxonomy), notes
    rows, notes = PhotoTable(table, path_column, encoding), []
    pictures = table_pictures(rows, pool_by, taxonomy.ranks[-1:], notes)
    claims = _table_claims(rows, taxonomy, claim_column, notes)
    for column in pooling_names(pool_by, rows):
        if column in rows:
            rows.check_groups(column, claims)
    return pictures, claims, notes + rows.unlisted_warnings()


def _table_claims(table: PhotoTable, taxonomy: Taxonomy, claim_column: str | None, notes: list[str]) -> list[str]:
    """The tags from the first of the usual class columns that names any class of the model."""
    usual = ["claim", "tag", column_key(taxonomy.ranks[-1]), *CLASS_COLUMNS, *OTHER_CLASS_COLUMNS]
    if "label" in table and ("verdict" in table or "outcome" in table):
        # In a table of earlier answers, `label` is the model's own opinion.
        usual = ["your_label" if name == "label" else name for name in usual]
    wanted = [column_key(claim_column)] if claim_column else dict.fromkeys(usual)
    if not (candidates := [name for name in wanted if name in table]):
        missing = f"'{claim_column}'" if claim_column else "called tag, label, cultivar or species"
        raise LeafnetError(
            f"{table.file} has no column {missing}; it has {listing(table.header, 20)}. Name the column of the tags "
            "with --claim_column."
        )

    def tags(column: str, cells: list[str]) -> list[str]:
        if column != "species" or "genus" not in table:
            return cells
        pairs = zip(map(clean_name, table.cells("genus")), cells, strict=True)
        return [binomial(genus, tag) if genus and tag and taxonomy.find(tag) is None else tag for genus, tag in pairs]

    def names_a_class(column: str) -> bool:
        return any(taxonomy.find(tag) is not None for tag in tags(column, table.cells(column)))

    column = next(filter(names_a_class, candidates), candidates[0])
    if len(candidates) > 1:
        notes.append(f"The tags were read from the column '{column}'. To check another, give --claim_column.")
    return tags(column, table.names(column))


def _folder_claims(root: Path, pictures: Sequence[Picture], taxonomy: Taxonomy) -> list[str]:
    """Folders may be nested, as in genus/species/plant. The tags are at the depth that names the most classes.

    Plants' numbers may name classes too. Between equals the tags are the upper, since plants lie inside their class.
    """
    folders = []
    for picture in pictures:
        parts = [clean_name(part) for part in Path(picture.name).relative_to(root).parts[:-1]]
        is_split = bool(parts) and parts[0].casefold() in SPLIT_NAMES and taxonomy.find(parts[0]) is None
        folders.append([clean_name(root.resolve().name), *(parts[1:] if is_split else parts)])
    by_depth = list(zip_longest(*folders, fillvalue=""))
    matches = [Counter(name for name in names if taxonomy.find(name) is not None) for names in by_depth]
    if not any(matches):
        return list(by_depth[min(len(by_depth) - 1, 1)])
    best = max(range(len(matches)), key=lambda depth: len(matches[depth]))
    if all(loose_name(name).isdigit() for name in matches[best]):
        # These may be the plants of a tag that the model lacks, unless only the root and coarser taxa lie above.
        coarser = {loose_name(name) for lineage in taxonomy.lineages for name in lineage[:-1]}
        for depth in range(best):
            names = {name for name in by_depth[depth] if name and loose_name(name) not in coarser}
            if matches[depth] or (depth and names):
                raise LeafnetError(
                    f"In {root}, the tags could be the folders {listing(sorted(names), 3)} or the folders "
                    f"{listing(matches[best], 3)} inside them. List the photos and their tags in a labels.csv or, if "
                    "the inner ones are the tags, give the folder that holds them."
                )
    return list(by_depth[best])
