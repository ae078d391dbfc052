"""What leaves are laid on. Each function gives `[SIDE, SIDE, 3]` uint8."""

import cv2
import numpy as np
from object_sprites import stone, tape
from painting import (
    any_colour,
    cast_shadow,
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
    posed,
    random,
    shade,
    soft_step,
    stroke,
    uniform,
)

SIDE = 320
SHAPE = SIDE, SIDE
EARTHS = ((150, 140, 128), (125, 95, 70), (75, 60, 48), (175, 120, 80), (165, 163, 160), (195, 175, 140), (95, 95, 98))
CARDS = ((45, 110, 190), (235, 85, 130), (200, 50, 55), (175, 138, 96), (235, 150, 60), (150, 90, 170))


def paper_colour():
    if chance(0.62):
        return tuple((min(uniform(195, 275), 255) + random.normal(0, pick([0, 2, 7]), 3)).clip(0, 255).tolist())
    cards = ((15, 15, 17), (15, 15, 17), (150, 150, 155), (45, 110, 190), (175, 138, 96), (235, 85, 130), (180, 40, 45))
    return near(pick([*cards, (245, 240, 195), any_colour()]), 7)


def paper():
    """Paper, card or cloth, which may be ruled, or lie on a table."""
    pixels = flat(SHAPE, paper_colour())
    if chance(0.5):
        pixels = shade(pixels, 1 + log_uniform(0.004, 0.04) * noise(SHAPE, log_uniform(6, 200)))
    if chance(0.1):
        step, lines = integer(5, 36), np.zeros(SHAPE, np.float32)
        lines[::step] = strength = uniform(0.15, 0.8)
        if chance(0.6):
            lines[:, ::step] = strength
        pixels = mix(pixels, near(pick([(110, 135, 190), (90, 90, 90), (210, 130, 110), (110, 170, 130)])), lines)
    return on_table(pixels) if chance(0.3) else pixels


def on_table(page):
    table = pick([wood, soil, lambda: flat(SHAPE, paper_colour()), lambda: flat(SHAPE, near((35, 33, 32)))])()
    left, top, right, bottom = (pick([-20, uniform(0, 25), uniform(0, 70)]) for _ in range(4))
    right, bottom = SIDE - right, SIDE - bottom
    points = np.array([left + 1j * top, right + 1j * top, right + 1j * bottom, left + 1j * bottom])
    points += pick([1, 5]) * (random.normal(size=4) + 1j * random.normal(size=4))
    inside = fill(np.zeros(SHAPE, np.uint8), points, 255)
    table = shade(table, 1 - cv2.blur(inside, (7, 7)) * np.float32(uniform(0, 0.003)))
    pixels = mix(table, page, inside / np.float32(255))
    if chance(0.2):
        strip, squeeze = tape(), uniform(0.3, 0.7)
        for start, end in zip(points, np.roll(points, 1), strict=True):
            paste(pixels, posed(strip, abs(end - start), np.angle(end - start, deg=True), squeeze), (start + end) / 2)
    return pixels


def wood():
    grain = 0.1 * noise(SHAPE, 3, stretch=uniform(5, 25)) + 0.05 * noise(SHAPE, 6, stretch=25)
    return shade(
        flat(SHAPE, near(pick([(150, 105, 60), (200, 165, 115), (85, 55, 35)]))), 1 + uniform(0.4, 1.5) * grain
    )


def soil():
    """Earth, sand, gravel or concrete."""
    pixels = mix(flat(SHAPE, near(pick(EARTHS), 5)), near(pick(EARTHS), 5), soft_step(noise(SHAPE, 5) - 0.5, 4))
    relief = sum(uniform(0, 0.06) * noise(SHAPE, cells) for cells in (6, 16, 40))
    pixels = shade(pixels, 1 + relief + sum(uniform(0.02, 0.14) * noise(SHAPE, cells) for cells in (90, 220)))
    pebbles = [stone() for _ in range(3)]
    for _ in range(pick([0, 6, 25, 80])):
        size, centre = min(3 + random.exponential(7), 55), complex(*uniform(0, SIDE, 2))
        pebble = posed(pick(pebbles), size, uniform(0, 360))
        cast_shadow(pixels, pebble, centre + size * (0.1 + 0.1j), 1, (0.5, 0.5, 0.5))
        paste(pixels, pebble, centre)
    for _ in range(pick([0, 0, 2, 8])):
        start = complex(*uniform(0, SIDE, 2))
        twig = curve(start, start + complex(*random.normal(0, 45, 2)), random.normal(0, 0.1))
        stroke(pixels, twig, near(pick([(60, 48, 38), (185, 165, 125)])), log_uniform(1, 3))
    return pixels
