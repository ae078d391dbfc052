"""The classes of a data set, and the coarser taxa above them."""

import itertools
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from leafnet.errors import LeafnetError, listing

Lineage = tuple[str, ...]

KNOWN_RANKS = (
    *("kingdom", "phylum", "class", "order", "family", "subfamily", "tribe", "genus"),
    *("species", "subspecies", "variety", "cultivar", "label"),
)
PLURALS = {
    **{rank: f"{rank}s" for rank in ("kingdom", "order", "tribe", "cultivar", "accession", "genotype", "clone")},
    **{"phylum": "phyla", "class": "classes", "family": "families", "subfamily": "subfamilies", "genus": "genera"},
    **{"species": "species", "subspecies": "subspecies", "variety": "varieties", "category": "categories"},
}
# No-break spaces become plain ones; NUL, soft hyphens, zero-width spaces and byte order marks go.
INVISIBLE = str.maketrans("\xa0\u2007\u202f", "   ", "\0\xad\u200b\u2060\ufeff")
# A name, or one of its parts between slashes. Three zeros may be thousands, as in 1,000.
WITH_DECIMAL_ZEROS = re.compile(r"(?<![^/])(-?\d+)[.,](?!000\b)0+(?![^/])")
EPITHET = re.compile(r"(x |\N{MULTIPLICATION SIGN} ?)?[^\W\d_]+(-[^\W\d_]+)?\.?")


def clean_name(name: str) -> str:
    """One spelling for a name however it was saved or pasted: composed accents, plain spaces, nothing invisible."""
    return unicodedata.normalize("NFC", name.translate(INVISIBLE)).strip()


def loose_name(name: str) -> str:
    """A name without its case and spacing, or the decimal zeros that some programs give a whole number.

    >>> [loose_name(name) for name in ("Pinot_Noir", "17.0", "Gamay/3,00", "1.10", "1,000", "v1.0")]
    ['pinot noir', '17', 'gamay/3', '1.10', '1,000', 'v1.0']
    """
    return WITH_DECIMAL_ZEROS.sub(r"\1", " ".join(name.replace("_", " ").casefold().split()))


def binomial(genus: str, species: str) -> str:
    """A species' name with its genus in front, if it lacks it.

    >>> binomial("Quercus", "alba"), binomial("Quercus", "Quercus_alba")
    ('Quercus alba', 'Quercus_alba')
    """
    is_epithet = EPITHET.fullmatch(species) or (species[:1].islower() and loose_name(genus) not in loose_name(species))
    return f"{genus} {species}" if is_epithet else species


def natural_order(name: str) -> tuple[list[str], str]:
    """A sort key that puts `leaf2` before `leaf10`."""
    return [part.zfill(24) if part.isdigit() else part for part in re.split(r"([0-9]+)", name.casefold())], name


def tree_conflicts(ranks: Sequence[str], lineages: Iterable[Lineage]) -> list[str]:
    """A sentence for each taxon that lacks a parent or has two."""
    parents: dict[tuple[int, str], str] = {}
    conflicts = []
    for lineage in lineages:
        if len(lineage) != len(ranks):
            raise LeafnetError(f"{lineage} should hold one name for each of {', '.join(ranks)}.")
        if "" in lineage:
            conflicts.append(f"'{lineage[-1]}' has no {ranks[lineage.index('')]}.")
            continue
        for depth, (parent, name) in enumerate(itertools.pairwise(lineage)):
            if (first := parents.setdefault((depth, name), parent)) != parent:
                conflicts.append(
                    f"The {ranks[depth + 1]} '{name}' has two parents: the {ranks[depth]} '{first}' and '{parent}'."
                )
    return list(dict.fromkeys(conflicts))


def _counted(count: int, rank: str) -> str:
    noun = "class" if rank.casefold() == "label" else rank
    if count == 1:
        return f"1 {noun}"
    if noun.casefold() in PLURALS:
        return f"{count:,} {PLURALS[noun.casefold()]}"
    return f"{count:,} names under '{noun}'"


