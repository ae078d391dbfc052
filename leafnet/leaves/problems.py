"""What is wrong with a photo, in plain words."""

import cv2
import numpy as np

from leafnet.leaves.ground import shrunk
from leafnet.leaves.outlines import Leaf
from leafnet.leaves.pieces import Piece, components

NO_LEAF = "no leaf was found"
BLURRED = "the photo is blurred"
LEAST_PIXELS = 40
JUDGED_SIDE = 224  # Blur is judged at the size that a network sees.
MOST_BLUR = 2.0


def leaf_problems(leaves: list[Leaf], pieces: list[Piece], pixels: np.ndarray) -> list[str]:
    """`pieces` are those leaves as they were found in `pixels` (`[h, w, 3]` YCrCb)."""
    problems = []
    if any(_is_cut(piece, pixels.shape[:2]) for piece in pieces):
        problems.append("a leaf is cut by the edge of the photo")
    if any(np.ptp(leaf.outline, axis=0).max() < LEAST_PIXELS for leaf in leaves):
        problems.append("a leaf is too small to show its detail")
    # The likeliest leaves stand for the rest, since one camera took them all.
    if all(_is_blurred(_around(piece, pixels)) for piece in pieces[:3]):
        problems.append(BLURRED)
    if any(map(_is_pair, pieces)):
        problems.append("leaves that touch may have been taken as one")
    return problems


def whole_photo_problems(size: tuple[int, int], pixels: np.ndarray) -> list[str]:
    if max(size) < LEAST_PIXELS:
        return ["the photo is too small to show any detail"]
    return [BLURRED] if _is_blurred(pixels) else []


def _around(piece: Piece, pixels: np.ndarray) -> np.ndarray:
    margin = 4 + max(piece.mask.shape) // 20
    rows, columns = (slice(max(0, part.start - margin), part.stop + margin) for part in piece.window)
    return pixels[rows, columns]


def _is_cut(piece: Piece, shape: tuple[int, ...]) -> bool:
    """Whether the blade runs off the picture. A tip, a stalk or a tight crop meets the edge only briefly."""
    (rows, columns), mask = piece.window, piece.mask
    sides = [
        (rows.start == 0, mask[0]),
        (rows.stop == shape[0], mask[-1]),
        (columns.start == 0, mask[:, 0]),
        (columns.stop == shape[1], mask[:, -1]),
    ]
    contacts = [int(line.sum()) for is_at_edge, line in sides if is_at_edge]
    if not contacts:
        return False
    is_tight_crop = len(contacts) == 4
    share = 0.45 if is_tight_crop else 0.0
    return any(
        is_at_edge and line.sum() > max(0.5 * piece.thickness, 0.04 * piece.sides[0], share * len(line))
        for is_at_edge, line in sides
    )


def _is_blurred(pixels: np.ndarray) -> bool:
    """Whether even the sharpest edges are wide.

    Blurring an edge of width s by t lowers its slope by the ratio r = s / sqrt(s^2 + t^2), so s = t r / sqrt(1 - r^2).
    """
    luma = shrunk(cv2.extractChannel(pixels, 0), JUDGED_SIDE)
    sharp, soft = (_steepest(each) for each in (luma, cv2.GaussianBlur(luma.astype(np.float32), (0, 0), MOST_BLUR)))
    return sharp > 16 and soft > sharp / 2**0.5


def _steepest(luma: np.ndarray) -> float:
    slopes = cv2.magnitude(cv2.Sobel(luma, cv2.CV_32F, 1, 0), cv2.Sobel(luma, cv2.CV_32F, 0, 1)).ravel()
    count = min(max(luma.shape) // 2 + 1, len(slopes))
    return float(np.partition(slopes, -count)[-count:].mean())


def _is_pair(piece: Piece) -> bool:
    """Whether it is two broad blades with a narrow neck. The leaflets of a compound leaf are three or more."""
    if not 0.6 < piece.solidity < 0.88 or piece.thickness < max(12, 0.2 * piece.sides[0]):
        return False
    step = 1 + int(piece.thickness / 40)
    depth = cv2.distanceTransform(np.pad(piece.filled[::step, ::step], 1), cv2.DIST_L2, 3)
    cores = [
        float(depth[window][part > 0].max())
        for window, part in components((depth > 0.45 * depth.max()).view(np.uint8), 4)
    ]
    return len(cores) == 2 and min(cores) > 0.72 * max(cores)
