"""A data set's features, as one array with a row for each leaf."""

import tempfile
from collections.abc import Iterator

import numpy as np
import torch

from leafnet.data.loader import LeafDataset, Squares, evaluation_loader
from leafnet.data.selection import Shard, squares_of
from leafnet.distributed import is_distributed, sum_across_processes
from leafnet.fewshot.cache import FeatureCache
from leafnet.fewshot.extraction import Extractor
from leafnet.fewshot.network import PrototypeNetwork
from leafnet.files import cache_folder, unmap_pages
from leafnet.nn.augment import relight
from leafnet.progress import progress

BATCH_SIZE = 64
MOST_RELIT = 128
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
    """Some leaves, and `[leaves, width]` changes in their features under another light, scaled to stand for all."""
    hashes = [dataset.hashes[photo] for photo in dataset.photos]
    # Chosen and lit by their contents, so that the order of the images and the number of processes do not matter.
    chosen = np.sort(np.argsort(hashes, kind="stable")[:MOST_RELIT])
    changes, extract = np.zeros((len(chosen), network.width), np.float32), _extractor(network, dataset)
    for squares, rows in _own_squares(dataset):
        if len(own := np.flatnonzero(np.isin(rows, chosen))):
            lit = relight(squares.images[own], [int(hashes[row], 16) for row in rows[own]])
            relit = extract(lit, squares.traits[own], views=1)[:, 0].cpu().numpy()
            changes[chosen.searchsorted(rows[own])] = relit - features[rows[own], 0]
    sum_across_processes(torch.from_numpy(changes))
    return chosen, changes * (weight * len(hashes) / len(chosen)) ** 0.5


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
