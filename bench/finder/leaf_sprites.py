"""Leaves to paste: real cut-outs and drawn shapes, in any colour, marked, eaten and cut."""

import cv2
import numpy as np
from painting import (
    blob,
    chance,
    curve,
    fill,
    flat,
    integer,
    log_uniform,
    mix,
    near,
    noise,
    paste,
    pick,
    pick_weighted,
    posed,
    random,
    shade,
    soft_step,
    sprite_of,
    stroke,
    trimmed,
    uniform,
)
from sources import CUTOUT_SIDE, Masked, cut_out

GREENS = ((70, 120, 50), (35, 60, 35), (105, 150, 35), (55, 85, 30), (130, 165, 110), (75, 135, 110))
STRAWS = ((200, 180, 70), (175, 160, 60), (190, 165, 105))
OTHER_COLOURS = (*STRAWS, (150, 170, 165), (90, 45, 85), (60, 30, 45), (145, 45, 40), (115, 80, 45), (170, 105, 45))
CREAMS = ((236, 232, 195), (225, 222, 150), (232, 228, 185), (215, 205, 70))
PHOTO_WEIGHTS = {"leafsnap15": 3, "trees103": 4, "grapevine60": 1.2, "coffee": 1.2, "soybean": 1, "on-plant": 3}


