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
    unit_of = units(index.groups, pictures)
    if not index.is_split:
        splits[:] = np.where(hold_out(index.labels, unit_of, test_quota, seed), "test", "train")
    train = np.flatnonzero(splits == "train")
    if val_share and len(train):
        labels = index.labels[train]
        splits[train[hold_out(labels, unit_of[train], share_of(labels, val_share), seed)]] = "val"
    return splits


def make_folds(
    labels: np.ndarray, groups: Sequence[str], pictures: Sequence[str], count: int, seed: int
) -> tuple[np.ndarray, int]:
    """Deal images into stratified folds. Returns each one's fold, and how many classes had to have a group parted.

    A class whose images are all of one group cannot be tested on another. Its images are dealt one by one instead,
    which makes its score optimistic.
    """
    whole = units(groups, pictures)
    units_of_class = Counter(label for label, _ in set(zip(labels.tolist(), whole.tolist(), strict=True)))
    unit_of = units([group if units_of_class[c] > 1 else "" for c, group in zip(labels, groups, strict=True)], pictures)
    folds = np.zeros(len(labels), dtype=int)
    filled, totals = np.zeros((labels.max() + 1, count), dtype=int), np.zeros(count)
    for rows, counts in _shuffled_units(labels, unit_of, seed):
        # The fold with the fewest images of these classes; between equals, the smallest.
        fold = np.argmin(sum(filled[label] for label in counts) + totals / (len(labels) + 1))
        folds[rows] = fold
        totals[fold] += len(rows)
        for label, size in counts.items():
            filled[label, fold] += size
    spread = (filled > 0).sum(axis=1) > 1
    return folds, sum(1 for label, found in units_of_class.items() if found == 1 and spread[label])
