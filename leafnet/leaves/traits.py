"""The numbers that go with each square. Saved models depend on their layout and meaning, so neither may change."""

import cv2
import numpy as np

from leafnet.leaves.shape import (
    CURVATURE_WIDTH,
    FORM_WIDTH,
    TEETH_WIDTH,
    curvature_descriptor,
    form_descriptor,
    teeth_descriptor,
)
from leafnet.leaves.square import Cut

COVERAGE_SIDE = 28

IS_LEAF = slice(0, 1)  # One of the three kinds of square. The other traits of a whole photo are 0 too.
WHOLE, CUT_OUT, IN_PLACE = 0, 1, 2
GROUND_COLOUR, LEAF_COLOUR = slice(1, 4), slice(4, 7)  # In CIELAB.
FRAMING = slice(7, 9)  # The logarithms of the leaf's size in the picture and of the picture's proportions.
CURVATURE = slice(FRAMING.stop, FRAMING.stop + CURVATURE_WIDTH)
TEETH = slice(CURVATURE.stop, CURVATURE.stop + TEETH_WIDTH)
FORM = slice(TEETH.stop, TEETH.stop + FORM_WIDTH)
OUTLINE_PARTS, OUTLINE = (CURVATURE, TEETH, FORM), slice(CURVATURE.start, FORM.stop)
COVERAGE = slice(FORM.stop, FORM.stop + COVERAGE_SIDE**2)  # How much of each cell of the square is leaf, row by row.
TRAIT_COUNT = COVERAGE.stop


def mostly_leaves(traits: np.ndarray) -> bool:
    """Whether at least half of `[squares, trait_count]` are of leaves that were found."""
    return bool(traits.size and np.mean(traits[:, IS_LEAF] != WHOLE) >= 0.5)


def traits_of(cut: Cut | None) -> np.ndarray:
    """`[TRAIT_COUNT]` float32."""
    traits = np.zeros(TRAIT_COUNT, np.float32)
    if cut is None:
        return traits
    traits[IS_LEAF] = IN_PLACE if cut.is_in_place else CUT_OUT
    colours = np.array([[cut.ground, cut.colour]], np.float32) / 255
    traits[GROUND_COLOUR], traits[LEAF_COLOUR] = cv2.cvtColor(colours, cv2.COLOR_RGB2Lab)[0]
    # Proportions count threefold, since a camera never changes them and a leaf's size varies by itself.
    traits[FRAMING] = np.log(cut.area_share) / 2, 3 * np.log(cut.proportions)
    traits[CURVATURE] = curvature_descriptor(cut.points)
    traits[TEETH] = teeth_descriptor(cut.points)
    traits[FORM] = form_descriptor(cut.points, cut.angle)
    traits[COVERAGE] = cv2.resize(cut.mask, (COVERAGE_SIDE, COVERAGE_SIDE), interpolation=cv2.INTER_AREA).ravel() / 255
    return traits
