"""Generated photos for the timings."""

import numpy as np
from PIL import Image

from leafnet.data.synthetic import draw_leaf
from leafnet.images import in_parallel


def photos(work, count, megapixels, classes=2, suffix="jpg"):
    """Class folders of synthetic leaves, with grain so that they are as heavy to decode as a camera's."""
    folder = work / f"photos-{count}-{classes}-{megapixels}mp-{suffix}"
    height = round((megapixels * 1e6 * 3 / 4) ** 0.5)
    size = (height * 4 // 3, height)
    grain = np.random.default_rng(0).integers(0, 12, (*size[::-1], 1), dtype=np.uint8)

    def draw(number):
        label = number % classes
        if not (file := folder / f"{label}/{number}.{suffix}").exists():
            leaf = draw_leaf(label % 3, label // 3 % 2, label // 6 % 3, np.random.default_rng(number))
            pixels = np.maximum(np.asarray(leaf.resize(size, Image.Resampling.BILINEAR)), 12) - grain
            file.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels).save(file, quality=92)

    list(in_parallel(draw, range(count)))
    return folder
