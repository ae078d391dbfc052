"""Find the leaves that lie on a plain ground."""

from dataclasses import dataclass, field

import cv2
import numpy as np

from leafnet.images import Box, ImageSource, Picture
from leafnet.leaves.choice import choose_leaves
from leafnet.leaves.ground import find_ground
from leafnet.leaves.pieces import find_pieces

FINDER_VERSION = 1
SEARCH_SIDE = 1000

cv2.setNumThreads(1)  # Callers give each core a picture of its own.


@dataclass(frozen=True, eq=False)
class Leaf:
    """`outline` is `[n, 2]` float32 x, y in full-resolution pixels."""

    outline: np.ndarray

    @property
    def box(self) -> Box:
        (left, top), (right, bottom) = self.outline.min(axis=0).tolist(), self.outline.max(axis=0).tolist()
        return left, top, right, bottom


@dataclass(frozen=True, eq=False)
class Sheet:
    """A picture and the leaves in it."""

    picture: Picture
    is_plain: bool
    ground: tuple[int, int, int]
    leaves: list[Leaf] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)

    @property
    def size(self) -> tuple[int, int]:
        return self.picture.size

    @property
    def px_per_cm(self) -> float | None:
        return self.picture.px_per_cm

    def pixels(self, scale: float) -> np.ndarray:
        return self.picture.pixels(scale)


def find_leaves(source: ImageSource) -> Sheet:
    picture = Picture(source, SEARCH_SIDE * 3 // 4)
    rgb, covered = picture.region(SEARCH_SIDE * 0.7 / max(picture.size))
    if (shrink := SEARCH_SIDE / max(rgb.shape)) < 0.9:
        rgb = cv2.resize(rgb, None, fx=shrink, fy=shrink, interpolation=cv2.INTER_AREA)
    pixels = cv2.cvtColor(rgb, cv2.COLOR_RGB2YCrCb)
    ground = find_ground(pixels)
    if ground is None or ground.blotchiness > 3:
        return Sheet(picture, False, (255, 255, 255))
    red, green, blue = cv2.cvtColor(ground.colour.astype(np.uint8)[None, None], cv2.COLOR_YCrCb2RGB)[0, 0].tolist()
    pieces, _ = find_pieces(pixels, ground)
    chosen = choose_leaves(pieces, ground)
    if not pieces:
        return Sheet(picture, True, (red, green, blue), [], ["no leaf was found"])
    if not chosen or ground.seen.mean() + 1.5 * sum(p.area for p in chosen) / pixels[..., 0].size < 0.45:
        return Sheet(picture, False, (red, green, blue))
    step = (covered[2] - covered[0]) / pixels.shape[1]
    leaves = [
        Leaf(((p.contour + np.array([p.left, p.top]) + 0.5) * step + covered[:2]).astype(np.float32)) for p in chosen
    ]
    return Sheet(picture, True, (red, green, blue), leaves)
