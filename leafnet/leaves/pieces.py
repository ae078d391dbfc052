"""Everything that stands out from the ground, without its shadow, as separate pieces."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import cv2
import numpy as np

from leafnet.leaves.ground import SQUARE, Ground

EDGE_REACH = np.ones((5, 5), np.uint8)
CLEAR_TINT = 11  # Levels of Cr and Cb. A shadow, even one lit by the sky, is tinted less.
SHADE = 0.35  # The share of the ground's brightness that a leaf's own shadow seldom takes more of.
MOST_PIECES = 600


@dataclass(frozen=True, eq=False)
class Piece:
    """One connected thing on the ground, in the pixels of the picture that was searched.

    Attributes:
        mask: `[h, w]` uint8 of 0 and 1, over its box.
        left, top: The corner of that box.
        contour: `[n, 2]` int32 x, y: its outer boundary pixels, from that corner.
        colours: `[n, 3]` float32 YCrCb: a sample of its pixels, away from its edge where it is thick enough.
        ground: `[3]` YCrCb: the colour of the ground under it.
        contrast: Its median distance from the ground's colour, in levels.
        edge_share: The share of its outline that runs along the edge of the area searched.
        on_ground: The share of it that lies within the ground's convex hull.
    """

    mask: np.ndarray
    left: int
    top: int
    contour: np.ndarray
    colours: np.ndarray
    ground: np.ndarray
    contrast: float
    edge_share: float
    on_ground: float

    @property
    def window(self) -> tuple[slice, slice]:
        return slice(self.top, self.top + self.mask.shape[0]), slice(self.left, self.left + self.mask.shape[1])

    @cached_property
    def area(self) -> int:
        return cv2.countNonZero(self.mask)

    @cached_property
    def filled(self) -> np.ndarray:
        """`mask` without its holes."""
        return cv2.drawContours(self.mask.copy(), [self.contour], 0, (1,), cv2.FILLED)

    @cached_property
    def filled_area(self) -> int:
        return cv2.countNonZero(self.filled)

    @property
    def is_solid(self) -> bool:
        """False for a frame or a ring."""
        return self.area > 0.25 * self.filled_area

    @cached_property
    def _depth(self) -> np.ndarray:
        # A midrib as pale as the ground leaves a slit, which should not halve the blade.
        closed = cv2.morphologyEx(
            cv2.copyMakeBorder(self.mask, 2, 2, 2, 2, cv2.BORDER_CONSTANT), cv2.MORPH_CLOSE, SQUARE
        )
        return cv2.distanceTransform(closed, cv2.DIST_L2, 3)

    @cached_property
    def thickness(self) -> float:
        """The diameter of the largest circle that fits inside."""
        return 2 * float(self._depth.max()) - 0.9

    @cached_property
    def evenness(self) -> float:
        """Its narrow widths over its wide ones, along its middle: near 1 for a line, and low for blades on stalks."""
        middle = np.sort(self._depth[(self._depth > 0) & (self._depth >= cv2.dilate(self._depth, SQUARE) - 0.5)])
        return float(middle[len(middle) // 4] / middle[len(middle) * 9 // 10])

    @cached_property
    def sides(self) -> tuple[float, float]:
        """The longer and the shorter side of the smallest rectangle around it."""
        short, long = sorted(cv2.minAreaRect(self.contour)[1])
        return long + 1, short + 1

    @cached_property
    def solidity(self) -> float:
        return min(1, self.area / (cv2.contourArea(cv2.convexHull(self.contour)) + self.sides[0]))

    @cached_property
    def points(self) -> np.ndarray:
        """`contour` in the picture's coordinates."""
        return self.contour + np.array([self.left, self.top], np.int32)

    @cached_property
    def heart(self) -> tuple[int, int]:
        """The x and y in the picture of its innermost pixel."""
        x, y = cv2.minMaxLoc(self._depth)[3]
        return self.left + x - 2, self.top + y - 2

    def straight_runs(self, tolerance: float) -> np.ndarray:
        """The sides of a polygon that follows its outline to within `tolerance`, as lengths from the longest down."""
        corners = cv2.approxPolyDP(self.contour, tolerance, closed=True)[:, 0]
        return np.sort(np.linalg.norm(corners - np.roll(corners, 1, axis=0), axis=1))[::-1]

    def gap_to(self, other: "Piece") -> int:
        """The pixels between the two boxes; negative where they overlap."""
        return max(
            self.left - other.left - other.mask.shape[1],
            other.left - self.left - self.mask.shape[1],
            self.top - other.top - other.mask.shape[0],
            other.top - self.top - self.mask.shape[0],
        )

    def encloses(self, other: "Piece") -> bool:
        if self.gap_to(other) >= 0:
            return False
        x, y = other.heart[0] - self.left, other.heart[1] - self.top
        height, width = self.mask.shape
        return (
            other is not self
            and other.filled_area <= self.filled_area
            and 0 <= x < width
            and 0 <= y < height
            and bool(self.filled[y, x])
        )

    @cached_property
    def colour(self) -> np.ndarray:
        return np.asarray(np.median(self.colours, axis=0))


