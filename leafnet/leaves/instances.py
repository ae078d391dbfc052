"""One look at a part of a picture: from the network's maps to the separate things that may be leaves."""

import math
from dataclasses import dataclass
from functools import cached_property

import cv2
import numpy as np

from leafnet.images import Box, MultiscaleImage
from leafnet.leaves.colours import frequency_odds, logit, sigmoid, sure_weights
from leafnet.leaves.network import Maps, segment

POSSIBLE, LIKELY, CLEAR = 0.25, 0.5, 0.8  # Probabilities of being a leaf.
# A leaf's seed runs through its tissue and across the gaps that its envelope spans, and stops at a contact. Less of
# a contact is needed to keep a gap open than to cut through tissue.
TISSUE, ENVELOPE, CONTACT, CONTACT_IN_GAP = 0.15, 0.3, 0.7, 0.3
LEAST_SEED_SHARE = 0.05  # A seed that is smaller, beside the largest that it touches, is a part of a leaf.
PATCH_MARGIN = 6  # In the network's pixels, for the colour of the ground.


@dataclass(frozen=True, eq=False)
class Detection:
    """One thing that may be a leaf, on a patch of the network's maps.

    Attributes:
        patch: Where the maps lie in the picture, and `box` where the thing itself does.
        tissue: `[h, w]` probabilities, also of any neighbour.
        region: `[h, w]` bool, the pixels that may belong to it.
        score: The probability that it is a leaf.
        is_partial: Whether it runs out of the part of the picture that the network was shown.
    """

    patch: Box
    box: Box
    tissue: np.ndarray
    region: np.ndarray
    score: float
    is_partial: bool

    @cached_property
    def step(self) -> np.ndarray:
        """The width and height of one pixel of the maps, in the picture's pixels."""
        return np.subtract(self.patch[2:], self.patch[:2]) / self.region.shape[::-1]

    @cached_property
    def area(self) -> float:
        return float(self.tissue[self.region].sum() * self.step.prod())

    def share_in(self, other: Detection) -> float:
        """The share of its region that lies in the other's."""
        if not overlap(self.box, other.box):
            return 0
        points = (np.argwhere(self.region)[:, ::-1] + 0.5) * self.step + self.patch[:2]
        cells = np.floor((points - other.patch[:2]) / other.step).astype(int)
        x, y = cells[((cells >= 0) & (cells < other.region.shape[::-1])).all(axis=1)].T
        return float(other.region[y, x].sum() / len(points))


def overlap(one: Box, other: Box) -> bool:
    return one[0] < other[2] and other[0] < one[2] and one[1] < other[3] and other[1] < one[3]


def look(picture: MultiscaleImage, window: Box, side: float, bias: float = 0) -> tuple[Maps, list[Detection]]:
    """The network's maps of a part of the picture, and what is in them, largest first.

    `bias` is added to the log odds of leaf.
    """
    scale = side / math.sqrt((window[2] - window[0]) * (window[3] - window[1]))
    pixels, covered = picture.region(min(scale, 1), window)
    maps = _with_colours(segment(pixels, side), bias)
    labels = _instances(maps)
    height, width = labels.shape
    origin, step = np.array(covered[:2]), np.subtract(covered[2:], covered[:2]) / (width, height)
    is_open = np.array([covered[0] > 0, covered[1] > 0, covered[2] < picture.size[0], covered[3] < picture.size[1]])

    def in_picture(edges: np.ndarray) -> Box:
        left, top, right, bottom = (edges.reshape(2, 2) * step + origin).ravel().tolist()
        return left, top, right, bottom

    found = []
    for label, edges in _boxes(labels).items():
        outer = np.clip(edges + PATCH_MARGIN * np.array([-1, -1, 1, 1]), 0, (width, height) * 2)
        patch = np.s_[outer[1] : outer[3], outer[0] : outer[2]]
        region = labels[patch] == label
        inside = maps.envelopes[patch][region]
        score = float(np.average(inside, weights=inside**2 + 1e-6))
        is_partial = bool((is_open & (edges == (0, 0, width, height))).any())
        found.append(Detection(in_picture(outer), in_picture(edges), maps.tissue[patch], region, score, is_partial))
    return maps, sorted(found, key=lambda each: -each.area)


def _with_colours(maps: Maps, bias: float) -> Maps:
    """The network may spread a leaf over the bare ground beside it, or miss the end of a lobe. Colour shows both."""
    tissue, envelopes = logit(maps.tissue) + bias, logit(maps.envelopes) + bias
    odds = frequency_odds(maps.pixels, maps.pixels, *sure_weights(sigmoid(tissue)))
    against = np.minimum(cv2.dilate(odds, np.ones((3, 3))), 0)  # Only where every pixel nearby is like the ground.
    tissue, envelopes = tissue + against, envelopes + against
    # Colour adds to a leaf only where the two are joined, since many other things have a leaf's colour.
    raised = tissue + np.maximum(odds, 0) * (maps.plain > LIKELY)
    count, pieces = cv2.connectedComponents((raised > 0).view(np.uint8))
    is_joined = np.bincount(pieces[tissue > math.log(CLEAR / (1 - CLEAR))], minlength=count) > 0
    is_joined[0] = False
    return maps._replace(tissue=sigmoid(np.where(is_joined[pieces], raised, tissue)), envelopes=sigmoid(envelopes))


def _boxes(labels: np.ndarray) -> dict[int, np.ndarray]:
    """The left, top, right and bottom of each label but 0."""
    y, x = np.nonzero(labels)
    order = np.argsort(labels[y, x], kind="stable")
    present, starts = np.unique(labels[y, x][order], return_index=True)
    if not len(present):
        return {}
    points = np.column_stack([x, y])[order]
    boxes = np.hstack([np.minimum.reduceat(points, starts), np.maximum.reduceat(points, starts) + 1])
    return dict(zip(present.tolist(), boxes, strict=True))


def _instances(maps: Maps) -> np.ndarray:
    """`[h, w]` labels from 1. Each connected patch that may be leaf is shared among its seeds, by distance."""
    possible = (np.maximum(maps.tissue, maps.envelopes) > POSSIBLE).view(np.uint8)
    is_seed = (maps.tissue > TISSUE) & (maps.contacts < CONTACT)
    is_seed |= (maps.envelopes > ENVELOPE) & (maps.contacts < CONTACT_IN_GAP)
    count, labels, boxes, _ = cv2.connectedComponentsWithStats(possible)
    for label, (left, top, across, down, _) in enumerate(boxes[1:], 1):
        window = np.s_[top : top + down, left : left + across]
        inside = labels[window] == label
        _, seeds, sizes, _ = cv2.connectedComponentsWithStats((inside & is_seed[window]).view(np.uint8))
        areas = sizes[:, cv2.CC_STAT_AREA]
        areas[0] = 0
        is_leaf = areas > LEAST_SEED_SHARE * areas.max()
        if is_leaf.sum() > 1:
            is_between = ~is_leaf[seeds.astype(np.intp)]
            _, nearest = cv2.distanceTransformWithLabels(is_between.view(np.uint8), cv2.DIST_L2, 3)
            labels[window][inside] = count + nearest[inside]
            count += int(nearest.max()) + 1
    return labels
