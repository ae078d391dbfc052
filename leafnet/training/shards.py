"""Counting each evaluated image once, although every process is dealt equally many."""

from collections.abc import Sized
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DistributedSampler

from leafnet import distributed
from leafnet.data.loader import BatchLoader


class Shard:
    """Follows this process through an evaluation loader, and knows where each image lies in the whole data set.

    A sharded loader deals image `k * world + rank` as a process's k-th, and pads the end with repeats.
    """

    def __init__(self, loader: Any) -> None:
        sampler, dataset = getattr(loader, "sampler", None), getattr(loader, "dataset", None)
        self.is_sharded = isinstance(sampler, DistributedSampler | BatchLoader)
        whole = sampler.dataset if isinstance(sampler, DistributedSampler) else dataset
        self.total = len(whole) if isinstance(whole, Sized) else None
        self.dealt = 0

    def take(self, count: int) -> tuple[Tensor, list[int]]:
        """For the next batch of `count`: which of its rows this process counts, and their places in the data set."""
        rank, world = distributed.rank(), distributed.world_size()
        places = torch.arange(self.dealt, self.dealt + count)
        self.dealt += count
        if self.total is None:  # A stream shares itself out, so all that arrives here counts.
            return torch.arange(count), (places * world + rank).tolist()
        places = places * world + rank if self.is_sharded else places
        rows = ((places < self.total) & (places % world == rank)).nonzero()[:, 0]
        return rows, places[rows].tolist()
