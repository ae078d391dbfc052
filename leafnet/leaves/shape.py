"""The geometry of an outline: its axis, and numbers that describe it whatever its size and pose.

Points are complex numbers `x + iy`, so that a turn is a product.
"""

import cv2
import numpy as np

POINTS = 512
MASK_SIDE = 128
ELONGATION_WEIGHT = 0.1
ARC_STEPS = (2, 4, 8, 16, 32, 64, 128)
QUANTILES = (0.01, 0.05, 0.15, 0.3, 0.5, 0.7, 0.85, 0.95, 0.99)
MARGIN_WIDTH = len(ARC_STEPS) * (2 * len(QUANTILES) + 1)
FORM_WIDTH = 5 * 10 + 13 + len(QUANTILES) + 3 * 16 + 3


def as_points(outline: np.ndarray) -> np.ndarray:
    return outline[:, 0].astype(np.float64) + 1j * outline[:, 1]


def as_outline(points: np.ndarray) -> np.ndarray:
    return np.stack([points.real, points.imag], axis=1).astype(np.float32)


def normalised(outline: np.ndarray) -> np.ndarray:
    """`[POINTS]` at equal steps along a closed `[n, 2]` outline, with its centroid at 0 and an area of 1."""
    points = as_points(outline if cv2.contourArea(outline, oriented=True) > 0 else outline[::-1])
    closed = np.append(points, points[0]) - points.mean()
    travelled = np.append(0, np.cumsum(np.abs(np.diff(closed))))
    even = np.interp(np.linspace(0, travelled[-1], POINTS, endpoint=False), travelled, closed)
    moments = cv2.moments(as_outline(even))
    area = max(moments["m00"], 1.0)
    return (even - complex(moments["m10"], moments["m01"]) / area) / area**0.5


def filled(points: np.ndarray, side: int) -> np.ndarray:
    """A `[side, side]` uint8 mask of a polygon, with smooth edges."""
    corners = np.rint(as_outline(points) * 16).astype(np.int32)
    return cv2.fillPoly(np.zeros((side, side), np.uint8), [corners], 255, cv2.LINE_AA, shift=4)


def midrib_angle(points: np.ndarray) -> float:
    """The direction of a `normalised` outline's axis of mirror symmetry, toward its more pointed end.

    The longest axis would not do: it lies across a lobed leaf as often as along it. It only breaks ties.
    """
    steps, rings, middle = 180, 24, MASK_SIDE // 2
    mask = filled(points * ((middle - 2) / max(np.abs(points).max(), 1e-6)) + middle * (1 + 1j), MASK_SIDE)
    flags = cv2.INTER_LINEAR | cv2.WARP_FILL_OUTLIERS
    polar = cv2.warpPolar(mask, (rings, steps), (middle, middle), middle - 1, flags) / 255
    # Convolving each ring with itself gives its overlap with its mirror image, about every axis at once.
    radii = np.arange(rings)
    overlap = np.fft.irfft(np.fft.rfft(polar, axis=0) ** 2 @ radii, steps) / max((polar**2 @ radii).sum(), 1)
    angles = np.arange(steps) * np.pi / steps
    lengths = np.ptp((points * np.exp(-1j * angles)[:, None]).real, axis=1)
    angle = float(angles[np.argmax(overlap + ELONGATION_WEIGHT * lengths / max(lengths.max(), 1e-6))])
    down, across = np.nonzero(mask > 127)
    skew = np.sum(((across - middle) * np.cos(angle) + (down - middle) * np.sin(angle)) ** 3)
    return angle if skew > 0 else angle + np.pi


def _turning(points: np.ndarray, step: int) -> np.ndarray:
    """The angle by which the outline turns at each point, between the points `step` behind and `step` ahead."""
    return np.angle((np.roll(points, -step) - points) * np.conj(points - np.roll(points, step)))


def margin_descriptor(points: np.ndarray) -> np.ndarray:
    """`[MARGIN_WIDTH]`: how turning and straightness are distributed, at scales from teeth to lobes."""
    spacing, parts = max(np.abs(np.diff(points)).mean(), 1e-9), []
    for step in ARC_STEPS:
        turning = _turning(points, step)
        straightness = np.abs(np.roll(points, step) - np.roll(points, -step)) / (2 * step * spacing)
        sizes = np.log(np.array([np.abs(turning).mean(), turning.std()]) + 0.01)
        parts += [np.quantile(turning, QUANTILES), sizes, np.quantile(straightness, QUANTILES[:-1])]
    return np.concatenate(parts)


def form_descriptor(points: np.ndarray, angle: float) -> np.ndarray:
    """`[FORM_WIDTH]`: the harmonics of turning and radius, and the width along and across the midrib at `angle`."""

    def harmonics(values: np.ndarray) -> np.ndarray:
        return np.sqrt(np.abs(np.fft.rfft(values)) / POINTS)

    parts = [harmonics(_turning(points, step))[1:11] for step in ARC_STEPS[2:]]
    parts += [harmonics(np.abs(points))[:13], np.log(np.quantile(np.abs(points), QUANTILES) + 0.01)]
    level = points * np.exp(-1j * angle)
    length, width = (max(np.ptp(part), 1e-3) for part in (level.real, level.imag))
    stretched = (level.real - level.real.min()) / length + 1j * (level.imag - level.imag.min()) / width
    mask = filled(stretched * (MASK_SIDE - 1), MASK_SIDE) / 255
    along, across = (mask.mean(axis=axis).reshape(32, -1).mean(axis=1) for axis in (0, 1))
    # Folded in half, since either end may have been taken for the tip.
    parts += [(along + along[::-1])[:16], np.abs(along - along[::-1])[:16], (across + across[::-1])[:16]]
    return np.concatenate([*parts, np.log([length / width, length, width])])
