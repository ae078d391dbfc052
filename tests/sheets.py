"""Drawn sheets whose leaves are known: many grounds, lights, kinds of leaf, and things laid beside them."""

import io
from typing import NamedTuple

import cv2
import numpy as np
from PIL import Image

GROUNDS = {
    "white": (238, 238, 234),
    "grey": (160, 160, 165),
    "black": (18, 18, 20),
    "blue": (45, 85, 175),
    "red": (185, 35, 45),
    "brown card": (176, 138, 96),
    "back-lit": (255, 255, 246),
}
COLOURS = {
    "green": (70, 120, 50),
    "dark green": (34, 58, 36),
    "pale": (150, 175, 130),
    "yellow": (215, 185, 50),
    "red": (140, 38, 36),
    "dried": (112, 78, 44),
    "variegated": (60, 115, 55),
}
# A leaf of the ground's own colour is not a fair test.
TOO_ALIKE = {("red", "red"), ("red", "dried"), ("black", "dark green")}
SHAPES = ("ovate", "lobed", "compound", "needles", "grass")
CLUTTER = ("ruler", "chart", "tag", "sticker", "tape", "writing", "table")


class Drawn(NamedTuple):
    pixels: np.ndarray
    boxes: list
    areas: list


def blade(length, width, teeth=0.03, lobes=0):
    """An outline about the origin, as complex numbers."""
    angle = np.linspace(-np.pi, np.pi, 360)
    radius = 1 - teeth * (5 * np.abs(angle) % 1) - 0.4 * np.abs(np.sin(lobes * angle / 2))
    across = np.sin(angle) * np.abs(np.sin(angle)) ** 0.3 * (1 - 0.25 * np.cos(angle))
    return radius * (length * np.cos(angle) + 1j * width * across) / 2


def stalk(start, end, width):
    side = 0.5j * width * (end - start) / abs(end - start)
    return np.array([start + side, end + side, end - side, start - side])


def leaf_parts(shape, random):
    """Polygons that make one leaf of about unit length."""
    if shape == "ovate":
        return [blade(0.85, random.uniform(0.3, 0.65)) + 0.07, stalk(-0.5, 0, 0.016)]
    if shape == "lobed":
        return [blade(0.9, 0.9, lobes=5), stalk(-0.5, 0, 0.016)]
    if shape == "grass":
        along = blade(1, 0.06, teeth=0)
        return [along + 1j * random.uniform(0, 0.3) * along.real**2]
    if shape == "needles":
        return [stalk(-0.5, -0.5 + np.exp(1j * turn), 0.016) for turn in (-0.13, 0.02, 0.16)]
    leaflet = blade(0.26, 0.11) + 0.135
    pairs = [leaflet * np.exp(1j * turn) + x for x in (-0.3, -0.12, 0.06, 0.22) for turn in (-1.1, 1.1)]
    return [stalk(-0.5, 0.27, 0.012), leaflet + 0.24, *pairs]


def coverage(polygons, size):
    """`[height, width]` from 0 to 1, drawn at twice the size so that edges are soft."""
    mask = np.zeros((2 * size[1], 2 * size[0]), np.uint8)
    for points in polygons:
        cv2.fillPoly(mask, [np.round(32 * np.stack([points.real, points.imag], 1)).astype(np.int32)], 255, shift=4)
    return cv2.resize(mask, size, interpolation=cv2.INTER_AREA).astype(np.float32) / 255


def lay(page, colour, cover):
    page += (np.asarray(colour, np.float32) - page) * cover[..., None]


def page_with(*polygons, size=(600, 450), ground=235, colour=COLOURS["green"]):
    page = np.full((size[1], size[0], 3), ground, np.float32)
    lay(page, colour, coverage(polygons, size))
    return page.astype(np.uint8)


def soil(size=(600, 450), seed=0):
    random = np.random.default_rng(seed)
    grain = sum(cv2.resize(random.normal(0, 0.11, (cells, cells)), size) for cells in (12, 60, 200))
    return ((1 + grain[..., None]) * (135, 112, 90)).clip(0, 255).astype(np.float32)


def on_plant(seed=0):
    """A sharp leaf before blurred ones, and its outline."""
    page, random = soil(seed=seed) / 2, np.random.default_rng(seed)
    for angle in np.linspace(0, 12, 22):
        other = blade(220, 110) * np.exp(1j * random.uniform(0, 6)) + 300 + 225j + 240 * np.exp(1j * angle)
        lay(page, np.multiply(COLOURS["green"], random.uniform(0.5, 1.3)), coverage([other], (600, 450)))
    page, leaf = cv2.GaussianBlur(page, (0, 0), 3), blade(330, 190) * np.exp(1j) + 300 + 225j
    lay(page, (85, 140, 60), coverage([leaf], (600, 450)))
    return page.astype(np.uint8), leaf


