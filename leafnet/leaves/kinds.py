"""What each piece is: possibly a leaf, or something made, written or beside the ground."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Literal

import cv2

from leafnet.leaves.forms import is_along_margin, is_box, is_chart, is_disc, is_ruled, is_ruled_all_round, is_writing
from leafnet.leaves.hues import Hue, hue_masks
from leafnet.leaves.pieces import Piece

Kind = Literal["leaf", "speck", "made", "writing", "surround", "other"]
# How much a pixel of each hue counts toward being the likeliest leaf.
HUE_WEIGHT = {"green": 1.0, "warm": 0.4, "neutral": 0.05}
MOST_COMPARED = 100
SPECK = 0.012  # Of the picture's longer side: 3.5 mm on an A4 page.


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
            least_area = max(least_area, 0.002 * piece.area)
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
    candidates = [each for each in candidates if not any(_hides(cover, each) for cover in covers)]
    squares = [thing for thing in things if thing.sides[0] < 1.5 * thing.sides[1] and thing.solidity > 0.85]
    marks = [each.piece for each in candidates if each.kind in ("writing", "other", "leaf") and each.hue != "green"]
    letters = [each.piece for each in candidates if each.kind == "writing"]
    is_alone = sum(each.kind != "speck" for each in candidates) == 1

    def revised(each: Candidate) -> Candidate:
        if is_alone and each.kind == "made" and _may_be_round_leaf(each):
            return replace(each, kind="leaf")
        if each.kind == "leaf" and len(list(neighbours(each.piece, squares, reach=2))) >= 3:
            return replace(each, kind="made")
        if each.kind in ("leaf", "writing") and any(_is_fringe(each.piece, cover) for cover in covers):
            return replace(each, kind="made")
        if each.kind == "leaf" and each.hue != "green" and len(list(neighbours(each.piece, letters, reach=1))) >= 2:
            return replace(each, kind="writing")
        if each.kind == "writing" and each.hue != "foreign" and not any(neighbours(each.piece, marks, reach=1)):
            return replace(each, kind="leaf")
        return each

    return [revised(each) for each in candidates]


def _may_be_round_leaf(thing: Candidate) -> bool:
    piece = thing.piece
    return thing.hue in ("green", "neutral") and piece.area > 0.95 * piece.filled_area and is_disc(piece)


def _hides(cover: Piece, other: Candidate) -> bool:
    """Whether a piece is part of the thing around it. A green leaf inside a frame of tape is not."""
    return cover.encloses(other.piece) and (other.hue != "green" or other.kind != "leaf" or is_chart(cover))


def _is_fringe(piece: Piece, thing: Piece) -> bool:
    """A sliver along a thing's side: its shadow, or colour that a JPEG has smeared."""
    if piece.area > 0.05 * thing.filled_area or piece.gap_to(thing) > 4:
        return False
    x, y = piece.heart
    return abs(cv2.pointPolygonTest(thing.contour, (x - thing.left, y - thing.top), measureDist=True)) < 6


def neighbours(piece: Piece, others: list[Piece], reach: float) -> Iterator[Piece]:
    """The others of about its size that lie within `reach` of their own lengths."""
    for other in others:
        if other is not piece and 0.2 < piece.area / other.area < 5 and piece.gap_to(other) < reach * other.sides[0]:
            yield other


def _kind(piece: Piece, hue: Hue, size: tuple[int, int]) -> Kind:
    long, short = piece.sides
    is_green = hue == "green" and piece.contrast > 60
    most_on_edge = 0.4 if hue in ("green", "warm") and piece.contrast > 60 else 0.25
    # The lines of ruled paper, or a frame of tape.
    is_ruling = (
        piece.edge_share > 0
        and short > 0.6 * min(size)
        and (piece.solidity < 0.2 or (not is_green and piece.solidity < 0.7 and is_ruled(piece)))
    )
    is_rim = is_along_margin(piece, size) and not (is_green and piece.solidity > 0.6)
    if piece.edge_share > most_on_edge or piece.on_ground < 0.4 or is_ruling or is_rim:
        return "surround"
    # A needle or a length of grass is a rectangle too.
    is_strip = long > (6 if is_green else 20) * short
    # So is a length cut from a large leaf, but its margins are not ruled.
    is_cut = is_green and short > 0.08 * max(size) and piece.colour[0] < 140 and not is_ruled_all_round(piece)
    if (is_box(piece) and not is_strip and not is_cut) or is_disc(piece) or (short > 12 and is_chart(piece)):
        return "made"
    if not is_green and is_writing(piece, max(size)):
        return "writing"
    return "other" if hue == "foreign" else "leaf"
