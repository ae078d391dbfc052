"""The size, shape and colour of a leaf, and its crop."""

import math

import cv2
import numpy as np

from leafnet.images import Box
from leafnet.leaves.finder import Leaf, Sheet

MARGIN = 0.05  # On each side of a crop, as a share of the leaf's extent in that direction.
COLOUR_SIDE = 300


def measure_leaf(sheet: Sheet, leaf: Leaf, px_per_cm: float | None = None) -> dict[str, float]:
    """A leaf's measurements, in pixels and, if `px_per_cm` is given or a scanner recorded it, in centimetres.

    The stalk counts as part of the leaf. The area leaves out holes; the perimeter is the outer edge alone.
    Length and width are the greatest and the least caliper (Feret) diameters.

        aspect_ratio = length / width
        circularity = 4 pi area / perimeter^2
        solidity = area / area of the convex hull

    >>> from leafnet.leaves.finder import find_leaves
    >>> page = np.full((300, 400, 3), 240, np.uint8)
    >>> sheet = find_leaves(cv2.ellipse(page, (200, 150), (80, 30), 0, 0, 360, (60, 120, 50), cv2.FILLED))
    >>> found = measure_leaf(sheet, sheet.leaves[0], px_per_cm=20)
    >>> round(found["length_cm"]), round(found["width_cm"]), round(found["area_cm2"]), found["green"]
    (8, 3, 19, 120.0)
    """
    hull = cv2.convexHull(leaf.outline)[:, 0]
    area = max(cv2.contourArea(leaf.outline) - sum(cv2.contourArea(hole) for hole in leaf.holes), 1)
    perimeter = cv2.arcLength(leaf.outline, closed=True)
    turns = np.radians(np.arange(0, 180, 0.25))
    calipers = np.ptp(hull @ np.stack([np.cos(turns), np.sin(turns)]), axis=0)
    lengths = {"length": float(calipers.max()), "width": max(float(calipers.min()), 1), "perimeter": perimeter}
    found = {}
    if scale := px_per_cm or sheet.px_per_cm:
        found = {"area_cm2": area / scale**2} | {f"{name}_cm": value / scale for name, value in lengths.items()}
        found["px_per_cm"] = scale
    found |= {"area_px": area} | {f"{name}_px": value for name, value in lengths.items()}
    found["aspect_ratio"] = lengths["length"] / lengths["width"]
    found["circularity"] = 4 * math.pi * area / perimeter**2
    found["solidity"] = min(1, area / max(cv2.contourArea(hull), 1))
    found |= dict(zip(("red", "green", "blue"), _mean_colour(sheet, leaf), strict=True))
    return {name: float(f"{value:.6g}") for name, value in found.items()}


def _mean_colour(sheet: Sheet, leaf: Leaf) -> list[float]:
    pixels, covered = sheet.picture.region(COLOUR_SIDE / float(np.ptp(leaf.outline, axis=0).max()), leaf.box)
    mask = _mask([leaf.outline, *leaf.holes], pixels, covered)
    inner = cv2.erode(mask, np.ones((3, 3), np.uint8), borderValue=(0,))  # The edge's pixels are partly ground.
    return [round(value, 1) for value in cv2.mean(pixels, inner if inner.any() else mask)[:3]]


def crop_box(sheet: Sheet, leaf: Leaf) -> tuple[int, int, int, int]:
    """The leaf's box with a margin of ground, in whole pixels within the picture."""
    start, end = np.reshape(leaf.box, (2, 2))
    margin = 2 + MARGIN * np.maximum(end - start, 0.4 * (end - start).max())
    left, top, right, bottom = (
        np.clip([start - margin, end + margin], 0, sheet.size).round().astype(int).ravel().tolist()
    )
    return left, top, right, bottom


def crop_leaf(sheet: Sheet, leaf: Leaf) -> np.ndarray:
    """`[h, w, 3]` uint8: its `crop_box` at full resolution, with any other leaf there painted over."""
    pixels, covered = sheet.picture.region(1, crop_box(sheet, leaf))
    neighbours = [other.outline for other in sheet.leaves if other is not leaf and _overlap(other.box, covered)]
    if neighbours:
        reach = np.ones((2 * (max(pixels.shape) // 120) + 3,) * 2, np.uint8)  # To take in their soft edges.
        others, own = cv2.dilate(_mask(neighbours, pixels, covered), reach), _mask([leaf.outline], pixels, covered)
        sample = np.s_[:: 1 + len(pixels) // 200, :: 1 + pixels.shape[1] // 200]
        bare = pixels[sample][(others[sample] | own[sample]) == 0]
        pixels[others > own] = np.median(bare, axis=0) if len(bare) else sheet.ground
    return pixels


def _overlap(one: Box, other: Box) -> bool:
    return one[0] < other[2] and other[0] < one[2] and one[1] < other[3] and other[1] < one[3]


def _mask(outlines: list[np.ndarray], pixels: np.ndarray, covered: Box) -> np.ndarray:
    """1 inside an odd number of the outlines, over `pixels`, which show the box `covered`."""
    step = (covered[2] - covered[0]) / pixels.shape[1]
    polygons = [((outline - covered[:2]) // step).astype(np.int32) for outline in outlines]
    return cv2.fillPoly(np.zeros(pixels.shape[:2], np.uint8), polygons, (1,))