class LeafSprites:
    def __init__(self, photos):
        self.cutouts = {source: list(filter(None, map(cut_out, found))) for source, found in photos.items()}
        sources = ("coffee", "soybean", "on-plant", "grapevine60", "leafsnap15")
        self.broad = [leaf for source in sources for leaf in self.cutouts[source] if leaf.mask.mean() > 140]
        photographed = self.cutouts["leafsnap15"] + self.cutouts["trees103"]
        self.open_leaves = [leaf for leaf in photographed if len(leaf.mask) > 40 and solidity(leaf.mask) < 0.68]

    def divided(self):
        leaf = pick_weighted(
            {lambda: pick(self.open_leaves): 5, self.compound: 4, lambda: with_stalk(self.real()): 2}
        )()
        leaf = recoloured(leaf, pick(GREENS + OTHER_COLOURS)) if chance(0.5) else leaf
        return trimmed(sprite_of(*(marked(leaf) if chance(0.3) else leaf)))

    def simple(self):
        leaf = pick([lambda: pick(self.broad), lambda: pick(self.broad), self.drawn])()
        leaf = with_stalk(leaf) if chance(0.15) else leaf
        leaf = recoloured(leaf, pick(GREENS * 2 + OTHER_COLOURS)) if chance(0.5) else leaf
        return trimmed(sprite_of(*(marked(leaf) if chance(0.3) else leaf)))

    def picked(self):
        """Any leaf that may lie on a sheet."""
        kinds = {
            self.real: 10,
            self.outline: 3,
            self.drawn: 1.2,
            self.compound: 1.5,
            self.grass: 1.6,
            self.needles: 0.3,
        }
        if (kind := pick_weighted(kinds | {self.strip: 1.2})) == self.strip:
            return sprite_of(*kind())
        leaf = kind()
        if kind in (self.real, self.outline, self.drawn):
            leaf = with_stalk(leaf) if chance(0.25) else leaf
            leaf = cut_piece(leaf) if chance(0.06) else leaf
        if chance(0.07):
            return trimmed(sprite_of(flat(leaf.mask.shape, near(pick([*GREENS, (5, 5, 5)]))), leaf.mask))
        leaf = recoloured(leaf, pick(GREENS + OTHER_COLOURS)) if chance(0.5) else leaf
        leaf = eaten(leaf) if chance(0.24) else leaf
        return trimmed(sprite_of(*marked(leaf)))

    def growing(self):
        """A few leaves of one plant."""
        leaf = pick_weighted({self.on_plant: 5, self.real: 3, self.outline: 3, self.drawn: 0.5})()
        colour = pick(GREENS if chance(0.85) else OTHER_COLOURS)
        leaf = recoloured(leaf, colour) if chance(0.5) else leaf
        return [trimmed(sprite_of(*marked(Masked(pixels, leaf.mask)))) for pixels in (leaf.pixels, self.skin(leaf))]

    def skin(self, leaf):
        """Another leaf's veins in this leaf's colour."""
        return recoloured(self.textured(leaf.mask), cv2.mean(leaf.pixels, leaf.mask)[:3]).pixels

    def silhouette(self):
        return pick(self.cutouts[pick(["leaves100", "leaves100", "coca16", "leafsnap15", "grapevine60"])]).mask

    def real(self):
        return pick(self.cutouts[pick_weighted(PHOTO_WEIGHTS)])

    def on_plant(self):
        return pick(self.cutouts["on-plant"])

    def outline(self):
        return self.textured(self.silhouette())

    def textured(self, mask):
        pixels = pick(self.broad).pixels
        top, left = pixels.shape[0] // 6, pixels.shape[1] // 8
        return Masked(cv2.resize(pixels[top:-top, left:-left], mask.shape[::-1]), mask)

    def drawn(self):
        """An oval, round, toothed or lobed blade."""
        angles = np.linspace(-np.pi, np.pi, 360)
        radii = 1 - pick([0, 0, uniform(0.02, 0.1)]) * (uniform(3, 9) * np.abs(angles) % 1)
        radii -= pick([0, 0, uniform(0.1, 0.55)]) * np.abs(np.sin(pick([3, 5, 7]) * angles / 2))
        across = np.sin(angles) * np.abs(np.sin(angles)) ** uniform(0, 0.8) * (1 - uniform(0, 0.3) * np.cos(angles))
        points = radii * (np.cos(angles) + 1j * uniform(0.2, 0.95) * across)
        points = blob(0, 0.85, uniform(0.03, 0.08)) if chance(0.15) else points
        mask = fill(np.zeros((CUTOUT_SIDE,) * 2, np.uint8), (0.95 * points + 1 + 1j) * CUTOUT_SIDE / 2, 255)
        return self.textured(mask[mask.any(axis=1)])

    def grass(self):
        """A long blade, straight or bowed, that is pointed at one end or both."""
        middle, along = curve(4 + 60j, 316 + 60j, pick([0, random.normal(0, 0.06)])), np.linspace(0, 1, 24)
        half = log_uniform(2.5, 18) * (1 - along ** uniform(2, 8))
        half *= np.minimum(1, along * uniform(2, 8)) ** 0.6 if chance(0.5) else 1
        mask = fill(np.zeros((120, 320), np.uint8), np.append(middle + 1j * half, (middle - 1j * half)[::-1]), 255)
        return self.cereal(mask[mask.any(axis=1)], pick(GREENS))

    def strip(self):
        """A length cut from a cereal's leaf."""
        height = round(CUTOUT_SIDE / log_uniform(4.5, 22))
        taper = 1j * pick([0, uniform(0, 0.15)]) * height
        points = np.array([0, CUTOUT_SIDE + taper, CUTOUT_SIDE + 1j * height - taper, 1j * height]) + 2 + 2j
        mask = fill(np.zeros((height + 4, CUTOUT_SIDE + 4), np.uint8), points, 255)
        return self.cereal(mask, pick(GREENS + STRAWS[:2] * 2))

    def cereal(self, mask, colour):
        veins = 1 + pick([0, uniform(0, 0.1)]) * noise(mask.shape, 3, stretch=len(mask) / 5)
        return Masked(shade(flat(mask.shape, near(colour)), veins), mask)

    def needles(self):
        mask, width = np.zeros((120, 256), np.uint8), uniform(1.5, 4)
        for _ in range(pick([1, 2, 2, 3, 5])):
            stroke(mask, curve(4 + 60j, uniform(220, 250) + 1j * uniform(25, 95), random.normal(0, 0.03)), 255, width)
        return self.cereal(mask[mask.any(axis=1)], pick(GREENS))

    def compound(self):
        """Leaflets along a rachis, or spread from the end of a stalk."""
        leaflet = pick([self.outline, lambda: pick(self.broad), self.drawn])()
        sprite, canvas = trimmed(sprite_of(*leaflet)), np.zeros((320, 320, 4), np.uint8)
        colour, width = (*near(cv2.mean(leaflet.pixels, leaflet.mask)[:3], 15), 255), uniform(1.5, 4)
        pairs = pick([0, 0, 1, 2, 2, 3, 4, 6, 9])
        length = uniform(0.8, 1.2) * (110 if pairs < 2 else 150 / pairs**0.6)
        room = 0.5 * length if pairs < 2 else 200 / pairs
        squeeze = min(1, uniform(0.7, 1.2) * room / (length * sprite.shape[0] / sprite.shape[1]))
        rachis = curve(4 + 160j, 300 - length + 160j, random.normal(0, 0.04))
        stroke(canvas, rachis, colour, width)
        spread, gap = uniform(45, 85), pick([0, uniform(0, 0.15)]) * length
        joints = [(rachis[-1], 0)]
        for place in np.linspace(23 - integer(0, 4), integer(5, 9), pairs).astype(int):
            joints += [(rachis[place], spread), (rachis[place], -spread)]
        for step in range(0 if pairs else integer(1, 3)):
            joints += [(rachis[-1], side * (step + 1) * uniform(38, 50)) for side in (1, -1)]
        for joint, degrees in joints:
            degrees, size = degrees + random.normal(0, 6), length * uniform(0.85, 1.05)
            way = np.exp(1j * np.radians(degrees))
            stroke(canvas, np.array([joint, joint + way * (gap + size / 2)]), colour, 0.7 * width)
            paste(canvas, posed(sprite, size, degrees, squeeze), joint + way * (gap + size / 2))
        canvas = cv2.cvtColor(trimmed(canvas), cv2.COLOR_mRGBA2RGBA)
        return Masked(np.ascontiguousarray(canvas[..., :3]), np.ascontiguousarray(canvas[..., 3]))


