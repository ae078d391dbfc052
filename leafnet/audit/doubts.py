"""What the pixels of a data set give away: near duplicates, doubtful labels, and a telling background."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import adaptive_avg_pool2d, avg_pool2d, normalize

from leafnet.data.splits import make_folds
from leafnet.fewshot.network import view_of
from leafnet.fewshot.whitening import whitening_matrix

SKETCH_SIDE = 56
MIN_CORRELATION = 0.9
CHUNK = 1024


def sketches(images: Tensor) -> Tensor:
    """`[images, 1, 56, 56]` grey thumbnails of uint8 images."""
    return adaptive_avg_pool2d(images.float().mean(dim=1, keepdim=True), SKETCH_SIDE)


def near_duplicates(sketch: Tensor) -> list[tuple[int, int]]:
    """Pairs that are one picture, though resized, recompressed, brightened, mirrored or turned by quarters.

    Coarse outlines nominate each image's nearest few. Two leaves of one species often share an outline, so a pair
    counts only if its fine detail lines up too.
    """

    def unit(maps: Tensor) -> Tensor:
        flat = maps.flatten(1)
        return normalize(flat - flat.mean(dim=1, keepdim=True))

    coarse = adaptive_avg_pool2d(sketch, 14)
    detail = sketch - avg_pool2d(sketch, 3, stride=1, padding=1, count_include_pad=False)
    outlines, pairs = unit(coarse), set()
    for view in range(8):
        for rows in torch.arange(len(sketch)).split(CHUNK):
            likeness, nearest = (unit(view_of(coarse[rows], view)) @ outlines.T).topk(min(4, len(sketch)))
            near = (likeness > 0.95) & (nearest != rows[:, None])
            firsts, seconds = rows[:, None].expand_as(nearest)[near], nearest[near]
            same = (unit(view_of(detail[firsts], view)) * unit(detail[seconds])).sum(dim=1) > MIN_CORRELATION
            pairs |= {
                (min(a, b), max(a, b)) for a, b in zip(firsts[same].tolist(), seconds[same].tolist(), strict=True)
            }
    return sorted(pairs)


def border_colours(images: Tensor) -> Tensor:
    """`[images, 12]`: the median colour of each edge's outermost pixels."""
    edges = images[:, :, :3], images[:, :, -3:], images[..., :3], images[..., -3:]
    return torch.cat([edge.flatten(2).float().median(dim=2).values for edge in edges], dim=1)


def background_accuracy(
    colours: Tensor, labels: np.ndarray, groups: Sequence[str], hashes: Sequence[str]
) -> tuple[float, float]:
    """How often the image with the nearest border colours, in another fold, has the same class; and chance's rate."""
    folds, classes = torch.from_numpy(make_folds(labels, groups, hashes, 3, 0)[0]), torch.from_numpy(labels)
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


def label_doubts(blocks: Sequence[Tensor], labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """How much nearer each image is to another class's images than to its own; and the nearest of those others.

    Images are compared with images, not with prototypes: with three a class, one wrong label would spoil its own
    prototype. The blocks are whitened without the labels, for the same reason.
    """
    classes, parts = torch.from_numpy(labels), []
    for block in blocks:
        spread = block.std(dim=0)
        standard = (block - block.mean(dim=0)) / (spread + 1e-3 * spread.mean() + 1e-8)
        unit = normalize(standard @ whitening_matrix(standard.T @ standard / len(standard), 3))
        agreement = sum(float((classes[near.argmax(dim=1)] == classes[rows]).sum()) for rows, near in _cosines(unit))
        parts.append(unit * ((agreement + 1) / len(labels)) ** 2)
    doubts, nearest = [], []
    # In a large class two or three wrong labels could vouch for each other, so more neighbours are counted.
    sizes = classes.bincount()[classes]
    neighbours = ((sizes - 1) // 4).clamp(1, 5)
    for rows, cosines in _cosines(normalize(torch.cat(parts, dim=1))):
        same_class, most = classes[rows, None] == classes, min(5, len(labels))
        own, other = (cosines.masked_fill(hidden, -2).topk(most) for hidden in (~same_class, same_class))
        weights = (torch.arange(most) < neighbours[rows, None]) / neighbours[rows, None]
        margin = ((other.values - own.values) * weights).sum(dim=1)
        doubts.append(torch.where(sizes[rows] > 1, margin, 0))  # A class of one has nothing to be compared with.
        nearest.append(other.indices[:, 0])
    return torch.cat(doubts).numpy(), torch.cat(nearest).numpy()
