"""Whether a search can be trusted. Using a photo whole costs less than cropping it to something that is no leaf."""

import cv2
import numpy as np

from leafnet.leaves.forms import is_box, is_chart, is_disc, is_ruled
from leafnet.leaves.ground import Ground
from leafnet.leaves.hues import hue_masks
from leafnet.leaves.kinds import Candidate, neighbours
from leafnet.leaves.pieces import Piece, Scene

NEUTRAL_LIGHT = np.array([0, 128, 128])


def are_marks(leaves: list[Candidate], candidates: list[Candidate], size: tuple[int, int]) -> bool:
    """Whether the likeliest leaves are only the dust, shadows and bits of ruler that an empty page has too."""

    writing = [each.piece for each in candidates if each.kind == "writing"]

    def is_mark(leaf: Candidate) -> bool:
        piece = leaf.piece
        company = sum(each.piece.area > 0.15 * piece.area for each in candidates if each not in leaves)
        height, width = piece.mask.shape
        beyond = piece.left + width, piece.top + height, size[0] - piece.left, size[1] - piece.top
        is_in_margin = min(np.divide(beyond, size * 2)) < 0.17
        is_tiny = piece.sides[0] < 0.022 * max(size)
        if leaf.hue == "green" and piece.contrast > 60:
            return company > 1 and is_in_margin and is_tiny
        is_shade = (
            leaf.hue == "neutral"
            and piece.contrast < 45
            and piece.thickness > 4
            and piece.solidity > 0.4
            and piece.thickness > 0.06 * piece.sides[0]
        )
        is_scrawl = piece.sides[0] < 0.12 * max(size) and (piece.solidity < 0.75 or any(neighbours(piece, writing, 1)))
        is_stray = is_in_margin and (leaf.hue != "warm" or is_scrawl)
        return is_shade or (is_in_margin and is_tiny and company > 0) or (company > 1 and (is_tiny or is_stray))

    return all(map(is_mark, leaves))


def are_credible(leaves: list[Candidate], candidates: list[Candidate], scene: Scene) -> bool:
    """Whether these are leaves on a plain ground, and not patches of a scene or spots on one large leaf."""
    ground, best = scene.ground, leaves[0]
    if best.piece.contrast < 1.5 * scene.faint:
        return False
    area = sum(leaf.piece.filled_area for leaf in leaves)
    if any(each.piece.area > area and _is_subject(each, scene) for each in candidates):
        return False
    if _may_be_blemish(best, ground) or _is_flower(best, ground) or _share_of_frame(leaves, scene) > 0.25:
        return False
    is_bare_page = ground.seen.mean() > 0.85 and ground.mottling < 3
    is_tight_crop = is_clear(best) and best.piece.edge_share == 0 and best.piece.area > 0.35 * scene.within.size
    if ground.colour[0] > 90 and (is_bare_page or is_tight_crop):
        return True
    near = _surroundings(leaves, candidates, scene)
    if not near.any():
        return ground.mottling < 3 and ground.seen.mean() > 0.05
    seen, roughness = float(ground.seen[near].mean()), float(np.median(ground.roughness[near]))
    if is_clear(best):
        return seen > 0.55 and roughness < 12 and ground.seen.mean() + area / scene.within.size > 0.12
    # The shade of foliage is dark and nearly smooth, so a dark ground is held to more.
    light = min(1, 0.35 + float(ground.colour[0]) / 150)
    is_even = roughness < 6.5 * light and ground.mottling < 12 * light**1.5 and ground.blotchiness < 3
    return seen > 0.72 and is_even and ground.spanned.mean() > 0.45


def _may_be_blemish(best: Candidate, ground: Ground) -> bool:
    """Whether the ground may be a leaf that fills the frame, and this a vein or a spot on it."""
    is_mottled = ground.mottling > 3
    if _is_green(ground.colour):
        return best.hue != "green" or is_mottled
    is_strong = np.hypot(*(ground.colour[1:] - 128)) > 0.2 * ground.colour[0]
    is_warm = is_strong and hue_masks(ground.colour, NEUTRAL_LIGHT)["warm"]
    return bool(is_warm and best.hue != "green" and (best.piece.edge_share > 0 or is_mottled))


