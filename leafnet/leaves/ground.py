"""The plain ground that leaves lie on: where it is, and what colour it would have under each leaf."""

from dataclasses import dataclass
from functools import cached_property

import cv2
import numpy as np

COARSE_SIDE = 128  # The grain of paper and the weave of cloth average out at this size.
EDGE_STEP = 14  # Levels of 255 across three coarse pixels. Uneven light and soft shadows change more slowly.
SAME_COLOUR = 22
SQUARE = np.ones((3, 3), np.uint8)


@dataclass(frozen=True)
class Ground:
    """A smooth surface. Colours are YCrCb, from 0 to 255.

    Attributes:
        field: `[h, w, 3]` float32 at a coarse size: the ground's colour everywhere, as lit.
        roughness: `[h, w]` at that size: the size of the Laplacian of brightness, which texture raises.
        seen: `[h, w]` bool at that size: where the ground itself is visible.
        colour: `[3]`: its median colour.
        blotchiness: How far, in levels, its hue strays from that of one evenly coloured surface.
        mottling: The same for its brightness. Shadows raise it too.
    """

    field: np.ndarray
    roughness: np.ndarray
    seen: np.ndarray
    colour: np.ndarray
    blotchiness: float
    mottling: float

    @cached_property
    def spanned(self) -> np.ndarray:
        """`[h, w]` uint8: the convex hull of what is seen, which is the sheet of paper where a table shows too."""
        seen = self.seen.astype(np.uint8)
        return cv2.dilate(cv2.fillConvexPoly(seen, _hull(seen), (1,)), SQUARE)


