"""Tell a leaf's blade from its stalk, and measure the blade along its middle. Points are complex numbers `x + iy`."""

from dataclasses import dataclass
from functools import cached_property

import cv2
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from leafnet.leaves.shape import as_outline, as_points, filled, midrib_angle, normalised

POINTS = 800
MASK_SIDE = 256
THIN = 0.3  # A stalk is narrower than this share of the largest disc in the leaf.
USUAL = 0.4  # The quantile of its widths that stands for its own width.
FLARE = 1.35  # It ends where it is this much wider than that.
LEAST_WIDENING = 3  # Within three widths more, the blade is this much wider.
MOST_TAPER = 0.7  # A tip's outer half has less than this share of its inner half's width, and a stalk's has more.
LEAST_SLENDERNESS = 1.5  # Its length over its width.
LEAST_LENGTH = 0.025  # Its length over the leaf's.
NOTCH = 0.1  # A notch that is deeper than this share of a blade's width ends its length.
ELONGATED = 0.6  # A blade about twice as long as it is wide has its midrib along its long axis.


@dataclass(frozen=True, eq=False)
class Blade:
    """A leaf without its stalk, in the units of the leaf's outline.

    Attributes:
        outline: `[n, 2]` x and y.
        points: At equal steps along that outline.
        base: Where the stalk joins it, if there is one.
        petiole_length: Along the stalk, or 0 if there is none.
    """

    outline: np.ndarray
    points: np.ndarray
    base: complex | None = None
    petiole_length: float = 0

    @cached_property
    def _size(self) -> tuple[float, float]:
        return _length_and_width(self.points, self.base)

    @property
    def length(self) -> float:
        """From base to tip, along the curve through its middle."""
        return self._size[0]

    @property
    def width(self) -> float:
        """Its greatest extent across that curve."""
        return self._size[1]


def find_blade(outline: np.ndarray) -> Blade:
    """The blade of a leaf's `[n, 2]` outline.

    >>> turn = np.linspace(-3.12, 3.12, 400)
    >>> oval = np.stack([100 * np.cos(turn), 50 * np.sin(turn)], axis=1)
    >>> blade = find_blade(np.vstack([oval, [[-160, 1], [-160, -1]]]).astype(np.float32))
    >>> round(blade.length, -1), round(blade.width, -1), round(blade.petiole_length, -1)
    (200.0, 100.0, 60.0)
    """
    closed = as_points(np.vstack([outline, outline[:1]]))
    travelled = np.append(0, np.cumsum(np.abs(np.diff(closed))))
    step = max(travelled[-1], 1e-6) / POINTS
    points = np.interp(np.arange(POINTS) * step, travelled, closed)
    end, reach = _stalk(points, step)
    if not reach:
        return Blade(outline, points)
    sides = points[(end + np.arange(reach + 1)) % POINTS], points[end - np.arange(reach + 1)]
    middle = (sides[0] + sides[1]) / 2
    # Every few points, so that the roughness of the edge adds nothing.
    petiole_length = float(np.abs(np.diff(np.append(middle[:-1:4], middle[-1]))).sum())
    beyond = (travelled[:-1] - (end + reach) * step) % travelled[-1]
    order = np.argsort(beyond)
    kept = order[beyond[order] <= (POINTS - 2 * reach) * step]
    blade = np.roll(points, -(end + reach))[: POINTS - 2 * reach + 1]
    return Blade(outline[kept], blade, middle[-1], petiole_length)


def _raster(points: np.ndarray) -> tuple[np.ndarray, complex, float]:
    """A mask of the polygon, the point at its first pixel, and the size of a pixel."""
    pixel = max(np.ptp(points.real), np.ptp(points.imag), 1e-6) / (MASK_SIDE - 5)
    origin = complex(points.real.min(), points.imag.min()) - 2 * pixel * (1 + 1j)
    return (filled((points - origin) / pixel, MASK_SIDE) > 127).view(np.uint8), origin, pixel


