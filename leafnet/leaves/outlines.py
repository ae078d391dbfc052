"""From a piece's mask to outlines at full resolution."""

import math
from dataclasses import dataclass

import cv2
import numpy as np

from leafnet.images import Box, Picture
from leafnet.leaves.pieces import SHADE, Piece, components, contrast_with, without_shadows

LEAST_SIDE = 160  # A leaf that is shorter in the search is traced again from finer pixels, if the file has them.


@dataclass(frozen=True, eq=False)
class Leaf:
    """One leaf, in the pixels of the upright picture at full resolution.

    Attributes:
        outline: `[n, 2]` float32 x, y along its outer edge. The picture's corner is at 0, 0.
        holes: The outline of each gap that it encloses, where the ground shows through.
    """

    outline: np.ndarray
    holes: tuple[np.ndarray, ...] = ()

    @property
    def box(self) -> Box:
        """`(left, top, right, bottom)`."""
        (left, top), (right, bottom) = self.outline.min(axis=0).tolist(), self.outline.max(axis=0).tolist()
        return left, top, right, bottom


def trace(piece: Piece, picture: Picture, origin: tuple[float, float], step: float, retrace: bool) -> Leaf:
    """The leaf of a piece that was found in pixels of `step` full pixels each, the first of them at `origin`."""
    mask, corner = piece.mask, np.array(origin) + step * np.array([piece.left, piece.top])
    if retrace and step >= 2 and max(mask.shape) < LEAST_SIDE:
        mask, corner, step = _finer(piece, picture, corner, step) or (mask, corner, step)
    contours, tree = cv2.findContours(mask, cv2.RETR_CCOMP, cv2.CHAIN_APPROX_NONE)
    outer = max((number for number, links in enumerate(tree[0]) if links[3] < 0), key=lambda n: len(contours[n]))
    holes = [
        contour for contour, links in zip(contours, tree[0], strict=True) if links[3] == outer and len(contour) > 12
    ]
    outline, *gaps = (
        (_edge(contour[:, 0]) * step + corner).clip(0, picture.size).astype(np.float32)
        for contour in (contours[outer], *holes)
    )
    return Leaf(outline, tuple(gaps))


def _edge(contour: np.ndarray) -> np.ndarray:
    """A contour runs through the centres of the outermost pixels, in steps. The edge is smooth, and lies beyond."""
    # As complex numbers, with two points repeated at each end to close the curve.
    points = np.take(contour @ (1, 1j), np.arange(-2, len(contour) + 2), mode="wrap") + (0.5 + 0.5j)
    along = points[2:] - points[:-2]
    along /= np.maximum(np.abs(along), 1e-6)
    # The outermost pixels lie on average half a pixel inside an upright edge, and 0.35 inside a diagonal one.
    points = points[1:-1] + 0.5j * along * np.maximum(np.abs(along.real), np.abs(along.imag))
    smooth = (points[:-2] + 2 * points[1:-1] + points[2:]) / 4
    return np.stack([smooth.real, smooth.imag], axis=1)


def _finer(
    piece: Piece, picture: Picture, corner: np.ndarray, step: float
) -> tuple[np.ndarray, np.ndarray, float] | None:
    """The piece's mask from finer pixels, with its corner and step. Only the band along its edge may change."""
    height, width = piece.mask.shape
    (left, top), (right, bottom) = corner - 3 * step, corner + step * np.array([width + 3, height + 3])
    scale = max(2, math.ceil(LEAST_SIDE / max(height, width))) / step
    rgb, covered = picture.region(scale, (left, top, right, bottom))
    fine_step = (covered[2] - covered[0]) / rgb.shape[1]
    zoom = step / fine_step
    shift = (corner - covered[:2]) / fine_step + (zoom - 1) / 2
    placing = np.array([[zoom, 0, shift[0]], [0, zoom, shift[1]]])
    coarse = (cv2.warpAffine(piece.mask * np.uint8(255), placing, rgb.shape[1::-1]) > 127).view(np.uint8)
    band = np.ones((2 * math.ceil(1.5 * zoom) + 1,) * 2, np.uint8)
    distance, tint = contrast_with(cv2.cvtColor(rgb, cv2.COLOR_RGB2YCrCb), piece.ground[None, None])
    fine = without_shadows(
        distance * cv2.dilate(coarse, band), tint, max(14, 0.25 * piece.contrast), SHADE * piece.ground[0], 20
    )
    parts = components(fine | cv2.erode(coarse, band), 20)
    if not parts:
        return None
    (rows, columns), mask = parts[0]
    # A stalk that only just showed may have broken.
    if len(parts) > 1 and cv2.countNonZero(parts[1][1]) > 0.02 * cv2.countNonZero(mask):
        return None
    if cv2.countNonZero(mask) < 0.5 * cv2.countNonZero(coarse):
        return None
    return mask, covered[:2] + fine_step * np.array([columns.start, rows.start]), fine_step
