"""Batches from an image store to the device: shuffled, shared among processes and augmented."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, DistributedSampler

from leafnet.data.copies import Fingerprints
from leafnet.data.index import Index
from leafnet.data.store import ImageStore
from leafnet.distributed import process_rank, world_size
from leafnet.errors import LeafnetError
from leafnet.images import in_parallel
from leafnet.nn.augment import Augmentation, transform_each


class Squares(NamedTuple):
    """Every leaf of a batch's photos, in order: `counts` says how many of the `images` and `traits` each photo has."""

    images: Tensor
    traits: Tensor
    counts: np.ndarray


@dataclass
class Batch:
    """`[batch, 3, size, size]` images, their labels, and their indices in the loader's `dataset`.

    It unpacks as `images, labels = batch`. Where a photo holds several leaves, `images` has one of them: a random one
    in training, and otherwise the first, with all of them in `squares`.
    """

    images: Tensor
    labels: Tensor
    indices: np.ndarray
    squares: Squares | None = None

    def __getitem__(self, item: Any) -> Any:
        return (self.images, self.labels)[item]

    def __iter__(self) -> Iterator[Tensor]:
        return iter((self.images, self.labels))

    def to(self, device: torch.device, **options: Any) -> Batch:
        return replace(self, images=self.images.to(device, **options), labels=self.labels.to(device, **options))


class LeafDataset(Dataset[tuple[Tensor, int]]):
    """Some rows of an index. An item is a uint8 centre crop, `[3, image_size, image_size]`, and its label.

    Args:
        device: Where a `LeafLoader` puts its batches.
        workers: Threads that decode images which are not cached.
        resident: The store's pixels, if they are held on the device.
    """

    def __init__(
        self,
        index: Index,
        store: ImageStore,
        rows: np.ndarray,
        device: torch.device,
        workers: int | None = None,
        resident: Tensor | None = None,
    ) -> None:
        self.index, self.hashes = index.subset(rows.tolist()), [store.hashes[row] for row in rows]
        self.taxonomy, self.preprocessing = index.taxonomy, store.preprocessing
        self.store, self.rows, self.device, self.workers, self.resident = store, rows, device, workers, resident

    @cached_property
    def photos(self) -> np.ndarray:
        """For each of the squares, its photo's index."""
        return np.repeat(np.arange(len(self)), self.store.counts[self.rows])

    @property
    def traits(self) -> np.ndarray:
        """`[squares, trait_count]`."""
        return self.store.traits[self.store.squares_of(self.rows)]

    @property
    def pictures(self) -> list[str]:
        return [self.store.pictures[row] for row in self.rows]

    @property
    def fingerprints(self) -> Fingerprints:
        return self.store.fingerprints(self.rows)

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        return torch.from_numpy(self.first_square(index)).permute(2, 0, 1), int(self.index.labels[index])

    def first_square(self, index: int) -> np.ndarray:
        """`[image_size, image_size, 3]` uint8."""
        return self.preprocessing.centre(self.store.read([self.store.starts[self.rows[index]]])[0])

    def stored_batches(self, squares: np.ndarray, sizes: Sequence[int]) -> Iterator[Tensor]:
        """`[size, stored_size, stored_size, 3]` uint8 on the device, for each of `sizes`."""
        rows = torch.from_numpy(squares)
        if self.resident is not None:
            for batch in rows.to(self.device).split(sizes):
                yield self.resident[batch]
            return
        workers = self.workers if self.store.pixels is None else 1
        for pixels in in_parallel(self.store.read, (batch.numpy() for batch in rows.split(sizes)), workers, ahead=2):
            stored = torch.from_numpy(pixels)
            if self.device.type == "cuda":
                yield stored.pin_memory().to(self.device, non_blocking=True)
            else:
                yield stored.to(self.device)


