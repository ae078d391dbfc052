"""A data set's features, as one array with a row for each leaf."""

import tempfile
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import interpolate

from leafnet.data.loader import LeafDataset, Squares, evaluation_loader
from leafnet.data.selection import Shard, squares_of
from leafnet.distributed import is_distributed, sum_across_processes
from leafnet.fewshot.cache import FeatureCache
from leafnet.fewshot.extraction import Extractor
from leafnet.fewshot.network import PrototypeNetwork
from leafnet.fewshot.pooling import coverage_of
from leafnet.files import cache_folder, unmap_pages
from leafnet.leaves.square import GROUND
from leafnet.leaves.traits import IN_PLACE, IS_LEAF, WHOLE
from leafnet.nn.augment import relight
from leafnet.progress import progress

BATCH_SIZE = 64
MOST_RELIT = 32
LUMA = (0.299, 0.587, 0.114)
MOST_BYTES_IN_MEMORY = 500_000_000


def extract_features(network: PrototypeNetwork, dataset: LeafDataset, views: int) -> np.ndarray:
    """`[leaves, views, width]` float32. A large array lies in a temporary file. Every process gets all of it."""
    shape = (len(dataset.photos), views, network.width)
    if 4 * np.prod(shape) <= MOST_BYTES_IN_MEMORY:
        features = np.zeros(shape, np.float32)
    else:
        with tempfile.TemporaryFile(dir=cache_folder()) as file:
            features = np.memmap(file, np.float32, "w+", shape=shape)
    extract = _extractor(network, dataset)
    for squares, rows in _own_squares(dataset):
        features[rows] = extract(squares.images, squares.traits, views).cpu().numpy()
        unmap_pages(features)
    if is_distributed():
        for part in torch.from_numpy(features).split(1024):
            sum_across_processes(part)
            unmap_pages(features)
    return features


def relighting_noise(
    network: PrototypeNetwork, dataset: LeafDataset, features: np.ndarray, weight: float
) -> tuple[np.ndarray, np.ndarray]:
    """Some leaves, and `[leaves, width]` changes in their features in another photo, scaled to stand for all."""
    hashes = [dataset.hashes[photo] for photo in dataset.photos]
    # Chosen and lit by their contents, so that the order of the images and the number of processes do not matter.
    chosen = np.sort(np.argsort(hashes, kind="stable")[:MOST_RELIT])
    changes, extract = np.zeros((len(chosen), network.width), np.float32), _extractor(network, dataset)
    for squares, rows in _own_squares(dataset):
        if own := np.flatnonzero(np.isin(rows, chosen)).tolist():
            images, traits = squares.images[own], network.traits_or_zeros(squares.images, squares.traits)[own]
            retaken = retake(images, traits, [int(hashes[row], 16) for row in rows[own]])
            relit = extract(retaken, traits, views=1)[:, 0].cpu().numpy()
            changes[chosen.searchsorted(rows[own])] = relit - features[rows[own], 0]
    sum_across_processes(torch.from_numpy(changes))
    return chosen, changes * (weight * len(hashes) / len(chosen)) ** 0.5


def retake(images: Tensor, traits: Tensor, seeds: Sequence[int]) -> Tensor:
    """uint8 `[batch, 3, size, size]` squares, changed in ways that say nothing of the plant.

    A whole photo is relit. A leaf that was cut out loses its colour, and one on the plant its surroundings.
    """
    kinds = traits[:, IS_LEAF, None, None]
    grey = (images * images.new_tensor(LUMA, dtype=torch.float32)[:, None, None]).sum(dim=1, keepdim=True)
    alone = GROUND + interpolate(coverage_of(traits), images.shape[2:], mode="bilinear") * (images.float() - GROUND)
    leaves = torch.where(kinds == IN_PLACE, alone, grey).round().byte()
    return torch.where(kinds == WHOLE, relight(images, seeds), leaves) if (kinds == WHOLE).any() else leaves


def _extractor(network: PrototypeNetwork, dataset: LeafDataset) -> Extractor:
    return Extractor(network, FeatureCache(dataset.store.feature_bytes), for_fitting=True)


def _own_squares(dataset: LeafDataset) -> Iterator[tuple[Squares, np.ndarray]]:
    """This process's share of the squares, a batch at a time, with their rows among all the data set's."""
    loader = evaluation_loader(dataset, BATCH_SIZE)
    shard = Shard(loader)
    for batch in progress(loader, "Extracting features", unit="batch"):
        rows, photos = shard.take(batch)
        if len(rows):
            ranges = zip(dataset.photos.searchsorted(photos), dataset.photos.searchsorted(photos + 1), strict=True)
            yield squares_of(batch, rows), np.concatenate([np.arange(*ends) for ends in ranges])