def _stalk(points: np.ndarray, step: float) -> tuple[int, int]:
    """The point at the stalk's free end, and how many points each of its sides has, which is 0 if there is no stalk.

    Walking away from the end of a stalk along both sides, the gap between the two stays small and even until the
    blade begins, and then opens quickly. From a tip or a tooth it grows steadily.
    """
    mask, _, pixel = _raster(points)
    thin = THIN * 2 * pixel * cv2.distanceTransform(mask, cv2.DIST_L2, 5).max()
    # `[POINTS, POINTS / 2]` each: where the two sides have got to, from each point and after each number of steps.
    half = POINTS // 2
    around = sliding_window_view(np.pad(points, half, "wrap"), POINTS)[:POINTS]
    ahead, behind = around[:, half:], around[:, half:0:-1]
    gaps = np.abs(ahead - behind)
    walks = (gaps > thin).argmax(axis=1)
    narrowness = (thin - gaps[:, : walks.max()]).sum(axis=1, where=np.arange(walks.max()) < walks[:, None])
    nearby = sliding_window_view(np.pad(narrowness, 8, "wrap"), 17).max(axis=1)
    best, best_score = (0, 0), 0.0
    for end in np.flatnonzero((narrowness == nearby) & (walks > 4)):
        widths = gaps[end, : walks[end]]
        usual = max(np.quantile(widths, USUAL), pixel)
        reach = int(np.flatnonzero(widths <= FLARE * usual)[-1])
        length = abs((ahead[end, reach] + behind[end, reach]) / 2 - points[end])
        if reach < 4 or length < max(LEAST_SLENDERNESS * usual, LEAST_LENGTH * MASK_SIDE * pixel):
            continue
        # A sinus is narrow too, but the outline runs the other way around it.
        if _signed_area(np.append(behind[end, reach:0:-1], ahead[end, :reach])) * _signed_area(points) < 0:
            continue
        outer, inner = np.median(widths[reach // 8 : reach // 2]), np.median(widths[reach // 2 : reach - reach // 8])
        widening = gaps[end, reach : reach + 2 + round(3 * usual / step)].max() / usual
        if outer >= MOST_TAPER * inner and widening >= LEAST_WIDENING and length * widening > best_score:
            best, best_score = (int(end), reach), length * widening
    return best


def _signed_area(points: np.ndarray) -> float:
    return cv2.contourArea(as_outline(points), oriented=True)


def _length_and_width(points: np.ndarray, base: complex | None) -> tuple[float, float]:
    """Fit a curve through the blade's area, and measure the outline along and across it."""
    mask, origin, pixel = _raster(points)
    inside = np.append(np.argwhere(mask) @ (1j, 1) * pixel + origin, points[::20])
    centre = inside.mean()
    spread = np.mean((inside - centre) ** 2)  # Its angle is twice that of the long axis.
    if abs(spread) > ELONGATED * np.mean(np.abs(inside - centre) ** 2):
        angle = np.angle(spread) / 2
        angle += np.pi * (base is not None and ((centre - base) * np.exp(-1j * angle)).real < 0)
    elif base is None:
        angle = midrib_angle(normalised(as_outline((points - origin) / pixel)))
    else:
        angle = np.angle(centre - base)
    inside, points = (np.exp(-1j * angle) * (each - centre) for each in (inside, points))
    span = max(np.ptp(points.real), pixel)
    # The narrower a blade, the more it can be bowed. The middle of a broad one is straight, or it would follow lobes.
    degree = int(np.clip(0.7 * span**2 / (len(inside) * pixel**2), 1, 5))
    fitted = np.linalg.lstsq(np.vander(inside.real / span, degree + 1), inside.imag)[0]
    x = np.linspace(points.real.min() - 0.02 * span, points.real.max() + 0.02 * span, 200)
    middle = x + 1j * np.polyval(fitted, x / span)
    way = np.gradient(middle)
    nearest = np.abs(points[:, None] - middle).argmin(axis=1)
    offsets = (points - middle[nearest]) * np.conj(way / np.abs(way))[nearest]
    along, across = np.cumsum(np.abs(way))[nearest] + offsets.real, offsets.imag
    # Between points that lie roughly opposite, so that a small error in the curve adds nothing.
    are_opposite = np.abs(along[:, None] - along) <= np.ptp(across) / 2
    width = float((across[:, None] - across).max(where=are_opposite, initial=0))
    start = -_end(-along, across, width, span) if base is None else (along[0] + along[-1]) / 2
    return float(_end(along, across, width, span) - start), width


def _end(along: np.ndarray, across: np.ndarray, width: float, span: float) -> float:
    """How far the blade reaches: to a tip, which may lie a little aside, or to a notch between lobes."""
    is_near = np.abs(across) <= max(0.15 * width, 0.06 * span)
    sides = [along.max(where=is_near & (across * sign >= 0), initial=-np.inf) for sign in (1, -1)]
    crossing = along.max(where=across * np.roll(across, 1) <= 0, initial=-np.inf)
    if not np.isfinite(crossing):
        return float(along.max())
    return float(crossing if min(sides) - crossing > NOTCH * width else max(*sides, crossing))
