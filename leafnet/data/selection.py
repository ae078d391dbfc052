"""Which images count toward a score: none that the model was trained on, and each of the others once."""

from collections.abc import Collection, Sized
from typing import Any

import numpy as np
import torch
from torch.utils.data import DistributedSampler

from leafnet.card import ModelCard
from leafnet.data.copies import recognise
from leafnet.data.loader import Batch, LeafDataset, Squares
from leafnet.distributed import process_rank, world_size


def select_scored(card: ModelCard, dataset: LeafDataset, own_training: Collection[str] = ()) -> np.ndarray:
    """Mark the images to score: not one that the model was trained on, in any run, nor a copy of one.

    Args:
        own_training: If the images are a split of the model's own run, the hashes of that run's training images.
            Such a split is scored as it stands, so that a benchmark keeps its count, less only what an earlier run
            trained on. The run's warnings report any overlap.
    """
    own = set(own_training)
    seen = recognise(dataset.fingerprints, {key: text for key, text in card.trained_hashes.items() if key not in own})
    return np.array([digest not in seen for digest in dataset.hashes], dtype=bool)


def squares_of(batch: Any, rows: np.ndarray) -> Squares:
    """Every square of some of a batch's photos. Another loader's photos are one square each, with no traits."""
    if not isinstance(batch, Batch) or batch.squares is None:
        return Squares(batch[0][rows], torch.zeros(len(rows), 0), np.ones(len(rows), int))
    images, traits, counts = batch.squares
    kept = np.flatnonzero(np.repeat(np.isin(np.arange(len(counts)), rows), counts)).tolist()
    return Squares(
        images[kept].to(batch.images.device), traits[kept].to(batch.images.device, torch.float32), counts[rows]
    )


class Shard:
    """Follows this process through one pass over a loader, and gives each image to exactly one process."""

    def __init__(self, loader: Any) -> None:
        sampler = getattr(loader, "sampler", None)
        self.is_distributed = isinstance(sampler, DistributedSampler)
        dataset = sampler.dataset if isinstance(sampler, DistributedSampler) else getattr(loader, "dataset", None)
        self.total = len(dataset) if isinstance(dataset, Sized) else None
        self.seen = 0

    def take(self, batch: Any) -> tuple[np.ndarray, np.ndarray]:
        """The rows of the next batch that this process counts, and their indices in the data set."""
        indices = batch.indices if isinstance(batch, Batch) else self._next_indices(len(batch[1]))
        # A DistributedSampler pads with images that belong to other processes, so this also drops the padding.
        rows = np.flatnonzero(indices % world_size() == process_rank())
        return rows, indices[rows]

    def _next_indices(self, count: int) -> np.ndarray:
        """Another loader's batch does not say which images it holds, so they are numbered as they arrive."""
        arrivals = np.arange(self.seen, self.seen + count)
        self.seen += count
        interleaved = arrivals * world_size() + process_rank()
        if self.total is None:  # A stream shares itself out.
            return interleaved
        return interleaved % self.total if self.is_distributed else arrivals
