"""What a reader finds: which files there are, and what each one shows. No image is opened here."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from leafnet.errors import LeafnetError
from leafnet.taxonomy import Lineage, Taxonomy, tree_conflicts

SPLITS = ("train", "val", "test")
SPLIT_NAMES = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["val", "valid", "validation"], "val"),
    **dict.fromkeys(["test", "testing"], "test"),
}


class Record(NamedTuple):
    """One image: its path below the root, its taxon at each rank, and its split, plant and sitting if it has any."""

    path: str
    lineage: Lineage
    split: str = ""
    group: str = ""
    sitting: str = ""


@dataclass
class Index:
    """A data set's images as parallel columns. The last three hold "" where the data gives none.

    `labels` are the classes, `groups` the plants, and `sittings` the days, seasons or cameras.

    >>> records = [Record("a.jpg", ("Acer", "Acer mono")), Record("b.jpg", ("Ilex", "Ilex mitis"))]
    >>> Index.from_records(Path("photos"), ["genus", "species"], records).labels.tolist()
    [0, 1]
    """

    root: Path
    taxonomy: Taxonomy
    paths: list[str]
    labels: np.ndarray
    splits: np.ndarray
    groups: list[str]
    sittings: list[str]
    layout: str
    warnings: list[str] = field(default_factory=list)

    @classmethod
    def from_records(
        cls, root: Path, ranks: Sequence[str], records: Iterable[Record], layout: str = "records"
    ) -> Index:
        paths, seen_as, splits, groups, sittings = [], [], [], [], []
        lineages: dict[Lineage, int] = {}
        for path, lineage, split, group, sitting in records:
            paths.append(path)
            seen_as.append(lineages.setdefault(lineage, len(lineages)))
            splits.append(split)
            groups.append(group)
            sittings.append(sitting)
        if not paths:
            raise LeafnetError(f"No images were found in {root} ({layout}). Check --data.root and any filter.")
        if any(splits) and (odd := set(splits) - set(SPLITS)):
            raise LeafnetError(f"{root}: give every image one of the splits {SPLITS}, or none; not {sorted(odd)}.")

        def under(taxonomy: Taxonomy) -> Index:
            labels = taxonomy.positions(lineage[-1] for lineage in lineages)[seen_as]
            return cls(root, taxonomy, paths, labels, np.array(splits, dtype="U5"), groups, sittings, layout)

        if conflicts := tree_conflicts(ranks, lineages):
            raise TaxonomyConflict(conflicts, under(Taxonomy.from_lineages(ranks[-1:], (row[-1:] for row in lineages))))
        return under(Taxonomy.from_lineages(ranks, lineages))

    def __len__(self) -> int:
        return len(self.paths)

    @property
    def is_split(self) -> bool:
        return bool(self.splits[0])

    def records(self) -> Iterator[Record]:
        lineages = (self.taxonomy.lineages[label] for label in self.labels)
        return map(Record, self.paths, lineages, self.splits.tolist(), self.groups, self.sittings, strict=True)

    def subset(self, rows: Sequence[int]) -> Index:
        """Some of the images, under the same taxonomy."""
        return replace(
            self,
            paths=[self.paths[row] for row in rows],
            labels=self.labels[list(rows)],
            splits=self.splits[list(rows)],
            groups=[self.groups[row] for row in rows],
            sittings=[self.sittings[row] for row in rows],
        )


class TaxonomyConflict(LeafnetError):
    """The ranks do not form a tree. `flat` is the same data without them, for `inspect` to carry on with."""

    def __init__(self, conflicts: list[str], flat: Index) -> None:
        super().__init__(f"{flat.root} ({flat.layout}): {' '.join(conflicts[:5])} Correct the names.")
        self.conflicts, self.flat = conflicts, flat
