"""Which candidates are leaves, by how they compare with the likeliest of them."""

import numpy as np

from leafnet.leaves.forms import is_ruled, is_stroke
from leafnet.leaves.kinds import MOST_COMPARED, Candidate, neighbours
from leafnet.leaves.pieces import Piece


def choose_leaves(candidates: list[Candidate]) -> list[Candidate]:
    """The likeliest leaf, then the others that are large enough beside it. The less alike, the larger one must be."""
    possible = sorted((each for each in candidates if each.kind == "leaf"), key=lambda each: -each.score)
    chosen = possible[:1]
    strokes = [
        each.piece for each in candidates[:MOST_COMPARED] if each.kind in ("leaf", "writing") and is_stroke(each.piece)
    ]
    for other in possible[1:]:
        if not _is_companion(other, chosen[0]) or any(_is_nested(other.piece, each.piece) for each in chosen):
            continue
        if is_stroke(chosen[0].piece) or not _is_letter(other.piece, chosen[0].piece, strokes):
            chosen.append(other)
    return chosen


def _is_letter(piece: Piece, leaf: Piece, strokes: list[Piece]) -> bool:
    """A bold or green letter: unlike the leaf in colour, and beside a stroke of its own colour."""
    if colour_gap(piece, leaf) < 25 or piece.sides[0] > 1.5 * leaf.sides[0]:
        return False
    return any(colour_gap(piece, stroke) < 35 for stroke in neighbours(piece, strokes, reach=1))


def colour_gap(one: Piece, other: Piece) -> float:
    return float(np.linalg.norm((one.colour - other.colour) * (1, 2, 2)))


def _is_nested(one: Piece, other: Piece) -> bool:
    return one.encloses(other) or other.encloses(one)


def _is_companion(other: Candidate, best: Candidate) -> bool:
    piece, leaf = other.piece, best.piece
    share = piece.area / leaf.area
    is_like = other.hue in (best.hue, "green") or (best.hue == "green" and other.green_share > 0.1)
    if piece.edge_share > 0.04:  # A part of a neighbour, a clip or the table, unless it is much like the leaf.
        return (
            is_like
            and share > 0.3
            and piece.contrast > 0.5 * leaf.contrast
            and piece.thickness > 0.5 * leaf.thickness
            and piece.solidity > 0.7 * leaf.solidity
        )
    if piece.contrast < (0.3 if other.hue == "green" else 0.35) * leaf.contrast or _is_scrap(piece, leaf, is_like):
        return False
    if share < 0.2 and piece.sides[0] > 25 and is_ruled(piece) and not is_ruled(leaf):  # An offcut.
        return False
    if is_like:
        return share > (0.015 if other.green_share > 0.8 else 0.04)
    if other.hue == "warm":
        return share > 0.1
    # A very dark leaf shows no hue.
    return share > 0.15 and colour_gap(piece, leaf) < 35 and not is_stroke(piece) and not is_ruled(piece)


def _is_scrap(piece: Piece, leaf: Piece, is_like: bool) -> bool:
    """A thread, a loose stalk or a scrawl, beside a leaf that is broader."""
    is_thin = piece.thickness < 0.25 * leaf.thickness
    if not is_stroke(piece):
        return is_thin and piece.solidity < 0.6 and (not is_like or piece.area < 0.02 * leaf.area)
    if is_thin and (not is_like or piece.area < 0.1 * leaf.area):
        return True
    return piece.solidity < 0.75 < leaf.solidity and piece.sides[0] < 0.7 * leaf.sides[0] and not is_stroke(leaf)
