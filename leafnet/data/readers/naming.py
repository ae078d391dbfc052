"""What folders and tables share: which level is the group, and one spelling for each plant and species."""

import re
from collections.abc import Iterable, Sequence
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


def group_key(name: str) -> str:
    """What the spellings of one plant's or sitting's name share.

    >>> {group_key(name) for name in ("Tree 1", "tree_1", "tree1")}
    {'tree1'}
    """
    return SPACE_BEFORE_NUMBER.sub("", loose_name(name))


def ranks_among(levels: Sequence[str], group_by: str | None, sitting_by: str | None) -> list[str]:
    """The levels other than the plant's and the sitting's, whatever their case."""
    others = {column_key(group_by or "group"), column_key(sitting_by or "")}
    ranks = [level for level in levels if column_key(level) not in others]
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
    """Give each plant and each sitting the spelling that comes first."""
    groups, sittings = (_first_spellings(getattr(each, field) for each in records) for field in ("group", "sitting"))
    if not (respelled := groups | sittings):
        return records, []
    pairs = listing((f"'{spelling}' and '{name}'" for name, spelling in respelled.items()), 3)
    merged = [
        each._replace(group=groups.get(each.group, each.group), sitting=sittings.get(each.sitting, each.sitting))
        for each in records
    ]
    return merged, [f"Groups that differ only in case, spacing or a final .0 are taken as one: {pairs}."]


def _first_spellings(names: Iterable[str]) -> dict[str, str]:
    """Each name that was first spelled otherwise, with that spelling."""
    first: dict[str, str] = {}
    spellings = {name: first.setdefault(group_key(name), name) for name in dict.fromkeys(names)}
    return {name: spelling for name, spelling in spellings.items() if name != spelling}
