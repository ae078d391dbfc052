"""Training pictures with their targets: real photos, and composites of sheets, soil and plants."""

import cv2
import grounds
import numpy as np
from leaf_sprites import GREENS, LeafSprites
from object_sprites import any_object, clear_ruler, crumb, disc, finger, handwriting, letters, sticker, tape, writing
from painting import (
    Pool,
    blob,
    cast_shadow,
    chance,
    curve,
    fill,
    flat,
    integer,
    log_uniform,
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
    windows,
)

OBJECT = 255  # In `Scene.owners`, where leaves are numbered from 1.
CONTACT = np.ones((5, 5), np.uint8)
NEIGHBOURS = cv2.getStructuringElement(cv2.MORPH_CROSS, (3, 3))


class Scene:
    """A picture being composed, and its truth.

    Attributes:
        tissue: `[h, w]` uint8, how much of each pixel is leaf.
        owners: `[h, w]` uint8, the leaf whose envelope holds each pixel, or `OBJECT`.
    """

    def __init__(self, pixels, is_plain, is_plant=False):
        self.pixels, self.is_plain, self.is_plant = pixels, is_plain, is_plant
        self.shape, self.side = pixels.shape[:2], max(pixels.shape[:2])
        self.middle = complex(self.shape[1], self.shape[0]) / 2
        self.tissue, self.owners = np.zeros(self.shape, np.uint8), np.zeros(self.shape, np.uint8)
        self.centres = []
        # Only the finder's first look, which is its largest, shows leaves as specks.
        self.least_length = 4 if self.side > 240 else 12
        self.light = np.exp(1j * uniform(0, 7)) * log_uniform(0.012, 0.09)
        self.shadow_depth = pick([0, 0, uniform(0.05, 0.3), uniform(0.1, 0.45), uniform(0.3, 0.65)])
        self.shadow_blur = log_uniform(0.0005, 0.04)
        self.shadow_colour = 1 + random.normal(0.03, 0.05) * np.array([1, 0, -2])

    def anywhere(self, margin=0.0):
        height, width = self.shape
        across, down = min(margin, width / 2), min(margin, height / 2)
        return complex(uniform(across, width - across), uniform(down, height - down))

    def overlap(self, sprite, centre):
        """The share of a sprite that would lie on something."""
        outer, inner = windows(self.shape, sprite.shape, centre)
        solid = sprite[inner][..., 3] > 100
        return np.count_nonzero(solid & (self.owners[outer] > 0)) / max(np.count_nonzero(solid), 1)

    def lay(self, sprite, centre):
        if self.shadow_depth:
            length = max(sprite.shape)
            depths = self.shadow_depth * self.shadow_colour
            cast_shadow(self.pixels, sprite, centre + length * self.light, length * self.shadow_blur, depths)
        paste(self.pixels, sprite, centre)

    def lay_leaf(self, sprite, centre):
        self.lay(sprite, centre)
        self.mark_leaf(np.ascontiguousarray(sprite[..., 3]), centre)

    def mark_leaf(self, alpha, centre):
        outer, inner = windows(self.shape, alpha.shape, centre)
        self.centres.append(centre)
        hull, owners = envelope(alpha)[inner], self.owners[outer]
        owners[(alpha[inner] > 127) | (hull & ((owners == 0) | (owners == OBJECT)))] = len(self.centres)
        self.tissue[outer] = np.maximum(self.tissue[outer], alpha[inner])

    def lay_object(self, sprite, centre):
        self.lay(sprite, centre)
        outer, inner = windows(self.shape, sprite.shape, centre)
        hidden = sprite[inner][..., 3] > 80
        self.owners[outer][hidden], self.tissue[outer][hidden] = OBJECT, 0

    def targets(self):
        """`[4, h, w]` uint8: the tissue, the leaves' envelopes, where two of those are near, and other objects."""
        leaves = self.owners * (self.owners != OBJECT)
        # Subtracting 1 turns the ground's 0 into 255, so that erosion finds the lowest leaf nearby.
        highest, lowest = cv2.dilate(leaves, CONTACT), cv2.erode(leaves - 1, CONTACT)
        contacts = (highest > 0) & (highest - 1 > lowest)
        return np.stack(
            [self.tissue, *(np.uint8(255) * each for each in (leaves > 0, contacts, self.owners == OBJECT))]
        )

    def weights(self):
        """`[h, w]` float32 for the loss. Edges count more, and so do small things, whether or not they are leaves."""
        edges = cv2.morphologyEx(self.tissue, cv2.MORPH_GRADIENT, CONTACT) > 60
        _, things, stats, _ = cv2.connectedComponentsWithStats(cv2.dilate((self.owners > 0).view(np.uint8), NEIGHBOURS))
        importance = np.minimum(np.sqrt(things.size / stats[:, cv2.CC_STAT_AREA].clip(1)) / 3, 4).clip(1)
        return importance.astype(np.float32)[things] + edges + (self.owners == OBJECT)


