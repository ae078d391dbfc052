"""From a file to what a network is given. Fitting, scoring and prediction all go through it."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np

from leafnet.errors import LeafnetError
from leafnet.images import Framing, ImageSource, load_square, load_with_thumbnail
from leafnet.leaves.finder import Sheet, find_leaves
from leafnet.leaves.square import cut_blade, cut_square
from leafnet.leaves.traits import TRAIT_COUNT, traits_of

TRACED_SIDE = 500  # The outline's descriptors see no finer detail, so a large JPEG need not be decoded in full.


class Finding(NamedTuple):
    """What the leaf finder made of one image. With no leaves, the image is used whole unless it `is_empty`."""

    leaves: int = 0
    is_empty: bool = False
    problems: tuple[str, ...] = ()


@dataclass
class Photo:
    """One image, prepared. It has a square for each leaf that was found, or else one square of the whole image.

    Attributes:
        squares: `[squares, stored_size, stored_size, 3]` uint8.
        traits: `[squares, trait_count]` float32 measurements of each square's outline and light.
        outlines: Each leaf's `[points, 2]` x and y, as fractions of the upright picture.
    """

    squares: np.ndarray
    traits: np.ndarray
    finding: Finding = field(default_factory=Finding)
    outlines: list[np.ndarray] = field(default_factory=list)


@dataclass(frozen=True)
class Preprocessing:
    """How a picture becomes the squares that a network sees.

    Args:
        image_size: The side of the network's input, in pixels.
        framing: `stretch` the picture to a square, `crop` its central square, or `pad` it with its border's colour.
        crop_share: The share of that square's side that is kept. The rest is a margin for rotation.
        find_leaves: Cut out each leaf that is found. `framing` then serves only the photos with none.
        blades: Shorten each leaf's stalk, and keep its surroundings on the plant. Formats 3 and 4 did neither.

    >>> Preprocessing(224, framing="pad").load(np.zeros((480, 640, 3), np.uint8)).shape
    (224, 224, 3)
    """

    image_size: int
    framing: Framing = "stretch"
    crop_share: float = 1.0
    find_leaves: bool = False
    blades: bool = True

    def __post_init__(self) -> None:
        if not 16 <= self.image_size <= 4096:
            raise LeafnetError(f"image_size is {self.image_size}; it must be from 16 to 4096 pixels.")
        if not 0.25 <= self.crop_share <= 1:
            raise LeafnetError(f"crop_share is {self.crop_share}; it must be from 0.25 to 1.")

    @property
    def margin(self) -> int:
        return round(self.image_size * (1 / self.crop_share - 1) / 2)

    @property
    def stored_size(self) -> int:
        return self.image_size + 2 * self.margin

    @property
    def trait_count(self) -> int:
        return TRAIT_COUNT if self.find_leaves else 0

    def prepare(self, source: ImageSource) -> Photo:
        """Raises `UnreadableImage`."""
        if self.find_leaves:
            return self._from_sheet(find_leaves(source, TRACED_SIDE))
        return _whole(load_square(source, self.stored_size, self.framing))

    def prepare_with_thumbnail(self, file: Path) -> tuple[Photo, np.ndarray, int]:
        """`prepare`, the whole picture stretched to `[64, 64, 3]` whatever the framing, and its shorter side."""
        if not self.find_leaves:
            square, thumbnail, shorter_side = load_with_thumbnail(file, self.stored_size, self.framing)
            return _whole(square), thumbnail, shorter_side
        sheet = find_leaves(file, TRACED_SIDE)
        return self._from_sheet(sheet), sheet.picture.thumbnail(), min(sheet.size)

    def _from_sheet(self, sheet: Sheet) -> Photo:
        if not sheet.leaves:
            square = load_square(sheet.pixels(self.stored_size / min(sheet.size)), self.stored_size, self.framing)
            return Photo(square[None], traits_of(None)[None], Finding(0, sheet.is_plain, tuple(sheet.problems)))
        cut_leaf = cut_blade if self.blades else cut_square
        cuts = [cut_leaf(sheet, leaf, self.image_size, self.margin) for leaf in sheet.leaves]
        return Photo(
            squares=np.stack([cut.pixels for cut in cuts]),
            traits=np.stack([traits_of(cut) for cut in cuts]),
            outlines=[leaf.outline / np.array(sheet.size, np.float32) for leaf in sheet.leaves],
            finding=Finding(len(cuts), False, tuple(sheet.problems)),
        )

    def centre(self, stored: np.ndarray) -> np.ndarray:
        """`[..., stored_size, stored_size, 3]` to `[..., image_size, image_size, 3]`."""
        kept = slice(self.margin, self.margin + self.image_size)
        return stored[..., kept, kept, :]

    def load(self, source: ImageSource) -> np.ndarray:
        """`[image_size, image_size, 3]` uint8: the first square, as the network sees it when it is evaluated."""
        return self.centre(self.prepare(source).squares[0])


def _whole(square: np.ndarray) -> Photo:
    return Photo(square[None], np.zeros((1, 0), np.float32))
