"""What a network says of each leaf, in the form that every decision starts from."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

RIVALS = 5


class Evidence(NamedTuple):
    """A row for each leaf or, once pooled, for the mean of some leaves.

    Attributes:
        logits: `[rows, classes]`, before calibration.
        novelty: `[rows]`, from `cosine_novelty`. It is high for a close relative of the classes, but also with another
            camera.
        distance: `[rows]` log distances from the nearest class. It is high for quite another kind of leaf, and changes
            little with the camera.
        shift: `[rows]`, from 0 in the set-up of the training photos to 1 in quite another.
        leaves: `[rows]` numbers of leaves.
    """

    logits: np.ndarray
    novelty: np.ndarray
    distance: np.ndarray
    shift: np.ndarray
    leaves: np.ndarray

    @classmethod
    def of(cls, logits: np.ndarray, similarity: np.ndarray, distance: np.ndarray | None = None) -> Evidence:
        """Single leaves in the training set-up, from their `[rows, classes]` cosines with the prototypes.

        A network that gives no `distance` of its own gets that from the nearest prototype.
        """
        if distance is None:
            distance = np.log(np.maximum(1 - similarity.max(axis=1), 1e-4))
        return cls(logits, cosine_novelty(similarity), distance, np.zeros(len(logits)), np.ones(len(logits), int))

    @classmethod
    def joined(cls, parts: Sequence[Evidence]) -> Evidence:
        return cls(*map(np.concatenate, zip(*parts, strict=True)))

    def take(self, rows: np.ndarray | slice) -> Evidence:
        return Evidence(*(part[rows] for part in self))

    def pooled(self, groups: np.ndarray | None = None) -> Evidence:
        """The mean of each group of single leaves, in the order of `np.unique(groups)`. By default all are one group.

        >>> leaves = Evidence.of(np.array([[4.0, 0], [0, 2], [2, 0]]), np.zeros((3, 2)))
        >>> leaves.pooled(np.array(["a", "b", "a"])).logits.tolist()
        [[3.0, 0.0], [0.0, 2.0]]
        """
        groups = np.zeros(len(self.leaves)) if groups is None else groups
        order = np.argsort(groups, kind="stable")
        _, starts, counts = np.unique(groups[order], return_index=True, return_counts=True)
        logits, novelty, distance, shift = ((np.add.reduceat(part[order], starts).T / counts).T for part in self[:4])
        return Evidence(logits, novelty, distance, shift, counts)


def cosine_novelty(similarity: np.ndarray) -> np.ndarray:
    """`[rows]` from `[rows, classes]` cosines: `1 - best + mean(five nearest rivals) / 2`.

    A leaf of an unseen class tends to be fairly near several prototypes, where a known one stands out for one.
    """
    count = min(RIVALS + 1, similarity.shape[1])
    nearest = np.sort(np.partition(similarity, -count, axis=1)[:, -count:], axis=1)
    return 1 - nearest[:, -1] + nearest[:, :-1].mean(axis=1) / 2
