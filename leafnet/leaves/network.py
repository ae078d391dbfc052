"""The finder's segmentation network. bench/finder/train.py makes its weights."""

import math
from functools import cache
from importlib.resources import files
from typing import TYPE_CHECKING, NamedTuple

import cv2
import numpy as np

from leafnet.images import border_colour

if TYPE_CHECKING:
    import onnxruntime

STRIDE, MOST_ASPECT = 32, 2
SPREAD = np.linspace(-1, 1, 20)


class Maps(NamedTuple):
    """What the network sees in a picture, as probabilities.

    Attributes:
        pixels: `[h, w, 3]` uint8, the picture as it was seen.
        tissue: `[h, w]`, the share of each pixel that is leaf.
        envelopes: `[h, w]`, each leaf as one piece, with its holes and narrow gaps filled and its stalks thickened.
        contacts: `[h, w]`, where two leaves meet.
        plain: That the ground is plain.
        plant: That the picture shows a living plant, in which case the maps hold only the leaf that it is of.
    """

    pixels: np.ndarray
    tissue: np.ndarray
    envelopes: np.ndarray
    contacts: np.ndarray
    plain: float
    plant: float


@cache
def _session() -> onnxruntime.InferenceSession:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1  # Callers give each core a picture of its own.
    options.enable_mem_pattern = False  # It would keep a plan for every size of picture.
    model = files("leafnet.leaves").joinpath("finder.onnx").read_bytes()
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def ground_colour(pixels: np.ndarray) -> np.ndarray:
    """`[3]` float32: the median colour outside the picture's middle. The network was trained with it."""
    rows, columns = (np.linspace(0.02 * side, 0.98 * side, len(SPREAD)).astype(int) for side in pixels.shape[:2])
    return np.median(pixels[rows][:, columns][np.hypot(SPREAD, SPREAD[:, None]) > 0.7], axis=0).astype(np.float32)


def segment(pixels: np.ndarray, side: float) -> Maps:
    """The maps of `[h, w, 3]` uint8 RGB pixels, which are first resized to about `side` squared."""
    shape = np.array(pixels.shape[:2])
    # The network learnt from no longer pictures, so these get margins of their border's colour.
    padded = np.maximum(shape, shape.max() / MOST_ASPECT)
    seen = STRIDE * np.rint(padded * side / np.sqrt(padded.prod()) / STRIDE).astype(int)
    height, width = np.rint(seen * shape / padded).astype(int).clip(1).tolist()
    pixels = resized(pixels, (width, height))
    top, left = (seen - (height, width)) // 2
    inner = np.s_[top : top + height, left : left + width]
    shown = pixels
    if (height, width) != tuple(seen):
        shown = np.full((*seen, 3), border_colour(pixels), np.uint8)
        shown[inner] = pixels
    maps, (plain, plant) = _session().run(None, {"pixels": shown, "ground": ground_colour(shown)})
    return Maps(pixels, maps[0][inner], maps[1][inner], maps[2][inner], float(plain), float(plant))


def resized(pixels: np.ndarray, size: list[int] | tuple[int, ...]) -> np.ndarray:
    """To `(width, height)` without aliasing. Halving is several times faster than averaging over any other area."""
    while pixels.shape[1] >= 2 * size[0] and pixels.shape[0] >= 2 * size[1]:
        half = math.ceil(pixels.shape[1] / 2), math.ceil(pixels.shape[0] / 2)
        pixels = cv2.resize(pixels, half)
    return cv2.resize(pixels, size)
