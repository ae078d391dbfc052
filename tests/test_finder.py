"""Finding leaves, on drawn sheets whose truth is known."""

import subprocess
import sys
from types import SimpleNamespace

import cv2
import numpy as np
import pytest
from PIL import Image
from sheets import (
    CLUTTER,
    COLOURS,
    GROUNDS,
    SHAPES,
    as_jpeg,
    blade,
    coverage,
    draw_sheet,
    lay,
    on_plant,
    overlap,
    page_with,
    soil,
    stalk,
)

from leafnet.data.synthetic import draw_leaf
from leafnet.images import UnreadableImage, in_parallel
from leafnet.leaves import finder
from leafnet.leaves.detection import MOST_LEAVES, Detections
from leafnet.leaves.finder import find_leaves
from leafnet.leaves.measures import crop_leaf, measure_leaf

THREE = [("ovate", "green"), ("lobed", "green"), ("compound", "green")]
GREEN = COLOURS["green"]


def box_of(points):
    return points.real.min(), points.imag.min(), points.real.max(), points.imag.max()


def assert_found(source, boxes):
    sheet, boxes = find_leaves(source), list(boxes)
    assert len(sheet.leaves) == len(boxes)
    assert all(overlap(leaf.box, box) > 0.8 for leaf, box in zip(sheet.leaves, boxes, strict=True))
    return sheet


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


@pytest.mark.parametrize("colour", [(70, 135, 125), (95, 45, 90), (165, 178, 175)], ids=["blue", "purple", "silver"])
def test_a_leaf_of_an_unusual_colour_is_found_beside_a_green_one(colour):
    page = page_with(blade(240, 130) + 150 + 225j).astype(np.float32)
    lay(page, colour, coverage([blade(240, 130) + 450 + 225j], (600, 450)))
    assert_found(page.astype(np.uint8), [(30, 160, 270, 290), (330, 160, 570, 290)])


def test_strips_cut_from_a_cereal_count_and_a_green_square_does_not():
    page = page_with(*(stalk(x + 60j, x + 390j, 34) for x in (80, 170, 260)))
    page[170:280, 420:530] = GREEN
    assert_found(page, [(x - 17, 60, x + 17, 390) for x in (80, 170, 260)])


def test_leaves_that_touch_are_told_apart():
    leaves = [blade(300, 130) + 300 + 1j * y for y in (93, 225, 357)]
    sheet = assert_found(page_with(*leaves), map(box_of, leaves))
    assert [leaf.area for leaf in sheet.leaves] == pytest.approx([coverage(leaves[:1], (600, 450)).sum()] * 3, rel=0.03)


def test_a_leaf_on_soil():
    page, leaf = soil(), blade(300, 160) * np.exp(0.6j) + 330 + 220j
    lay(page, GREEN, cover := coverage([leaf], (600, 450)))
    sheet = assert_found(as_jpeg(page.astype(np.uint8)), [box_of(leaf)])
    assert not sheet.is_plain and sheet.leaves[0].area == pytest.approx(cover.sum(), rel=0.02)


def test_among_foliage_the_leaf_in_focus_is_taken():
    pixels, leaf = on_plant()
    assert assert_found(pixels, [box_of(leaf)]).is_plant


@pytest.mark.parametrize("fault", ["pale middle", "pale tip", "glare", "hard shadow"])
def test_marks_are_part_of_the_blade_and_a_shadow_is_not(fault):
    leaf, size = blade(400, 220) + 300 + 225j, (600, 450)
    page, cover = page_with(ground=245).astype(np.float32), coverage([leaf], size)
    if fault == "hard shadow":
        page *= 1 - 0.45 * coverage([leaf + 14 + 16j], size)[..., None]
    lay(page, GREEN, cover)
    spot = coverage([blade(180, 70) + 300 + 225j], size)
    marks = {"pale middle": spot, "pale tip": cover * (np.arange(600) > 400)}
    lay(page, (232, 228, 185), marks.get(fault, 0 * spot))
    lay(page, (240, 243, 245), 0.85 * cv2.GaussianBlur(spot, (0, 0), 14) * (fault == "glare"))
    (found,) = find_leaves(as_jpeg(page.astype(np.uint8))).leaves
    assert found.area == pytest.approx(cover.sum(), rel=0.02)


