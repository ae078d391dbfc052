"""A data set's prepared images, in the cache or read from their files on demand."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from leafnet.data.copies import Fingerprints, first_copies, packed
from leafnet.errors import LeafnetError
from leafnet.images import UnreadableImage
from leafnet.preprocessing import Finding, Preprocessing


@dataclass
class ImageStore:
    """Each image has one square, or one for each of its leaves. Squares are numbered through the whole store.

    Attributes:
        pixels: `[squares, stored_size, stored_size, 3]` uint8, if they are cached.
        traits: `[squares, trait_count]` float32.
        signatures: They recognise a picture that was saved again. None past `MOST_COMPARED` images.
        feature_bytes: How much the cache may hold of features extracted from images.
    """

    root: Path
    paths: Sequence[str]
    preprocessing: Preprocessing
    hashes: list[str]
    findings: list[Finding]
    pixels: np.ndarray | None
    traits: np.ndarray
    signatures: np.ndarray | None
    feature_bytes: float = 0

    @cached_property
    def counts(self) -> np.ndarray:
        """Each image's number of squares."""
        return np.array([max(finding.leaves, 1) for finding in self.findings], dtype=np.int64)

    @cached_property
    def starts(self) -> np.ndarray:
        """Each image's first square."""
        return np.cumsum(self.counts) - self.counts

    @cached_property
    def is_empty(self) -> np.ndarray:
        return np.array([finding.is_empty for finding in self.findings], dtype=bool)

    def squares_of(self, rows: np.ndarray) -> np.ndarray:
        """Every square of these images, in order."""
        counts = self.counts[rows]
        return np.repeat(self.starts[rows] - (np.cumsum(counts) - counts), counts) + np.arange(counts.sum())

    @cached_property
    def pictures(self) -> list[str]:
        """A key for each image that it shares with every copy of the same picture: the hash of the first."""
        return self.hashes if self.signatures is None else first_copies(self.hashes, self.signatures)

    def fingerprints(self, rows: Sequence[int] | np.ndarray) -> Fingerprints:
        return {self.hashes[row]: "" if self.signatures is None else packed(self.signatures[row]) for row in rows}

    def read(self, squares: Sequence[int] | np.ndarray) -> np.ndarray:
        """`[len(squares), stored_size, stored_size, 3]` uint8."""
        if self.pixels is not None:
            return self.pixels[np.asarray(squares)]
        rows = (np.searchsorted(self.starts, squares, side="right") - 1).tolist()
        decoded = {row: self._decode(row) for row in set(rows)}
        return np.stack([decoded[row][square - self.starts[row]] for square, row in zip(squares, rows, strict=True)])

    def _decode(self, row: int) -> np.ndarray:
        file = self.root / self.paths[row]
        try:
            squares = self.preprocessing.prepare(file).squares
        except UnreadableImage as error:
            raise LeafnetError(f"{file} can no longer be read: {error}. Restore it and run again.") from error
        if len(squares) != self.counts[row]:
            raise LeafnetError(f"{file} has changed since the run began. Run the command again.")
        return squares
