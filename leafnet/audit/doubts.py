"""What the pixels of a data set give away: doubtful labels, and a telling background."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from scipy.stats import median_abs_deviation
from torch import Tensor
from torch.nn.functional import normalize

from leafnet.data.splits import make_folds, units
from leafnet.nn.whitening import whitening_matrix

CHUNK = 256
MOST_NEIGHBOURS = 5
# In robust standard deviations above the median margin. Right labels are seldom further out.
LEAST_LIMIT, GREATEST_LIMIT = 1.25, 2.75
SWAPS_TO_FIND = 0.95


def border_colours(images: Tensor) -> Tensor:
    """`[images, 12]`: the median colour of each edge's outermost pixels."""
    edges = images[:, :, :3], images[:, :, -3:], images[..., :3], images[..., -3:]
    return torch.cat([edge.flatten(2).float().median(dim=2).values for edge in edges], dim=1)


def background_accuracy(
    colours: Tensor, labels: np.ndarray, groups: Sequence[str], pictures: Sequence[str]
) -> tuple[float, float]:
    """How often the image with the nearest border colours, in another fold, has the same class; and chance's rate."""
    folds = torch.from_numpy(make_folds(labels, [units(groups, pictures), units(pictures)], most=3))
    classes = torch.from_numpy(labels)
    # Whitened, so that a slight tint counts for as much as a large change of brightness.
    centred = colours - colours.mean(dim=0)
    covariance = centred.T @ centred / len(centred)
    whitened = centred @ whitening_matrix(covariance, 0.05 * float(covariance.diagonal().mean()) + 1)
    right = chance = 0.0
    for rows in torch.arange(len(labels)).split(CHUNK):
        elsewhere, same_class = folds[rows, None] != folds, classes[rows, None] == classes
        distances = torch.cdist(whitened[rows], whitened).masked_fill(~elsewhere, torch.inf)
        # Equal borders share the vote, so that plain white paper scores as chance does.
        nearest = elsewhere & (distances <= distances.amin(dim=1, keepdim=True) + 1e-2)
        right += float(((nearest & same_class).sum(dim=1) / nearest.sum(dim=1).clamp(min=1)).sum())
        chance += float(((elsewhere & same_class).sum(dim=1) / elsewhere.sum(dim=1).clamp(min=1)).sum())
    return right / len(labels), chance / len(labels)


def _cosines(features: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Some rows at a time, with their cosines to every image but themselves."""
    for rows in torch.arange(len(features)).split(CHUNK):
        yield rows, (features[rows] @ features.T).scatter(1, rows[:, None], -2)


class LabelDoubts(NamedTuple):
    """What `label_doubts` found.

    Attributes:
        doubt: For each image. Above 0 its label is worth a look.
        nearest: For each image, the nearest one of another class.
        sensitivity: The share of the images that would be doubted under a wrong label drawn at random.
    """

    doubt: np.ndarray
    nearest: np.ndarray
    sensitivity: float


def label_doubts(blocks: Sequence[Tensor], labels: np.ndarray) -> LabelDoubts:
    """Doubt the images that are much nearer to another class's images than to their own, for this data set.

    Images are compared with images, not with prototypes: with three a class, one wrong label would spoil its own
    prototype. The blocks are whitened without the labels, for the same reason.
    """
    classes = torch.from_numpy(labels)
    features = torch.empty(len(labels), sum(block.shape[1] for block in blocks))
    for stored, part in zip(blocks, features.split([block.shape[1] for block in blocks], dim=1), strict=True):
        block = stored.float()
        spread = block.std(dim=0)
        standard = (block - block.mean(dim=0)) / (spread + 1e-3 * spread.mean() + 1e-8)
        unit = normalize(standard @ whitening_matrix(standard.T @ standard / len(standard), 3))
        agreement = sum(float((classes[near.argmax(dim=1)] == classes[rows]).sum()) for rows, near in _cosines(unit))
        torch.mul(unit, ((agreement + 1) / len(labels)) ** 2, out=part)
    normalize(features, out=features)

    present, positions = np.unique(labels, return_inverse=True)
    shifts = np.random.default_rng(0).integers(1, len(present), len(labels))
    wrong_classes = torch.from_numpy(present[(positions + shifts) % len(present)])
    margins, wrong_margins, nearest = np.zeros(len(labels)), np.zeros(len(labels)), np.zeros(len(labels), dtype=int)
    for rows, cosines in _cosines(features):
        margins[rows.numpy()], nearest[rows.numpy()] = _margins(cosines, classes[rows], classes)
        wrong_margins[rows.numpy()] = _margins(cosines, wrong_classes[rows], classes)[0]

    is_judged = np.bincount(labels)[labels] > 1  # A class of one has nothing to be compared with.
    if not is_judged.any():
        return LabelDoubts(np.zeros(len(labels)), nearest, 0.0)
    # The limit that finds nearly every wrong label is used if right ones seldom reach it. Otherwise the classes are
    # close, and only the most extreme margins say anything.
    median, deviation = np.median(margins[is_judged]), median_abs_deviation(margins[is_judged], scale="normal")
    limit = min(np.quantile(wrong_margins, 1 - SWAPS_TO_FIND), median + GREATEST_LIMIT * deviation)
    if limit < median + LEAST_LIMIT * deviation:
        limit = median + GREATEST_LIMIT * deviation
    limit = max(limit, 0)
    return LabelDoubts(np.where(is_judged, margins - limit, 0), nearest, float(np.mean(wrong_margins > limit)))


def _margins(cosines: Tensor, claimed: Tensor, classes: Tensor) -> tuple[np.ndarray, np.ndarray]:
    """How much nearer each row is to other classes' images than to its `claimed` class's; and the nearest other."""
    is_claimed, most = claimed[:, None] == classes, min(MOST_NEIGHBOURS, len(classes))
    own, other = (cosines.masked_fill(hidden, -2).topk(most) for hidden in (~is_claimed, is_claimed))
    # In a large class two or three wrong labels could vouch for each other, so more neighbours are counted.
    neighbours = ((is_claimed.sum(dim=1, keepdim=True) - 1) // 4).clamp(1, most)
    weights = (torch.arange(most) < neighbours) / neighbours
    return ((other.values - own.values) * weights).sum(dim=1).numpy(), other.indices[:, 0].numpy()
