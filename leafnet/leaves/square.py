"""A leaf as the network sees it: upright, and either alone at a standard brightness or among its surroundings."""

from typing import NamedTuple

import cv2
import numpy as np

from leafnet.leaves.finder import Leaf, Sheet
from leafnet.leaves.shape import as_points, filled, midrib_angle, normalised

FILL_SHARE, FILL_SHARE_IN_PLACE = 0.94, 0.85
LEAST_WINDOW = 0.5  # A square on the plant shows at least this share of the picture's shorter side.
GROUND, NEARLY_WHITE = 235, 225
STANDARD_BRIGHTNESS = 0.35
STUB = 0.12  # The most stalk that is kept, as a share of the blade's length.


class Cut(NamedTuple):
    """One leaf, cut out.

    Attributes:
        pixels: `[side + 2 * margin, side + 2 * margin, 3]` uint8.
        mask: `[side, side]` uint8, 255 on the leaf.
        points: The `normalised` outline, and `angle` the direction of its midrib.
        colour: The leaf's median RGB as it was photographed, and `ground` that of the ground just around it.
        area_share: The share of the picture that the leaf covers.
        proportions: The picture's longer side over its shorter.
        is_in_place: Whether its surroundings were kept.
    """

    pixels: np.ndarray
    mask: np.ndarray
    points: np.ndarray
    angle: float
    colour: np.ndarray
    ground: np.ndarray
    area_share: float
    proportions: float
    is_in_place: bool


def cut_blade(sheet: Sheet, leaf: Leaf, side: int, margin: int = 0) -> Cut:
    """A leaf's square with only a stub of its stalk. Its blade alone is measured, and decides which way is up.

    Each collector leaves another length of stalk, but the way that it joins the blade tells close relatives apart.
    On the plant its surroundings are kept. An outline is unsure there, and to cut along it would invent a margin.
    """
    blade = leaf.blade
    base = (blade.outline[0] + blade.outline[-1]) / 2
    is_near_base = np.linalg.norm(leaf.outline - base, axis=1) < STUB * blade.length
    shown = Leaf(leaf.outline[np.isin(as_points(leaf.outline), as_points(blade.outline)) | is_near_base])
    return _cut(sheet, shown, normalised(blade.outline), side, margin, sheet.is_plant and not sheet.is_plain)


def cut_square(sheet: Sheet, leaf: Leaf, side: int, margin: int = 0) -> Cut:
    """A leaf's square as formats 3 and 4 had it: alone, and with its whole stalk."""
    return _cut(sheet, leaf, normalised(leaf.outline), side, margin, in_place=False)


def _cut(sheet: Sheet, leaf: Leaf, points: np.ndarray, side: int, margin: int, in_place: bool) -> Cut:
    """The leaf fills the central `side` pixels, with the tip of `points` up. It is decoded as finely as that needs."""
    angle = midrib_angle(points)
    turn = np.exp(-1j * (angle + np.pi / 2))
    turned, whole = as_points(leaf.outline) * turn, side + 2 * margin
    centre = complex(turned.real.min() + turned.real.max(), turned.imag.min() + turned.imag.max()) / 2
    length = max(np.ptp(turned.real), np.ptp(turned.imag), 1)
    scale = side * FILL_SHARE / length
    if in_place:
        scale = side / max(length / FILL_SHARE_IN_PLACE, LEAST_WINDOW * min(sheet.size))
    # A point p of the sheet lands on `turn * scale * p + shift`, where whole numbers are the centres of pixels.
    shift = (whole - 1) / 2 * (1 + 1j) - centre * scale
    mask = filled(turned * scale + shift, whole)
    pixels = _warp(sheet, leaf, turn * scale, shift, whole, in_place)

    colour = _median(pixels[mask > 127], sheet)
    near, far = (cv2.dilate(mask, np.ones((width, width), np.uint8)) > 0 for width in (7, 13))
    ground = _median(pixels[far & ~near], sheet)
    inner = slice(margin, margin + side)
    return Cut(
        pixels=pixels if in_place else _alone(pixels, mask, colour),
        mask=mask[inner, inner],
        points=points,
        angle=angle,
        colour=colour,
        ground=ground,
        area_share=max(cv2.contourArea(leaf.outline), 1) / (sheet.size[0] * sheet.size[1]),
        proportions=max(sheet.size) / min(sheet.size),
        is_in_place=in_place,
    )


def _alone(pixels: np.ndarray, mask: np.ndarray, colour: np.ndarray) -> np.ndarray:
    brightness = np.clip(colour.mean(), 1, 254) / 255
    gamma = np.clip(np.log(STANDARD_BRIGHTNESS) / np.log(brightness), 0.4, 2)
    levelled = cv2.LUT(pixels, np.rint(255 * np.linspace(0, 1, 256) ** gamma).astype(np.uint8))
    backdrop = np.full_like(pixels, 0 if colour.mean() > NEARLY_WHITE else GROUND)
    share = mask.astype(np.float32) / 255
    return cv2.blendLinear(levelled, backdrop, share, 1 - share)


def _warp(sheet: Sheet, leaf: Leaf, factor: complex, shift: complex, side: int, in_place: bool) -> np.ndarray:
    left, top, right, bottom = leaf.box
    reach = (side if in_place else 8) / abs(factor)
    region, covered = sheet.picture.region(abs(factor), (left - reach, top - reach, right + reach, bottom + reach))
    step = (covered[2] - covered[0]) / region.shape[1]
    if (shrink := 1.5 * abs(factor) * step) < 1:  # A warp alone would alias.
        region, step = cv2.resize(region, None, fx=shrink, fy=shrink, interpolation=cv2.INTER_AREA), step / shrink
    origin = factor * complex(covered[0] + step / 2, covered[1] + step / 2) + shift
    linear = factor * step
    matrix = np.array([[linear.real, -linear.imag, origin.real], [linear.imag, linear.real, origin.imag]])
    beyond = cv2.BORDER_REFLECT if in_place else cv2.BORDER_CONSTANT
    return cv2.warpAffine(region, matrix, (side, side), borderMode=beyond, borderValue=sheet.ground)


def _median(colours: np.ndarray, sheet: Sheet) -> np.ndarray:
    return np.median(colours[::3], axis=0) if len(colours) else np.array(sheet.ground, float)