def draw_clutter(page, kind, x, random):
    """One thing in the strip along the top of the page, starting at `x`; or the ruler or the table along a side."""
    height, width, _ = page.shape
    unit = width / 100
    layer = np.zeros((height, width, 4), np.uint8)

    def box(left, top, right, bottom, colour):
        corners = [(round(a * unit), round(b * unit)) for a, b in ((left, top), (right, bottom))]
        cv2.rectangle(layer, *corners, (*map(int, colour), 255), -1)

    def write(text, left, bottom, size, colour):
        place = round(left * unit), round(bottom * unit)
        cv2.putText(layer, text, place, cv2.FONT_HERSHEY_SCRIPT_SIMPLEX, size * unit, (*colour, 255), round(unit / 3))

    def one_of(*colours):
        return colours[random.integers(len(colours))]

    foot = height / unit
    if kind == "ruler":
        box(10, foot - 7, 75, foot - 2, one_of((205, 165, 95), (120, 122, 126), (240, 210, 40), (245, 245, 245)))
        for tick in range(11, 75):
            box(tick, foot - 7, tick + 0.1, foot - 5.5 + (tick % 5 == 0), (10, 10, 10))
    elif kind == "chart":
        box(x, 2, x + 18.6, 14.6, (25, 25, 25))
        for patch in range(24):
            left, top = x + 0.6 + 3 * (patch % 6), 2.6 + 3 * (patch // 6)
            box(left, top, left + 2.4, top + 2.4, random.integers(30, 240, 3))
    elif kind == "tag":
        box(x, 4, x + 16, 12, one_of((250, 250, 250), (245, 225, 90), (225, 190, 130), (130, 215, 120)))
        write("No 47", x + 1, 10, 0.13, (20, 20, 30))
    elif kind == "sticker":
        colour = one_of((210, 30, 30), (250, 250, 250), (170, 120, 60), (40, 160, 70))
        cv2.circle(layer, (round((x + 8) * unit), round(8 * unit)), round(3 * unit), (*colour, 255), -1)
    elif kind == "tape":
        box(x, 5, x + 15, 9, one_of((215, 195, 150), (40, 90, 200)))
        for step in range(8):
            box(
                x + 15,
                5 + step / 2,
                x + 15 + random.uniform(0, 1.2),
                5.5 + step / 2,
                layer[round(6 * unit), round((x + 5) * unit), :3],
            )
    elif kind == "writing":
        write("Q6 b208", x, 10, 0.16, one_of((20, 20, 25), (30, 60, 190), (200, 30, 40), (110, 110, 110)))
    elif kind == "table":
        box(94, -5, 105, foot + 5, one_of((120, 80, 45), (50, 50, 55)))
    turn = cv2.getRotationMatrix2D((width / 2, height / 2), random.uniform(-1.5, 1.5), 1)
    layer = cv2.warpAffine(layer, turn, (width, height), borderMode=cv2.BORDER_REPLICATE).astype(np.float32)
    page *= 1 - layer[..., 3:] / 255
    page += layer[..., :3]


def draw_sheet(ground="white", leaves=(("ovate", "green"),), clutter=(), shadow=0.0, uneven=0.0, seed=0, width=1000):
    """Up to six leaves, each a shape and a colour, in reading order. `shadow` and `uneven` are shares of the light."""
    random = np.random.default_rng(seed)
    size = width, width * 3 // 4
    page = np.full((size[1], width, 3), GROUNDS[ground], np.float32)
    for number, kind in enumerate(clutter):
        draw_clutter(page, kind, 4 + 22 * (number % 4), random)
    boxes, areas = [], []
    for number, (shape, colour) in enumerate(leaves):
        centre = width * (0.18 + 0.29 * (number % 3) + 1j * (0.295 + 0.245 * (number // 3)))
        pose = width * random.uniform(0.13, 0.22) * np.exp(1j * random.uniform(0, 2 * np.pi))
        parts = leaf_parts(shape, random)
        cover = coverage([part * pose + centre for part in parts], size)
        cast = cv2.GaussianBlur(np.roll(cover, (width // 150, width // 120), (0, 1)), (0, 0), random.uniform(1, 5))
        page *= 1 - shadow * cast[..., None]
        paint = np.array(COLOURS[colour]) + random.normal(0, 4, 3)
        lay(page, (222, 220, 160) if colour == "variegated" else paint, cover)
        if colour == "variegated":
            lay(page, paint, coverage([(0.7 * part + 0.3 * part.mean()) * pose + centre for part in parts], size))
        lay(page, paint + 30, cover * coverage([stalk(-0.3, 0.3, 0.006) * pose + centre], size))
        left, top, across, down = cv2.boundingRect((cover > 0.5).astype(np.uint8))
        boxes.append((left, top, left + across, top + down))
        areas.append(float(cover.sum()))
    y, x = np.ogrid[-1 : 1 : size[1] * 1j, -1 : 1 : width * 1j]
    lamp = random.uniform(-0.7, 0.7, 2)
    falloff = (x - lamp[0]) ** 2 + (y - lamp[1]) ** 2
    page *= (1 - uneven * falloff / falloff.max())[..., None]
    page += 2.5 * random.standard_normal((*page.shape[:2], 1), np.float32)
    return Drawn(page.clip(0, 255).astype(np.uint8), boxes, areas)


def random_sheet(seed, most_leaves=6):
    """A sheet with everything chosen by `seed`, and what was chosen."""
    random = np.random.default_rng([seed, 1])
    ground = str(random.choice(list(GROUNDS)))
    colours = [colour for colour in COLOURS if (ground, colour) not in TOO_ALIKE]
    shape, colour = str(random.choice(SHAPES)), str(random.choice(colours))
    count = random.integers(1, most_leaves + 1) if most_leaves else 0
    leaves = [(shape, colour if random.random() < 0.8 else str(random.choice(colours))) for _ in range(count)]
    clutter = random.choice(CLUTTER, random.integers(5), replace=False).tolist()
    shadow = 0 if ground == "back-lit" else random.uniform(0, 0.35)
    return draw_sheet(ground, leaves, clutter, shadow, random.uniform(0, 0.45), seed), (ground, leaves, clutter)


def as_jpeg(pixels, **options):
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "JPEG", quality=88, **options)
    return file.getvalue()


def overlap(one, other):
    """Intersection over union of two boxes."""
    boxes = np.array([one, other], float)
    shared = (boxes[:, 2:].min(0) - boxes[:, :2].max(0)).clip(0).prod()
    return shared / ((boxes[:, 2:] - boxes[:, :2]).prod(1).sum() - shared)
