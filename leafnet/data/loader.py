"""Batches from an image store to the device: shuffled, shared among processes and augmented."""

import math
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from leafnet import distributed
from leafnet.data.cache import ImageStore
from leafnet.errors import LeafnetError
from leafnet.images import in_parallel
from leafnet.nn.augment import Augmentation, warp


class BatchLoader:
    """Yields this process's `(images, labels)`, on `device`. Images are `[batch, 3, image_size, image_size]`.

    With an `augmentation` it is a training loader. Images are floats from 0 to 1, and the order and transforms depend
    on the seed and the epoch alone, so any number of processes see the same joined batches. The last batch is filled
    from the start of the epoch: every step has one shape, and BatchNorm never meets a batch of one.

    Without, images are uint8 centre crops in order, dealt and padded as torch's `DistributedSampler` does.

    Args:
        store: The images.
        rows: Which of them to yield.
        labels: The class of every image in the store.
        batch_size: The size of a batch joined over all processes.
        resident: The store's pixels, if they are held on the device.
    """

    batch_sampler = None  # Lightning looks for one.

    def __init__(
        self,
        store: ImageStore,
        rows: np.ndarray,
        labels: np.ndarray,
        batch_size: int,
        device: torch.device,
        augmentation: Augmentation | None = None,
        seed: int = 0,
        workers: int | None = None,
        resident: Tensor | None = None,
    ) -> None:
        self.store, self.dataset, self.labels, self.device = store, rows, labels, device
        self.augmentation, self.seed, self.workers, self.resident = augmentation, seed, workers, resident
        self.rank, self.world = distributed.rank(), distributed.world_size()
        if augmentation and batch_size % self.world:
            raise LeafnetError(
                f"--data.batch_size {batch_size} is the global batch, and does not divide among {self.world} "
                f"processes. Make it a multiple of {self.world}."
            )
        self.batch_size = math.ceil(batch_size / self.world)
        self.epoch = 0

    @property
    def sampler(self) -> "BatchLoader":
        """Lightning announces each epoch to `loader.sampler.set_epoch`."""
        return self

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def __len__(self) -> int:
        return math.ceil(len(self.dataset) / (self.batch_size * self.world))

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor]]:
        # A generator: Lightning makes the first iterator before it has announced the epoch of a resumed run.
        if not len(self.dataset):
            return
        mine = slice(self.rank, None, self.world)
        maps = None
        if self.augmentation:
            random = np.random.default_rng([self.seed, self.epoch])
            self.epoch += 1
            rows = np.resize(random.permutation(self.dataset), len(self) * self.batch_size * self.world)
            maps = self.augmentation.draw(len(rows), random)[mine].to(self.device).split(self.batch_size)
        else:
            rows = np.resize(self.dataset, math.ceil(len(self.dataset) / self.world) * self.world)
        # Everything that an epoch needs from the host goes to the device here, so that no step waits for a copy.
        labels = torch.from_numpy(self.labels[rows[mine]]).to(self.device).split(self.batch_size)
        size, margin = self.store.preprocessing.image_size, self.store.preprocessing.margin
        for step, stored in enumerate(self._stored_batches(torch.from_numpy(rows[mine].copy()))):
            images = stored.permute(0, 3, 1, 2)
            if maps:
                yield warp(images, maps[step], size), labels[step]
            else:
                yield images[:, :, margin : margin + size, margin : margin + size], labels[step]

    def _stored_batches(self, rows: Tensor) -> Iterator[Tensor]:
        if self.resident is not None:
            for batch in rows.to(self.device).split(self.batch_size):
                yield self.resident[batch]
            return
        workers = self.workers if self.store.pixels is None else 1
        batches = (batch.numpy() for batch in rows.split(self.batch_size))
        for pixels in in_parallel(self.store.read, batches, workers, ahead=2):
            stored = torch.from_numpy(pixels)
            if self.device.type == "cuda":
                yield stored.pin_memory().to(self.device, non_blocking=True)
            else:
                yield stored.to(self.device)


def resident_pixels(store: ImageStore, device: torch.device) -> Tensor | None:
    """The whole cache as a tensor on a GPU, where it takes under a fifth of the free memory."""
    if device.type != "cuda" or store.pixels is None or store.pixels.nbytes > torch.cuda.mem_get_info(device)[0] / 5:
        return None
    return torch.tensor(store.pixels, device=device)
