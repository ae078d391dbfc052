"""Which pieces are leaves, by their colour and shape, and by how they compare with the likeliest of them."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Literal

import cv2
import numpy as np

from leafnet.leaves.pieces import Piece

Hue = Literal["green", "warm", "neutral", "foreign"]
Kind = Literal["leaf", "speck", "made", "writing", "surround", "other"]
# Directions in the (Cr, Cb) plane, in degrees from pure Cr: red is 19, yellow 81, green 142, cyan 199, blue 261.
WARM_FROM, GREEN_FROM, GREEN_TO = -20, 84, 188
# How much a pixel of each hue counts toward being the likeliest leaf.
HUE_WEIGHT = {"green": 1.0, "warm": 0.4, "neutral": 0.05}
MOST_COMPARED = 100
SPECK = 0.012  # Of the picture's longer side: 3.5 mm on an A4 page.


def hue_masks(colours: np.ndarray, ground: np.ndarray) -> dict[Hue, np.ndarray]:
    """Which of `colours` (`[..., 3]` YCrCb) have each hue: green, warm (yellow, brown, red), neutral or foreign.

    A nearly grey ground is taken to show the light's colour, and that cast is removed first.
    """
    luma, chroma = colours[..., 0], colours[..., 1:] - 128
    cast = (ground[1:] - 128) / (ground[0] + 1)
    if ground[0] > 60 and np.hypot(*cast) < 0.12:
        chroma = chroma - cast * np.minimum(luma, ground[0])[..., None]
    angle = (np.degrees(np.arctan2(-chroma[..., 1], chroma[..., 0])) - WARM_FROM) % 360 + WARM_FROM
    strength = np.hypot(chroma[..., 0], chroma[..., 1])
    is_tinted = strength > 2 + 0.035 * luma
    green = is_tinted & (angle >= GREEN_FROM) & (angle < GREEN_TO)
    warm = is_tinted & (angle < GREEN_FROM) & (strength > 8)  # Black ink is faintly brown.
    # Gloss, bloom and purple pigment give leaves a weak tint of any hue.
    foreign = (angle >= GREEN_TO) & (strength > max(16, 0.7 * np.hypot(*(ground[1:] - 128))))
    is_pink = warm & (angle < 10) & (luma > 90) & (strength > 16)
    warm, foreign = warm & ~is_pink, foreign | is_pink
    return {"green": green, "warm": warm, "foreign": foreign, "neutral": ~(green | warm | foreign)}


def is_box(piece: Piece) -> bool:
    """A rectangle, also with torn or clipped ends, or seen at a slant."""
    long, short = piece.sides
    if short < 5:
        return False
    if piece.filled_area > (0.88 if short > 12 else 0.92) * long * short:
        return True
    if piece.filled_area > 0.7 * long * short and piece.straight_runs(1.5)[:2].min() > max(30, 0.7 * long):
        return True
    hull = cv2.convexHull(piece.contour)
    corners = cv2.approxPolyDP(hull, 0.02 * cv2.arcLength(hull, closed=True), closed=True)
    return (
        len(corners) == 4
        and piece.filled_area > 0.7 * long * short
        and cv2.contourArea(corners) > 0.96 * cv2.contourArea(hull)
        and cv2.contourArea(piece.contour) > 0.96 * cv2.contourArea(hull)
    )


def is_chart(piece: Piece) -> bool:
    """Whether it has strong colours from all round the colour wheel."""
    chroma = (piece.colours[:, 1:] - 128) @ (1, 1j)
    counts, _ = np.histogram(np.angle(chroma[np.abs(chroma) > 20]), bins=8, range=(-np.pi, np.pi))
    return bool((counts > 0.025 * len(chroma)).sum() >= 5)


def is_ruled(piece: Piece) -> bool:
    """Whether it has a straight side along most of its length."""
    return bool(piece.straight_runs(1 + 0.006 * piece.sides[0])[0] > 0.6 * piece.sides[0])


def is_disc(piece: Piece) -> bool:
    """A coin, a sticker or a dish: rounder than any leaf."""
    long, short = piece.sides
    if short < 8 or long > 1.15 * short:
        return False
    (x, y), (across, down), degrees = cv2.fitEllipse(piece.contour)
    points = (piece.contour - (x, y)) @ (1, 1j) * np.exp(-1j * np.radians(degrees))
    radii = np.hypot(2 * points.real / max(across, 1), 2 * points.imag / max(down, 1))
    return bool(radii.std() * short / 2 < min(0.45, 0.02 * short) + 0.003 * short)


def is_stroke(piece: Piece) -> bool:
    """A line of one width, as a pen or a needle makes."""
    return piece.area > 2.2 * piece.thickness**2 and piece.thickness < 0.3 * piece.sides[0] and piece.evenness > 0.47


def is_writing(piece: Piece, side: int) -> bool:
    """Strokes no taller than a line of text, which are compact or winding where a needle is long and straight."""
    long, short = piece.sides
    if short > 0.12 * side or piece.thickness > 0.02 * side or not is_stroke(piece):
        return False
    runs = piece.straight_runs(max(1.5, piece.thickness, 0.03 * long))
    is_winding = len(runs) > 8 and runs.max() < 0.4 * long
    return bool(is_winding or long < 0.04 * side or (long < 0.1 * side and long < 2.5 * short))


def is_along_margin(piece: Piece, size: tuple[int, int]) -> bool:
    """A strip beside an edge of the picture and parallel to it, as rulers and the rims of scanners are."""
    height, width = piece.mask.shape
    if width > 6 * height:
        return piece.top + height < 0.15 * size[1] or piece.top > 0.85 * size[1]
    return height > 6 * width and (piece.left + width < 0.15 * size[0] or piece.left > 0.85 * size[0])


@dataclass(frozen=True, eq=False)
class Candidate:
    """A piece and what was made of it.

    `kind` is `leaf` for whatever could be one, `made` for a box or a disc, and `surround` for what is beside the
    ground. `green_share` is of its pixels.
    """

    piece: Piece
    hue: Hue
    kind: Kind
    green_share: float = 0.0

    @property
    def score(self) -> float:
        """Its area, discounted for an unlikely hue, faintness, and lying along the edge."""
        piece = self.piece
        clearness = min(1, piece.contrast / 80) ** 2
        inside = max(0.02, 1 - 3 * piece.edge_share) ** 2
        # A needle has little area, and should still count for more than a crumb.
        size = max(piece.area, 0.03 * piece.sides[0] ** 2)
        return size * HUE_WEIGHT.get(self.hue, 0) * clearness * inside


def judge_all(pieces: Iterable[Piece], size: tuple[int, int]) -> list[Candidate]:
    """Judge pieces that come largest first, down to those that are dust beside a green leaf."""
    candidates, least_area = [], 0.0
    for piece in pieces:
        if piece.area < least_area:
            break
        candidates.append(each := judge(piece, size))
        if each.kind == "leaf" and each.hue == "green" and piece.edge_share < 0.04:
            least_area = max(least_area, 0.005 * piece.area)
    return in_context(candidates)


def judge(piece: Piece, size: tuple[int, int]) -> Candidate:
    """What `piece` is, in a picture of that width and height."""
    if max(piece.mask.shape) < max(5, SPECK * max(size)):
        return Candidate(piece, "neutral", "speck")
    shares = {hue: float(mask.mean()) for hue, mask in hue_masks(piece.colours, piece.ground).items()}
    hue: Hue = "neutral"
    if shares["foreign"] > 0.2:
        hue = "foreign"
    elif shares["green"] + shares["warm"] > 0.4 and not _is_ink(piece):
        hue = "green" if shares["green"] > 0.5 * shares["warm"] else "warm"
    return Candidate(piece, hue, _kind(piece, hue, size), shares["green"])


def _is_ink(piece: Piece) -> bool:
    """Whether it is a thin, colourless line, which takes on the hue of the paper around it."""
    paper, own = complex(*(piece.ground[1:] - 128)), complex(*(piece.colour[1:] - 128))
    if abs(paper) < 6 or piece.thickness > 8:
        return False
    ratio = own / paper
    return abs(ratio.imag) < 0.2 and -0.1 < ratio.real < 1.1


def in_context(candidates: list[Candidate]) -> list[Candidate]:
    """Judge pieces again by their neighbours: patches come in grids, and letters in rows.

    What lies on a made thing is dropped. If it is a leaf on a card, the search of that card finds it.
    """
    things = [each.piece for each in candidates if each.kind in ("made", "other")]
    covers = [thing for thing in things if thing.is_solid][:MOST_COMPARED]
    candidates = [each for each in candidates if not any(cover.encloses(each.piece) for cover in covers)]
    squares = [thing for thing in things if thing.sides[0] < 1.5 * thing.sides[1] and thing.solidity > 0.85]
    marks = [each.piece for each in candidates if each.kind in ("writing", "other", "leaf") and each.hue != "green"]

    def revised(each: Candidate) -> Candidate:
        if each.kind == "leaf" and len(list(_near(each.piece, squares, reach=2))) >= 3:
            return replace(each, kind="made")
        if each.kind == "writing" and each.hue != "foreign" and not any(_near(each.piece, marks, reach=1)):
            return replace(each, kind="leaf")
        return each

    return [revised(each) for each in candidates]


def _near(piece: Piece, others: list[Piece], reach: float) -> Iterator[Piece]:
    """The others of about its size that lie within `reach` of their own lengths."""
    for other in others:
        if other is not piece and 0.2 < piece.area / other.area < 5 and piece.gap_to(other) < reach * other.sides[0]:
            yield other


def _kind(piece: Piece, hue: Hue, size: tuple[int, int]) -> Kind:
    long, short = piece.sides
    is_green = hue == "green" and piece.contrast > 60
    if piece.edge_share > (0.4 if is_green else 0.25) or piece.on_ground < 0.4:
        return "surround"
    if is_along_margin(piece, size) and not (is_green and piece.solidity > 0.6):
        return "surround"
    # A needle or a length of grass is a rectangle too.
    is_strip = long > (6 if is_green else 20) * short
    if (is_box(piece) and not is_strip) or is_disc(piece) or (short > 12 and is_chart(piece)):
        return "made"
    if not is_green and is_writing(piece, max(size)):
        return "writing"
    return "other" if hue == "foreign" else "leaf"


def choose_leaves(candidates: list[Candidate]) -> list[Candidate]:
    """The likeliest leaf, then the others that are large enough beside it. The less alike, the larger one must be."""
    possible = sorted((each for each in candidates if each.kind == "leaf"), key=lambda each: -each.score)
    chosen = possible[:1]
    for other in possible[1:]:
        if _is_companion(other, chosen[0]) and not any(_is_nested(other.piece, each.piece) for each in chosen):
            chosen.append(other)
    return chosen


def _is_nested(one: Piece, other: Piece) -> bool:
    return one.encloses(other) or other.encloses(one)


def _is_companion(other: Candidate, best: Candidate) -> bool:
    piece = other.piece
    share = piece.area / best.piece.area
    is_like = other.hue in (best.hue, "green")
    if piece.edge_share > 0.04:  # A part of a neighbour, a clip or the table, unless it is much like the leaf.
        return is_like and share > 0.3
    if piece.contrast < (0.25 if other.hue == "green" else 0.35) * best.piece.contrast:
        return False
    is_scrap = piece.thickness < 0.25 * best.piece.thickness and (piece.solidity < 0.6 or is_stroke(piece))
    if is_scrap and (other.hue != "green" or share < 0.1):
        return False
    if (
        is_stroke(piece)
        and best.piece.solidity > 0.75
        and not is_stroke(best.piece)
        and piece.sides[0] < 0.7 * best.piece.sides[0]
        and piece.solidity < 0.75
    ):
        return False
    if is_like:
        return share > (0.015 if other.hue == "green" else 0.04)
    if other.hue == "warm":
        return share > 0.1
    # A very dark leaf shows no hue.
    return (
        share > 0.25
        and piece.colour[0] < 70
        and abs(piece.colour[0] - best.piece.colour[0]) < 35
        and piece.thickness > 0.5 * best.piece.thickness
        and not is_ruled(piece)
    )
