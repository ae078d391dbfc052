"""Splits and folds that never part a group, nor two copies of one picture."""

from collections import Counter, defaultdict
from collections.abc import Sequence

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from leafnet.data.index import Index


def units(*keys: Sequence[str]) -> np.ndarray:
    """Number the sets of images that stay together: those linked by any chain of equal, non-empty keys.

    >>> units(["plant1", "plant1", "", ""], ["a", "b", "b", "c"]).tolist()
    [0, 0, 0, 1]
    """
    count = len(keys[0])
    links = []
    for column in keys:
        first: dict[str, int] = {}
        links.append([first.setdefault(key, row) if key else row for row, key in enumerate(column)])
    rows = np.tile(np.arange(count), len(keys))
    graph = coo_array((np.ones(len(rows)), (rows, np.concatenate(links))), shape=(count, count))
    return connected_components(graph, directed=False)[1]


def split_units(index: Index, pictures: Sequence[str]) -> np.ndarray:
    """Number what stays on one side of a split: a plant with any copies of its photos, and a sitting.

    Where the same plants were photographed in every sitting, that would leave nothing to hold out. Sittings then go
    before plants.
    """
    both = units(index.groups, index.sittings, pictures)
    if any(index.sittings) and np.median(units_per_class(index.labels, both)[index.labels]) < 2:
        return units(index.sittings, pictures)
    return both


def _shuffled_units(labels: np.ndarray, unit_of: np.ndarray, seed: int) -> list[tuple[list[int], Counter[int]]]:
    """Each unit's rows, with how many of them each class has."""
    members = defaultdict(list)
    for row, unit in enumerate(unit_of.tolist()):
        members[unit].append(row)
    ordered, classes = list(members.values()), labels.tolist()
    shuffled = (ordered[place] for place in np.random.default_rng(seed).permutation(len(ordered)))
    return [(rows, Counter(classes[row] for row in rows)) for rows in shuffled]


def hold_out(labels: np.ndarray, unit_of: np.ndarray, wanted: np.ndarray, seed: int) -> np.ndarray:
    """Mark about `wanted[c]` images of each class c, in whole units. Every class keeps at least one image."""
    held = np.zeros(len(labels), dtype=bool)
    sizes, quota = np.bincount(labels).tolist(), wanted.tolist()
    taken = [0] * len(sizes)
    for rows, counts in _shuffled_units(labels, unit_of, seed):
        if any(taken[label] + count >= sizes[label] for label, count in counts.items()):
            continue
        # A unit is taken if that brings its classes nearer their quotas, or gives them all their first images.
        gain = sum(abs(quota[c] - taken[c]) - abs(quota[c] - taken[c] - count) for c, count in counts.items())
        if gain > 0 or all(quota[label] and not taken[label] for label in counts):
            held[rows] = True
            for label, count in counts.items():
                taken[label] += count
    return held


def share_of(labels: np.ndarray, share: float) -> np.ndarray:
    """A share of each class, rounded, and at least one image."""
    return np.maximum(np.rint(np.bincount(labels) * share), share > 0).astype(int)


def make_splits(
    index: Index, pictures: Sequence[str], test_quota: np.ndarray, val_share: float, seed: int
) -> np.ndarray:
    """Each image's split. One that the data gives stands; validation images come only from the training ones."""
    splits = index.splits.copy()
    if index.is_split and (not val_share or "val" in splits):
        return splits
    unit_of = split_units(index, pictures)
    if not index.is_split:
        splits[:] = np.where(hold_out(index.labels, unit_of, test_quota, seed), "test", "train")
    train = np.flatnonzero(splits == "train")
    if val_share and len(train):
        labels = index.labels[train]
        splits[train[hold_out(labels, unit_of[train], share_of(labels, val_share), seed)]] = "val"
    return splits


def make_folds(labels: np.ndarray, levels: Sequence[np.ndarray] = (), seed: int = 0, most: int = 5) -> np.ndarray:
    """Deal rows into stratified folds, and return each one's fold.

    `levels` are ever finer ways to number the rows that should stay together, such as by plant and by photo. Each class
    is dealt by the first of which it has two, or else by the last. With none, the rows are dealt one by one.

    >>> folds = make_folds(np.array([0, 0, 0, 1, 1]), [np.array([0, 0, 1, 2, 2]), np.arange(5)])
    >>> bool(folds[0] == folds[1] != folds[2] and folds[3] != folds[4])
    True
    """
    levels = levels or [np.arange(len(labels))]
    # Five folds waste less of the data, but three are enough for three images a class, and for very many.
    count = most if np.median(np.unique(labels, return_counts=True)[1]) >= 5 and len(labels) <= 20_000 else 3
    keys, is_placed = [], np.zeros(len(labels), bool)
    for level in levels[:-1]:
        is_dealt_here = ~is_placed & (units_per_class(labels, level)[labels] > 1)
        keys.append(np.where(is_dealt_here, level.astype(str), "").tolist())
        is_placed |= is_dealt_here
    folds = np.zeros(len(labels), dtype=int)
    filled, totals = np.zeros((labels.max() + 1, count), dtype=int), np.zeros(count)
    for rows, counts in _shuffled_units(labels, units(*keys, levels[-1].astype(str).tolist()), seed):
        # The fold with the fewest images of these classes; between equals, the smallest.
        fold = np.argmin(sum(filled[label] for label in counts) + totals / (len(labels) + 1))
        folds[rows] = fold
        totals[fold] += len(rows)
        for label, size in counts.items():
            filled[label, fold] += size
    return folds


def units_per_class(labels: np.ndarray, unit_of: np.ndarray) -> np.ndarray:
    """`[classes]`: how many units, such as plants, each class has rows in."""
    return np.bincount(np.unique(np.stack([labels, unit_of]), axis=1)[0])
