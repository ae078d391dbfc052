"""What leaves say for each class, weighed by how like the training photos they are, and pooled by photo or plant."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from leafnet.calibration import novelty
from leafnet.card import ModelCard
from leafnet.inference.engines import Outputs
from leafnet.setups import CUES

SHIFT_PER_CUE = 0.5


class Evidence(NamedTuple):
    """A row for each leaf or, once pooled, the mean of some leaves.

    Attributes:
        logits: `[rows, classes]`, before calibration.
        similarity: `[rows, classes]` cosines with the prototypes.
        novelty: `[rows]`.
        unlike: `[rows, cues]`: the share of the leaves for which each of `setups.CUES` is unlike the training photos.
        leaves: `[rows]` numbers of leaves.
    """

    logits: np.ndarray
    similarity: np.ndarray
    novelty: np.ndarray
    unlike: np.ndarray
    leaves: np.ndarray

    @classmethod
    def of(cls, logits: np.ndarray, similarity: np.ndarray, allowed: np.ndarray | None = None) -> "Evidence":
        """Single leaves from the training set-up. `allowed` marks the classes that may be named."""
        rows = len(logits)
        return cls(logits, similarity, novelty(similarity, allowed), np.zeros((rows, len(CUES))), np.ones(rows, int))

    @classmethod
    def joined(cls, parts: Sequence["Evidence"]) -> "Evidence":
        return cls(*map(np.concatenate, zip(*parts, strict=True)))

    @property
    def shift(self) -> np.ndarray:
        """`[rows]`, from 0 in the training set-up to 1 in quite another."""
        return np.minimum(SHIFT_PER_CUE * self.unlike.sum(axis=1), 1)

    def take(self, rows: np.ndarray | slice) -> "Evidence":
        return Evidence(*(part[rows] for part in self))

    def pooled(self, sizes: Sequence[int] | np.ndarray | None = None) -> "Evidence":
        """One row for each run of `sizes` rows; by default, one for all. Every leaf counts alike."""
        sizes = np.array([len(self.leaves)] if sizes is None else sizes)
        starts = np.cumsum(sizes) - sizes
        counts = np.add.reduceat(self.leaves, starts)
        shares = self.leaves / np.repeat(counts, sizes)
        logits, similarity, novelties, unlike = (np.add.reduceat((part.T * shares).T, starts) for part in self[:4])
        return Evidence(logits, similarity, novelties, unlike, counts)


def weigh(card: ModelCard, outputs: Outputs, traits: np.ndarray, allowed: np.ndarray | None = None) -> Evidence:
    """Each leaf's evidence. The further a photo is from the training set-up, the more only the steady blocks count.

    Cross-validation within one sitting favours blocks that hold its light, and those mislead in another.
    """
    evidence = Evidence.of(outputs.logits, outputs.similarity, allowed)
    if card.setup is None:
        return evidence
    evidence = evidence._replace(unlike=card.setup.unlike(traits).astype(float))
    if outputs.steady_logits is None:
        return evidence
    shift = evidence.shift[:, None]
    return evidence._replace(logits=(1 - shift) * outputs.logits + shift * outputs.steady_logits)
