"""Finding and measuring leaves, on drawn sheets whose truth is known."""

import subprocess
import sys

import cv2
import numpy as np
import pytest
from PIL import Image
from sheets import CLUTTER, COLOURS, GROUNDS, SHAPES, as_jpeg, blade, coverage, draw_sheet, lay, overlap

from leafnet.data.synthetic import draw_leaf
from leafnet.images import UnreadableImage, in_parallel
from leafnet.leaves.finder import find_leaves
from leafnet.leaves.measures import crop_leaf, measure_leaf

THREE = [("ovate", "green"), ("lobed", "green"), ("compound", "green")]
GREEN = COLOURS["green"]


def assert_found(source, boxes):
    sheet = find_leaves(source)
    assert len(sheet.leaves) == len(boxes)
    assert all(overlap(leaf.box, box) > 0.8 for leaf, box in zip(sheet.leaves, boxes, strict=True))
    return sheet


def page_with(*polygons, size=(600, 450), ground=235, colour=GREEN):
    page = np.full((size[1], size[0], 3), ground, np.float32)
    lay(page, colour, coverage(polygons, size))
    return page.astype(np.uint8)


@pytest.mark.parametrize("ground", GROUNDS)
def test_leaves_are_found_in_reading_order_on_any_ground_with_shadows_and_uneven_light(ground):
    drawn = draw_sheet(ground, [*THREE, THREE[0]], ["ruler", "tag", "writing"], shadow=0.3, uneven=0.35, width=800)
    sheet = assert_found(as_jpeg(drawn.pixels), drawn.boxes)
    assert sheet.problems == []
    assert np.abs(np.array(sheet.ground) - GROUNDS[ground]).max() < 0.35 * 255


@pytest.mark.parametrize(
    ("shape", "colour"), [*((shape, "dried") for shape in SHAPES), *(("ovate", colour) for colour in COLOURS)]
)
def test_each_kind_of_leaf_is_one_leaf(shape, colour):
    drawn = draw_sheet("white", [(shape, colour)] * 2, ["chart", "sticker"], shadow=0.2, width=800)
    assert_found(as_jpeg(drawn.pixels), drawn.boxes)


@pytest.mark.parametrize("thing", CLUTTER)
def test_things_beside_a_leaf_are_left_out_and_alone_are_an_empty_page(thing):
    drawn = draw_sheet("white", [("ovate", "yellow")], [thing], width=800, seed=2)
    assert_found(drawn.pixels, drawn.boxes)
    empty = find_leaves(draw_sheet("white", [], [thing], uneven=0.2, width=800, seed=1).pixels)
    assert (empty.is_plain, empty.leaves, empty.problems) == (True, [], ["no leaf was found"])


def test_a_round_leaf_alone_is_not_taken_for_a_sticker():
    assert_found(cv2.circle(page_with(), (300, 225), 60, GREEN, -1), [(240, 165, 361, 286)])


def test_a_length_cut_from_a_leaf_counts_and_a_green_square_does_not():
    page = page_with(blade(900, 200) + 170 + 225j)
    page[:, :50] = page[:, 290:] = 235
    page[170:280, 420:530] = GREEN
    assert_found(page, [(50, 123, 290, 327)])


def test_grey_scans_silhouettes_and_line_drawings():
    drawn = draw_sheet("white", THREE, ["ruler", "writing"], width=800)
    assert_found(Image.fromarray(drawn.pixels).convert("L"), drawn.boxes)
    outline = blade(400, 200) + 300 + 225j
    box = outline.real.min(), outline.imag.min(), outline.real.max(), outline.imag.max()
    assert_found(page_with(outline, ground=0, colour=255), [box])
    points = np.stack([outline.real, outline.imag], 1).astype(np.int32)
    sheet = assert_found(cv2.polylines(page_with(), [points], True, (0, 0, 0), 2), [box])
    assert measure_leaf(sheet, sheet.leaves[0])["area_px"] == pytest.approx(cv2.contourArea(points), rel=0.05)


