"""The size, shape and colour of a leaf, and its crop."""

import math

import cv2
import numpy as np

from leafnet.leaves.finder import Sheet
from leafnet.leaves.instances import overlap
from leafnet.leaves.outlines import Leaf, outline_mask

MARGIN = 0.05  # On each side of a crop, as a share of the leaf's extent in that direction.
COLOUR_SIDE = 300


def measure_leaf(sheet: Sheet, leaf: Leaf, px_per_cm: float | None = None) -> dict[str, float]:
    """A leaf's measurements, in pixels and, if `px_per_cm` is given or a scanner recorded it, in centimetres.

    `area`, `length`, `width` and `perimeter` take in the stalk, and the `blade_` measures leave it out. Areas leave out
    holes. Length and width are the greatest and the least caliper (Feret) diameters; the blade's are taken along
    and across its middle. Where pixels are not square, a pixel's width is the unit.

        aspect_ratio = length / width
        circularity = 4 pi area / perimeter^2
        solidity = area / area of the convex hull

    Example:
        sheet = find_leaves("scan.jpg")
        measure_leaf(sheet, sheet.leaves[0], px_per_cm=118.1)["blade_area_cm2"]
    """
    square = leaf.stretched(sheet.picture.pixel_aspect)
    hull, blade = cv2.convexHull(square.outline)[:, 0], square.blade
    holes = [(hole, cv2.contourArea(hole)) for hole in square.holes]
    hole_area = sum(size for _, size in holes)
    in_blade = sum(size for hole, size in holes if cv2.pointPolygonTest(blade.outline, hole[0], False) >= 0)
    area = max(square.area, 1)
    perimeter = max(cv2.arcLength(square.outline, closed=True), 1)
    turns = np.radians(np.arange(0, 180, 0.25))
    calipers = np.ptp(hull @ np.stack([np.cos(turns), np.sin(turns)]), axis=0)
    sizes = {
        "area": area,
        "length": float(calipers.max()),
        "width": max(float(calipers.min()), 1),
        "perimeter": perimeter,
        "blade_area": max(cv2.contourArea(blade.outline) - in_blade, 1),
        "blade_length": blade.length,
        "blade_width": blade.width,
        "petiole_length": blade.petiole_length,
        "hole_area": hole_area,
    }
    found: dict[str, float] = {}
    if scale := px_per_cm or sheet.px_per_cm:
        for name, size in sizes.items():
            found |= {f"{name}_cm2": size / scale**2} if name.endswith("area") else {f"{name}_cm": size / scale}
        found["px_per_cm"] = scale
    found |= {f"{name}_px": size for name, size in sizes.items()}
    found["aspect_ratio"] = sizes["length"] / sizes["width"]
    found["circularity"] = 4 * math.pi * area / perimeter**2
    found["solidity"] = min(1, area / max(cv2.contourArea(hull), 1))
    found |= dict(zip(("red", "green", "blue"), _mean_colour(sheet, leaf), strict=True))
    return {name: float(f"{value:.6g}") for name, value in found.items()}


def _mean_colour(sheet: Sheet, leaf: Leaf) -> list[float]:
    pixels, covered = sheet.picture.region(COLOUR_SIDE / float(np.ptp(leaf.outline, axis=0).max()), leaf.box)
    mask = outline_mask([leaf.outline, *leaf.holes], pixels, covered)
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
    neighbours = [other.outline for other in sheet.leaves if other is not leaf and overlap(other.box, covered)]
    if neighbours:
        reach = np.ones((2 * (max(pixels.shape) // 120) + 3,) * 2, np.uint8)  # To take in their soft edges.
        others, own = (
            cv2.dilate(outline_mask(neighbours, pixels, covered), reach),
            outline_mask([leaf.outline], pixels, covered),
        )
        sample = np.s_[:: 1 + len(pixels) // 200, :: 1 + pixels.shape[1] // 200]
        bare = pixels[sample][(others[sample] | own[sample]) == 0]
        pixels[others > own] = np.median(bare, axis=0) if len(bare) else sheet.ground
    return pixels
