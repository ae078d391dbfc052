"""Things that lie beside leaves and are not leaves: rulers, charts, tags, writing, coins, tape, fingers and dirt."""

import cv2
import numpy as np
from painting import (
    any_colour,
    blob,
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
)

BLACK, WHITE = (18, 18, 20), (243, 243, 240)
INKS = (BLACK, BLACK, (30, 55, 170), (50, 175, 235), (200, 35, 40), (105, 105, 105), (30, 130, 70))
LETTERS = "ABCDEFGHJKLMNOPQRSTUVWXYZabcdefghkmnopqrstuvwy0123456789012345678900886--"


def solid(pixels):
    return cv2.cvtColor(pixels, cv2.COLOR_RGB2RGBA)


def word(length):
    return "".join(pick(LETTERS) for _ in range(length))


def writing(ink=None, most=10):
    """Print, or handwriting from a fine pen to a broad marker."""
    mask, lines, length = np.zeros((170, 330), np.uint8), pick([1, 1, 1, 2, 3]), min(most, pick([1, 2, 3, 4, 5, 7, 10]))
    for line in range(min(lines, most)):
        cv2.putText(mask, word(length), (10, 45 + 50 * line), integer(0, 7), 1.4, 255, integer(1, 3), cv2.LINE_AA)
    if chance(0.5):
        mask = cv2.dilate(mask, cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (integer(2, 5),) * 2))
    if chance(0.6):
        y, x = np.indices(mask.shape, np.float32)
        mask = cv2.remap(mask, x + 2.5 * noise(mask.shape, 20), y + 3 * noise(mask.shape, 14), cv2.INTER_LINEAR)
    return trimmed(sprite_of(flat(mask.shape, near(ink or pick(INKS))), mask))


def scrawl(length):
    """Strokes of a pen or a marker: loops, hooks, bars and dashes."""
    mask, width = np.zeros((90, 50 * length + 40), np.uint8), log_uniform(2, 13)
    for middle in 45 + 45j + 50 * np.arange(length):
        for _ in range(pick([1, 1, 2])):
            if chance(0.3):
                half = uniform(8, 26) * np.exp(1j * (pick([0, np.pi / 2]) + random.normal(0, 0.2)))
                points = curve(-half, half, random.normal(0, 0.04))
            else:
                angles = uniform(0, 7) + np.linspace(0, uniform(3.5, 7.5), 30)
                points = uniform(11, 19) * np.cos(pick([1, 1, 2]) * angles) + 1j * uniform(16, 28) * np.sin(angles)
            stroke(mask, middle + points, 255, width)
    return trimmed(sprite_of(shade(flat(mask.shape, near(pick(INKS))), 1 + 0.1 * noise(mask.shape, 10)), mask))


def handwriting():
    return scrawl(integer(2, 7))


def letters():
    """One or two, as a close look shows them."""
    return writing(most=pick([1, 1, 2])) if chance(0.4) else scrawl(pick([1, 1, 2]))


