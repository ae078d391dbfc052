"""Coarser ranks for data that has only species names, joined from a look-up table."""

from collections import defaultdict
from dataclasses import replace
from pathlib import Path

from leafnet.data.index import Index
from leafnet.errors import LeafnetError, listing
from leafnet.tables import open_table
from leafnet.taxonomy import KNOWN_RANKS, Lineage, Taxonomy, binomial, clean_name, loose_name


def genus_of(species: str) -> str:
    """The first word of a binomial.

    >>> genus_of("Acer_campestre"), genus_of("x Cupressocyparis leylandii")
    ('Acer', 'Cupressocyparis')
    """
    words = species.replace("_", " ").replace("\N{MULTIPLICATION SIGN}", " ").split()
    return next((word for word in words if word != "x"), species)


def join_taxonomy(index: Index, file: Path, encoding: str = "utf-8-sig") -> Index:
    """Put the table's ranks above the data's, matching on its species column, or else on its genus column."""
    table = open_table(file, ["species", "genus"], encoding)
    ranks = index.taxonomy.ranks
    key = "species" if "species" in table and ranks[0] != "genus" else "genus"
    coarser = [rank for rank in KNOWN_RANKS[: KNOWN_RANKS.index(key)] if rank in table]
    if not coarser:
        raise LeafnetError(f"{file} has no rank above {key}. Add a column such as family.")
    parents: defaultdict[str, set[Lineage]] = defaultdict(set)
    for _, (*above, name) in table.select([*coarser, key]):
        lineage, name = tuple(map(clean_name, above)), clean_name(name)
        parents[loose_name(name)].add(lineage)
        if coarser[-1] == "genus":
            parents[loose_name(binomial(lineage[-1], name))].add(lineage)

    # The data keeps its ranks from the joined one down. A genus that it lacks is read from the species' name.
    start = next((ranks.index(rank) for rank in (key, "species") if rank in ranks), len(ranks) - 1)
    adds_genus = key == "genus" and "genus" not in ranks
    kept = [(genus_of(row[start]),) * adds_genus + row[start:] for row in index.taxonomy.lineages]
    if missing := sorted({row[0] for row in kept if loose_name(row[0]) not in parents}):
        raise LeafnetError(
            f"{file} has no row for the {key} {listing(missing, 20)}. Add each, or correct its spelling."
        )
    for name, *_ in kept:
        if len(found := parents[loose_name(name)]) > 1:
            lines = " and ".join(sorted("/".join(lineage) for lineage in found))
            raise LeafnetError(f"{file}: the {key} '{name}' has two parents, {lines}. Keep one row.")
    try:
        taxonomy = Taxonomy(
            [*coarser, *["genus"] * adds_genus, *ranks[start:]],
            [(*min(parents[loose_name(row[0])]), *row) for row in kept],
        )
    except LeafnetError as error:
        raise LeafnetError(f"{file}: {error}") from None
    return replace(index, taxonomy=taxonomy, layout=f"{index.layout}, joined with {file.name} on {key}")