class TrainingSampler(DistributedSampler[int]):
    """An order and a transform for each image that depend on the seed and the epoch alone.

    Any number of processes therefore see the same joined batches. The last batch is filled from the start of the
    epoch: every step has one shape, and BatchNorm never meets a batch of one.

    With a `class_balance` b, images are drawn with replacement, each in proportion to `(its class's size) ** -b`.
    """

    def __init__(
        self,
        dataset: LeafDataset,
        batch_size: int,
        augmentation: Augmentation,
        seed: int,
        class_balance: float = 0.0,
        user_transforms: Sequence[Callable[[Tensor], Tensor]] = (),
    ) -> None:
        super().__init__(dataset, world_size(), process_rank(), seed=seed)
        self.count, self.augmentation = len(dataset), augmentation
        self.user_transforms = user_transforms
        labels = dataset.index.labels
        self.weights = np.bincount(labels)[labels] ** -float(class_balance) if class_balance else None
        self.total_size = math.ceil(self.count / batch_size) * batch_size
        self.num_samples = self.total_size // self.num_replicas

    def __iter__(self) -> Iterator[int]:
        """Also draws this epoch's transforms and leaves. Without `set_epoch`, each call is the next epoch."""
        random = np.random.default_rng([self.seed, self.epoch])
        self.epoch += 1
        own_share = slice(self.rank, None, self.num_replicas)
        if self.weights is None:
            order = np.resize(random.permutation(self.count), self.total_size)
        else:
            order = random.choice(self.count, self.total_size, p=self.weights / self.weights.sum())
        self.transforms = self.augmentation.draw(self.total_size, random)[own_share]
        self.leaf_draws = random.random(self.total_size)[own_share]  # Which of a sheet's leaves is seen.
        self.colors = self.augmentation.draw_colors(self.total_size, random)[own_share]
        return iter(order[own_share].tolist())


class LeafLoader(DataLoader[Any]):
    """A DataLoader of a `LeafDataset` that makes each `Batch` whole, on the device.

    With a `TrainingSampler` the images are augmented floats from 0 to 1. With any other they are uint8 centre crops.
    """

    dataset: LeafDataset

    def __iter__(self) -> Iterator[Batch]:  # type: ignore[override]
        # A generator: Lightning makes the first iterator before it has announced the epoch of a resumed run.
        dataset, batches = self.dataset, [np.array(batch) for batch in self.batch_sampler or ()]
        if not batches:
            return
        indices, sizes = np.concatenate(batches), [len(batch) for batch in batches]
        # Everything that an epoch needs from the host goes to the device here, so that no step waits for a copy.
        labels = torch.from_numpy(dataset.index.labels[indices]).to(dataset.device).split(sizes)
        store, rows = dataset.store, dataset.rows[indices]
        size, margin = dataset.preprocessing.image_size, dataset.preprocessing.margin
        if isinstance(self.sampler, TrainingSampler):
            transforms = self.sampler.transforms.to(dataset.device).split(sizes)
            colors = self.sampler.colors.to(dataset.device).split(sizes)
            squares = store.starts[rows] + (self.sampler.leaf_draws * store.counts[rows]).astype(np.int64)
            for step, stored in enumerate(dataset.stored_batches(squares, sizes)):
                images = self.sampler.augmentation.apply(
                    stored.permute(0, 3, 1, 2), transforms[step], colors[step], size
                )
                if self.sampler.user_transforms:
                    images = transform_each(images, self.sampler.user_transforms)
                yield Batch(images, labels[step], batches[step])
            return
        squares, counts = store.squares_of(rows), [store.counts[dataset.rows[batch]] for batch in batches]
        sizes = [int(each.sum()) for each in counts]
        traits = torch.from_numpy(store.traits[squares]).to(dataset.device).split(sizes)
        for step, stored in enumerate(dataset.stored_batches(squares, sizes)):
            images = stored.permute(0, 3, 1, 2)[:, :, margin : margin + size, margin : margin + size]
            firsts = images if len(images) == len(counts[step]) else images[np.cumsum(counts[step]) - counts[step]]
            yield Batch(firsts, labels[step], batches[step], Squares(images, traits[step], counts[step]))


def training_loader(
    dataset: LeafDataset, batch_size: int, augmentation: Augmentation, seed: int, **sampling: Any
) -> LeafLoader:
    """`batch_size` is that of the batch joined over all processes. `sampling` goes to the `TrainingSampler`."""
    if batch_size % world_size():
        raise LeafnetError(
            f"--data.batch_size {batch_size} is the global batch, and does not divide among {world_size()} "
            f"processes. Make it a multiple of {world_size()}."
        )
    sampler = TrainingSampler(dataset, batch_size, augmentation, seed, **sampling)
    return LeafLoader(dataset, batch_size=batch_size // world_size(), sampler=sampler)


def evaluation_loader(dataset: LeafDataset, batch_size: int) -> LeafLoader:
    """This process's share of the images, in order. The shares are padded to one length with repeats."""
    sampler: DistributedSampler[int] = DistributedSampler(dataset, world_size(), process_rank(), shuffle=False)
    return LeafLoader(dataset, batch_size=math.ceil(batch_size / world_size()), sampler=sampler)


def resident_pixels(store: ImageStore, device: torch.device) -> Tensor | None:
    """The whole cache as a tensor on a GPU, where it takes under a fifth of the free memory."""
    if device.type != "cuda" or store.pixels is None or store.pixels.nbytes > torch.cuda.mem_get_info(device)[0] / 5:
        return None
    return torch.tensor(store.pixels, device=device)
