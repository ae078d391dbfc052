"""What a model made of labelled leaves that it had not seen. Every rate and limit is estimated from these."""

import io
from collections.abc import Collection
from dataclasses import dataclass, replace

import numpy as np

from leafnet.decision.evidence import Evidence


@dataclass
class HeldOut:
    """Columns with a row for each leaf.

    Attributes:
        labels: The class that it was given.
        paths: Its photo's path.
        hashes: Its photo's content hash, or "" if its scores cannot check a tag: that for its own class is assumed, or
            the backbone has learnt its label.
        groups: Its plant, or "" where the data names none. Each photo then counts as a plant.
    """

    evidence: Evidence
    labels: np.ndarray
    paths: np.ndarray
    hashes: np.ndarray
    groups: np.ndarray

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def plants(self) -> np.ndarray:
        """A number for each leaf's plant. One name in two classes is two plants."""
        names = np.unique(np.where(self.groups == "", self.paths, self.groups), return_inverse=True)[1]
        return np.unique(names * (self.labels.max() + 1) + self.labels, return_inverse=True)[1]

    def by_plant(self) -> tuple[Evidence, np.ndarray]:
        """Each plant's pooled evidence, and its label."""
        plants = self.plants
        return self.evidence.pooled(plants), self.labels[np.unique(plants, return_index=True)[1]]

    def without_hashes(self, hashes: Collection[str]) -> HeldOut:
        """The same leaves, with these photos' marked as unable to check a tag."""
        return replace(self, hashes=np.where(np.isin(self.hashes, list(hashes)), "", self.hashes))

    def without_lone_leaves(self, known_classes: int) -> HeldOut:
        """Enrolled leaves, less each that is the only one of a new class: it had no prototype to be held out from."""
        rows = (self.labels < known_classes) | (np.bincount(self.labels)[self.labels] > 1)
        return HeldOut(self.evidence.take(rows), *(getattr(self, name)[rows] for name in COLUMNS))

    def rows_by_hash(self) -> dict[str, list[int]]:
        """Each photo's leaves. Of a file that was listed twice, only the first listing's."""
        rows: dict[str, list[int]] = {}
        for row, digest in enumerate(self.hashes.tolist()):
            own = rows.setdefault(digest, [])
            if not own or self.paths[own[0]] == self.paths[row]:
                own.append(row)
        return rows

    def extended(self, new: HeldOut) -> HeldOut:
        """These leaves and then enrolled ones, whose scores may have more classes.

        An old leaf was never scored for a new class. Cosines are symmetric, so it is taken to prefer its own class to
        the new one by as much as the new class's leaves prefer theirs to its class.
        """
        old_logits, logits = self.evidence.logits, new.evidence.logits.copy()
        new = replace(new, hashes=new.hashes.copy())
        own = old_logits[np.arange(len(self)), self.labels]
        columns = np.zeros((len(self), logits.shape[1] - old_logits.shape[1]), np.float32)
        for column, label in enumerate(range(old_logits.shape[1], logits.shape[1])):
            rows = np.flatnonzero(new.labels == label)
            if len(rows) == 1:  # A lone leaf has no prototype to be held out from, so it gets the usual score.
                logits[rows, label], new.hashes[rows] = np.median(own), ""
            columns[:, column] = own - (logits[rows, label, None] - logits[rows]).mean(axis=0)[self.labels]
        parts = [self.evidence._replace(logits=np.hstack([old_logits, columns])), new.evidence._replace(logits=logits)]
        others = (np.concatenate([getattr(self, name), getattr(new, name)]) for name in COLUMNS)
        return HeldOut(Evidence.joined(parts), *others)

    def to_bytes(self) -> bytes:
        """An `.npz` file with an array for each column, and for each field of the evidence."""
        contents = io.BytesIO()
        np.savez(contents, **self.evidence._asdict(), **{name: getattr(self, name) for name in COLUMNS})
        return contents.getvalue()

    @classmethod
    def from_bytes(cls, contents: bytes) -> HeldOut:
        with np.load(io.BytesIO(contents)) as arrays:
            return cls(Evidence(*(arrays[name] for name in Evidence._fields)), *(arrays[name] for name in COLUMNS))


COLUMNS = ("labels", "paths", "hashes", "groups")
