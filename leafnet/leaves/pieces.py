"""Everything that stands out from the ground, without its shadow, as separate pieces."""

from dataclasses import dataclass
from functools import cached_property

import cv2
import numpy as np

from leafnet.leaves.ground import Ground

EDGE_REACH = np.ones((5, 5), np.uint8)
CLEAR_TINT = 11  # Levels of Cr and Cb. A shadow, even one lit by the sky, is tinted less.
MOST_PIECES = 600


@dataclass(frozen=True, eq=False)
class Piece:
    """One connected thing on the ground, in the pixels of the picture that was searched.

    Attributes:
        mask: `[h, w]` uint8 of 0 and 1, over its box.
        left, top: The corner of that box.
        colours: `[n, 3]` float32 YCrCb: a sample of its pixels, away from its edge where it is thick enough.
        contrast: Its median distance from the ground's colour, in levels.
        edge_share: The share of its outline that runs along the edge of the area searched.
    """

    mask: np.ndarray
    left: int
    top: int
    colours: np.ndarray
    contrast: float
    edge_share: float

    @property
    def window(self) -> tuple[slice, slice]:
        return slice(self.top, self.top + self.mask.shape[0]), slice(self.left, self.left + self.mask.shape[1])

    @cached_property
    def area(self) -> int:
        return cv2.countNonZero(self.mask)

    @cached_property
    def contour(self) -> np.ndarray:
        """`[n, 2]` int32: the boundary pixels, in the box's own coordinates."""
        return outer_contour(self.mask)

    @cached_property
    def filled(self) -> np.ndarray:
        """`mask` without its holes."""
        return cv2.drawContours(self.mask.copy(), [self.contour], 0, (1,), cv2.FILLED)

    @cached_property
    def filled_area(self) -> int:
        return cv2.countNonZero(self.filled)

    @cached_property
    def thickness(self) -> float:
        """The diameter of the largest circle that fits inside."""
        return 2 * float(cv2.distanceTransform(np.pad(self.mask, 1), cv2.DIST_L2, 3).max()) - 1

    @cached_property
    def sides(self) -> tuple[float, float]:
        """The longer and the shorter side of the smallest rectangle around it."""
        short, long = sorted(cv2.minAreaRect(self.contour)[1])
        return long + 1, short + 1

    @cached_property
    def colour(self) -> np.ndarray:
        return np.asarray(np.median(self.colours, axis=0))


def outer_contour(mask: np.ndarray) -> np.ndarray:
    contours, _ = cv2.findContours(mask, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_NONE)
    return np.asarray(max(contours, key=len)[:, 0])


def contrast_with(pixels: np.ndarray, field: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each pixel's distance from the ground's colour, and its tint: the part of it that shade cannot explain.

    Shade scales Y, Cr and Cb alike, so `tint = |C - min(1, Y / Y_ground) * C_ground|`, with C the pair (Cr, Cb)
    about grey, and `distance = sqrt((Y - Y_ground)^2 + (2 * tint)^2)`. Both are `[h, w]` uint8.
    """
    size = pixels.shape[1::-1]
    luma, red, blue = cv2.split(pixels)
    ground_luma, ground_red, ground_blue = (
        cv2.resize(field[..., channel] - grey, size) for channel, grey in enumerate((0, 128, 128))
    )
    lighter = luma - ground_luma
    light = np.minimum(lighter, 0)
    light /= ground_luma + 1
    light += 1
    for chroma, ground_chroma in ((red, ground_red), (blue, ground_blue)):
        ground_chroma *= light
        ground_chroma += 128
        ground_chroma -= chroma
    tint = cv2.magnitude(ground_red, ground_blue)
    return cv2.convertScaleAbs(cv2.magnitude(lighter, 2 * tint)), cv2.convertScaleAbs(tint)


def find_pieces(pixels: np.ndarray, ground: Ground, within: np.ndarray | None = None) -> tuple[list[Piece], float]:
    """The pieces in `pixels` (`[h, w, 3]` YCrCb), largest first, and the ground's grain in levels."""
    distance, tint = contrast_with(pixels, ground.field)
    samples = cv2.resize(distance, ground.seen.shape[::-1], interpolation=cv2.INTER_NEAREST)[ground.seen]
    grain = float(np.percentile(samples, 80))
    faint = max(9 + 0.03 * float(ground.colour[0]), 3 * grain)
    least_area = max(6, round(2e-5 * distance.size))
    inside = np.ones_like(distance) if within is None else within
    mask = _without_shadows(distance * inside, tint, faint, least_area)
    away_from_edge = cv2.erode(inside, EDGE_REACH[:3, :3], borderValue=(0,))
    pieces = []
    for window, part in components(mask, least_area):
        core = cv2.erode(part, EDGE_REACH[:3, :3], borderValue=(0,))
        points = np.flatnonzero(core if 4 * cv2.countNonZero(core) > cv2.countNonZero(part) else part)
        rows, columns = np.divmod(points[:: len(points) // 500 + 1], part.shape[1])
        outline = outer_contour(part)
        pieces.append(
            Piece(
                mask=part,
                left=window[1].start,
                top=window[0].start,
                colours=pixels[window][rows, columns].astype(np.float32),
                contrast=float(np.median(distance[window][rows, columns])),
                edge_share=1 - float(away_from_edge[window][outline[:, 1], outline[:, 0]].mean()),
            )
        )
    return pieces, grain


def _without_shadows(distance: np.ndarray, tint: np.ndarray, faint: float, least_area: int) -> np.ndarray:
    """Of all that differs from the ground, keep what is strong for its object, or tinted, or a thin line (a stalk)."""
    differs = (distance > faint).view(np.uint8)
    mask = np.zeros_like(differs)
    is_line = cv2.morphologyEx(distance, cv2.MORPH_TOPHAT, EDGE_REACH) > faint
    # An edge lies where the contrast is half of that beside it, however sharp the picture is.
    is_past_edge = distance > cv2.dilate(distance, EDGE_REACH) // 2
    for window, part in components(differs, least_area):
        is_part = part.view(bool)
        values = distance[window][is_part]
        strong = 0.5 * np.percentile(values[:: len(values) // 2000 + 1], 80)
        is_body = (distance[window] > strong) | (tint[window] > CLEAR_TINT)
        mask[window] |= is_part & ((is_body & is_past_edge[window]) | is_line[window])
    return mask


def components(mask: np.ndarray, least_area: int) -> list[tuple[tuple[slice, slice], np.ndarray]]:
    """The window and the mask of each connected part, largest first."""
    _, labels, stats, _ = cv2.connectedComponentsWithStats(mask, connectivity=8)
    parts = []
    for label in 1 + np.argsort(-stats[1:, cv2.CC_STAT_AREA], kind="stable")[:MOST_PIECES]:
        left, top, width, height, area = stats[label].tolist()
        if area < least_area:
            break
        window = slice(top, top + height), slice(left, left + width)
        parts.append((window, (labels[window] == label).view(np.uint8)))
    return parts