class Taxonomy:
    """A tree of named ranks, from the coarsest to the finest. The taxa of the finest rank are the classes.

    Args:
        ranks: The ranks' names, coarsest first.
        lineages: For each class, in the order of the network's outputs, its taxon at every rank.

    >>> tree = Taxonomy(["genus", "species"], [("Acer", "Acer rubrum"), ("Ilex", "Ilex mitis"), ("Acer", "Acer mono")])
    >>> tree.names("genus"), tree.ancestors("genus").tolist()
    (('Acer', 'Ilex'), [0, 1, 0])
    """

    def __init__(self, ranks: Sequence[str], lineages: Iterable[Sequence[str]]) -> None:
        self.ranks = tuple(ranks)
        self.lineages: tuple[Lineage, ...] = tuple(tuple(lineage) for lineage in lineages)
        if not self.ranks or len(set(self.ranks)) != len(self.ranks):
            raise LeafnetError(f"A taxonomy needs ranks with different names, not {list(self.ranks)}.")
        if conflicts := tree_conflicts(self.ranks, self.lineages):
            raise LeafnetError(f"{' '.join(conflicts[:5])} Correct the names.")
        self.classes = tuple(lineage[-1] for lineage in self.lineages)
        if len(set(self.classes)) != len(self.classes):
            raise LeafnetError("A taxonomy lists each class once. Use Taxonomy.from_lineages for rows that repeat.")

    @classmethod
    def from_lineages(cls, ranks: Sequence[str], lineages: Iterable[Sequence[str]]) -> Taxonomy:
        """Build from rows in any order, with repeats. Classes are sorted by name."""
        return cls(ranks, sorted(set(map(tuple, lineages)), key=lambda row: (natural_order(row[-1]), row)))

    @classmethod
    def flat(cls, classes: Iterable[str], rank: str = "label") -> Taxonomy:
        """Classes with no ranks above them, in the order given."""
        return cls([rank], [(name,) for name in classes])

    def __len__(self) -> int:
        return len(self.classes)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Taxonomy) and (self.ranks, self.lineages) == (other.ranks, other.lineages)

    def __repr__(self) -> str:
        return f"Taxonomy({self.summary()})"

    def summary(self) -> str:
        """How many taxa there are, finest rank first.

        >>> Taxonomy(["genus", "label"], [("Acer", "A1"), ("Acer", "A2")]).summary()
        '2 classes, 1 genus'
        """
        return ", ".join(_counted(len(self.names(rank)), rank) for rank in reversed(self.ranks))

    @cached_property
    def _levels(self) -> dict[str, tuple[tuple[str, ...], np.ndarray]]:
        levels = {}
        for depth, rank in enumerate(self.ranks):
            numbers: dict[str, int] = {}
            ancestors = [numbers.setdefault(lineage[depth], len(numbers)) for lineage in self.lineages]
            levels[rank] = tuple(numbers), np.array(ancestors, dtype=np.int64)
        return levels

    def _level(self, rank: str) -> tuple[tuple[str, ...], np.ndarray]:
        if rank not in self.ranks:
            raise LeafnetError(f"The data has no rank '{rank}'. Its ranks are: {', '.join(self.ranks)}.")
        return self._levels[rank]

    def names(self, rank: str) -> tuple[str, ...]:
        """The taxa of one rank."""
        return self._level(rank)[0]

    def ancestors(self, rank: str) -> np.ndarray:
        """`[classes]`: the position in `names(rank)` of each class's ancestor."""
        return self._level(rank)[1]

    def positions(self, classes: Iterable[str]) -> np.ndarray:
        """The number of each named class. A name that is not a class is refused, never guessed."""
        numbers = {name: number for number, name in enumerate(self.classes)}
        wanted = list(classes)
        if unknown := [name for name in dict.fromkeys(wanted) if name not in numbers]:
            raise LeafnetError(
                f"The model does not know these classes: {listing(unknown)}. Its classes are {listing(self.classes)}. "
                "Classes are matched by name: rename or remove them, or add them with `leafnet enroll`."
            )
        return np.array([numbers[name] for name in wanted], dtype=np.int64)

    @cached_property
    def _spellings(self) -> tuple[dict[str, int], dict[str, int]]:
        exact = {name: label for label, name in enumerate(self.classes)}
        counts = Counter(map(loose_name, self.classes))
        return exact, {loose_name(name): label for name, label in exact.items() if counts[loose_name(name)] == 1}

    def find(self, name: str) -> int | None:
        """The number of the class that a name means, whatever its case and spacing. A near miss is no match.

        >>> vines = Taxonomy.flat(["Gamay", "Pinot noir"])
        >>> vines.find("PINOT_NOIR"), vines.find("Gammay")
        (1, None)
        """
        exact, loose = self._spellings
        return exact.get(clean_name(name), loose.get(loose_name(clean_name(name))))

    def members(self, taxa: Iterable[str]) -> np.ndarray:
        """`[classes]` booleans: the classes that are, or lie below, one of the named taxa of any rank."""
        wanted = {clean_name(name) for name in taxa}
        return np.array([not wanted.isdisjoint(lineage) for lineage in self.lineages])

    def to_dict(self) -> dict[str, Any]:
        return {"ranks": list(self.ranks), "lineages": [list(lineage) for lineage in self.lineages]}