def outer_contour(mask: np.ndarray) -> np.ndarray:
    contours, _ = cv2.findContours(mask, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_NONE)
    return np.asarray(max(contours, key=len)[:, 0])


def contrast_with(pixels: np.ndarray, field: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each pixel's distance from the ground's colour, and its tint: the part of it that shade cannot explain.

    Shade scales Y, Cr and Cb alike, so `tint = |C - min(1, Y / Y_ground) * C_ground|`, with C the pair (Cr, Cb)
    about grey, and `distance = sqrt((Y - Y_ground)^2 + (2 * tint)^2)`. Both are `[h, w]` uint8. Daylight
    makes a shadow blue, so the tint that is returned counts a shift toward blue at 0.3 of its size.
    """
    size = pixels.shape[1::-1]
    luma, red, blue = cv2.split(pixels)
    ground_luma, *ground_chroma = (cv2.resize(plane, size) for plane in cv2.split(cv2.convertScaleAbs(field)))
    # All of this stays in uint8, which is ten times faster than float32. The division saturates at a ratio of 1.
    light = cv2.divide(luma, ground_luma, scale=255)
    shaded_red, shaded_blue = (
        cv2.addWeighted(cv2.multiply(chroma, light, scale=1 / 255), 1, light, -128 / 255, 128)
        for chroma in ground_chroma
    )
    redder_or_greener = cv2.absdiff(red, shaded_red)
    bluer, yellower = cv2.subtract(blue, shaded_blue), cv2.subtract(shaded_blue, blue)
    tint = _hypot(redder_or_greener, cv2.add(bluer, yellower))
    distance = _hypot(cv2.absdiff(luma, ground_luma), cv2.add(tint, tint))
    return distance, _hypot(redder_or_greener, cv2.addWeighted(bluer, 0.3, yellower, 1, 0))


def _hypot(one: np.ndarray, other: np.ndarray) -> np.ndarray:
    """`sqrt(one^2 + other^2)` of uint8 planes, to within 6%."""
    return cv2.addWeighted(cv2.max(one, other), 1, cv2.min(one, other), 0.34, 0)


class Scene:
    """A picture (`[h, w, 3]` YCrCb) set against its ground. `within` is a mask of the part to search.

    Attributes:
        grain: How far the ground's own pixels stray from its colour, in levels.
        faint: The least distance from the ground's colour that counts.
    """

    def __init__(self, pixels: np.ndarray, ground: Ground, within: np.ndarray | None = None) -> None:
        self.pixels, self.ground = pixels, ground
        self.distance, self.tint = contrast_with(pixels, ground.field)
        samples = cv2.resize(self.distance, ground.seen.shape[::-1], interpolation=cv2.INTER_NEAREST)[ground.seen]
        self.grain = float(np.percentile(samples, 80))
        self.faint = max(9 + 0.03 * float(ground.colour[0]), 3 * self.grain)
        self.least_area = max(4, round(2e-5 * self.distance.size))
        self.within = np.ones_like(self.distance) if within is None else within
        self.distance *= self.within
        self._away_from_edge = cv2.erode(self.within, SQUARE, borderValue=(0,))
        self._spanned = cv2.resize(ground.spanned, pixels.shape[1::-1], interpolation=cv2.INTER_NEAREST)

    def pieces(self) -> Iterator[Piece]:
        """Everything that stands out, largest first."""
        mask = without_shadows(self.distance, self.tint, self.faint, SHADE * self.ground.colour[0], self.least_area)
        for (rows, columns), part in components(mask, self.least_area):
            yield self.piece(part, columns.start, rows.start)

    def split(self, mask: np.ndarray, left: int = 0, top: int = 0) -> list[Piece]:
        """The connected parts of a mask whose corner lies at `left`, `top`."""
        return [
            self.piece(part, left + columns.start, top + rows.start)
            for (rows, columns), part in components(mask, self.least_area)
        ]

    def piece(self, mask: np.ndarray, left: int, top: int) -> Piece:
        height, width = mask.shape
        core = cv2.erode(mask, SQUARE, borderValue=(0,))
        points = np.flatnonzero((core if 4 * cv2.countNonZero(core) > cv2.countNonZero(mask) else mask).view(bool))
        rows, columns = np.divmod(points[:: len(points) // 500 + 1], width)
        sample = rows + top, columns + left
        contour = outer_contour(mask)
        shrink = len(self.ground.field) / len(self.pixels), self.ground.field.shape[1] / self.pixels.shape[1]
        return Piece(
            mask=mask,
            left=left,
            top=top,
            contour=contour,
            colours=self.pixels[sample].astype(np.float32),
            ground=self.ground.field[int((top + height / 2) * shrink[0]), int((left + width / 2) * shrink[1])],
            contrast=float(np.sort(self.distance[sample])[len(rows) // 2]),
            edge_share=1 - float(self._away_from_edge[top + contour[:, 1], left + contour[:, 0]].mean()),
            on_ground=float(self._spanned[sample].mean()),
        )


def without_shadows(distance: np.ndarray, tint: np.ndarray, faint: float, shade: float, least_area: int) -> np.ndarray:
    """Of all that differs from the ground, keep what is strong for its object, or tinted, or a thin line (a stalk)."""
    differs = (distance > int(faint)).view(np.uint8)
    mask = np.zeros_like(differs)
    is_line = cv2.morphologyEx(distance, cv2.MORPH_TOPHAT, EDGE_REACH) > int(faint)
    is_tinted = tint > max(CLEAR_TINT, int(faint / 2))
    # An edge lies where the contrast is half of that beside it, however sharp the picture is.
    is_past_edge = distance > cv2.dilate(distance, EDGE_REACH) // 2
    for window, part in components(differs, least_area):
        is_part = part.view(bool)
        sample = (slice(None, None, 1 + min(part.shape) // 60),) * 2
        values = distance[window][sample][is_part[sample]]
        tinted = values[is_tinted[window][sample][is_part[sample]]]
        # A wide shadow may outnumber the leaf that casts it, but is not tinted.
        strong = max(_quantile(values, 0.8), _quantile(tinted, 0.5) if 20 * len(tinted) > len(values) else 0)
        least = max(strong // 2, int(shade) if 3 * len(tinted) > len(values) else 0)
        is_body = (distance[window] > least) | (is_tinted[window] & (distance[window] > strong // 4))
        is_interior = cv2.erode((is_body & is_part).view(np.uint8), EDGE_REACH, borderValue=(0,)).view(bool)
        mask[window] |= (is_part & ((is_body & is_past_edge[window]) | is_interior | is_line[window])).view(np.uint8)
    return mask


def _quantile(values: np.ndarray, share: float) -> int:
    return int(np.sort(values, kind="stable")[int(share * len(values))]) if len(values) else 0


def components(mask: np.ndarray, least_area: int) -> list[tuple[tuple[slice, slice], np.ndarray]]:
    """The window and the mask of each connected part, largest first."""
    # Contours give the boxes several times faster than `connectedComponentsWithStats` does.
    contours, tree = cv2.findContours(mask, cv2.RETR_CCOMP, cv2.CHAIN_APPROX_SIMPLE)
    if not contours:
        return []
    _, labels = cv2.connectedComponents(mask, connectivity=8)
    boxes = [(cv2.boundingRect(contours[number]), number) for number in np.flatnonzero(tree[0, :, 3] < 0).tolist()]
    boxes.sort(key=lambda each: -each[0][2] * each[0][3])
    parts = []
    for (left, top, width, height), number in boxes[:MOST_PIECES]:
        if width * height < least_area:
            break
        window = slice(top, top + height), slice(left, left + width)
        x, y = contours[number][0, 0]
        part = (labels[window] == labels[y, x]).view(np.uint8)
        if (area := cv2.countNonZero(part)) >= least_area:
            parts.append((area, window, part))
    return [(window, part) for _, window, part in sorted(parts, key=lambda each: -each[0])]
