"""Small pictures for a page. Nothing here needs torch."""

import base64
from pathlib import Path

import numpy as np

from leafnet.images import UnreadableImage, load_square
from leafnet.inference.references import SIDE, to_jpeg


def data_url(picture: np.ndarray | bytes) -> str:
    """`[height, width, 3]` uint8 pixels, or a JPEG, as the `src` of an image."""
    contents = picture if isinstance(picture, bytes) else to_jpeg(picture)
    return "data:image/jpeg;base64," + base64.b64encode(contents).decode()


def thumbnail(file: Path | None) -> np.ndarray | None:
    """None where the image has gone: a report is still useful without its data."""
    try:
        return load_square(file, SIDE, "pad") if file else None
    except UnreadableImage:
        return None
