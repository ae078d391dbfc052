"""What folders and tables share: which level is the group, and one spelling for each plant and species."""

import re
from collections.abc import Sequence
from pathlib import Path

from leafnet.data.index import Index, Record
from leafnet.errors import LeafnetError, listing
from leafnet.tables import column_key
from leafnet.taxonomy import EPITHET, binomial, loose_name

# Coarsest first, since the first that a table has is used.
PLANT_HEADERS = (
    *("plant", "plant_id", "plant_no", "plant_number", "tree", "tree_id", "vine", "vine_id"),
    *("individual", "individual_id", "specimen", "specimen_id"),
)
SPACE_BEFORE_NUMBER = re.compile(r"(?<=[^\W\d]) (?=\d)")


def ranks_among(levels: Sequence[str], group_by: str | None) -> list[str]:
    """The levels other than the group's, whatever their case."""
    ranks = [level for level in levels if column_key(level) != column_key(group_by or "group")]
    if not ranks:
        raise LeafnetError(f"--data.levels {','.join(levels)} names only the group. Name the class's level too.")
    return ranks


def build_index(root: Path, ranks: Sequence[str], records: Sequence[Record], layout: str) -> Index:
    """An index of names as people type them. Its warnings say which were read otherwise than they were spelled."""
    records, warnings = _merge_group_spellings(_complete_epithets(ranks, records))
    # A row that was pasted twice is still one image.
    index = Index.from_records(root, ranks, dict.fromkeys(records), layout)
    index.warnings += warnings
    if len(ranks) > 1 and column_key(ranks[-1]) in PLANT_HEADERS:
        index.warnings.append(
            f"Each {ranks[-1]} is a class. To name the {ranks[-2]} instead, add --data.group_by {ranks[-1]}."
        )
    return index


def _complete_epithets(ranks: Sequence[str], records: Sequence[Record]) -> Sequence[Record]:
    """Put the genus before every bare epithet, if two genera share one. Names that are distinct stay as typed."""
    keys = [column_key(rank) for rank in ranks]
    if "genus" not in keys or "species" not in keys:
        return records
    genus, species = keys.index("genus"), keys.index("species")
    lineages = {record.lineage for record in records}
    bare = {(row[genus], row[species]) for row in lineages if EPITHET.fullmatch(row[species])}
    if len(bare) == len({epithet for _, epithet in bare}):
        return records
    whole = {row: (*row[:species], binomial(row[genus], row[species]), *row[species + 1 :]) for row in lineages}
    return [record._replace(lineage=whole[record.lineage]) for record in records]


def _merge_group_spellings(records: Sequence[Record]) -> tuple[Sequence[Record], list[str]]:
    """Give "Tree 1", "tree_1" and "tree1" the spelling that comes first."""
    first: dict[str, str] = {}
    respelled = {}
    for group in dict.fromkeys(record.group for record in records if record.group):
        if (spelling := first.setdefault(SPACE_BEFORE_NUMBER.sub("", loose_name(group)), group)) != group:
            respelled[group] = spelling
    if not respelled:
        return records, []
    pairs = listing((f"'{spelling}' and '{group}'" for group, spelling in respelled.items()), 3)
    merged = [record._replace(group=respelled.get(record.group, record.group)) for record in records]
    return merged, [f"Groups that differ only in case or spacing are taken as one: {pairs}."]