@pytest.mark.parametrize("size", [64, 224])
def test_small_pictures(size):
    random = np.random.default_rng(0)
    for number in range(18):
        assert len(find_leaves(draw_leaf(number % 3, number // 3 % 2, number // 6, random, size)).leaves) == 1


def test_a_page_on_a_table_is_searched_as_a_ground_of_its_own():
    drawn = draw_sheet("white", THREE, width=600)
    table = np.full((750, 1000, 3), GROUNDS["brown card"], np.uint8)
    table[100:550, 300:900] = drawn.pixels
    sheet = assert_found(table, np.array(drawn.boxes) + (300, 100) * 2)
    assert min(sheet.ground) > 220


def test_ruled_paper_and_the_shadow_of_a_hand():
    drawn = draw_sheet("white", THREE[:2], width=800)
    ruled = drawn.pixels.copy()
    ruled[::20][ruled[::20].min(axis=-1) > 200] = (120, 140, 190)
    sheet = find_leaves(ruled)
    assert [overlap(leaf.box, box) > 0.6 for leaf, box in zip(sheet.leaves, drawn.boxes, strict=True)] == [True] * 2
    shadow = cv2.ellipse(np.zeros((600, 800), np.float32), (380, 600), (170, 370), 0, 0, 360, 1, -1)
    assert_found((drawn.pixels * (1 - 0.45 * cv2.blur(shadow, (15, 15))[..., None])).astype(np.uint8), drawn.boxes)


def test_a_leaf_is_parted_from_a_ruler_that_it_touches():
    page = page_with(blade(300, 160) + 300 + 200j)
    page[270:310, 60:540] = 70
    assert_found(page, [(150, 120, 450, 270)])


def test_a_photo_with_no_plain_ground_is_neither_leaves_nor_an_empty_page():
    random = np.random.default_rng(0)
    foliage = cv2.resize(random.uniform(0.2, 1.8, (30, 40, 3)) * GREEN, (600, 450), interpolation=cv2.INTER_CUBIC)
    close_up = page_with(blade(60, 50) + 200 + 200j, ground=GREEN, colour=COLOURS["dried"])
    for pixels in (foliage.clip(0, 255).astype(np.uint8), close_up, page_with(ground=GREEN)):
        sheet = find_leaves(pixels)
        assert (sheet.is_plain, sheet.leaves) == (False, [])


def test_problems_are_named():
    leaf = blade(400, 220)
    whole = page_with(leaf + 300 + 225j)
    left, top, right, bottom = map(round, find_leaves(whole).leaves[0].box)
    cases = {
        "": [whole, whole[top:bottom, left:right]],
        "cut by the edge": [page_with(leaf + 520 + 225j)],
        "too small": [page_with(leaf / 14 + 300 + 225j)],
        "blurred": [cv2.GaussianBlur(whole, (0, 0), 7)],
        "touch": [page_with(leaf * 0.7j + 225 + 225j, leaf * 0.7j + 380 + 225j)],
    }
    for words, pictures in cases.items():
        for pixels in pictures:
            sheet = find_leaves(pixels)
            assert len(sheet.leaves) == 1
            assert [words in problem for problem in sheet.problems] == ([True] if words else [])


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
    assert {name: found[name] for name in expected} == pytest.approx(expected, rel=0.02)
    assert "area_cm2" not in measure_leaf(sheet, sheet.leaves[0])


@pytest.mark.parametrize("orientation", [1, 6])
def test_a_small_leaf_on_a_large_scan_is_traced_and_cropped_at_full_resolution(orientation):
    leaf = page_with(blade(200, 110, teeth=0.12) + 120 + 100j, size=(240, 200))
    scan = np.full((3001, 4003, 3), 235, np.uint8)
    scan[2500:2700, 700:940] = leaf
    exif = Image.Exif()
    exif[0x0112] = orientation
    sheet = find_leaves(as_jpeg(np.rot90(scan) if orientation == 6 else scan, exif=exif))
    alone = find_leaves(leaf)
    assert sheet.size == (4003, 3001)
    assert np.array(sheet.leaves[0].box) - (700, 2500) * 2 == pytest.approx(alone.leaves[0].box, abs=2)
    found, expected = measure_leaf(sheet, sheet.leaves[0]), measure_leaf(alone, alone.leaves[0])
    assert found["area_px"] == pytest.approx(expected["area_px"], rel=0.02)
    assert found["perimeter_px"] == pytest.approx(expected["perimeter_px"], rel=0.06)
    assert crop_leaf(sheet, sheet.leaves[0]).shape[1] > 200


def test_a_crop_holds_no_part_of_a_neighbour():
    slanted = blade(400, 90) * np.exp(0.8j)
    sheet = find_leaves(page_with(slanted + 230 + 225j, slanted + 390 + 225j))
    assert len(sheet.leaves) == 2
    for leaf in sheet.leaves:
        dark = (crop_leaf(sheet, leaf)[..., 0] < 150).sum()
        assert dark == pytest.approx(measure_leaf(sheet, leaf)["area_px"], rel=0.03)


def test_any_picture_gets_an_answer_and_threads_agree():
    random = np.random.default_rng(0)
    shapes = [(1, 1), (1, 3000), (3000, 2), (2, 2), (5, 7), (16, 16), (40, 900)]
    pictures = [np.full((*shape, 3), level, np.uint8) for shape in shapes for level in (0, 255)]
    pictures += [random.integers(0, 256, (*shape, 3), dtype=np.uint8) for shape in shapes]
    pictures += [draw_sheet(leaves=THREE, width=400).pixels] * 4

    def boxes(pixels):
        return [leaf.box for leaf in find_leaves(pixels).leaves]

    assert list(in_parallel(boxes, pictures, workers=4)) == list(map(boxes, pictures))
    for damaged in (b"no picture", as_jpeg(pictures[-1])[:2000], np.zeros((0, 0, 3), np.uint8)):
        with pytest.raises(UnreadableImage):
            find_leaves(damaged)


def test_the_command_needs_no_torch():
    code = "import sys, leafnet.report.leaf_folder; assert not {'torch', 'scipy', 'skimage'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
