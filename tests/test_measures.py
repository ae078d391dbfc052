"""Measuring and cropping leaves whose geometry is known."""

import cv2
import numpy as np
import pytest
from sheets import COLOURS, as_jpeg, blade, page_with, stalk

from leafnet.leaves.blade import find_blade
from leafnet.leaves.finder import find_leaves
from leafnet.leaves.measures import crop_leaf, measure_leaf
from leafnet.leaves.shape import as_outline

GREEN = COLOURS["green"]


def measured(source, **options):
    sheet = find_leaves(source)
    (leaf,) = sheet.leaves
    return measure_leaf(sheet, leaf, **options)


def test_measurements_match_geometry_and_leave_out_holes():
    circle = np.exp(1j * np.linspace(0, 2 * np.pi, 400))
    ellipse = (200 * circle.real + 80j * circle.imag) * np.exp(0.5j) + 300 + 225j
    page = page_with(ellipse)
    cv2.circle(page, (300, 225), 30, (235, 235, 235), -1)
    sheet = find_leaves(page)
    found = measure_leaf(sheet, sheet.leaves[0], px_per_cm=40)
    area = np.pi * (200 * 80 - 30**2)
    expected = {"area_cm2": area / 1600, "length_cm": 10, "width_cm": 4, "aspect_ratio": 2.5}
    expected |= {"perimeter_px": np.abs(np.diff(ellipse)).sum(), "solidity": area / (np.pi * 200 * 80)}
    expected |= dict(zip(("red", "green", "blue"), GREEN, strict=True))
    expected |= {"blade_area_px": area, "blade_length_cm": 10, "blade_width_cm": 4, "petiole_length_cm": 0}
    expected["hole_area_px"] = np.pi * 30**2
    assert {name: found[name] for name in expected} == pytest.approx(expected, rel=0.025)
    assert "area_cm2" not in measure_leaf(sheet, sheet.leaves[0])


@pytest.mark.parametrize("turn", [0, 1, 2.5, 4])
def test_the_blade_is_measured_without_its_stalk(turn):
    lamina = blade(260, 150, teeth=0)
    found = measured(page_with(*((part + 60) * np.exp(1j * turn) + 300 + 225j for part in (lamina, stalk(-260, 0, 6)))))
    area = cv2.contourArea(as_outline(lamina))
    expected = {"length_px": 390, "blade_length_px": 260, "blade_width_px": np.ptp(lamina.imag), "blade_area_px": area}
    assert {name: found[name] for name in expected} == pytest.approx(expected, rel=0.025)
    assert found["petiole_length_px"] == pytest.approx(130, rel=0.05) and found["hole_area_px"] == 0


@pytest.mark.parametrize("radians", [0.3, 1, 1.4, 1.6])
def test_a_bowed_grass_blade_is_measured_along_its_middle(radians):
    along, radius = np.linspace(-0.5, 0.5, 200), 480 / radians
    half = 10 * np.minimum(1, 6 * (0.5 - along))
    edges = [(radius + side * half) * np.exp(1j * radians * along) for side in (1, -1)]
    found = find_blade(as_outline(np.append(edges[0], edges[1][::-1])))
    assert (found.length, found.width, found.petiole_length) == pytest.approx((480, 20, 0), rel=0.06)
    assert found.length == pytest.approx(480, rel=0.01)


def test_a_drawn_out_tip_is_no_stalk():
    x = np.linspace(0, 1, 300)
    half = 0.9 * np.sqrt(x) * (1 - x) ** 2.5
    found = find_blade(as_outline(400 * np.append(x + 1j * half, (x - 1j * half)[::-1])))
    assert (found.length, found.petiole_length) == pytest.approx((400, 0), rel=0.01)


def test_a_hearts_length_ends_in_its_notch():
    turn = np.linspace(0, 2 * np.pi, 600)
    heart = 20 * (16 * np.sin(turn) ** 3 + 1j * (13 * np.cos(turn) - 5 * np.cos(2 * turn) - 2 * np.cos(3 * turn)))
    assert find_blade(as_outline(heart)).length == pytest.approx(heart[0].imag - heart.imag.min(), rel=0.08)


def test_a_stalk_may_be_many_times_as_long_as_its_blade():
    disc = 50 * np.exp(1j * np.linspace(-3.1, 3.1, 300))
    found = find_blade(as_outline(np.append(disc, [-650 + 2j, -650 - 2j])))
    assert (found.length, found.petiole_length) == pytest.approx((100, 600), rel=0.03)


def test_a_speck_in_a_tiny_picture_is_no_leaf():
    page = np.full((64, 64, 3), 240, np.uint8)
    page[4, 4] = 0
    assert find_leaves(page).leaves == []


def test_pixels_need_not_be_square():
    page = page_with(blade(400, 200) * np.exp(0.7j) + 300 + 225j)
    square = measured(as_jpeg(page, dpi=(300, 300)))
    tall = measured(as_jpeg(cv2.resize(page, (600, 225), interpolation=cv2.INTER_AREA), dpi=(300, 150)))
    names = ("area_cm2", "length_cm", "width_cm", "blade_length_cm", "blade_width_cm", "aspect_ratio")
    assert [tall[name] for name in names] == pytest.approx([square[name] for name in names], rel=0.02)


@pytest.mark.parametrize("length", [640, 2000])
def test_holes_of_a_millimetre_are_traced(length):
    scan = page_with(blade(length, length / 2) + 1250 + 1125j, size=(2480, 3508))
    whole = measured(as_jpeg(scan, dpi=(300, 300)))
    for x, y in np.ndindex(8, 4):
        cv2.circle(scan, (1090 + 40 * x, 1065 + 40 * y), 6, (235, 235, 235), cv2.FILLED)
    eaten = measured(as_jpeg(scan, dpi=(300, 300)))
    assert eaten["hole_area_px"] == pytest.approx(32 * 113, rel=0.12)
    assert eaten["area_cm2"] + eaten["hole_area_cm2"] == pytest.approx(whole["area_cm2"], rel=0.005)


@pytest.mark.parametrize("outline", [[[0, 0]], [[0, 0], [9, 0]], [[0, 0], [1, 0], [1, 1]], [[5, 5]] * 6])
def test_a_degenerate_outline_has_finite_measures(outline):
    blade = find_blade(np.array(outline, np.float32))
    assert np.isfinite([blade.length, blade.width, blade.petiole_length]).all()


def test_a_crop_holds_no_part_of_a_neighbour():
    slanted = blade(400, 90) * np.exp(0.8j)
    sheet = find_leaves(page_with(slanted + 230 + 225j, slanted + 390 + 225j))
    assert len(sheet.leaves) == 2
    for leaf in sheet.leaves:
        dark = (crop_leaf(sheet, leaf)[..., 0] < 150).sum()
        assert dark == pytest.approx(measure_leaf(sheet, leaf)["area_px"], rel=0.03)