def _is_subject(thing: Candidate, scene: Scene) -> bool:
    """Whether it is broad, of no regular shape, near the middle and no leaf, and so what the photo is of."""
    piece = thing.piece
    if thing.kind == "leaf" or piece.thickness < 0.1 * max(scene.within.shape) or not _is_central(piece, scene):
        return False
    return piece.edge_share > 0.1 or not (is_ruled(piece) or is_box(piece) or is_disc(piece))


def _is_central(piece: Piece, scene: Scene) -> bool:
    (x, y), (height, width) = piece.heart, scene.within.shape
    return 0.2 < x / width < 0.8 and 0.2 < y / height < 0.8


def is_clear(leaf: Candidate) -> bool:
    """Green and whole, so that less is asked of its ground."""
    return leaf.green_share > 0.6 and leaf.piece.edge_share < 0.03


def _share_of_frame(leaves: list[Candidate], scene: Scene) -> float:
    return sum(leaf.piece.edge_share * len(leaf.piece.contour) for leaf in leaves) / (2 * sum(scene.within.shape))


def _is_flower(best: Candidate, ground: Ground) -> bool:
    """Whether it is a colour photo of something partly white or pink against the dark. A silhouette has one tone."""
    luma, hues = best.piece.colours[:, 0], hue_masks(best.piece.colours, best.piece.ground)
    is_pale = np.percentile(luma, 80) > 175 and luma.std() > 22 and hues["neutral"].mean() < 0.95
    return (
        best.green_share < 0.25
        and ground.colour[0] < best.piece.colour[0]
        and bool(is_pale or hues["foreign"].mean() > 0.05)
    )


def _surroundings(leaves: list[Candidate], candidates: list[Candidate], scene: Scene) -> np.ndarray:
    """Where ground is expected, at its coarse size: near the leaves, and clear of them and of what is explained."""

    def spread(chosen: list[Candidate], radius: int) -> np.ndarray:
        coarse = np.zeros(scene.ground.seen.shape, np.uint8)
        shrink = max(coarse.shape) / max(scene.within.shape)
        for each in chosen:
            line = [(each.piece.points * shrink).astype(np.int32)]
            cv2.drawContours(coarse, line, 0, (1,), cv2.FILLED if each.piece.is_solid else 1)
        return cv2.dilate(coarse, np.ones((2 * radius + 1,) * 2, np.uint8)) > 0

    explained = [each for each in candidates if each.kind in ("made", "writing")]
    inside = cv2.resize(scene.within, scene.ground.seen.shape[::-1], interpolation=cv2.INTER_NEAREST) > 0
    return np.asarray(spread(leaves, 5 if is_clear(leaves[0]) else 10) & ~spread(leaves + explained, 2) & inside)


def _is_green(colour: np.ndarray) -> bool:
    """Whether a ground is the colour of foliage, and not merely paper in a greenish light."""
    is_strong = np.hypot(*(colour[1:] - 128)) > 0.12 * colour[0] + 3 and colour[0] < 200
    return bool(is_strong and hue_masks(colour, NEUTRAL_LIGHT)["green"])


def is_empty(candidates: list[Candidate], scene: Scene) -> bool:
    """Whether nothing here could be a leaf, the ground included."""
    if scene.ground.seen.mean() < 0.5 or _is_green(scene.ground.colour):
        return False
    return not any(_may_be_leaf(each, scene) for each in candidates)


def _may_be_leaf(thing: Candidate, scene: Scene) -> bool:
    piece, side = thing.piece, max(scene.within.shape)
    if is_chart(piece) and is_box(piece):
        return False
    if thing.kind == "leaf" or piece.thickness > 0.2 * side:
        return True
    is_green = thing.green_share > 0.1 and piece.contrast > 60
    is_sizeable = piece.thickness > 0.025 * side or (piece.sides[0] > 0.2 * side and thing.kind != "writing")
    is_plainly_made = thing.kind == "made" and piece.sides[0] < 4 * piece.sides[1]  # A strip may be dry grass.
    return _is_central(piece, scene) and (is_green or (is_sizeable and not is_plainly_made))
