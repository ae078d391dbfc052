"""Find the leaves in a photo: on paper, on soil or on the plant."""

from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

import cv2
import numpy as np

from leafnet.images import ImageSource, MultiscaleImage
from leafnet.leaves.detection import Detections, detect
from leafnet.leaves.instances import LIKELY, POSSIBLE, Detection
from leafnet.leaves.outlines import Leaf, outline_mask
from leafnet.leaves.problems import edge_contact, leaf_problems, whole_photo_problems
from leafnet.leaves.tracing import trace

__all__ = ["FINDER_VERSION", "Leaf", "LeftOut", "Sheet", "find_leaves"]

FINDER_VERSION = 6  # Part of cache keys and of a model's card: raise it whenever an outline may change.
LEAST_SIDE = 700  # A JPEG is first decoded with a longer side of this or more.
LEAST_RELATIVE_SCORE = 0.7  # To count as a leaf, as a share of the surest leaf's score.
LEAST_SHARE, LEAST_SHARE_IF_CUT = 0.003, 0.25  # Of the largest leaf's area.
LEAST_SCORE_ON_PLANT = 0.6
MOST_EDGE_SHARE = 0.15  # Of an outline, that may be the picture's edge where the ground is not plain.
GREEN = 1.12  # A ground's green over its red and its blue.

GUESS = "nothing looks much like a leaf, so the likeliest thing was taken"
UNSURE = "it does not look enough like one"
FAINT = "it is too small or faint to outline"
SCRAP = "it is a scrap beside the largest leaf"
OUTSIDE = "the edge of the photo cuts it, and little of it shows"
CLOSE_UP = "too little of its outline is in the photo"
BACKGROUND = "on a plant, only the leaf that the photo is of is taken"


class LeftOut(NamedTuple):
    """Something that may be a leaf, and why it is not counted."""

    leaf: Leaf
    reason: str


@dataclass(frozen=True, eq=False)
class Sheet:
    """A picture and the leaves in it. It holds the decoded picture, so keep its `leaves` rather than many sheets.

    Attributes:
        is_plain: Whether the ground is plain. With no leaves, a plain ground is an empty page, and any other picture
            is best used whole.
        is_plant: Whether the picture shows a living plant, and not leaves that were picked.
        ground: The median red, green and blue of what is not leaf.
        leaves: In reading order.
        left_out: What may be a leaf but is not among them.
        problems: What is wrong with the photo, in plain words.
    """

    picture: MultiscaleImage
    is_plain: bool
    is_plant: bool
    ground: tuple[int, int, int]
    leaves: list[Leaf]
    left_out: list[LeftOut]
    problems: list[str]

    @property
    def size(self) -> tuple[int, int]:
        """`(width, height)` of the upright picture at full resolution."""
        return self.picture.size

    @property
    def px_per_cm(self) -> float | None:
        """The resolution across that a scanner recorded."""
        return self.picture.px_per_cm

    def pixels(self, scale: float) -> np.ndarray:
        """`[h, w, 3]` uint8: the whole upright sRGB picture, at `scale` of full resolution or more, up to 1."""
        return self.picture.pixels(scale)


def find_leaves(source: ImageSource, most_side: float = np.inf) -> Sheet:
    """Find the leaves in a photo or a scan, and leave out rulers, charts, tags and writing.

    Args:
        source: A path, a file's bytes, a PIL image, or a uint8 RGB array.
        most_side: A leaf that is longer, in pixels, may be traced on a reduced copy, which is faster.

    Raises:
        UnreadableImage: If it cannot be decoded, or holds more than 1,000 leaves.

    >>> from leafnet.data.synthetic import sample_leaves
    >>> sheet = find_leaves(sample_leaves(1)[0])
    >>> len(sheet.leaves), sheet.is_plain, sheet.problems
    (1, True, [])
    """
    picture = MultiscaleImage(source, LEAST_SIDE)
    detections = detect(picture)
    leaves: list[Leaf] = []
    left_out: list[LeftOut] = []
    largest = 0.0  # The area of the largest leaf so far, though it may have been left out as a close-up.
    for detection in detections.found:
        if detection.score < POSSIBLE:
            continue
        if (leaf := trace(detection, picture, most_side)) is None:
            if detection.score > LIKELY:
                left_out.append(LeftOut(Leaf.from_box(detection.box), FAINT))
            continue
        if reason := _reason_to_leave_out(detection, leaf, largest, picture.size, detections):
            left_out.append(LeftOut(leaf, reason))
        else:
            leaves.append(leaf)
        if reason in (None, CLOSE_UP):
            largest = max(largest, leaf.area, 1)
    ground = red, green, blue = _ground(picture, leaves)
    # A green page with nothing on it may be one leaf that fills the frame.
    is_plain = detections.is_plain and (bool(leaves) or green < GREEN * max(red, blue) + 1)
    is_empty = is_plain and not leaves
    problems = leaf_problems(picture, leaves) if leaves else whole_photo_problems(picture, is_empty)
    if leaves and detections.is_guess:
        problems.append(GUESS)
    for reason, count in Counter(reason for _, reason in left_out).items():
        things = "something that may be a leaf" if count == 1 else f"each of {count} things that may be leaves"
        problems.append(f"{things} was left out, since {reason}")
    return Sheet(picture, is_plain, detections.is_plant, ground, _in_reading_order(leaves), left_out, problems)


def _reason_to_leave_out(
    detection: Detection, leaf: Leaf, largest: float, size: tuple[int, int], detections: Detections
) -> str | None:
    if detection.score < max(LIKELY, LEAST_RELATIVE_SCORE * max(each.score for each in detections.found)):
        return UNSURE
    if detections.is_plant and detection.score < LEAST_SCORE_ON_PLANT:
        return UNSURE
    if not detections.is_plain and edge_contact(leaf, size).sum() > MOST_EDGE_SHARE * cv2.arcLength(leaf.outline, True):
        return CLOSE_UP
    if not largest:
        return None
    if detections.is_plant:
        return BACKGROUND
    share = leaf.area / largest
    if share < LEAST_SHARE_IF_CUT and edge_contact(leaf, size).any():
        return OUTSIDE
    return SCRAP if share < LEAST_SHARE else None


def _ground(picture: MultiscaleImage, leaves: list[Leaf]) -> tuple[int, int, int]:
    pixels, covered = picture.region(64 / max(picture.size))
    bare = pixels[outline_mask([leaf.outline for leaf in leaves], pixels, covered) == 0]
    red, green, blue = np.median(bare if len(bare) else pixels[0], axis=0).astype(int).tolist()
    return red, green, blue


def _in_reading_order(leaves: list[Leaf]) -> list[Leaf]:
    """Row by row, from the left. A row is the highest leaf that is left, and those whose middle is above its foot."""
    boxes = {leaf: leaf.box for leaf in leaves}
    waiting = sorted(leaves, key=lambda leaf: boxes[leaf][1] + boxes[leaf][3])
    ordered: list[Leaf] = []
    while waiting:
        count = sum(boxes[leaf][1] + boxes[leaf][3] <= 2 * boxes[waiting[0]][3] for leaf in waiting)
        ordered += sorted(waiting[:count], key=lambda leaf: boxes[leaf][0] + boxes[leaf][2])
        waiting = waiting[count:]
    return ordered
