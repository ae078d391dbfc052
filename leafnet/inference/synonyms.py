"""Classes that their leaves do not tell apart, and plants that do not fit their class.

Both come from cross-validation, in which each plant was scored by a model that had not seen it.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from scipy.special import stdtrit

from leafnet.card import ModelCard
from leafnet.decision.classes import PRIOR_PLANTS, separations, shortfalls
from leafnet.decision.held_out import HeldOut
from leafnet.decision.verdicts import decide
from leafnet.errors import LeafnetError
from leafnet.inference.engines import is_exported, model_file
from leafnet.inference.verify import SEPARATOR

# Separations, in standard deviations between plants. At 2, one plant in six is nearer the other class's mean.
SAME, ALIKE = 2.0, 3.0
LEAST_PAIRS, MOST_PAIRS = 10, 1000
UNUSUAL = 3.5
SCALE = (
    "Separation is the distance between two classes, where 1 is the usual variation between plants of one class. "
    f"Two names for one variety give about 0. A pair cannot be told apart if its whole 95% interval is below {SAME:g}, "
    f"and is alike if its separation is below {ALIKE:g}."
)
CAUTION = (
    "Leaves can suggest that two names are one variety, or that a plant is not true to type. They do not prove it: "
    "clones and close relatives can have the same leaves, and one variety's leaves change with age, site and health. "
    "Confirm with flowers, fruit or DNA markers."
)


@dataclass
class Pair:
    """Two classes. `separation` is the distance between them, in standard deviations between plants of one class.

    >>> [Pair("a", "b", 1.0, plants, plants).finding for plants in (5, 20)]
    ['too few plants to tell', 'cannot be told apart']
    """

    COLUMNS: ClassVar = (
        "first",
        "second",
        "finding",
        "separation",
        "first_plants",
        "second_plants",
        "note",
        "low",
        "high",
    )

    first: str
    second: str
    separation: float
    first_plants: int
    second_plants: int

    @property
    def margin(self) -> float:
        """Half the 95% interval of a standardised difference, from Student's t and the usual variance."""
        # A class with no held-out plant still has the one that it was learnt from.
        first, second = max(self.first_plants, 1), max(self.second_plants, 1)
        freedom = first + second - 2 + PRIOR_PLANTS
        variance = 1 / first + 1 / second + max(self.separation, 0) ** 2 / (2 * freedom)
        return float(stdtrit(freedom, 0.975)) * math.sqrt(variance)

    @property
    def low(self) -> float:
        low = round(self.separation - self.margin, 2)
        # The prototype of one plant is far from every other plant, so its separation is only an upper limit.
        return low if min(self.first_plants, self.second_plants) > 1 else min(low, 0.0)

    @property
    def high(self) -> float:
        # Holding plants out of a small class pushes a separation below 0, which no true one is.
        return round(max(self.separation, 0) + self.margin, 2)

    @property
    def finding(self) -> str:
        if self.high < SAME:
            return "cannot be told apart"
        if self.low <= 0:  # The interval holds both one variety and two that differ.
            return "too few plants to tell"
        return "alike" if self.separation < ALIKE else "distinct"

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
    """What `leafnet synonyms` does: find possible synonyms and off-types among the plants that a model has learnt.

    Args:
        run: A run folder, an enrolled model or a checkpoint of either.

    Example:
        for pair in synonyms("runs/vines").pairs[:3]:
            print(pair.first, pair.second, pair.finding)
    """
    from leafnet.checkpoint import card_of, held_out_of, read_checkpoint

    file = model_file(run)
    checkpoint = {} if is_exported(file) else read_checkpoint(file)
    if (held_out := held_out_of(checkpoint)) is None:
        raise LeafnetError(
            f"{run} has no cross-validated scores. Fit the photos with `leafnet fit DIR`, and give that run: an "
            "export, a fine-tuned network, a run with one photo a class and some of an earlier leafnet keep none."
        )
    return find_synonyms(card_of(checkpoint["state_dict"]), held_out)


def find_synonyms(card: ModelCard, held_out: HeldOut, also: Iterable[tuple[str, str]] = ()) -> Synonyms:
    """The pairs of names in `also` are measured however far apart they are."""
    plants, labels = held_out.by_plant()
    classes, counts = card.taxonomy.classes, np.bincount(labels, minlength=len(card.taxonomy))
    notes = []
    if not any(held_out.groups):
        notes.append(
            "Each photo was taken as a separate plant. If photos share a plant, classes look more distinct than they "
            "are: name the plant with --data.group_by."
        )
    if unscored := len(card.trained_labels.keys() - set(held_out.hashes.tolist())):
        notes.append(f"{unscored:,} of the {len(card.trained_labels):,} photos have no cross-validated score.")
    pairs = []
    if counts.max() > 1:
        distances = separations(plants.logits, labels)
        first, second = np.nonzero(np.triu(np.isfinite(distances), 1))
        close = int((distances[first, second] < ALIKE).sum())
        closest = np.argsort(distances[first, second], kind="stable")[: min(max(close, LEAST_PAIRS), MOST_PAIRS)]
        wanted = {(first[place], second[place]) for place in closest}
        wanted |= {tuple(sorted(card.taxonomy.positions(names))) for names in also}
        for a, b in sorted(wanted, key=lambda pair: (distances[pair], pair)):
            if np.isfinite(distances[a, b]):
                separation = round(float(distances[a, b]), 2)
                pairs.append(Pair(classes[a], classes[b], separation, int(counts[a]), int(counts[b])))
    else:
        notes.append("No class has two plants, so there is no variation between plants to measure the classes by.")

    is_unusual = shortfalls(plants.logits[np.arange(len(labels)), labels], labels) > UNUSUAL
    members = np.split(np.argsort(held_out.plants, kind="stable"), np.cumsum(plants.leaves)[:-1])
    off_types = []
    for rows, label, stands_out in zip(members, labels, is_unusual, strict=True):
        decision = decide(card.calibration, held_out.evidence.take(rows))
        is_contradicted = decision.check(label) == "contradicts"
        if is_contradicted or stands_out:
            photos = list(dict.fromkeys(held_out.paths[rows].tolist()))
            name, chance = str(held_out.groups[rows[0]]) or photos[0], float(np.exp(decision.log_probabilities[label]))
            resembles = classes[decision.best] if is_contradicted else ""
            off_types.append(OffType(name, classes[label], resembles, round(chance, 6), photos))
    return Synonyms(pairs, sorted(off_types, key=lambda plant: plant.label_probability), notes)
