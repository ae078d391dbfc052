"""Trace a leaf's edge and holes in the picture's own pixels, where the network knows them only roughly.

The network's map is the prior, and the pixels' colours add their evidence: first on a reduced copy, and then at full
resolution in the narrow band that is still in doubt.
"""

import cv2
import numpy as np

from leafnet.images import Box, MultiscaleImage
from leafnet.leaves.colours import (
    contrast_odds,
    could_be_shadow,
    discriminant,
    frequency_odds,
    logit,
    mean_colour,
    sigmoid,
    sure_weights,
)
from leafnet.leaves.instances import Detection
from leafnet.leaves.network import resized
from leafnet.leaves.outlines import Leaf, leaf_from_mask

ZOOM = 2  # Of the reduced copy, over the network's maps.
MOST_CONTRAST = 3.0  # In log odds, on that copy. So the network keeps what it is sure of, such as glare on a blade.
DOUBTFUL = (20, 235)  # The shares of 255 between which a pixel is decided at full resolution.
HOLE_TOLERANCE = 0.06  # A hole has the ground's colour, to within this share of the way to the leaf's.
SQUARE = np.ones((3, 3), np.uint8)


def trace(detection: Detection, picture: MultiscaleImage, most_side: float = np.inf) -> Leaf | None:
    """The leaf at full resolution, or in about `most_side` pixels if that is less. None if nothing is left of it."""
    scale = min(1, most_side / max(np.subtract(detection.box[2:], detection.box[:2])))
    pixels, covered = picture.region(scale, detection.patch)
    grid = detection.region.shape[::-1]
    size = np.minimum(np.multiply(grid, ZOOM), pixels.shape[1::-1]).tolist()
    reduced = resized(pixels, size)
    # Single pixels, since averaging would mix the colours of leaf and ground.
    samples = cv2.resize(reduced, grid, interpolation=cv2.INTER_NEAREST_EXACT)

    is_neighbour = (detection.tissue > 0.3) & ~detection.region
    is_free = cv2.dilate(is_neighbour.view(np.uint8), SQUARE) == 0
    odds = _placed(logit(detection.tissue * detection.region), detection.patch, covered, size)
    leaf, ground = sure_weights(sigmoid(cv2.resize(odds, grid)))
    # Within the leaf's envelope, a colour counts as the ground's only if it could be the ground in shadow.
    ground *= is_free & ~detection.region
    ground += (1 - detection.tissue) ** 2 * (detection.region & could_be_shadow(samples, mean_colour(samples, ground)))
    odds += frequency_odds(reduced, samples, leaf, ground)
    leaf, ground = sure_weights(sigmoid(cv2.resize(odds, grid)))
    contrast = discriminant(samples, leaf, ground * is_free)
    places = np.flatnonzero(np.abs(odds) < MOST_CONTRAST + 1)
    odds.put(places, odds.take(places) + contrast_odds(reduced, places, contrast).clip(-MOST_CONTRAST, MOST_CONTRAST))

    # The blurred mask leaves a band of three reduced pixels in doubt, and the odds place the edge within a pixel.
    blurred = cv2.blur((odds > 0) * np.float32(1), (3, 3))
    share = cv2.resize(cv2.convertScaleAbs(blurred + sigmoid(odds), alpha=127.5), pixels.shape[1::-1])
    if len(pixels) > len(reduced):
        colours = mean_colour(samples, leaf), mean_colour(samples, ground * is_free)
        _open_pinholes(share, pixels, reduced, odds > 0, *colours)
    places = np.flatnonzero((share >= DOUBTFUL[0]) & (share <= DOUBTFUL[1]))
    share.put(places, 255 * (logit(share.take(places) / np.float32(255)) + contrast_odds(pixels, places, contrast) > 0))
    return leaf_from_mask(cv2.threshold(share, 127, 1, cv2.THRESH_BINARY, share)[1], covered, picture.size)


def _open_pinholes(
    share: np.ndarray,
    pixels: np.ndarray,
    reduced: np.ndarray,
    is_leaf: np.ndarray,
    leaf: np.ndarray,
    ground: np.ndarray,
) -> None:
    """Put in doubt the spots of the ground's own colour that are too small for the network to see."""
    tolerance = HOLE_TOLERANCE * np.linalg.norm(leaf - ground)
    low, high = ground - tolerance, ground + tolerance
    closed = cv2.morphologyEx(is_leaf.view(np.uint8), cv2.MORPH_CLOSE, SQUARE, iterations=ZOOM)
    is_inside = cv2.erode(closed, SQUARE) > 0
    # A larger spot was seen, and was judged to be glare or a sticker.
    seen = cv2.erode(cv2.inRange(reduced, low, high) * is_inside, SQUARE, iterations=ZOOM)
    is_unseen = is_inside & (cv2.dilate(seen, SQUARE, iterations=4 * ZOOM) == 0)
    bare = cv2.erode(cv2.inRange(pixels, low, high), SQUARE)
    cv2.bitwise_and(
        bare, cv2.resize(is_unseen * np.uint8(255), share.shape[::-1], interpolation=cv2.INTER_NEAREST), bare
    )
    if bare.any():
        share[cv2.dilate(bare, SQUARE, iterations=4) > 0] = 128


def _placed(values: np.ndarray, box: Box, covered: Box, size: list[int]) -> np.ndarray:
    """A map of `box`, resampled to a grid of that `size` over the slightly larger box `covered`."""
    source = np.subtract(box[2:], box[:2]) / values.shape[::-1]
    target = np.subtract(covered[2:], covered[:2]) / size
    shift = (np.subtract(covered[:2], box[:2]) + target / 2) / source - 0.5
    matrix = np.column_stack([np.diag(target / source), shift])
    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    return cv2.warpAffine(values.astype(np.float32), matrix, size, flags=flags, borderMode=cv2.BORDER_REPLICATE)
