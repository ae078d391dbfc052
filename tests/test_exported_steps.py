"""The preprocessing that an export describes for other programs."""

import io

import numpy as np
import pytest
from PIL import Image

from leafnet import Preprocessing
from leafnet.inference.export import preprocessing_steps


def follow(steps, file):
    """Another program, which knows only the metadata."""
    steps = {step["step"]: step for step in steps}
    image, resize, crop = Image.open(file), steps["resize"], steps["crop"]

    def size(stated):
        if "pad" not in steps:
            return tuple(stated)
        return tuple(max(1, round(length * (steps["pad"]["size"][0] / max(image.size)))) for length in image.size)

    image.draft(None, size(steps["decode"]["jpeg_draft_size"]))
    (width, height), short = image.size, min(image.size)
    central = ((width - short) / 2, (height - short) / 2, (width + short) / 2, (height + short) / 2)
    box = central if "central" in resize["box"] else None
    image = image.resize(size(resize["size"]), Image.Resampling[resize["filter"].upper()], box, resize["reducing_gap"])
    if "pad" in steps:
        pixels, side = np.asarray(image), steps["pad"]["size"][0]
        fill = np.median(np.concatenate([pixels[0], pixels[-1], pixels[:, 0], pixels[:, -1]]), axis=0)
        square = Image.new("RGB", (side, side), tuple(map(int, fill)))
        square.paste(image, ((side - image.width) // 2, (side - image.height) // 2))
        image = square
    return np.asarray(image)[crop["top"] :, crop["left"] :][: crop["size"][1], : crop["size"][0]]


@pytest.mark.parametrize("kind", ["PNG", "JPEG"])
@pytest.mark.parametrize("framing", ["stretch", "crop", "pad"])
def test_the_exported_steps_reproduce_the_pixels(framing, kind):
    file, preprocessing = io.BytesIO(), Preprocessing(32, framing, 0.875)
    Image.fromarray(np.random.default_rng(0).integers(256, size=(333, 500, 3), dtype=np.uint8)).save(file, kind)
    assert np.array_equal(follow(preprocessing_steps(preprocessing), file), preprocessing.load(file.getvalue()))
