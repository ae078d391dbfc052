"""What is wrong with a photo, in plain words."""

import cv2
import numpy as np

from leafnet.images import Box, MultiscaleImage
from leafnet.leaves.network import resized
from leafnet.leaves.outlines import Leaf

NO_LEAF = "no leaf was found"
BLURRED = "the photo is blurred"
CUT = "a leaf is cut by the edge of the photo"
SMALL = "a leaf is too small to show its detail"
SPOILING = (BLURRED, CUT, SMALL)  # Taking the photo again puts these right.
LEAST_PIXELS = 40
JUDGED_SIDE = 224  # Blur is judged at the size that a network sees.
MOST_BLUR = 2.0


def leaf_problems(picture: MultiscaleImage, leaves: list[Leaf]) -> list[str]:
    """`leaves` has the largest first."""
    problems = []
    if any(_is_cut(leaf, picture.size) for leaf in leaves):
        problems.append(CUT)
    if any(np.ptp(leaf.outline, axis=0).max() < LEAST_PIXELS for leaf in leaves):
        problems.append(SMALL)
    # The largest leaves stand for the rest, since one camera took them all.
    if all(_is_blurred(picture, leaf.box) for leaf in leaves[:3]):
        problems.append(BLURRED)
    return problems


def whole_photo_problems(picture: MultiscaleImage, is_empty: bool) -> list[str]:
    if max(picture.size) < LEAST_PIXELS:
        return ["the photo is too small to show any detail"]
    if is_empty:
        return [NO_LEAF]
    return [BLURRED] if _is_blurred(picture, (0, 0, *picture.size)) else []


def edge_contact(leaf: Leaf, size: tuple[int, int]) -> np.ndarray:
    """`[4]`: the length of its outline that runs along the picture's left, top, right and bottom edges."""
    lengths = np.linalg.norm(leaf.outline - np.roll(leaf.outline, 1, axis=0), axis=1)
    return np.asarray(lengths @ np.hstack([leaf.outline < 1, leaf.outline > np.subtract(size, 1)]))


def _is_cut(leaf: Leaf, size: tuple[int, int]) -> bool:
    """Whether the blade runs off the picture. A tip, a stalk or a tight crop meets the edge only briefly."""
    contact = edge_contact(leaf, size)
    if contact.all():
        return bool((contact > 0.45 * np.array(size[::-1] * 2)).any())
    length = np.ptp(leaf.outline, axis=0).max()
    return bool(contact.max() > max(0.6 * leaf.area / max(length, 1), 0.04 * length))


def _is_blurred(picture: MultiscaleImage, box: Box) -> bool:
    """Whether even the sharpest edges in and around the box are wide.

    Blurring an edge of width s by t lowers its slope by the ratio r = s / sqrt(s^2 + t^2), so s = t r / sqrt(1 - r^2).
    """
    left, top, right, bottom = box
    length = max(right - left, bottom - top, 1)
    margin = 4 + length / 20
    pixels = picture.pixels(
        min(1, JUDGED_SIDE / length), (left - margin, top - margin, right + margin, bottom + margin)
    )
    shrink = min(1, JUDGED_SIDE / max(pixels.shape))
    luma = resized(
        cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY), [max(1, round(shrink * side)) for side in pixels.shape[1::-1]]
    )
    sharp, soft = (_steepest(each) for each in (luma, cv2.GaussianBlur(luma.astype(np.float32), (0, 0), MOST_BLUR)))
    return sharp > 16 and soft > sharp / 2**0.5


def _steepest(luma: np.ndarray) -> float:
    slopes = cv2.magnitude(cv2.Sobel(luma, cv2.CV_32F, 1, 0), cv2.Sobel(luma, cv2.CV_32F, 0, 1)).ravel()
    count = min(max(luma.shape) // 2 + 1, len(slopes))
    return float(np.partition(slopes, -count)[-count:].mean())