def envelope(alpha):
    """The leaf with its holes and narrow gaps filled and its stalks thickened, so that it is surely one piece."""
    solid = cv2.dilate((alpha > 40).view(np.uint8), NEIGHBOURS)
    reach = 1 + max(cv2.boundingRect(solid)[2:]) // 40
    padded = cv2.copyMakeBorder(solid, reach, reach, reach, reach, cv2.BORDER_CONSTANT)
    closed = cv2.morphologyEx(padded, cv2.MORPH_CLOSE, np.ones((2 * reach + 1,) * 2, np.uint8), borderValue=0)
    outlines, _ = cv2.findContours(closed, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
    return cv2.drawContours(closed, outlines, -1, 1, cv2.FILLED)[reach:-reach, reach:-reach] > 0


def view(pixels, shape, zoom, degrees, centre=None, border=cv2.BORDER_REFLECT):
    """A random mirrored and skewed view in which the longer side spans `zoom` of the picture, and its matrix."""
    height, width = pixels.shape[:2]
    scale = zoom * max(shape) / max(height, width)
    linear = cv2.getRotationMatrix2D((0, 0), degrees, scale)[:, :2] @ (np.eye(2) + random.normal(0, 0.07, (2, 2)))
    linear[:, 0] *= pick([1, -1])
    shift = np.array(shape[::-1]) / 2 - linear @ (centre or (width / 2, height / 2))
    matrix = np.column_stack([linear, shift])
    pixels = cv2.blur(pixels, (3, 3)) if scale < 0.55 else pixels
    return cv2.warpAffine(pixels, matrix, shape[::-1], borderMode=border), matrix


def quarter_turn():
    return 90 * integer(0, 3) + random.normal(0, pick([0.1, 3]))


class Scenes:
    """Each `stage` of the training, from 0 to 2, adds the kinds of picture that the one before it got wrong."""

    def __init__(self, photos, flowers, stage):
        self.photos, self.flowers, self.stage = photos, flowers, stage
        self.sprites = LeafSprites(photos)
        self.leaves, self.plants = Pool(self.sprites.picked, 1500, 6), Pool(self.sprites.growing, 300, 3)
        self.compounds, self.blades = Pool(self.sprites.divided, 500, 3), Pool(self.sprites.simple, 500, 8)
        self.objects = Pool(any_object, 800, 12)
        self.papers, self.soils = Pool(grounds.paper, 400, 6), Pool(grounds.soil, 200, 10)

    def whole(self, shape):
        """A whole photo."""
        kinds = {self.sheet: 52, self.on_soil: 9, self.real_sheet: 9, self.silhouettes: 3}
        kinds |= {self.real_plant: 11, self.plant: 11, self.no_leaf: 5}
        if self.stage > 0:
            kinds |= {self.touching: 20, self.divided: 18, self.written: 9, self.real_plant: 19, self.plant: 15}
        if self.stage > 1:
            kinds |= {self.labelled: 24, self.shadowed: 14, self.written: 14, self.real_plant: 25, self.plant: 19}
        scene = pick_weighted(kinds)(shape)
        scene.pixels = photographed(scene.pixels, scene.is_plant)
        return scene

    def close(self, shape):
        """What the finder sees when it looks closer at something, which the photo may show in few pixels."""
        kinds = {self.close_leaf: 48, self.close_object: 38, self.close_real: 14}
        if self.stage > 0:
            kinds |= {self.touching: 18, self.divided: 20, self.written: 14}
        if self.stage > 1:
            kinds |= {self.labelled: 20, self.shadowed: 16}
        scene = pick_weighted(kinds)(shape)
        shrink = log_uniform(0.18, 1) if chance(0.35) else 1
        small = cv2.resize(scene.pixels, None, fx=shrink, fy=shrink, interpolation=cv2.INTER_AREA)
        scene.pixels = cv2.resize(photographed(small, is_outdoors=False), shape[::-1])
        return scene

    def close_ground(self, shape):
        is_plain = chance(0.8)
        pixels = (self.papers if is_plain else self.soils).draw()
        return Scene(view(pixels, shape, log_uniform(1.5, 8), quarter_turn())[0], is_plain)

    def close_leaf(self, shape):
        scene = self.close_ground(shape)
        self.add_objects(scene, pick([0, 0, 0, 1]))
        leaf = self.visible_leaf(scene)
        sprite, degrees = filling(leaf, shape)
        centre = scene.middle + complex(*random.normal(0, 0.03 * min(shape), 2))
        scene.lay_leaf(sprite, centre)
        for _ in range(pick([0, 0, 1, 2, 2, 5])):
            other = leaf if chance(0.6) else self.visible_leaf(scene)
            other = posed(other, max(sprite.shape) * uniform(0.7, 1.1), degrees + random.normal(0, pick([3, 90])))
            if (place := beside(scene, other, centre, pick([0, uniform(0, 0.15)]))) is not None:
                scene.lay_leaf(other, place)
        if chance(0.07):
            lay_on_leaf(scene)
        return scene

    def close_object(self, shape):
        scene = self.close_ground(shape)
        sprite = pick_weighted({lambda: self.objects.draw()[0]: 10, letters: 4, disc: 3, crumb: 3})()
        if chance(0.25):  # A part of it.
            scene.lay_object(posed(sprite, uniform(1, 3) * scene.side, quarter_turn()), scene.anywhere())
        else:
            scene.lay_object(filling(sprite, shape, quarter_turn if chance(0.6) else None)[0], scene.middle)
        if chance(0.2):
            leaf = posed(self.visible_leaf(scene), scene.side * uniform(0.5, 2), uniform(0, 360))
            if (place := beside(scene, leaf, scene.middle, uniform(0, 0.1))) is not None:
                scene.lay_leaf(leaf, place)
        return scene

    def close_real(self, shape):
        """A real leaf, or a part of its surroundings, with the charts, rulers and dirt that are there."""
        photo = self.real_photo()
        left, top, width, height = cv2.boundingRect(photo.mask)
        zoom = min(8, uniform(0.6, 0.8) * min(shape) / max(shape) * max(photo.mask.shape) / max(width, height))
        if chance(0.6):
            return real_scene(photo, shape, zoom, (left + width / 2, top + height / 2))
        return real_scene(photo, shape, uniform(2, 6), tuple(uniform(0.05, 0.95, 2) * photo.mask.shape[::-1]))

    def ground(self, pool, shape):
        left, top, right, bottom = (integer(0, pick([10, 80])) for _ in range(4))
        return cv2.resize(pool.draw()[top : grounds.SIDE - bottom, left : grounds.SIDE - right], shape[::-1])

    def sheet(self, shape):
        scene = Scene(self.ground(self.papers, shape), is_plain=True)
        self.add_objects(scene, pick([0, 1, 2, 3, 4, 7]))
        if chance(0.94):
            pick([self.add_rows, self.add_leaves, self.add_leaves])(scene)
        if scene.centres and chance(0.07):
            lay_on_leaf(scene)
        return scene

    def card(self, shape):
        """Light that a coloured card throws back gives its shadows a deeper colour than its own."""
        scene = Scene(self.ground(self.papers, shape), is_plain=True)
        if chance(0.3):
            scene.pixels = flat(shape, near(pick(grounds.CARDS), 20))
            colour = scene.pixels[0, 0] + 1.0
            scene.shadow_colour = 1 - uniform(0, 1.2) * (colour - colour.mean()) / colour.max()
            scene.shadow_depth = uniform(0.2, 0.6)
        return scene

    def touching(self, shape):
        """A few simple leaves, each of which touches another or very nearly does."""
        scene, leaf = self.card(shape), self.blades.draw()
        length, degrees, scatter = uniform(0.22, 0.6) * min(shape), quarter_turn(), pick([1, 15, 180])
        scene.lay_leaf(posed(leaf, length, degrees), scene.anywhere(0.4 * scene.side))
        for _ in range(integer(1, 5)):
            leaf = self.blades.draw() if chance(0.3) else leaf
            sprite = posed(leaf, length * uniform(0.85, 1.1), degrees + random.normal(0, scatter))
            if (place := beside(scene, sprite, pick(scene.centres), pick([0, 0, 0, 0.001]))) is not None:
                scene.lay_leaf(sprite, place)
        return scene

    def divided(self, shape):
        """Compound leaves and leaves with a long stalk, which must stay in one piece."""
        scene = self.card(shape)
        count = pick([1, 1, 1, 4])
        for _ in range(count):
            sprite = posed(self.compounds.draw(), uniform(0.6, 1) * min(shape) / count**0.55, uniform(0, 360))
            if scene.overlap(sprite, centre := scene.anywhere(0.45 * max(sprite.shape))) == 0:
                scene.lay_leaf(sprite, centre)
        return scene

    def written(self, shape):
        """Large handwriting, dots and crumbs beside leaves, often in grey."""
        scene = Scene(self.ground(self.papers, shape), is_plain=True)
        for _ in range(integer(1, 5)):
            kind, least, most = pick([(handwriting, 0.25, 1.3), (letters, 0.06, 0.6), (disc, 0.02, 0.3)])
            sprite = posed(kind(), log_uniform(least, most) * scene.side, quarter_turn())
            if scene.overlap(sprite, centre := scene.anywhere(0.1 * scene.side)) == 0:
                scene.lay_object(sprite, centre)
        if chance(0.6):
            self.add_leaves(scene, least=0.1)
        if chance(0.3):
            scene.pixels = in_grey(scene.pixels)
        return scene

    def labelled(self, shape):
        """Leaves that carry a sticker or writing, beside clear or steel rulers; often on black, and often in grey."""
        pixels = flat(shape, near((15, 15, 15), 3)) if chance(0.3) else self.ground(self.papers, shape)
        scene = Scene(pixels, is_plain=True)
        for _ in range(integer(0, 2)):
            sprite = posed(clear_ruler(), log_uniform(0.7, 3) * scene.side, quarter_turn())
            scene.lay_object(sprite, scene.anywhere())
        for _ in range(pick([0, 1, 2, 4, 6])):
            leaf = self.blades.draw() if chance(0.75) else sprite_of(*self.sprites.grass())
            sprite = posed(leaf, uniform(0.25, 0.8) * min(shape), uniform(0, 360), log_uniform(0.5, 1.2))
            if scene.overlap(sprite, centre := scene.anywhere(0.4 * max(sprite.shape))) > 0:
                continue
            scene.lay_leaf(sprite, centre)
            width = np.sqrt(np.count_nonzero(sprite[..., 3]))
            if width > 30 and chance(0.6):
                label = pick([sticker, handwriting, writing])()
                label = posed(label, width * uniform(0.15, 0.4), uniform(0, 360))
                paste(scene.pixels, label, centre + width * complex(*random.normal(0, 0.06, 2)))
        if chance(0.5):
            scene.pixels = in_grey(scene.pixels)
        return scene

    def shadowed(self, shape):
        """Leaves in direct light, whose shadows are dark and sharp, and take the colour of the sky."""
        scene = Scene(self.ground(self.papers, shape), is_plain=True)
        scene.light, scene.shadow_blur = np.exp(1j * uniform(0, 7)) * uniform(0.03, 0.12), log_uniform(0.0005, 0.01)
        scene.shadow_depth, scene.shadow_colour = uniform(0.35, 0.65), 1 + uniform(-0.02, 0.12) * np.array([1, 0.6, -1])
        for _ in range(pick([1, 1, 4])):
            sprite = posed(self.blades.draw(), uniform(0.4, 0.9) * min(shape), uniform(0, 360), log_uniform(0.5, 1.1))
            if scene.overlap(sprite, centre := scene.anywhere(0.45 * max(sprite.shape))) == 0:
                scene.lay_leaf(sprite, centre)
        return scene

    def on_soil(self, shape):
        pixels = cv2.resize(grounds.wood(), shape[::-1]) if chance(0.1) else self.ground(self.soils, shape)
        scene = Scene(pixels, is_plain=False)
        self.add_objects(scene, pick([0, 0, 0, 1]))
        if chance(0.93):
            self.add_leaves(scene, least=0.15)
        return scene

    def add_objects(self, scene, count):
        for _ in range(count):
            sprite, least, most = self.objects.draw()
            degrees = quarter_turn() if chance(0.8) else uniform(0, 360)
            sprite, centre = posed(sprite, max(3, log_uniform(least, most) * scene.side), degrees), scene.anywhere()
            if chance(0.6):  # Along an edge.
                height, width = scene.shape
                inset = min(sprite.shape[:2]) * uniform(0, 0.9)
                if sprite.shape[1] > sprite.shape[0]:
                    centre = complex(centre.real, pick([inset, height - inset]))
                else:
                    centre = complex(pick([inset, width - inset]), centre.imag)
            if scene.overlap(sprite, centre) < 0.02:
                scene.lay_object(sprite, centre)

    def add_leaves(self, scene, least=0.025):
        """One leaf, a few or many: of one kind or mixed, aligned or at any angle, apart or touching."""
        is_single = chance(0.28)
        share = uniform(0.25, 1.05) if is_single else pick([log_uniform(least, 0.5), uniform(0.2, 0.75)])
        count = 1 if is_single else integer(1, min(36, 2 + round(1.3 / share**1.5)))
        is_mixed, spread, touching = chance(0.5), pick([0.08, 0.2, 0.5]), pick([0, 0.3, 0.6, 0.9])
        degrees, scatter = quarter_turn(), pick([2, 10, 180])
        leaf = None
        for number in range(count):
            leaf = self.visible_leaf(scene) if leaf is None or is_mixed else leaf
            length = np.clip(share * np.exp(random.normal(0, spread) * (number > 0)), 0.02, 1.05) * scene.side
            sprite = posed(
                leaf, max(length, scene.least_length), degrees + random.normal(0, scatter), log_uniform(0.7, 1.25)
            )
            sprite = cv2.copyMakeBorder(trimmed(sprite), 1, 1, 1, 1, cv2.BORDER_CONSTANT)
            if scene.centres and share > 0.1 and chance(touching):
                centre = beside(scene, sprite, pick(scene.centres))
            else:
                margin = length * (0.45 if is_single or chance(0.7) else 0)
                places = (scene.anywhere(margin) for _ in range(6))
                centre = next((place for place in places if scene.overlap(sprite, place) <= 0.03 * is_single), None)
            if centre is not None:
                scene.lay_leaf(sprite, centre)

    def add_rows(self, scene):
        """Leaves of one kind in rows, as people lay them out, often with little room between them."""
        leaves = [self.visible_leaf(scene) for _ in range(pick([1, 1, 2]))]
        length, degrees = (
            pick([log_uniform(0.015, 0.3), uniform(0.12, 0.45), uniform(0.2, 0.9)]) * scene.side,
            quarter_turn(),
        )
        scatter = pick([0.01, 3, 10])
        sprites = [
            posed(
                pick(leaves), max(scene.least_length, length) * uniform(0.9, 1.05), degrees + random.normal(0, scatter)
            )
            for _ in range(4)
        ]
        down, across = (np.array(trimmed(sprites[0]).shape[:2]) * uniform(0.85, 1.2, 2)) + random.exponential(
            0.03, 2
        ) * scene.side
        columns = integer(1, max(1, int(scene.shape[1] / across)))
        rows = integer(1, max(1, min(int(scene.shape[0] / down), 60 // columns)))
        size, stagger = complex(across * (columns - 1), down * (rows - 1)), pick([0, 0, 0.5]) * across
        room = 2 * scene.middle - size - complex(across, down)
        first = scene.middle - size / 2 + complex(room.real * uniform(-0.5, 0.5), room.imag * uniform(-0.5, 0.5))
        for row, column in np.ndindex(rows, columns):
            sprite, centre = pick(sprites), first + complex(column * across + row % 2 * stagger, row * down)
            if scene.overlap(sprite, centre) < 0.12:
                scene.lay_leaf(sprite, centre)

    def visible_leaf(self, scene):
        ground = np.array(cv2.mean(scene.pixels)[:3])
        while True:
            leaf = self.leaves.draw()
            sums = np.array(cv2.sumElems(leaf))
            if np.linalg.norm(255 * sums[:3] / max(sums[3], 1) - ground) > 45:
                return leaf

    def silhouettes(self, shape):
        """Black on white, white on black, or drawn as a line; often cropped to the leaf."""
        mask, (ink, page) = self.sprites.silhouette(), pick([(0, 255), (255, 0)])
        scene = Scene(flat(shape, (page,) * 3), is_plain=True)
        if chance(0.4):
            alpha = cv2.resize(np.rot90(mask, integer(0, 3)), [side - integer(-2, 8) for side in shape[::-1]])
        else:
            alpha = posed(mask, log_uniform(0.12, 0.9) * min(shape), uniform(0, 360))
        drawn = alpha
        if ink == 0 and min(alpha.shape) > 60 and chance(0.1):
            drawn = alpha - cv2.erode(alpha, NEIGHBOURS, iterations=integer(1, 2), borderValue=0)
        paste(scene.pixels, sprite_of(flat(alpha.shape, (ink,) * 3), drawn), scene.middle)
        scene.mark_leaf(alpha, scene.middle)
        return scene

    def real_photo(self):
        return pick(self.photos[pick_weighted({"leafsnap15": 4, "trees103": 5, "coffee": 1.5, "soybean": 0.5})])

    def real_sheet(self, shape):
        scene = real_scene(self.real_photo(), shape, uniform(0.8, 1.25))
        self.add_objects(scene, pick([0, 0, 1]))
        return scene

    def real_plant(self, shape):
        photo = pick(self.photos["on-plant"])
        centre = tuple(random.normal(0.5, 0.05, 2) * photo.mask.shape[::-1])
        pixels, matrix = view(photo.pixels, shape, log_uniform(0.75, 1.4), uniform(0, 360), centre)
        mask = cv2.warpAffine(photo.mask, matrix, shape[::-1])
        if chance(0.6):  # Bend the picture, so that three species give many shapes.
            y, x = np.indices(shape, np.float32)
            bend = uniform(0.01, 0.04) * max(shape)
            x, y = x + bend * noise(shape, 4), y + bend * noise(shape, 4)
            pixels, mask = (
                cv2.remap(each, x, y, cv2.INTER_LINEAR, None, cv2.BORDER_REFLECT) for each in (pixels, mask)
            )
        scene = Scene(pixels, is_plain=False, is_plant=True)
        scene.mark_leaf(mask, scene.middle)
        return scene

    def backdrop(self, shape):
        kind = pick_weighted({"plant": 5, "flower": 2, "soil": 2})
        if kind == "soil":
            return self.ground(self.soils, shape)
        pixels = pick(self.photos["on-plant"]).pixels if kind == "plant" else pick(self.flowers)
        corner = tuple(random.integers(2, size=2) * pixels.shape[1::-1] + random.normal(0, 15, 2))
        return view(pixels, shape, log_uniform(0.6, 1.6), uniform(0, 360), corner)[0]

    def plant(self, shape):
        """One leaf near the middle, before layers of stems and leaves of its own kind that are less in focus."""
        scene, leaves = Scene(self.backdrop(shape), is_plain=False, is_plant=True), self.plants.draw()
        length = uniform(0.45, 1.0) * min(shape)
        for is_far in (True, False):
            for _ in range(integer(0, 2)):
                stem = curve(scene.anywhere(), scene.anywhere() * 2 - scene.middle, random.normal(0, 0.08))
                stroke(scene.pixels, stem, near(pick([*GREENS, (85, 65, 50), (130, 110, 90)])), uniform(1, length / 16))
            for _ in range(integer(0, 6) if is_far else integer(1, 4)):
                size = length * (uniform(0.3, 0.8) if is_far else uniform(0.6, 1.1))
                sprite = posed(pick(leaves), size, uniform(0, 360), uniform(0.45, 1.1))
                sprite = cv2.multiply(sprite, (*(uniform(0.5, 1.25) * uniform(0.93, 1.07, 3)), 1))
                scene.lay(sprite, scene.middle + np.exp(1j * uniform(0, 7)) * scene.side * uniform(0.3, 0.6))
            blur = pick([0, 1, 2, 4]) if is_far else pick([0, 0, 0, 1])
            scene.pixels = cv2.stackBlur(scene.pixels, (2 * blur + 1,) * 2) if blur else scene.pixels
        if chance(0.1):
            scene.lay(posed(finger(), scene.side * uniform(0.5, 0.9), uniform(0, 360)), scene.anywhere())
        centre = scene.middle + scene.side * complex(*random.normal(0, 0.05, 2))
        scene.lay_leaf(posed(pick(leaves), length, uniform(0, 360), uniform(0.75, 1.25)), centre)
        if chance(0.15):
            other = posed(pick(leaves), length * uniform(0.5, 0.9), uniform(0, 360), uniform(0.4, 1))
            if (place := beside(scene, other, centre)) is not None:
                scene.lay_object(other, place)
        return scene

    def no_leaf(self, shape):
        degrees = quarter_turn() if chance(0.5) else uniform(0, 360)
        return Scene(view(pick(self.flowers), shape, uniform(1, 1.6), degrees)[0], is_plain=False, is_plant=True)


def real_scene(photo, shape, zoom, centre=None):
    degrees = quarter_turn() if chance(0.7) else uniform(0, 360)
    pixels, matrix = view(photo.pixels, shape, zoom, degrees, centre, cv2.BORDER_REPLICATE)
    scene = Scene(pixels, is_plain=True)
    scene.mark_leaf(cv2.warpAffine(photo.mask, matrix, shape[::-1], borderMode=cv2.BORDER_REPLICATE), scene.middle)
    return scene


def filling(sprite, shape, turn=None):
    """The sprite, turned and sized to fill most of a picture of that shape; and its angle."""
    degrees = turn() if turn else uniform(0, 360)
    if max(shape) > 1.5 * min(shape):
        degrees = 90 * (shape[0] > shape[1]) + pick([0, 180]) + random.normal(0, 8)
    length = 0.75 * max(shape)
    extent = trimmed(posed(sprite, length, degrees)).shape[:2]
    return posed(sprite, length * uniform(0.45, 0.85) * min(np.divide(shape, extent).min(), 1.6), degrees), degrees


def beside(scene, sprite, centre, room=0.0):
    """A place beside what lies at `centre`, or None. With no `room`, the two touch or overlap slightly."""
    step, allowed = np.exp(1j * uniform(0, 7)) * max(1.5, max(sprite.shape) / 30), pick([0.01, 0.03, 0.06, 0.12])
    for distance in range(5, 50):
        place = centre + distance * step
        if scene.overlap(sprite, place) <= (0 if room else allowed):
            return place + 30 * room * step
    return None


def lay_on_leaf(scene):
    """A sticker or a strip of tape, under which the leaf goes on; or a finger that holds it."""
    _, _, width, height = cv2.boundingRect((scene.owners == 1).view(np.uint8))
    if (length := max(width, height)) < 30:
        return
    kind = pick([disc, disc, tape, finger])
    if kind is finger:
        way = np.exp(1j * uniform(0, 7))
        scene.lay_object(posed(finger(), 0.7 * length, np.angle(way, deg=True)), scene.centres[0] + 0.7 * length * way)
    elif kind is tape:
        paste(scene.pixels, posed(tape(), length * uniform(0.3, 0.7), uniform(0, 360), 0.5), scene.centres[0])
    else:
        paste(scene.pixels, posed(disc(), uniform(0.1, 0.3) * min(width, height) + 3, 0), scene.centres[0])


def in_grey(pixels):
    return cv2.cvtColor(cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY), cv2.COLOR_GRAY2RGB)


def photographed(pixels, is_outdoors):
    """Uneven light, cast shadows, a camera's colour and sharpness, noise and compression."""
    shape = pixels.shape[:2]
    if chance(0.65):
        gain = 1 + uniform(0, 0.13) * noise(shape, integer(2, 3))
        if chance(0.3):
            y, x = (np.linspace(-1, 1, side, dtype=np.float32) + random.normal(0, 0.2) for side in shape)
            gain *= 1 - uniform(0, 0.22) * (x**2 + y[:, None] ** 2)
        if chance(0.2):  # The shadow of a hand or a phone.
            outline = blob(complex(*uniform(0, shape[::-1])), uniform(0.15, 0.5) * max(shape), 0.5)
            shadow = cv2.stackBlur(fill(np.zeros(shape, np.uint8), outline, 255), (pick([5, 11, 31]),) * 2)
            gain *= 1 - shadow * np.float32(uniform(0.1, 0.5) / 255)
        if is_outdoors and chance(0.25):  # Sun through foliage.
            gain *= 0.75 + uniform(0.2, 0.7) * soft_step(noise(shape, integer(3, 9)), uniform(0.2, 1))
        pixels = shade(pixels, gain if is_outdoors else gain / gain.max())  # Brighter paper would hide a pale leaf.
    if chance(0.8):
        grey, axis = np.full((3, 3), 1 / 3), np.cross(np.eye(3), np.full(3, 3**-0.5))
        hue = random.normal(0, 0.3 if is_outdoors else 0.12)
        colour = grey + log_uniform(0.5, 1.4) * (np.cos(hue) * (np.eye(3) - grey) + np.sin(hue) * axis)
        pixels = cv2.transform(pixels, colour * random.normal(1, 0.045, (3, 1)))
        levels, haze = np.linspace(0, 1, 256) ** log_uniform(0.65, 1.35), pick([0, 0, uniform(0, 45)])
        pixels = cv2.LUT(pixels, (haze + levels * uniform(0.85, 1.05) * (255 - haze)).clip(0, 255).astype(np.uint8))
    if chance(0.1):
        pixels = in_grey(pixels)
    if chance(0.18):
        pixels = cv2.GaussianBlur(pixels, (0, 0), log_uniform(0.4, 1.3))
    elif chance(0.2):
        pixels = cv2.addWeighted(pixels, 1.6, cv2.blur(pixels, (3, 3)), -0.6, 0)
    if chance(0.3):
        grain = cv2.merge([log_uniform(1, 6) * random.standard_normal(shape, np.float32)] * 3)
        pixels = cv2.add(pixels, grain, dtype=cv2.CV_8U)
    if chance(0.3):
        pixels = cv2.imdecode(cv2.imencode(".jpg", pixels, [cv2.IMWRITE_JPEG_QUALITY, integer(40, 95)])[1], 1)
    return pixels