def shrunk(pixels: np.ndarray, side: int) -> np.ndarray:
    """Averaged down to a longer side of at most `side`. Halving first is several times faster than one step."""
    height, width = pixels.shape[:2]
    shrink = min(1, side / max(height, width))
    size = max(1, round(width * shrink)), max(1, round(height * shrink))
    while pixels.shape[1] >= 2 * size[0] and pixels.shape[0] >= 2 * size[1]:
        pixels = cv2.resize(pixels, (pixels.shape[1] // 2, pixels.shape[0] // 2))
    return cv2.resize(pixels, size, interpolation=cv2.INTER_AREA)


def _hull(mask: np.ndarray) -> np.ndarray:
    contours, _ = cv2.findContours(mask.astype(np.uint8), cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
    return cv2.convexHull(np.concatenate(contours))


def find_ground(pixels: np.ndarray, within: np.ndarray | None = None, edge_step: float = EDGE_STEP) -> Ground | None:
    """The smooth surface of one colour that spans most of `pixels` (`[h, w, 3]` YCrCb), or of the mask `within`."""
    coarse = shrunk(pixels, min(COARSE_SIDE, max(64, max(pixels.shape[:2]) // 2)))
    steps = cv2.morphologyEx(coarse, cv2.MORPH_GRADIENT, SQUARE).astype(np.float32)
    smooth = np.maximum(steps[..., 0], 2 * np.maximum(steps[..., 1], steps[..., 2])) < edge_step
    if within is not None:
        smooth &= cv2.resize(within, smooth.shape[::-1], interpolation=cv2.INTER_NEAREST) > 0
    colours = coarse.astype(np.float32)
    surface = _widest_surface(colours, smooth)
    if surface is None:
        return None
    points = np.flatnonzero(surface)
    sample = np.divmod(points[:: 1 + len(points) // 600], surface.shape[1])
    colour = np.median(colours[sample], axis=0)
    fit = _quadratic_fit(colours, sample, colour)
    error = np.abs(colours - fit)
    hue_error = np.maximum(error[..., 1], error[..., 2])
    # A blurred or pale edge lets the smooth region run into a leaf, which the fit does not follow.
    seen = surface & (error[..., 0] < 12 + 0.15 * colour[0]) & (hue_error < 7)
    if not seen.any():
        return None
    if colour[0] > 90:
        seen |= _in_shade(colours, fit, smooth, seen)
    blotchiness, mottling = (float(np.percentile(each[sample], 75)) for each in (hue_error, error[..., 0]))
    roughness = np.abs(cv2.Laplacian(colours[..., 0], -1))
    return Ground(_fill_in(colours, seen), roughness, seen, colour, blotchiness, mottling)


def _widest_surface(colours: np.ndarray, smooth: np.ndarray) -> np.ndarray | None:
    """Smooth regions of one colour are one surface. The ground surrounds the rest, so its convex hull is largest."""
    count, labels, stats, _ = cv2.connectedComponentsWithStats(smooth.astype(np.uint8), connectivity=4)
    areas = stats[:, cv2.CC_STAT_AREA].copy()
    sums = [np.bincount(labels.ravel(), colours[..., channel].ravel(), count) for channel in range(3)]
    means = np.stack(sums, axis=1) / np.maximum(areas, 1)[:, None] * (1, 3, 3)
    areas[0] = 0
    best, best_span = None, 0.0
    for seed in np.argsort(-areas, kind="stable")[:4]:
        if areas[seed] < max(4, 0.01 * smooth.size):
            break
        is_alike = (np.linalg.norm(means - means[seed], axis=1) < SAME_COLOUR) & (areas >= 0.002 * smooth.size)
        surface = is_alike[labels]
        span = cv2.contourArea(_hull(surface))
        if span > best_span:
            best, best_span = surface, span
    return best


def _in_shade(colours: np.ndarray, fit: np.ndarray, smooth: np.ndarray, seen: np.ndarray) -> np.ndarray:
    """The ground in the shadow of a hand or a phone: smooth, of the same hue, and reaching in from the edge."""
    light = colours[..., :1] / np.maximum(fit[..., :1], 1)
    red, blue = np.moveaxis(colours[..., 1:] - 128 - light * (fit[..., 1:] - 128), -1, 0)
    # Daylight makes a shadow blue, and every leaf is yellower than grey.
    is_shade = smooth & (np.abs(red) < 7) & (blue > -4) & (blue < 14) & (light[..., 0] > 0.35) & (light[..., 0] < 1.3)
    count, labels = cv2.connectedComponents((is_shade & ~seen).view(np.uint8), connectivity=4)
    frame = np.concatenate([labels[0], labels[-1], labels[:, 0], labels[:, -1]])
    reaches_in = np.bincount(frame, minlength=count) > 0.03 * len(frame)
    reaches_in &= np.bincount(labels.ravel(), minlength=count) > 0.06 * labels.size
    reaches_in[0] = False
    return np.asarray(reaches_in[labels])


def _quadratic_fit(colours: np.ndarray, sample: tuple[np.ndarray, np.ndarray], colour: np.ndarray) -> np.ndarray:
    """A quadratic in x and y for each channel, fitted to the `sample` with those far from `colour` weighted down."""
    height, width, _ = colours.shape
    y, x = np.indices((height, width), np.float32)
    x, y = 2 * x / width - 1, 2 * y / height - 1
    terms = np.stack([np.ones_like(x), x, y, x * x, x * y, y * y])
    known, values = terms[:, sample[0], sample[1]].T.astype(np.float64), colours[sample]
    error = values - colour
    for spread in (30, 15, 8):
        weighted = known / (1 + np.square(error * (1, 3, 3) / spread).sum(axis=1, keepdims=True)) ** 2
        coefficients = np.linalg.solve(weighted.T @ known + np.diag([1e-9, *[1e-2] * 5]), weighted.T @ values)
        error = values - known @ coefficients
    # OpenCV's product, since numpy's may start a pool of threads.
    return cv2.transform(cv2.merge(list(terms)), coefficients.T)


def _fill_in(colours: np.ndarray, seen: np.ndarray) -> np.ndarray:
    """Smooth the seen colours and spread them over the rest, by normalised convolution on a pyramid."""
    levels = [np.dstack([colours, np.ones_like(colours[..., 0])]) * seen[..., None]]
    while max(levels[-1].shape[:2]) > 1:
        levels.append(cv2.pyrDown(levels[-1]))
    filled = levels[-1]
    for level in reversed(levels[1:-1]):
        filled = level + 0.05 * cv2.resize(filled, level.shape[1::-1])
    return np.asarray(filled[..., :3] / np.maximum(filled[..., 3:], 1e-30))
