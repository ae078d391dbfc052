"""The geometry of an outline: its axis, and numbers that describe it whatever its size and pose.

Points are complex numbers `x + iy`, so that a turn is a product.
"""

import cv2
import numpy as np

POINTS = 1024
MASK_SIDE = 128
ELONGATION_WEIGHT, NARROW = 0.1, 0.45
ARC_STEPS = np.array([4, 8, 16, 32, 64, 128, 256])  # In points, as are the smoothings.
SMOOTHINGS = np.array([1.5, 3, 6, 12, 24, 48, 96])
QUANTILES = (0.01, 0.05, 0.15, 0.3, 0.5, 0.7, 0.85, 0.95, 0.99)
DEPTH_QUANTILES = (0.25, 0.5, 0.75, 0.9, 0.98)
CURVATURE_WIDTH = len(ARC_STEPS) * (2 * len(QUANTILES) + 1)
TEETH_WIDTH = (len(SMOOTHINGS) - 1) * (len(QUANTILES) + len(DEPTH_QUANTILES) + 3)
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

    The longest axis would not do: it lies across a lobed leaf as often as along it. It breaks ties, and rules out
    the short way across a narrow leaf, about which a sickle is symmetric.
    """
    steps, rings, middle = 180, 24, MASK_SIDE // 2
    mask = filled(points * ((middle - 2) / max(np.abs(points).max(), 1e-6)) + middle * (1 + 1j), MASK_SIDE)
    flags = cv2.INTER_LINEAR | cv2.WARP_FILL_OUTLIERS
    polar = cv2.warpPolar(mask, (rings, steps), (middle, middle), middle - 1, flags) / 255
    # Convolving each ring with itself gives its overlap with its mirror image, about every axis at once.
    radii = np.arange(rings)
    overlap = np.fft.irfft(np.fft.rfft(polar, axis=0) ** 2 @ radii, steps) / max((polar**2 @ radii).sum(), 1)
    angles = np.arange(steps) * np.pi / steps
    lengths = np.ptp((points[::8] * np.exp(-1j * angles)[:, None]).real, axis=1)
    shares = lengths / max(lengths.max(), 1e-6)
    angle = float(angles[np.argmax(overlap + ELONGATION_WEIGHT * shares - 3 * np.maximum(NARROW - shares, 0))])
    down, across = np.nonzero(mask > 127)
    skew = np.sum(((across - middle) * np.cos(angle) + (down - middle) * np.sin(angle)) ** 3)
    return angle if skew > 0 else angle + np.pi


def _neighbours(points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """`[steps, POINTS]` each: the points that lie `ARC_STEPS` behind and ahead."""
    here = np.arange(POINTS)
    return points[(here - ARC_STEPS[:, None]) % POINTS], points[(here + ARC_STEPS[:, None]) % POINTS]


def _turning(points: np.ndarray) -> np.ndarray:
    """`[steps, POINTS]`: the angle by which the outline turns at each point, between its neighbours."""
    behind, ahead = _neighbours(points)
    return np.angle((ahead - points) * np.conj(points - behind))


def _quantiles(rows: np.ndarray, levels: tuple[float, ...]) -> np.ndarray:
    return np.sort(rows)[..., np.rint(np.array(levels) * (POINTS - 1)).astype(int)]


def curvature_descriptor(points: np.ndarray) -> np.ndarray:
    """`[CURVATURE_WIDTH]`: how turning and straightness are distributed, at scales from teeth to lobes."""
    turning, (behind, ahead) = _turning(points), _neighbours(points)
    straightness = np.abs(ahead - behind) / (2 * ARC_STEPS[:, None] * max(np.abs(np.diff(points)).mean(), 1e-9))
    sizes = np.log(np.column_stack([np.abs(turning).mean(axis=1), turning.std(axis=1)]) + 0.01)
    values = np.column_stack([_quantiles(turning, QUANTILES), sizes, _quantiles(straightness, QUANTILES[:-1])])
    return np.arcsinh(10 * values).ravel()  # So that a slight curve and a sharp tip differ on one scale.


def teeth_descriptor(points: np.ndarray) -> np.ndarray:
    """`[TEETH_WIDTH]`: the depth and the number of the waves that each further smoothing takes off the outline."""

    def smoothed(values: np.ndarray, widths: np.ndarray) -> np.ndarray:
        return np.fft.ifft(np.fft.fft(values) * np.exp(-2 * (np.pi * np.fft.fftfreq(POINTS) * widths[:, None]) ** 2))

    curves = smoothed(points, SMOOTHINGS)
    steps = np.roll(curves, -1, axis=1) - np.roll(curves, 1, axis=1)
    offsets = ((curves[:-1] - curves[1:]) * np.conj(steps[1:]) / (np.abs(steps[1:]) + 1e-12)).imag
    waves = offsets - smoothed(offsets, 4 * SMOOTHINGS[:-1]).real
    unit, lengths = 3e-4 * SMOOTHINGS[:-1, None], np.abs(steps).sum(axis=1) + 1e-9
    values = [
        np.arcsinh(_quantiles(offsets, QUANTILES) / unit),
        np.log(_quantiles(np.abs(waves), DEPTH_QUANTILES) + unit / 10),
        np.log(np.count_nonzero(np.diff(waves > 0), axis=1) + 1),
        np.log(np.abs(np.diff(waves)).mean(axis=1) / (np.abs(waves).mean(axis=1) + 1e-9) + 1e-3),
        np.log(np.maximum(lengths[:-1] / lengths[1:] - 1, 0) + 1e-3),
    ]
    return np.column_stack(values).ravel()


def form_descriptor(points: np.ndarray, angle: float) -> np.ndarray:
    """`[FORM_WIDTH]`: the harmonics of turning and radius, and the width along and across the midrib at `angle`."""

    def harmonics(values: np.ndarray) -> np.ndarray:
        return np.sqrt(np.abs(np.fft.rfft(values)) / POINTS)

    parts = [harmonics(_turning(points)[2:])[:, 1:11].ravel()]
    parts += [harmonics(np.abs(points))[:13], np.log(_quantiles(np.abs(points), QUANTILES) + 0.01)]
    level = points * np.exp(-1j * angle)
    length, width = (max(np.ptp(part), 1e-3) for part in (level.real, level.imag))
    stretched = (level.real - level.real.min()) / length + 1j * (level.imag - level.imag.min()) / width
    mask = filled(stretched * (MASK_SIDE - 1), MASK_SIDE) / 255
    along, across = (mask.mean(axis=axis).reshape(32, -1).mean(axis=1) for axis in (0, 1))
    # Folded in half, since either end may have been taken for the tip.
    parts += [(along + along[::-1])[:16], np.abs(along - along[::-1])[:16], (across + across[::-1])[:16]]
    return np.concatenate([*parts, np.log([length / width, length, width])])
