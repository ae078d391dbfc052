"""Classes that their leaves do not tell apart, and plants that do not fit their class.

Both come from a run's cross-validation, in which each plant was scored by a model that had not seen it.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from leafnet.card import ModelCard
from leafnet.errors import LeafnetError
from leafnet.inference.evidence import Evidence
from leafnet.inference.held_out import read_scores
from leafnet.inference.verify import SEPARATOR, judge
from leafnet.runs import RunFolder

# Separations, in standard deviations between plants. At 2, one plant in six is nearer the other class's mean.
SAME, ALIKE = 2.0, 3.0
LEAST_PAIRS, MOST_PAIRS = 10, 1000
PRIOR_PLANTS = 8  # A pair's own spread rests on few plants, so that of all pairs counts as this many more.
UNUSUAL = 3.5
SCALE = (
    "Separation is the distance between two classes, where 1 is the usual variation between plants of one class. "
    f"Two names for one variety give about 0. Below {SAME:g} the leaves cannot tell them apart, and below {ALIKE:g} "
    "they are alike."
)
CAUTION = (
    "Leaves can suggest that two names are one variety, or that a plant is not true to type. They do not prove it: "
    "clones and close relatives can have the same leaves, and one variety's leaves change with age, site and health. "
    "Confirm with flowers, fruit or DNA markers."
)


@dataclass
class Pair:
    """Two classes. `separation` is the distance between them, in standard deviations between plants of one class."""

    COLUMNS: ClassVar = ("first", "second", "finding", "separation", "first_plants", "second_plants", "note")

    first: str
    second: str
    separation: float
    first_plants: int
    second_plants: int

    @property
    def finding(self) -> str:
        return "cannot be told apart" if self.separation < SAME else "alike" if self.separation < ALIKE else "distinct"

    @property
    def note(self) -> str:
        return "a class with one plant may seem too distinct" if min(self.first_plants, self.second_plants) < 2 else ""

    def to_row(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.COLUMNS}


@dataclass
class OffType:
    """A plant that is more like the class `resembles` or, where that is empty, just unlike the rest of its class."""

    COLUMNS: ClassVar = ("plant", "label", "finding", "resembles", "label_probability", "path")

    plant: str
    label: str
    resembles: str
    label_probability: float
    paths: list[str]

    @property
    def finding(self) -> str:
        return f"more like {self.resembles}" if self.resembles else f"unlike the other plants of {self.label}"

    @property
    def path(self) -> str:
        return SEPARATOR.join(self.paths)

    def to_row(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.COLUMNS}


@dataclass
class Synonyms:
    """`pairs` holds the closest pairs, closest first; `off_types` the worst first."""

    pairs: list[Pair]
    off_types: list[OffType]
    notes: list[str]


def synonyms(run: str | Path) -> Synonyms:
    """What `leafnet synonyms` does: find a run's possible synonyms and off-types among its training images.

    Example:
        for pair in synonyms("runs/vines").pairs[:3]:
            print(pair.first, pair.second, pair.finding)
    """
    from leafnet.checkpoint import card_of, read_checkpoint

    folder = RunFolder.existing(Path(run).expanduser())
    folder.read_results()  # Refuses a run that has not finished.
    if not folder.cross_validation_scores.exists():
        raise LeafnetError(
            f"{run} has no cross-validated scores. Fit the photos with `leafnet fit DIR`, and give that run: an "
            "earlier leafnet, a fine-tuned network and a run with one photo a class keep none."
        )
    return find_synonyms(card_of(read_checkpoint(folder.model)["state_dict"]), read_scores(folder))


def find_synonyms(card: ModelCard, scores: Mapping[str, np.ndarray]) -> Synonyms:
    """`scores` holds the arrays of cross_validation.npz, each with a row for every leaf."""
    leaves = Evidence.of(scores["logits"], scores["similarity"])
    leaf_labels, paths, groups = scores["labels"], scores["paths"].tolist(), scores["groups"].tolist()
    members: dict[tuple[int, str], list[int]] = {}
    for row, (label, path, group) in enumerate(zip(leaf_labels.tolist(), paths, groups, strict=True)):
        members.setdefault((label, group or path), []).append(row)
    plants = leaves.take(np.concatenate(list(members.values()))).pooled([len(rows) for rows in members.values()])
    labels = np.array([label for label, _ in members])

    classes, counts = card.taxonomy.classes, np.bincount(labels, minlength=len(card.taxonomy))
    notes = []
    if not any(groups):
        notes.append(
            "Each photo was taken as a separate plant. If photos share a plant, classes look more distinct than they "
            "are: name the plant with --data.group_by."
        )
    pairs = []
    if counts.max() > 1:
        distances = separations(plants.logits, labels)
        first, second = np.nonzero(np.triu(np.isfinite(distances), 1))
        close = int((distances[first, second] < ALIKE).sum())
        for place in np.argsort(distances[first, second], kind="stable")[: min(max(close, LEAST_PAIRS), MOST_PAIRS)]:
            a, b = first[place], second[place]
            pairs.append(Pair(classes[a], classes[b], round(float(distances[a, b]), 2), int(counts[a]), int(counts[b])))
    else:
        notes.append("No class has two plants, so there is no variation between plants to measure the classes by.")

    off_types = []
    is_unusual = shortfalls(plants.similarity[np.arange(len(labels)), labels], labels) > UNUSUAL
    for place, ((label, name), rows) in enumerate(members.items()):
        check = judge(card, plants.take(slice(place, place + 1)), classes[label], label)
        if check.outcome == "contradicts" or is_unusual[place]:
            resembles = check.label if check.outcome == "contradicts" and check.label != classes[label] else ""
            photos = list(dict.fromkeys(paths[row] for row in rows))
            off_types.append(OffType(name, classes[label], resembles or "", check.claim_probability or 0.0, photos))
    return Synonyms(pairs, sorted(off_types, key=lambda plant: plant.label_probability), notes)


def separations(scores: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """`[classes, classes]` d' from `[plants, classes]` held-out scores; infinite where a class has no plant.

    For classes a and b, each plant of either has the contrast `x = score[a] - score[b]`, and
    `d' = (mean of x in a - mean of x in b) / standard deviation of x within a class`. As the scores are held out, two
    names for one variety give about 0, or less.

    >>> scores, labels = np.array([[5.0, 0], [3, 0], [0, 5], [0, 3]]), np.array([0, 0, 1, 1])
    >>> round(float(separations(scores, labels)[0, 1]), 1)
    5.7
    """
    size = scores.shape[1]
    counts = np.bincount(labels, minlength=size)
    means, squares = np.zeros((2, size, size), np.float32)
    for label in np.flatnonzero(counts):
        own = scores[labels == label]
        contrasts = own[:, [label]] - own
        means[label], squares[label] = contrasts.mean(axis=0), contrasts.var(axis=0) * len(own)
    freedom = np.maximum(counts - 1, 0).astype(np.float32)
    usual = max(squares.sum() / (freedom.sum() * (size - 1)), 1e-12)
    variance = (squares + squares.T + PRIOR_PLANTS * usual) / (freedom[:, None] + freedom + PRIOR_PLANTS)
    return np.where(np.outer(counts > 0, counts > 0), (means + means.T) / np.sqrt(variance), np.inf)


def shortfalls(fit: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """How far each plant's `fit` lies below the median of the rest of its class, in robust standard deviations.

    It is 0 in a class of fewer than three plants, where nothing says which is the odd one.
    """
    gaps = np.full(len(fit), np.nan)
    for label in np.flatnonzero(np.bincount(labels) >= 3):
        rows = np.flatnonzero(labels == label)
        gaps[rows] = [np.median(np.delete(fit[rows], place)) - fit[row] for place, row in enumerate(rows)]
    if np.isnan(gaps).all():
        return np.zeros(len(fit))
    return np.nan_to_num(gaps / max(1.4826 * np.nanmedian(np.abs(gaps)), 1e-6))
