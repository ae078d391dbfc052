"""The colours that leaves have, and those that they do not."""

from typing import Literal

import numpy as np

Hue = Literal["green", "warm", "neutral", "foreign"]
# Directions in the (Cr, Cb) plane, in degrees from pure Cr: red is 19, yellow 81, green 142, cyan 199, blue 261.
WARM_FROM, OLIVE_FROM, GREEN_FROM, GREEN_TO = -20, 68, 84, 188


def hue_masks(colours: np.ndarray, ground: np.ndarray) -> dict[Hue, np.ndarray]:
    """Which of `colours` (`[..., 3]` YCrCb) have each hue: green, warm (yellow, brown, red), neutral or foreign.

    A nearly grey ground is taken to show the light's colour, and that cast is removed first.
    """
    luma, chroma = colours[..., 0], colours[..., 1:] - 128
    cast = (ground[1:] - 128) / (ground[0] + 1)
    if ground[0] > 60 and np.hypot(*cast) < 0.12:
        chroma = chroma - cast * np.minimum(luma, ground[0])[..., None]
    angle = np.degrees(np.arctan2(-chroma[..., 1], chroma[..., 0]))
    angle = np.where(angle < WARM_FROM, angle + 360, angle)
    strength = np.hypot(chroma[..., 0], chroma[..., 1])
    is_tinted = strength > 2 + 0.035 * luma
    green_from = np.where(luma < 130, OLIVE_FROM, GREEN_FROM)  # A dark yellow is olive green.
    green = is_tinted & (angle >= green_from) & (angle < GREEN_TO)
    warm = is_tinted & (angle < green_from) & (strength > 8)  # Black ink is faintly brown.
    # Gloss, bloom and purple pigment give leaves a weak tint of any hue.
    foreign = (angle >= GREEN_TO) & (strength > max(16, 0.7 * np.hypot(*(ground[1:] - 128))))
    is_pink = warm & (angle < 10) & (luma > 90) & (strength > 16)
    warm, foreign = warm & ~is_pink, foreign | is_pink
    return {"green": green, "warm": warm, "foreign": foreign, "neutral": ~(green | warm | foreign)}
