"""Random numbers, and the few drawing steps that sprites, grounds and scenes share.

A sprite is `[h, w, 4]` uint8 RGBA with premultiplied colours, so that it can be resized and turned as it is.
"""

import math

import cv2
import numpy as np

random = np.random.default_rng(0)
uniform = random.uniform


def reseed(seed):
    random.bit_generator.state = np.random.default_rng(seed).bit_generator.state


def chance(probability):
    return random.random() < probability


def integer(low, high):
    """From `low` to `high`, both included."""
    return int(random.integers(low, high + 1))


def log_uniform(low, high):
    return math.exp(uniform(math.log(low), math.log(high)))


def pick(choices):
    return choices[random.integers(len(choices))]


def pick_weighted(weights):
    """A key of `weights`, with a probability in proportion to its value."""
    totals = np.cumsum(list(weights.values()))
    return list(weights)[np.searchsorted(totals, uniform(0, totals[-1]))]


def near(colour, spread=10):
    """A colour like this one, somewhat lighter or darker."""
    return tuple((np.array(colour) * uniform(0.85, 1.15) + random.normal(0, spread, 3)).clip(0, 255).tolist())


def any_colour():
    return tuple(uniform(0, 255, 3).tolist())


class Pool:
    """Things that are slow to make. Each is used about `uses` times before a new one takes its place."""

    def __init__(self, make, size, uses):
        self.make, self.size, self.uses, self.items = make, size, uses, []

    def draw(self):
        if self.items and not chance(1 / self.uses):
            return pick(self.items)
        self.items = [*self.items[-self.size :], self.make()]
        return self.items[-1]


def noise(shape, cells, stretch=1.0):
    """`[h, w]` smooth float32 noise with a deviation near 1, and about `cells` waves across."""
    coarse = random.standard_normal((max(2, int(cells * stretch)), max(2, int(cells))), np.float32)
    return cv2.resize(coarse, (shape[1], shape[0]), interpolation=cv2.INTER_CUBIC)


def soft_step(values, width):
    """From 0 to 1 as `values` cross zero."""
    return np.clip(values / np.float32(width) + 0.5, 0, 1)


def mix(pixels, colour, share):
    """Move uint8 RGB pixels toward a colour or a picture, by an `[h, w]` float32 share."""
    other = colour if isinstance(colour, np.ndarray) else flat(pixels.shape, colour)
    return cv2.blendLinear(other, pixels, share, 1 - share)


def shade(pixels, gain):
    """Multiply uint8 RGB pixels by an `[h, w]` float32 gain."""
    return cv2.multiply(pixels, cv2.merge([gain] * 3), dtype=cv2.CV_8U)


def flat(shape, colour):
    return cv2.rectangle(np.empty((*shape[:2], 3), np.uint8), (0, 0), (shape[1], shape[0]), colour, cv2.FILLED)


def corners(points):
    """Complex points as OpenCV's drawing functions take them with `shift=4`."""
    return np.rint(16 * np.stack([points.real, points.imag], axis=1)).astype(np.int32)


def fill(canvas, points, colour):
    return cv2.fillPoly(canvas, [corners(points)], colour, cv2.LINE_AA, shift=4)


def stroke(canvas, points, colour, width):
    return cv2.polylines(canvas, [corners(points)], False, colour, max(1, round(width)), cv2.LINE_AA, shift=4)


def curve(start, end, bend):
    along = np.linspace(0, 1, 24)
    return start + (end - start) * (along + 4j * bend * along * (1 - along))


def blob(centre, radius, roughness):
    """The outline of an irregular spot."""
    angles = np.linspace(0, 2 * np.pi, 40, endpoint=False)
    waves = sum(random.normal(0, roughness / order) * np.cos(order * angles + uniform(0, 7)) for order in (2, 3, 5, 8))
    return centre + radius * np.exp(waves + 1j * angles)


def sprite_of(pixels, alpha):
    return cv2.merge([*cv2.split(cv2.multiply(pixels, cv2.merge([alpha] * 3), scale=1 / 255)), alpha])


def trimmed(sprite):
    left, top, width, height = cv2.boundingRect(np.ascontiguousarray(sprite[..., 3]))
    return sprite[top : top + height, left : left + width] if width else sprite


def posed(sprite, length, degrees, squeeze=1.0):
    """The sprite, or any image, with a longer side of `length`, made narrower or wider, and then turned."""
    scale = length / max(sprite.shape[:2])
    while scale < 0.6 and min(sprite.shape[:2]) > 3:  # A warp alone would alias.
        sprite, scale = cv2.pyrDown(sprite), 2 * scale
    height, width = sprite.shape[:2]
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    linear = scale * np.array([[cos, -sin * squeeze], [sin, cos * squeeze]])
    size = np.ceil(np.abs(linear) @ (width, height)).astype(int) + 4
    shift = (size - 1) / 2 - linear @ (width - 1, height - 1) / 2
    return cv2.warpAffine(sprite, np.column_stack([linear, shift]), size.tolist())


def windows(canvas_shape, sprite_shape, centre):
    """The slices of a canvas and of a sprite that coincide when the sprite's middle is at the complex `centre`."""
    outer, inner = [], []
    for middle, side, limit in zip((centre.imag, centre.real), sprite_shape, canvas_shape, strict=False):
        start = round(middle - side / 2)
        low = min(max(start, 0), limit)
        high = max(min(start + side, limit), low)
        outer.append(slice(low, high))
        inner.append(slice(max(low - start, 0), max(low - start, 0) + high - low))
    return tuple(outer), tuple(inner)


def paste(canvas, sprite, centre):
    """Lay a sprite on an RGB or RGBA canvas, in place."""
    outer, inner = windows(canvas.shape, sprite.shape, centre)
    if (part := sprite[inner]).size:
        channels = canvas.shape[2]
        kept = cv2.multiply(canvas[outer], cv2.merge([255 - part[..., 3]] * channels), scale=1 / 255)
        canvas[outer] = cv2.add(kept, part if channels == 4 else cv2.cvtColor(part, cv2.COLOR_RGBA2RGB))


def cast_shadow(canvas, sprite, centre, blur, depths):
    """Darken a canvas in place, by the shares `depths` of its red, green and blue."""
    margin = math.ceil(2 * blur)
    alpha = cv2.copyMakeBorder(sprite[..., 3], margin, margin, margin, margin, cv2.BORDER_CONSTANT)
    outer, inner = windows(canvas.shape, alpha.shape, centre)
    if canvas[outer].size:
        soft = cv2.stackBlur(alpha, (2 * margin + 1,) * 2)[inner]
        gains = cv2.merge([1 - soft * np.float32(depth / 255) for depth in depths])
        canvas[outer] = cv2.multiply(canvas[outer], gains, dtype=cv2.CV_8U)
