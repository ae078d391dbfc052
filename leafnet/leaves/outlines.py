"""A leaf's outlines, and how they are read from a mask."""

from dataclasses import dataclass
from functools import cached_property

import cv2
import numpy as np

from leafnet.images import Box
from leafnet.leaves.blade import Blade, find_blade

LEAST_EDGE = 12  # In pixels. A leaf or a hole with a shorter outline is noise.
LEAST_PART = 0.002  # A part that is smaller, beside the largest, is a speck.
MOST_GAP = 2.5  # So is one that lies further from the rest than this many times the root of its area.


@dataclass(frozen=True, eq=False)
class Leaf:
    """One leaf, in the pixels of the upright picture at full resolution.

    Attributes:
        outline: `[n, 2]` float32 x, y along its outer edge, with its stalk. The picture's corner is at 0, 0.
        holes: The outline of each gap that it encloses, where the ground shows through.
    """

    outline: np.ndarray
    holes: tuple[np.ndarray, ...] = ()

    @classmethod
    def from_box(cls, box: Box) -> Leaf:
        left, top, right, bottom = box
        return cls(np.array([[left, top], [right, top], [right, bottom], [left, bottom]], np.float32))

    @cached_property
    def box(self) -> Box:
        """`(left, top, right, bottom)`."""
        (left, top), (right, bottom) = self.outline.min(axis=0).tolist(), self.outline.max(axis=0).tolist()
        return left, top, right, bottom

    @property
    def area(self) -> float:
        """Without the holes."""
        return cv2.contourArea(self.outline) - sum(cv2.contourArea(hole) for hole in self.holes)

    @cached_property
    def blade(self) -> Blade:
        return find_blade(self.outline)

    def stretched(self, factor: float) -> Leaf:
        """With its y multiplied by `factor`."""
        if factor == 1:
            return self
        unit = np.array([1, factor], np.float32)
        return Leaf(self.outline * unit, tuple(hole * unit for hole in self.holes))


def outline_mask(outlines: list[np.ndarray], pixels: np.ndarray, covered: Box) -> np.ndarray:
    """`[h, w]` uint8: 1 inside an odd number of the outlines, over `pixels`, which show the box `covered`."""
    step = np.subtract(covered[2:], covered[:2]) / pixels.shape[1::-1]
    polygons = [((outline - covered[:2]) // step).astype(np.int32) for outline in outlines]
    return cv2.fillPoly(np.zeros(pixels.shape[:2], np.uint8), polygons, (1,))


def leaf_from_mask(mask: np.ndarray, covered: Box, size: tuple[int, int]) -> Leaf | None:
    """The leaf in an `[h, w]` uint8 mask that shows the box `covered` of a picture of that `size`.

    Parts that have come apart, as leaflets on a faint rachis do, are joined by lines, which are drawn into the mask.
    """
    parts = _parts(mask)
    if not parts or len(parts[0][0]) <= LEAST_EDGE:
        return None
    largest = _area(parts[0][0])
    if len(kept := [outer for outer, _ in parts if _area(outer) > LEAST_PART * largest]) > 1:
        _join(kept, mask)
        parts = _parts(mask)
    outer, holes = parts[0]
    step = np.subtract(covered[2:], covered[:2]) / mask.shape[::-1]
    outline, *gaps = (
        (_edge(contour) * step + covered[:2]).clip(0, size).astype(np.float32) for contour in (outer, *holes)
    )
    return Leaf(outline, tuple(gaps))


def _area(contour: np.ndarray) -> float:
    return cv2.contourArea(contour) + len(contour) / 2


def _parts(mask: np.ndarray) -> list[tuple[np.ndarray, list[np.ndarray]]]:
    """The `[n, 2]` outer contour and the holes of each connected part, largest first."""
    contours, tree = cv2.findContours(mask, cv2.RETR_CCOMP, cv2.CHAIN_APPROX_NONE)
    parents = tree[0, :, 3].tolist() if contours else []
    holes: dict[int, list[np.ndarray]] = {number: [] for number, parent in enumerate(parents) if parent < 0}
    for contour, parent in zip(contours, parents, strict=True):
        if parent >= 0 and len(contour) > LEAST_EDGE:
            holes[parent].append(contour[:, 0])
    return sorted(((contours[number][:, 0], holes[number]) for number in holes), key=lambda part: -_area(part[0]))


def _join(contours: list[np.ndarray], mask: np.ndarray) -> None:
    """Draw the shortest lines that make the parts one, by Prim's algorithm on a few hundred points of each."""
    stride = 1 + sum(map(len, contours)) // 1500
    points = np.concatenate([contour[::stride] for contour in contours]) @ (1, 1j)
    owners = np.concatenate([np.full(len(contour[::stride]), number) for number, contour in enumerate(contours)])
    distances, nearest = np.full(len(points), np.inf), points.copy()
    joined, is_waiting = points[owners == 0], owners != 0
    while len(waiting := np.flatnonzero(is_waiting)):
        closest = joined[np.abs(points[waiting, None] - joined).argmin(axis=1)]
        gaps = np.abs(points[waiting] - closest)
        is_closer = gaps < distances[waiting]
        distances[waiting[is_closer]], nearest[waiting[is_closer]] = gaps[is_closer], closest[is_closer]
        chosen = waiting[distances[waiting].argmin()]
        is_waiting &= owners != owners[chosen]
        if distances[chosen] ** 2 <= MOST_GAP**2 * _area(contours[owners[chosen]]):
            start, end = ((int(point.real), int(point.imag)) for point in (points[chosen], nearest[chosen]))
            cv2.line(mask, start, end, (1,))
            joined = points[owners == owners[chosen]]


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
