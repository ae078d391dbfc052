"""Telling that a photo comes from another set-up (ground, light or framing) than the training photos."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from leafnet.errors import listing
from leafnet.leaves.traits import FRAMING, GROUND_COLOUR, IS_LEAF, LEAF_COLOUR, WHOLE, mostly_leaves


class Cue(NamedTuple):
    """Some traits, the least distance between them that counts as a change, and what a photo's note then says."""

    columns: slice
    least_limit: float
    note: str


CUES = (
    Cue(GROUND_COLOUR, 4.0, "the background is unlike the training photos"),
    Cue(LEAF_COLOUR, 6.0, "the light or the leaf's colour is unlike the training photos"),
    Cue(FRAMING, 0.3, "the framing is unlike the training photos"),
)
BACKGROUND = 0
USUAL_QUANTILE, LIMIT_FACTOR = 0.75, 2.0
MOST_KEPT = 1000


@dataclass
class SetUp:
    """The set-up of the training photos.

    A cue's distance is that to the second nearest class, so that one class with its own set-up does not make it
    familiar. Its limit comes from how far each training leaf is from the *other* classes' leaves. An unknown plant in
    the usual set-up is about that far too, and so is not taken for a change of set-up.

    Attributes:
        samples: The first traits, up to the last cue's, of at most `MOST_KEPT` training leaves.
        labels: The class of each sample.
        limits: For each cue, the distance beyond which a photo is unlike them.
    """

    samples: list[list[float]]
    labels: list[int]
    limits: list[float]

    @classmethod
    def of(cls, traits: np.ndarray, labels: np.ndarray) -> SetUp | None:
        """None unless leaves were found in most of the photos, of two classes or more."""
        if not mostly_leaves(traits):
            return None
        rows = np.flatnonzero(traits[:, IS_LEAF.start])
        rows = rows[np.linspace(0, len(rows) - 1, min(len(rows), MOST_KEPT)).astype(int)]
        if len(set(labels[rows])) < 2:
            return None
        setup = cls(traits[rows, : FRAMING.stop].astype(float).round(2).tolist(), labels[rows].tolist(), [])
        usual = np.quantile(setup._distances(traits[rows], labels[rows]), USUAL_QUANTILE, axis=0)
        setup.limits = [max(LIMIT_FACTOR * float(far), cue.least_limit) for far, cue in zip(usual, CUES, strict=True)]
        return setup

    def unlike(self, traits: np.ndarray, own_labels: np.ndarray | None = None) -> np.ndarray:
        """`[squares, cues]` marks. With `own_labels`, a square is compared only with the other classes' leaves."""
        chunks = [slice(start, start + MOST_KEPT) for start in range(0, len(traits), MOST_KEPT)]
        distances = [self._distances(traits[rows], None if own_labels is None else own_labels[rows]) for rows in chunks]
        return (np.concatenate(distances) > self.limits) & (traits[:, IS_LEAF] > 0)

    def lacks_kind(self, traits: np.ndarray) -> np.ndarray:
        """`[squares]` marks of leaves on the plant if all the training leaves were cut out, and the reverse."""
        kinds = traits[:, IS_LEAF.start]
        return (kinds != WHOLE) & ~np.isin(kinds, [sample[IS_LEAF.start] for sample in self.samples])

    def _distances(self, traits: np.ndarray, own_labels: np.ndarray | None) -> np.ndarray:
        samples, labels, found = np.array(self.samples, np.float32), np.array(self.labels), []
        for cue in CUES:
            distances = np.linalg.norm(traits[:, None, cue.columns] - samples[:, cue.columns], axis=2)
            if own_labels is not None:
                distances[own_labels[:, None] == labels] = np.inf
            if len(set(self.labels)) > 3:
                distances[labels[distances.argmin(axis=1), None] == labels] = np.inf
            found.append(distances.min(axis=1))
        return np.stack(found, axis=1)


def background_warnings(unfamiliar: np.ndarray, labels: np.ndarray, names: Sequence[str]) -> list[str]:
    """A warning that names the classes, if any, in which most leaves have an `unfamiliar` background."""
    confounded = np.flatnonzero(np.bincount(labels, unfamiliar[:, BACKGROUND]) > 0.6 * np.bincount(labels)).tolist()
    if not confounded:
        return []
    return [
        f"The background gives these classes away: {listing(names[label] for label in confounded)}. They were "
        "photographed in another set-up than the rest, so other plants in that set-up may be taken for them. "
        "Photograph every class in each set-up."
    ]
