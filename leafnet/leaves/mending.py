"""Repairs to pieces: parting a leaf from a ruler that it touches, and joining the parts of one leaf."""

from dataclasses import replace

import cv2
import numpy as np

from leafnet.leaves.choice import colour_gap
from leafnet.leaves.forms import is_box, is_chart, is_needle, is_ruled
from leafnet.leaves.ground import SQUARE
from leafnet.leaves.hues import hue_masks
from leafnet.leaves.kinds import Candidate, judge
from leafnet.leaves.pieces import Piece, Scene

MOST_JOINED = 60


def detach(candidate: Candidate, scene: Scene, size: tuple[int, int]) -> list[Candidate]:
    """A partly green piece without its parts that are tags, rulers or the table; or the piece as it is."""
    piece = candidate.piece
    if not 0.02 < candidate.green_share < 0.93 or piece.area < 0.002 * size[0] * size[1]:
        return [candidate]
    if is_chart(piece) and is_box(piece):
        return [candidate]
    step = 1 + int(np.sqrt(piece.mask.size) / 150)
    colours = scene.pixels[piece.window][::step, ::step].astype(np.float32)
    is_green = hue_masks(colours, piece.ground)["green"].view(np.uint8)
    if not (is_green := is_green & piece.mask[::step, ::step]).any():
        return [candidate]
    leaf_colour = np.median(colours[is_green > 0], axis=0)
    green = cv2.resize(cv2.morphologyEx(is_green, cv2.MORPH_OPEN, SQUARE), piece.mask.shape[::-1])
    reach = np.ones((2 * step + 3, 2 * step + 3), np.uint8)
    rest = cv2.morphologyEx(cv2.subtract(piece.mask, green), cv2.MORPH_OPEN, reach)
    unwanted = np.zeros_like(scene.within)
    for part in scene.split(rest, piece.left, piece.top)[:4]:
        if (
            part.area > 0.05 * piece.area
            and judge(part, size).kind in ("made", "surround")
            and _juts(part, piece)
            and np.linalg.norm((part.colour - leaf_colour) * (1, 2, 2)) > 40
        ):
            unwanted[part.window] |= part.filled
    if not unwanted.any():
        return [candidate]
    kept = scene.split(cv2.subtract(piece.mask, cv2.dilate(unwanted[piece.window], reach)), piece.left, piece.top)
    # What is left of a colour chart is square.
    kept = [part for part in kept[:12] if part.area < 0.8 * part.sides[0] * part.sides[1] and not is_ruled(part)]
    leaves = [each for part in kept if (each := judge(part, size)).hue == "green" and each.kind == "leaf"]
    return [candidate, *leaves] if candidate.kind != "leaf" else leaves or [candidate]


def _juts(part: Piece, whole: Piece) -> bool:
    """Whether much of a part's outline is the whole's. That of a sticker on a leaf is not."""
    inner = cv2.erode(whole.filled, np.ones((7, 7), np.uint8), borderValue=(0,))
    x, y = (part.points - (whole.left, whole.top)).T
    return bool(inner[y, x].mean() < 0.6)


def join(candidates: list[Candidate], scene: Scene, size: tuple[int, int]) -> list[Candidate]:
    """Join leaflets, stalks and lengths of needle to the leaf that a faint or broken stalk parted them from."""
    loose = [each for each in candidates if each.kind in ("leaf", "speck", "writing")][:MOST_JOINED]
    done = [each for each in candidates if each not in loose]
    while loose:
        main = loose.pop(0)
        while main.kind != "speck" and (found := _next_part(main, loose)):
            part, bridge = found
            loose.remove(part)
            main = judge(_union(main.piece, part.piece, bridge, scene), size)
            if main.kind == "writing" and is_needle(main.piece):
                main = replace(main, kind="leaf")
        done.append(main)
    return done


def _next_part(main: Candidate, others: list[Candidate]) -> tuple[Candidate, np.ndarray] | None:
    """A candidate that belongs to `main`, and the two points `[2, 2]` where they come closest."""
    whole = main.piece
    reach = max(3.2, 0.12 * whole.sides[0])
    for other in others:
        part = other.piece
        if whole.gap_to(part) > reach or part.edge_share > 0.04 or whole.encloses(part):
            continue
        is_alike = other.hue == main.hue or {other.hue, main.hue} == {"green", "warm"}
        is_hair = whole.thickness < 4 and part.thickness < 4
        is_leaflet = (
            is_alike and other.kind != "speck" and _is_compound(whole) and part.thickness < 1.6 * whole.thickness
        )
        is_line = part.sides[0] > 3 * part.thickness and part.contrast > 0.3 * whole.contrast
        is_stalk = is_line and part.thickness < 0.2 * whole.thickness and part.area < 0.1 * whole.area
        if not (is_hair or is_leaflet or is_stalk):
            continue
        ours, theirs = (each.points[:: 1 + len(each.points) // 500].astype(np.float32) for each in (whole, part))
        gaps = np.abs((ours[:, 0] + 1j * ours[:, 1])[:, None] - (theirs[:, 0] + 1j * theirs[:, 1]))
        row, column = np.unravel_index(gaps.argmin(), gaps.shape)
        # The larger the part, the likelier that it is a leaf of its own.
        is_lesser = part.area < 0.6 * whole.area and colour_gap(part, whole) < 25
        widest = reach if is_lesser else 0.3 * reach
        if gaps[row, column] <= (max(4, widest) if is_leaflet or is_hair else 4):
            return other, np.array([ours[row], theirs[column]], np.int32)
    return None


def _is_compound(piece: Piece) -> bool:
    return piece.solidity < 0.72 and piece.thickness < 0.4 * piece.sides[0] and piece.sides[1] > 2 * piece.thickness


def _union(one: Piece, other: Piece, bridge: np.ndarray, scene: Scene) -> Piece:
    left, top, width, height = cv2.boundingRect(np.concatenate([one.points, other.points]))
    mask = np.zeros((height, width), np.uint8)
    for piece in (one, other):
        mask[piece.top - top :, piece.left - left :][: piece.mask.shape[0], : piece.mask.shape[1]] |= piece.mask
    start, end = (bridge - (left, top)).tolist()
    return scene.piece(cv2.line(mask, start, end, (1,)), left, top)
