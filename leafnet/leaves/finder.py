"""Find the leaves that lie on a plain ground."""

from dataclasses import dataclass

import cv2
import numpy as np

from leafnet.images import ImageSource, Picture
from leafnet.leaves.outlines import Leaf, trace
from leafnet.leaves.problems import NO_LEAF, leaf_problems, whole_photo_problems
from leafnet.leaves.search import search

__all__ = ["FINDER_VERSION", "Leaf", "Sheet", "find_leaves"]

FINDER_VERSION = 5  # Part of cache keys: raise it whenever an outline may change.
# The longer side that is searched. Between these, a JPEG's draft or a whole reduction is used as it comes.
LEAST_SIDE, MOST_SIDE = 700, 1100
MOST_RETRACED = 40

cv2.setNumThreads(1)  # Callers give each core a picture of its own.


@dataclass(frozen=True, eq=False)
class Sheet:
    """A picture and the leaves in it. It holds the decoded picture, so keep its `leaves` rather than many sheets.

    Attributes:
        is_plain: Whether there is a plain ground. If not, there are no `leaves`, and the picture is best used whole.
        ground: The ground's red, green and blue; without one, the picture's mean colour.
        leaves: In reading order. A plain ground with no leaves is an empty page.
        problems: What is wrong with the photo, in plain words.
    """

    picture: Picture
    is_plain: bool
    ground: tuple[int, int, int]
    leaves: list[Leaf]
    problems: list[str]

    @property
    def size(self) -> tuple[int, int]:
        """`(width, height)` of the upright picture at full resolution."""
        return self.picture.size

    @property
    def px_per_cm(self) -> float | None:
        """The resolution that a scanner recorded."""
        return self.picture.px_per_cm

    def pixels(self, scale: float) -> np.ndarray:
        """`[h, w, 3]` uint8: the whole upright sRGB picture, at `scale` of full resolution or more, up to 1."""
        return self.picture.pixels(scale)


def find_leaves(source: ImageSource) -> Sheet:
    """Find the leaves in a photo or a scan, and leave out rulers, charts, tags and writing.

    Args:
        source: A path, a file's bytes, a PIL image, or a uint8 RGB array.

    Raises:
        UnreadableImage: If it cannot be decoded.

    >>> page = np.full((300, 400, 3), 240, np.uint8)
    >>> page = cv2.ellipse(page, (200, 150), (80, 30), 0, 0, 360, (60, 120, 50), cv2.FILLED)
    >>> [round(edge) for edge in find_leaves(page).leaves[0].box]
    [120, 120, 281, 181]
    """
    picture = Picture(source, LEAST_SIDE)
    rgb, covered = picture.region(LEAST_SIDE / max(picture.size))
    if max(rgb.shape) > MOST_SIDE:
        # By less than a half, where bilinear sampling misses no pixel and is several times faster than averaging.
        shrink = 900 / max(rgb.shape)
        rgb = cv2.resize(rgb, (max(1, round(rgb.shape[1] * shrink)), max(1, round(rgb.shape[0] * shrink))))
    pixels = cv2.cvtColor(rgb, cv2.COLOR_RGB2YCrCb)
    found = search(pixels)
    if found is None:
        return Sheet(
            picture, False, _rgb(np.array(cv2.mean(pixels)[:3])), [], whole_photo_problems(picture.size, pixels)
        )
    if not found.leaves:
        return Sheet(picture, True, _rgb(found.ground), [], [NO_LEAF])
    step = max(covered[2] - covered[0], covered[3] - covered[1]) / max(pixels.shape[:2])
    pieces = [each.piece for each in found.leaves]
    leaves = [trace(piece, picture, covered[:2], step, retrace=len(pieces) <= MOST_RETRACED) for piece in pieces]
    return Sheet(picture, True, _rgb(found.ground), _in_reading_order(leaves), leaf_problems(leaves, pieces, pixels))


def _rgb(colour: np.ndarray) -> tuple[int, int, int]:
    pixel = colour.round().clip(0, 255).astype(np.uint8)[None, None]
    red, green, blue = cv2.cvtColor(pixel, cv2.COLOR_YCrCb2RGB)[0, 0].tolist()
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
