"""The search of one reduced picture: its ground, its pieces, and whether the result can be trusted."""

from dataclasses import replace
from typing import NamedTuple

import cv2
import numpy as np

from leafnet.leaves.choice import Candidate, choose_leaves, hue_masks, is_chart, is_ruled, is_writing, judge, judge_all
from leafnet.leaves.ground import Ground, find_ground
from leafnet.leaves.mending import detach, join
from leafnet.leaves.pieces import Piece, Scene

MOST_BLOTCHY = 3.0
MOST_GRAIN = 16
MOST_CARDS = 8


class Found(NamedTuple):
    """The leaves, likeliest first, and their ground's colour in YCrCb. An empty page has no leaves."""

    leaves: list[Candidate]
    ground: np.ndarray


def search(pixels: np.ndarray, within: np.ndarray | None = None, depth: int = 2) -> Found | None:
    """Search `[h, w, 3]` YCrCb pixels, or the part that the mask `within` marks. None means no plain ground.

    A card on a table, or a page on a card, is a ground of its own, and is searched in turn, `depth` deep.
    """
    ground = find_ground(pixels, within)
    if ground is None or ground.blotchiness > MOST_BLOTCHY:
        return None
    scene = Scene(pixels, ground, within)
    if scene.grain > MOST_GRAIN:
        return None
    size = pixels.shape[1], pixels.shape[0]
    judged = judge_all((_solid(piece, scene) for piece in scene.pieces()), size)
    candidates = join([part for each in judged for part in detach(each, scene, size)], scene, size)
    leaves = choose_leaves(candidates)
    if leaves and not _are_credible(leaves, candidates, scene):
        leaves = []
    cards = _cards(candidates, leaves, pixels[..., 0].size) if depth else []
    on_cards = [_search_card(card.piece, pixels, depth - 1) for card in cards]
    if leaves := choose_leaves([*leaves, *(leaf for found in on_cards for leaf in found or [])]):
        return Found(leaves, leaves[0].piece.ground)
    is_unsure = any(found is None and card.kind == "made" for card, found in zip(cards, on_cards, strict=True))
    return Found([], ground.colour) if _is_empty(candidates, scene) and not is_unsure else None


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
        if each.kind in ("made", "surround", "other") and piece.filled_area > least_area and piece.is_solid:
            long, short = piece.sides
            if piece.filled_area > 0.6 * long * short and long < 5 * short and not is_chart(piece):
                cards.append(each)
    return sorted(cards, key=lambda each: -each.piece.filled_area)[:MOST_CARDS]


def _search_card(card: Piece, pixels: np.ndarray, depth: int) -> list[Candidate] | None:
    """The leaves on it, in the coordinates of `pixels`. None if it is no plain ground."""
    found = search(pixels[card.window], cv2.erode(card.filled, np.ones((5, 5), np.uint8), borderValue=(0,)), depth)
    if found is None:
        return None
    leaves = []
    for leaf in found.leaves:
        piece, side = leaf.piece, max(pixels.shape)
        is_small = leaf.hue != "green" and piece.sides[1] < 0.04 * side
        if not (is_small and (len(found.leaves) > 1 or is_writing(piece, side))):  # That is the print on a tag.
            leaves.append(replace(leaf, piece=replace(piece, left=piece.left + card.left, top=piece.top + card.top)))
    return leaves


def _are_credible(leaves: list[Candidate], candidates: list[Candidate], scene: Scene) -> bool:
    """Whether these are leaves on a plain ground, and not patches of a scene or spots on one large leaf."""
    ground, best = scene.ground, leaves[0]
    if best.piece.contrast < 1.5 * scene.faint:
        return False
    area = sum(leaf.piece.filled_area for leaf in leaves)
    for each in candidates:  # A larger thing of no regular shape is the subject of the photo.
        if (
            each.kind == "other"
            and each.piece.area > area
            and each.piece.thickness > 0.1 * max(scene.within.shape)
            and not is_ruled(each.piece)
            and each.piece.edge_share < 0.2
        ):
            return False
    if _is_green(ground.colour) and (best.hue != "green" or ground.mottling > 3):
        return False
    if _share_of_frame(leaves, scene) > 0.25 or _is_flower(best, ground):
        return False
    near = _surroundings(leaves, candidates, scene)
    if not near.any():
        return ground.mottling < 3 and ground.seen.mean() > 0.05
    seen, roughness = float(ground.seen[near].mean()), float(np.median(ground.roughness[near]))
    if best.green_share > 0.8 and best.piece.edge_share < 0.03:
        return seen > 0.55 and roughness < 9 and ground.seen.mean() + area / scene.within.size > 0.12
    # The shade of foliage is dark and nearly smooth, so a dark ground is held to more.
    light = min(1, 0.35 + float(ground.colour[0]) / 200)
    return seen > 0.72 and roughness < 6.5 * light and ground.mottling < 9 * light and ground.spanned.mean() > 0.45


def _share_of_frame(leaves: list[Candidate], scene: Scene) -> float:
    return sum(leaf.piece.edge_share * len(leaf.piece.contour) for leaf in leaves) / (2 * sum(scene.within.shape))


def _is_flower(best: Candidate, ground: Ground) -> bool:
    """Whether it is a colour photo of something partly white or pink against the dark. A silhouette has one tone."""
    luma, hues = best.piece.colours[:, 0], hue_masks(best.piece.colours, best.piece.ground)
    is_pale = np.percentile(luma, 80) > 175 and luma.std() > 22 and hues["neutral"].mean() < 0.95
    return (
        best.green_share < 0.8
        and ground.colour[0] < best.piece.colour[0]
        and bool(is_pale or hues["foreign"].mean() > 0.05)
    )


def _surroundings(leaves: list[Candidate], candidates: list[Candidate], scene: Scene) -> np.ndarray:
    """Where ground is expected, at its coarse size: near the leaves, and clear of them and of what is explained."""

    def spread(chosen: list[Candidate], radius: int) -> np.ndarray:
        mask = np.zeros_like(scene.within)
        for each in chosen:
            mask[each.piece.window] |= each.piece.filled if each.piece.is_solid else each.piece.mask
        coarse = cv2.resize(mask * np.uint8(255), scene.ground.seen.shape[::-1], interpolation=cv2.INTER_AREA)
        return cv2.dilate(coarse, np.ones((2 * radius + 1,) * 2, np.uint8)) > 0

    explained = [each for each in candidates if each.kind in ("made", "writing")]
    inside = cv2.resize(scene.within, scene.ground.seen.shape[::-1], interpolation=cv2.INTER_NEAREST) > 0
    return np.asarray(spread(leaves, 10) & ~spread(leaves + explained, 2) & inside)


def _is_green(colour: np.ndarray) -> bool:
    """Whether a ground is the colour of foliage, and not merely paper in a greenish light."""
    is_strong = np.hypot(*(colour[1:] - 128)) > 0.12 * colour[0] + 3 and colour[0] < 200
    return bool(is_strong and hue_masks(colour, np.array([0, 128, 128]))["green"])


def _is_empty(candidates: list[Candidate], scene: Scene) -> bool:
    """Whether nothing here could be a leaf, the ground included."""
    ground = scene.ground
    if ground.seen.mean() < 0.5 or _is_green(ground.colour):
        return False
    for each in candidates:
        is_large = each.piece.thickness > 0.2 * max(scene.within.shape)
        if each.kind == "leaf" or is_large or each.hue == "green":
            return False
    return True