def sheet_of_small_leaves(count, columns, pitch, size):
    page, cell = (
        page_with(size=size),
        page_with(blade(0.6 * pitch, 0.3 * pitch) + pitch * (0.5 + 0.5j), size=(pitch,) * 2),
    )
    for top, left in (pitch * np.array(divmod(number, columns)) + 40 for number in range(count)):
        page[top : top + pitch, left : left + pitch] = cell
    return page, (235 - cell[..., 0]).sum() / (235 - GREEN[0])


@pytest.mark.parametrize("count", [1, 41, 520])
def test_areas_do_not_depend_on_how_many_leaves_there_are(count):
    page, area = sheet_of_small_leaves(count, 20, 120, (2480, 3508))
    assert [leaf.area for leaf in find_leaves(page).leaves] == pytest.approx([area] * count, rel=0.03)


@pytest.mark.parametrize(("columns", "pitch"), [(30, 80), (48, 50)])
def test_more_leaves_than_the_limit_are_refused(columns, pitch):
    page, _ = sheet_of_small_leaves(columns * (3400 // pitch), columns, pitch, (2480, 3508))
    with pytest.raises(UnreadableImage, match=f"limit of {MOST_LEAVES:,} leaves"):
        find_leaves(page)


def test_a_lone_round_leaf_is_not_an_empty_page():
    turn = np.linspace(0, 2 * np.pi, 200)
    egg = (60 * np.sin(turn) * (1 + 0.12 * np.cos(turn)) + 68j * np.cos(turn)) + 500 + 500j
    assert_found(page_with(egg, size=(1000, 1000), ground=255, colour=0), [box_of(egg)])


def test_what_is_left_out_is_named_and_outlined():
    sheet = assert_found(page_with(blade(300, 170) + 220 + 225j, blade(260, 150) + 650 + 225j), [(70, 140, 370, 310)])
    ((leaf, reason),) = sheet.left_out
    assert leaf.box[0] == pytest.approx(520, abs=5) and "edge" in reason
    assert sheet.problems == [f"something that may be a leaf was left out, since {reason}"]


def test_grey_scans_silhouettes_and_line_drawings():
    drawn = draw_sheet("white", THREE, ["ruler", "writing"], width=800)
    assert_found(Image.fromarray(drawn.pixels).convert("L"), drawn.boxes)
    outline = blade(400, 200) + 300 + 225j
    box = box_of(outline)
    assert_found(page_with(outline, ground=0, colour=255), [box])
    points = np.stack([outline.real, outline.imag], 1).astype(np.int32)
    sheet = assert_found(cv2.polylines(page_with(), [points], True, (0, 0, 0), 2), [box])
    assert cv2.contourArea(sheet.leaves[0].outline) == pytest.approx(cv2.contourArea(points), rel=0.05)


@pytest.mark.parametrize("size", [64, 224])
def test_small_pictures(size):
    random = np.random.default_rng(0)
    for number in range(18):
        assert len(find_leaves(draw_leaf(number % 3, number // 3 % 2, number // 6, random, size)).leaves) == 1


def test_a_page_on_a_table():
    drawn = draw_sheet("white", THREE, width=600)
    table = np.full((750, 1000, 3), GROUNDS["brown card"], np.uint8)
    table[100:550, 300:900] = drawn.pixels
    assert_found(table, np.array(drawn.boxes) + (300, 100) * 2)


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
    for pixels in (foliage.clip(0, 255).astype(np.uint8), page_with(ground=GREEN)):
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
    }
    for words, pictures in cases.items():
        for pixels in pictures:
            sheet = find_leaves(pixels)
            assert len(sheet.leaves) == 1
            assert [words in problem for problem in sheet.problems] == ([True] if words else [])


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


def test_a_scrap_is_judged_beside_the_largest_leaf_and_not_one_cut_by_the_edge(monkeypatch):
    boxes = [(50, 20, 450, 420), (560, 100, 600, 160), (500, 300, 515, 315)]
    found = [SimpleNamespace(score=0.99, box=box) for box in boxes]
    monkeypatch.setattr(finder, "detect", lambda picture: Detections(found, False, False, False))
    monkeypatch.setattr(finder, "trace", lambda detection, *_: finder.Leaf.from_box(detection.box))
    monkeypatch.setattr(finder, "edge_contact", lambda leaf, size: np.array([0, 0, 60 * (leaf.box[2] == 600), 0]))
    sheet = find_leaves(soil().astype(np.uint8))
    assert [reason for _, reason in sheet.left_out] == [finder.CLOSE_UP, finder.SCRAP]