def solidity(mask):
    solid = (mask > 127).view(np.uint8)
    return solid.sum() / cv2.contourArea(cv2.convexHull(cv2.findNonZero(solid)))


def with_stalk(leaf):
    height, width = leaf.mask.shape
    extra = round(width * uniform(0.1, 0.7))
    pixels = cv2.copyMakeBorder(leaf.pixels, 0, 0, extra, 0, cv2.BORDER_REPLICATE)
    mask = cv2.copyMakeBorder(leaf.mask, 0, 0, extra, 0, cv2.BORDER_CONSTANT)
    line = curve(3 + 1j * height * uniform(0.25, 0.75), extra + width / 2 + 0.5j * height, random.normal(0, 0.04))
    stalk = stroke(np.zeros_like(mask), line, 255, uniform(0.008, 0.025) * width)
    colour = near(pick([cv2.mean(leaf.pixels, leaf.mask)[:3], (150, 160, 70), (110, 60, 40)]))
    return Masked(mix(pixels, colour, 1 - mask / np.float32(255)), cv2.max(mask, stalk))


def cut_piece(leaf):
    """A part of a leaf that was cut to fit a scanner."""
    height, width = leaf.mask.shape
    mask, x = leaf.mask.copy(), width * uniform(0.3, 0.6)
    fill(mask, np.array([0, x + width * uniform(-0.15, 0.15), x + 1j * height, 1j * height]), 0)
    if chance(0.4):
        mask[: round(height * uniform(0.2, 0.5))] = 0
    pieces = cv2.connectedComponents((mask > 60).view(np.uint8))[0] - 1
    return Masked(leaf.pixels, mask) if pieces == 1 and mask.mean() > 30 else leaf


def recoloured(leaf, colour):
    """The leaf's light and dark, and some of its changes of hue, about another mean colour."""
    mean, target = np.array(cv2.mean(leaf.pixels, leaf.mask)[:3]), np.array(near(colour))
    luma = np.full(3, 1 / 3)
    linear = np.outer(target, luma) * uniform(0.4, 1.1) / max(mean.mean(), 45) + uniform(0, 1) * (np.eye(3) - luma)
    return Masked(cv2.transform(leaf.pixels, np.column_stack([linear, target - linear @ mean])), leaf.mask)


def eaten(leaf):
    height, width = leaf.mask.shape
    mask, largest = leaf.mask.copy(), min(height, width) * log_uniform(0.04, 0.22)
    for _ in range(round(log_uniform(1, 14))):
        centre = width * uniform(0.15, 0.85) + 1j * height * uniform(0.05, 0.95)
        fill(mask, blob(centre, largest * uniform(0.4, 1), pick([0, 0.3, 0.5])), 0)
    _, _, stats, _ = cv2.connectedComponentsWithStats((mask > 60).view(np.uint8))
    is_whole = len(stats) > 1 and stats[1:, 4].max() > 0.99 * stats[1:, 4].sum()
    return Masked(leaf.pixels, mask) if is_whole else leaf


def marked(leaf):
    """Variegation, lesions, glare and the shading of a blade that is not flat."""
    pixels, shape = leaf.pixels, leaf.mask.shape
    if chance(0.2):
        depth = cv2.distanceTransform(np.pad(leaf.mask > 127, 1).view(np.uint8), cv2.DIST_L2, 3)[1:-1, 1:-1]
        depth = depth / max(depth.max(), 1) + uniform(0, 0.1) * noise(shape, 12)
        along = np.linspace(0, 1, shape[1], dtype=np.float32) + uniform(0, 0.03) * noise(shape, 8)
        margin, middle = uniform(0.1, 0.4) - depth, depth - uniform(0.3, 0.7)
        tip, band = along - uniform(0.6, 0.85), uniform(0.04, 0.12) - np.abs(along - uniform(0.35, 0.65))
        pattern = pick([margin, margin, margin, middle, 3 * tip, 3 * band, noise(shape, 9) / 3 - 0.15])
        colour = near(pick(CREAMS), 4) if chance(0.8) else near(pick(OTHER_COLOURS))
        pixels = mix(pixels, np.minimum(colour, (242, 238, 205)).tolist(), soft_step(pattern, log_uniform(0.01, 0.2)))
    if chance(0.15):
        spots = soft_step(noise(shape, log_uniform(4, 30)) - uniform(0.7, 1.8), log_uniform(0.1, 1))
        pixels = mix(pixels, near(pick([(95, 55, 30), (40, 28, 22), (195, 170, 60), (175, 150, 110)])), spots)
    if chance(0.18):
        glare = noise(shape, log_uniform(2, 8)) + uniform(0, 0.6) * noise(shape, 50) - uniform(0.5, 1.3)
        pixels = mix(pixels, near((225, 232, 238), 4), soft_step(glare, uniform(0.8, 2.5)) * uniform(0.3, 0.85))
    if chance(0.5):
        pixels = shade(pixels, 1 + uniform(0, 0.2) * noise(shape, integer(2, 5)))
    return Masked(pixels, leaf.mask)