def ruler():
    height = integer(16, 60)
    colour = near(pick([(205, 165, 95), (125, 127, 130), (235, 205, 45), WHITE, WHITE, BLACK, any_colour()]))
    ink = WHITE if sum(colour) < 240 else BLACK
    pixels = shade(flat((height, 400), colour), 1 + uniform(0, 0.08) * noise((height, 400), 3, stretch=4))
    step, reach = uniform(2, 7), uniform(0.12, 0.25) * height
    for number, x in enumerate(np.arange(5, 395, step).astype(int).tolist()):
        cv2.line(pixels, (x, 0), (x, round(reach * (1 + (number % 5 == 0)))), ink)
        if number % 10 == 0:
            cv2.putText(pixels, str(number // 10), (x - 3, round(0.85 * height)), 0, height / 90, ink, 1, cv2.LINE_AA)
    return solid(pixels)


def clear_ruler():
    """Plastic or steel, with dense marks along both edges, and streaks of light and dirt."""
    height = integer(36, 90)
    pixels = shade(flat((height, 480), near((175, 175, 175), 3)), 1 + uniform(0.03, 0.2) * noise((height, 480), 4, 5))
    marks, step = np.zeros((height, 480), np.uint8), uniform(2, 5)
    for number, x in enumerate(np.arange(3, 477, step).astype(int).tolist()):
        reach = round(0.1 * height * (1 + 0.5 * (number % 5 == 0) + 0.5 * (number % 10 == 0)))
        marks[:reach, x] = marks[-reach:, x] = 255
        if number % 10 == 0:
            cv2.putText(marks, word(2), (x - 5, round(0.42 * height)), 0, 0.3, 255, 1, cv2.LINE_AA)
    sprite = sprite_of(pixels, np.full(marks.shape, integer(90, 255), np.uint8))
    paste(sprite, sprite_of(flat(marks.shape, near(BLACK)), marks), 240 + 0.5j * height)
    for _ in range(integer(0, 3)):
        paste(sprite, posed(handwriting(), uniform(20, 70), 0), uniform(0, 480) + 0.6j * height)
    return sprite


def sticker():
    pixels = flat((84, 84), near(pick([WHITE, WHITE, (245, 225, 90)]), 4))
    paste(pixels, posed(scrawl(3), 60, 0), 42 + 42j)
    return sprite_of(pixels, cv2.circle(np.zeros((84, 84), np.uint8), (42, 42), 40, 255, cv2.FILLED, cv2.LINE_AA))


def patches(colours, side, border, frame):
    """A `[rows, columns, 3]` array of colours as a chart."""
    rows, columns, _ = colours.shape
    pixels = cv2.resize(colours.astype(np.uint8), (columns * side, rows * 24), interpolation=cv2.INTER_NEAREST)
    for offset in range(border):
        pixels[offset::24], pixels[:, offset::side] = frame, frame
    margin = pick([0, border, integer(2, 16)])
    return solid(cv2.copyMakeBorder(pixels, margin, margin, margin, margin, cv2.BORDER_CONSTANT, value=frame))


def chart():
    colours = uniform(20, 245, (*pick([(4, 6), (4, 6), (2, 9), (1, 8), (3, 4)]), 3))
    if chance(0.5):
        colours[-1] = np.linspace(240, 30, colours.shape[1])[:, None]
    return patches(colours, 24, pick([0, 2, 4, 5]), pick([BLACK, BLACK, WHITE]))


def wedge():
    """Steps from light to dark: of grey, or of the greens on a leaf colour chart."""
    dark = np.array(near(pick([BLACK, (45, 105, 40), (70, 130, 50), any_colour()])))
    light = dark + uniform(0.6, 1) * (240 - dark)
    return patches(np.linspace(light, dark, integer(4, 14))[None], integer(14, 50), pick([0, 1, 2]), WHITE)


def checks():
    """A scale bar, a chequered target, a bar code or a QR code."""
    rows, columns = pick([(1, integer(4, 10)), (2, integer(4, 10)), (6, 6), (21, 21), (1, 60)])
    cells = np.indices((rows, columns)).sum(axis=0) % 2 if columns < 11 else random.integers(2, size=(rows, columns))
    size = 180, 60 if columns == 60 else 180 * rows // columns
    grey = cv2.resize((20 + 220 * cells).astype(np.uint8), size, interpolation=cv2.INTER_NEAREST)
    return cv2.cvtColor(grey, cv2.COLOR_GRAY2RGBA)


def tag():
    colour = near(pick([WHITE, WHITE, (245, 225, 90), (225, 190, 130), (130, 215, 120), any_colour()]), 5)
    pixels = flat((integer(40, 120), 150), colour)
    paste(pixels, posed(writing(), uniform(60, 135), random.normal(0, 4)), 75 + 0.5j * len(pixels))
    return solid(pixels)


def square():
    """A reference of known area."""
    pixels = flat((pick([80, 80, integer(45, 80)]), 80), near(pick([BLACK, WHITE, (70, 150, 70), any_colour()])))
    if chance(0.3):
        cv2.rectangle(pixels, (0, 0), (79, len(pixels) - 1), BLACK, integer(3, 12))
    return solid(pixels)


def disc():
    """A coin, a sticker or a printed dot."""
    metal = pick([(175, 125, 65), (170, 170, 172), (195, 170, 85)])
    pixels = flat((84, 84), near(pick([BLACK, BLACK, WHITE, (205, 30, 40), metal, metal, any_colour()])))
    if chance(0.4):
        paste(pixels, posed(writing(BLACK, 3), 52, uniform(0, 360)), 42 + 42j)
    pixels = shade(pixels, 1 + pick([0, 0.12]) * noise((84, 84), 14))
    axes = 40, pick([40, 40, integer(33, 40)])  # It may be seen at a slant.
    return sprite_of(pixels, cv2.ellipse(np.zeros((84, 84), np.uint8), (42, 42), axes, 0, 0, 360, 255, -1, cv2.LINE_AA))


def tape():
    shape = integer(14, 60), 220
    colour = near(pick([(215, 198, 160), (225, 215, 190), WHITE, (45, 95, 200), (150, 150, 152), (205, 60, 50)]), 5)
    mask = np.full(shape, pick([255, integer(90, 255)]), np.uint8)
    for row, torn in enumerate(np.abs(noise((shape[0], 1), 5)[:, 0]) * pick([0, 6])):
        mask[row, : int(torn)] = 0
    return sprite_of(shade(flat(shape, colour), 1 + 0.02 * noise(shape, 20)), mask)


def finger():
    skin = near(pick([(225, 170, 145), (195, 135, 105), (135, 90, 65), (230, 185, 170)]), 5)
    mask = stroke(np.zeros((70, 200), np.uint8), curve(30 + 35j, 230 + 35j, random.normal(0, 0.03)), 255, 52)
    pixels = cv2.ellipse(flat(mask.shape, skin), (32, 35), (20, 15), 0, 0, 360, near((225, 185, 175)), cv2.FILLED)
    return sprite_of(shade(pixels, 0.5 + cv2.blur(mask, (31, 31)) / np.float32(480)), mask)


def pen():
    pixels = flat((integer(10, 22), 240), near(pick([BLACK, (30, 55, 170), (200, 35, 40), WHITE, (160, 160, 165)])))
    pixels[:, : integer(20, 80)] = any_colour()
    sheen = np.sin(np.linspace(0.5, 2.8, len(pixels), dtype=np.float32))[:, None].repeat(240, axis=1)
    return solid(shade(pixels, 0.4 + 0.7 * sheen))


def dirt():
    """Crumbs, dust and hairs."""
    mask = np.zeros((160, 160), np.uint8)
    for _ in range(integer(3, 25)):
        fill(mask, blob(complex(*uniform(8, 152, 2)), log_uniform(0.4, 2.2), 0.5), integer(100, 255))
    if chance(0.3):
        stroke(mask, curve(complex(*uniform(20, 140, 2)), complex(*uniform(20, 140, 2)), uniform(0.2, 0.5)), 120, 1)
    return sprite_of(flat(mask.shape, near(pick([BLACK, (95, 70, 45), (130, 125, 115)]))), mask)


def crumb():
    """One speck of dirt."""
    mask = fill(np.zeros((80, 80), np.uint8), blob(40 + 40j, 22, uniform(0.2, 0.6)), integer(90, 255))
    mask = cv2.multiply(mask, soft_step(noise(mask.shape, 8) + uniform(0.3, 2), 1), dtype=cv2.CV_8U)
    colour = near(pick([BLACK, (95, 70, 45), (130, 125, 115), (200, 198, 190)]), 5)
    return trimmed(sprite_of(flat(mask.shape, colour), cv2.GaussianBlur(mask, (0, 0), uniform(1, 4))))


def stone():
    mask = fill(np.zeros((80, 80), np.uint8), blob(40 + 40j, 26, 0.3)[:: pick([1, 4, 6])], 255)
    pixels = flat(mask.shape, near(pick([(140, 140, 142), (165, 150, 130), (90, 88, 88), (200, 198, 192)]), 4))
    return trimmed(sprite_of(shade(pixels, 1 + 0.15 * noise(mask.shape, 3) + 0.08 * noise(mask.shape, 30)), mask))


# Each kind's frequency, and the least and the greatest length that it has as a share of the picture.
KINDS = {
    handwriting: (2.5, 0.15, 0.7),
    writing: (4, 0.05, 0.6),
    letters: (1.5, 0.03, 0.15),
    ruler: (3, 0.4, 1.3),
    chart: (2, 0.2, 0.8),
    wedge: (1.5, 0.3, 1.1),
    checks: (1, 0.08, 0.45),
    tag: (2, 0.1, 0.45),
    square: (2, 0.04, 0.3),
    disc: (3, 0.015, 0.22),
    tape: (1.5, 0.1, 0.9),
    finger: (0.7, 0.3, 0.7),
    pen: (0.5, 0.3, 0.8),
    dirt: (2, 0.3, 1.0),
    stone: (0.5, 0.03, 0.2),
}


def any_object():
    """A sprite, and its least and greatest length."""
    kind = pick_weighted({kind: values[0] for kind, values in KINDS.items()})
    return kind(), *KINDS[kind][1:]
