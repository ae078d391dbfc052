"""Small pictures for a page. Nothing here needs torch."""

import base64
from pathlib import Path

import numpy as np

from leafnet.images import UnreadableImage, load_square
from leafnet.inference.references import SIDE, to_jpeg
from leafnet.preprocessing import Preprocessing


def data_url(picture: np.ndarray | bytes) -> str:
    """`[height, width, 3]` uint8 pixels, or a JPEG, as the `src` of an image."""
    contents = picture if isinstance(picture, bytes) else to_jpeg(picture)
    return "data:image/jpeg;base64," + base64.b64encode(contents).decode()


def thumbnail(file: Path | None, preprocessing: Preprocessing | None = None) -> np.ndarray | None:
    """The whole picture or, if `preprocessing` finds leaves, its first leaf as the network sees it.

    None where the image has gone: a report is still useful without its data.
    """
    if file is None:
        return None
    try:
        return load_square(
            preprocessing.load(file) if preprocessing and preprocessing.find_leaves else file, SIDE, "pad"
        )
    except UnreadableImage:
        return None
