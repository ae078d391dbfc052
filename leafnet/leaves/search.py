"""The search of one reduced picture: its ground, its pieces, and whether the result can be trusted."""

from dataclasses import replace
from typing import NamedTuple

import cv2
import numpy as np

from leafnet.leaves.choice import choose_leaves
from leafnet.leaves.forms import is_chart, is_needle, is_writing
from leafnet.leaves.ground import EDGE_STEP, find_ground
from leafnet.leaves.kinds import Candidate, judge, judge_all
from leafnet.leaves.mending import detach, join
from leafnet.leaves.pieces import Piece, Scene
from leafnet.leaves.trust import are_credible, are_marks, is_clear, is_empty

# In levels of 255. The blurred background of a field photo is mostly dark, so a dark ground is allowed less.
MOST_BLOTCHY, MOST_BLOTCHY_IF_DARK = 4.5, 3
MOST_GRAIN = 16
MOST_CARDS = 8


class Found(NamedTuple):
    """The leaves, likeliest first, and their ground's colour in YCrCb. An empty page has no leaves."""

    leaves: list[Candidate]
    ground: np.ndarray


def search(pixels: np.ndarray) -> Found | None:
    """Search `[h, w, 3]` YCrCb pixels. None means that there is no plain ground."""
    if found := _search(pixels, None, depth=2):
        return found
    # Ruled paper and cloth are plain once their lines are filtered out. That costs stalks, so it comes second.
    luma, red, blue = np.median(pixels[::16, ::16].reshape(-1, 3), axis=0)
    if luma > 130 and np.hypot(red - 128, blue - 128) < 15 and max(pixels.shape) > 400:
        found = _search(cv2.medianBlur(pixels, 5), None, depth=0, edge_step=2 * EDGE_STEP)
        if found and found.leaves and is_clear(found.leaves[0]):
            return found
    return None


def _search(pixels: np.ndarray, within: np.ndarray | None, depth: int, edge_step: float = EDGE_STEP) -> Found | None:
    """Search the part that the mask `within` marks, or all.

    A card on a table, or a page on a card, is a ground of its own, and is searched in turn, `depth` deep.
    """
    ground = find_ground(pixels, within, edge_step)
    if ground is None or ground.blotchiness > (MOST_BLOTCHY if ground.colour[0] > 90 else MOST_BLOTCHY_IF_DARK):
        return None
    scene = Scene(pixels, ground, within)
    if scene.grain > MOST_GRAIN:
        return None
    size = pixels.shape[1], pixels.shape[0]
    judged = judge_all((_solid(piece, scene) for piece in scene.pieces()), size)
    candidates = join([part for each in judged for part in detach(each, scene, size)], scene, size)
    leaves = choose_leaves(candidates)
    while leaves and are_marks(leaves, candidates, size):
        candidates = [replace(each, kind="speck") if each in leaves else each for each in candidates]
        leaves = choose_leaves(candidates)
    if leaves and not are_credible(leaves, candidates, scene):
        leaves = []
    cards = _cards(candidates, leaves, pixels[..., 0].size) if depth else []
    on_cards = [_search_card(card.piece, pixels, depth - 1) for card in cards]
    on_top = [found for found in on_cards if found and not are_marks(found, candidates, size)]
    if leaves := choose_leaves([*leaves, *(leaf for found in on_top for leaf in found)]):
        return Found(leaves, leaves[0].piece.ground)
    # A made thing that could not be searched, or that holds one doubtful mark, may yet hold a leaf.
    is_unsure = any(
        (found is None or len(found) == 1) and card.kind == "made" for card, found in zip(cards, on_cards, strict=True)
    )
    return Found([], ground.colour) if is_empty(candidates, scene) and not is_unsure else None


def _solid(piece: Piece, scene: Scene) -> Piece:
    """A leaf that was drawn as a line stands for all that the line encloses."""
    is_large = max(piece.mask.shape) > 0.1 * max(scene.within.shape)
    if is_large and not piece.is_solid and piece.thickness < 0.08 * piece.sides[1] and piece.edge_share == 0:
        filled = replace(piece, mask=piece.filled)
        if judge(filled, (scene.within.shape[1], scene.within.shape[0])).kind == "leaf":
            return filled
    return piece


def _cards(candidates: list[Candidate], leaves: list[Candidate], picture_area: int) -> list[Candidate]:
    """The largest things that are not leaves themselves, and that a leaf could lie on."""
    least_area = max(400, 0.002 * picture_area, 2 * leaves[0].piece.area if leaves else 0)
    cards = []
    for each in candidates:
        piece = each.piece
        if leaves and piece.encloses(leaves[0].piece) and each.kind == "surround":
            continue
        if each.kind in ("made", "surround", "other") and piece.filled_area > least_area and piece.is_solid:
            long, short = piece.sides
            if piece.filled_area > 0.6 * long * short and long < 5 * short and not is_chart(piece):
                cards.append(each)
    return sorted(cards, key=lambda each: -each.piece.filled_area)[:MOST_CARDS]


def _search_card(card: Piece, pixels: np.ndarray, depth: int) -> list[Candidate] | None:
    """The leaves on it, in the coordinates of `pixels`. None if it is no plain ground."""
    found = _search(pixels[card.window], cv2.erode(card.filled, np.ones((5, 5), np.uint8), borderValue=(0,)), depth)
    if found is None:
        return None
    leaves = []
    for leaf in found.leaves:
        piece, side = leaf.piece, max(pixels.shape)
        is_small = leaf.hue != "green" and piece.sides[1] < 0.04 * side
        is_print = is_small and (len(found.leaves) > 1 or (is_writing(piece, side) and not is_needle(piece)))
        if not is_print:
            leaves.append(replace(leaf, piece=replace(piece, left=piece.left + card.left, top=piece.top + card.top)))
    return leaves
