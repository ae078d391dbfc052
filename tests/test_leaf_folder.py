"""`leafnet leaves`, and reading the folder that it writes."""

import io
import json
from collections import Counter
from pathlib import Path

import cv2
import numpy as np
import pytest
from PIL import Image
from sheets import blade, draw_sheet, page_with

from leafnet.cli.main import main
from leafnet.data.index import Record
from leafnet.data.readers.collection import read_collection
from leafnet.errors import LeafnetError
from leafnet.report.leaf_folder import crop_leaves
from leafnet.tables import read_csv, write_csv

TWO = draw_sheet(leaves=[("ovate", "green"), ("lobed", "green")], clutter=["ruler"], width=500)


def save(path, pixels=TWO.pixels, **options):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path, **options)
    return path


def records(folder):
    index = read_collection(Path(folder))
    lineages = [index.taxonomy.lineages[label] for label in index.labels]
    return index, {row[0]: Record(*row) for row in zip(index.paths, lineages, index.splits, index.groups, strict=True)}


def test_crops_measurements_and_page(capsys):
    save("in/scan.png", dpi=(254, 254))
    save("in/a&amp;photo.jpg", dpi=(72, 72))
    assert main(["leaves", "in", "--output", "out"]) == 0
    photo, _, scan, other = rows = read_csv(Path("out/leaves.csv"))
    assert [row["leaf"] for row in rows] == ["1", "2", "1", "2"]
    assert (scan["path"], Path(scan["source"])) == ("scan_1.png", Path("in/scan.png"))
    assert [float(row["area_cm2"]) * 100**2 for row in (scan, other)] == pytest.approx(TWO.areas, rel=0.05)
    assert photo["area_cm2"] == "" and float(photo["area_px"]) == pytest.approx(TWO.areas[0], rel=0.08)
    left, top, right, bottom = (int(scan[edge]) for edge in ("left", "top", "right", "bottom"))
    crop = np.asarray(Image.open("out/scan_1.png"))
    assert np.array_equal(crop, TWO.pixels[top:bottom, left:right])
    assert (crop[..., 0] < 150).sum() == pytest.approx(TWO.areas[0], rel=0.05)
    assert np.median(crop[crop[..., 0] < 150], axis=0) == pytest.approx([70, 120, 50], abs=12)
    page = Path("out/leaves.html").read_text(encoding="utf-8")
    assert page.count("data:image/jpeg") == 2 and "a&amp;amp;photo" in page
    assert "Leaves found: 4, in 2 of 2 photos" in capsys.readouterr().out


def test_the_outlines_are_written_as_coco():
    save("in/scan.png")
    save("in/empty.png", page_with())
    rows = crop_leaves("in", "out").rows
    coco = json.loads(Path("out/leaves.json").read_text())
    assert [(Path(each["file_name"]).name, each["width"]) for each in coco["images"]] == [
        ("empty.png", 600),
        ("scan.png", 500),
    ]
    assert [(each["id"], each["image_id"], each["crop"]) for each in coco["annotations"]] == [
        (1, 2, "scan_1.png"),
        (2, 2, "scan_2.png"),
    ]
    for each, row, box in zip(coco["annotations"], rows, TWO.boxes, strict=True):
        (polygon,) = each["segmentation"]
        assert cv2.contourArea(np.reshape(polygon, (-1, 2)).astype(np.float32)) == pytest.approx(
            row["area_px"], rel=0.02
        )
        assert each["bbox"] == pytest.approx([*box[:2], box[2] - box[0], box[3] - box[1]], abs=3)


def test_what_is_left_out_is_noted_and_drawn():
    save("a.png", page_with(blade(300, 170) + 220 + 225j, blade(260, 150) + 650 + 225j))
    (sheet,) = crop_leaves("a.png", "out").sheets
    assert "left out" in sheet.rows[0]["photo_note"] and sheet.notes[0][1:] in Path("out/leaves.html").read_text(
        "utf-8"
    )
    red, green, blue = np.asarray(Image.open(io.BytesIO(sheet.preview))).transpose(2, 0, 1)
    assert np.nonzero((red > 200) & (green < 60) & (blue < 60))[1].mean() > 0.8 * red.shape[1]


def test_the_scale_is_the_option_then_the_table_then_the_scanner():
    save("a.png", dpi=(254, 254))
    write_csv(Path("t.csv"), [{"path": "a.png", "px_per_cm": "20"}, {"path": "a.png", "px_per_cm": ""}])
    assert [row["px_per_cm"] for row in crop_leaves("t.csv", "one").rows] == [20, 20, 100, 100]
    assert {row["px_per_cm"] for row in crop_leaves("t.csv", "two", px_per_cm=5).rows} == {5}
    for scale in (0, -1, float("nan")):
        with pytest.raises(LeafnetError, match="pixels in one centimetre"):
            crop_leaves("a.png", "three", px_per_cm=scale)


def test_class_folders_carry_over_and_crops_may_be_deleted_or_moved():
    for name in ("train/oak/1", "train/oak/2", "train/elm/1", "test/elm/3"):
        save(f"in/{name}.png")
    crop_leaves("in", "out")
    Path("out/train/oak/1_2.png").unlink()
    Path("out/train/oak/2_2.png").rename("out/train/elm/2_2.png")
    index, found = records("out")
    assert index.warnings == []
    assert sorted(Counter(record.group for record in found.values()).values()) == [1, 2, 2, 2]
    assert found["train/elm/2_2.png"].group == found["train/oak/2_1.png"].group
    assert (found["test/elm/3_1.png"].lineage, found["test/elm/3_1.png"].split) == (("elm",), "test")


@pytest.mark.parametrize("plants", [{}, {"plant": "1"}, {"group": ""}])
def test_a_tables_columns_carry_over_and_crops_may_be_deleted(plants):
    rows = [{"path": f"{n}.png", "Cultivar": name, "source": "farm", **plants} for n, name in enumerate("aab")]
    for row in rows:
        save(f"in/{row['path']}")
    write_csv(Path("in/labels.csv"), rows)
    crop_leaves("in", "out")
    first = read_csv(Path("out/leaves.csv"))[0]
    assert (first["Cultivar"], first["sheet_source"], Path(first["source"])) == ("a", "farm", Path("in/0.png"))
    Path("out/0_2.png").unlink()
    index, found = records("out")
    assert sorted(Counter(record.group for record in found.values()).values()) == [1, 2, 2]
    assert found["2_1.png"].lineage == ("b",)
    assert any("0_2.png" in warning for warning in index.warnings)


def test_a_tables_cells_come_out_as_they_went_in():
    save("a.png")
    Path("t.csv").write_text("path,label,slope,area_cm2,source,sheet_source\na.png,+N,-3.5,big,farm,wall\n")
    crop_leaves("t.csv", "out")
    for table in ("leaves.csv", "labels.csv"):
        assert ",'+N,-3.5,big,farm,wall" in Path("out", table).read_text()
    row = read_csv(Path("out/leaves.csv"))[0]
    assert row["sheet_area_cm2"] == "big" and "area_cm2" not in row
    assert "area, px²" in Path("out/leaves.html").read_text(encoding="utf-8")
    assert records("out")[0].taxonomy.classes == ("+N",)


def test_a_missing_image_of_any_other_table_is_not_passed_over():
    write_csv(Path("in/labels.csv"), [{"path": "gone.png", "label": "a", "source": "x", "leaf": 1}])
    write_csv(Path("in/leaves.csv"), [{"path": "gone.png", "source": "x"}])
    assert list(records("in")[1]) == ["gone.png"]


def test_it_goes_on_past_unreadable_empty_and_busy_photos(capsys):
    save("in/good.png")
    save("in/empty.png", np.full((60, 80, 3), 240, np.uint8))
    save("in/field.png", busy := np.random.default_rng(0).integers(0, 256, (60, 80, 3), dtype=np.uint8))
    Path("in/broken.jpg").write_text("not a picture")
    assert main(["leaves", "in", "missing.png", "--output", "out"]) == 1
    printed = capsys.readouterr()
    assert "broken.jpg" in printed.err and "missing.png" in printed.err and "no leaf was found" in printed.out
    assert [row["path"] for row in read_csv(Path("out/leaves.csv"))] == ["field_whole.png", "good_1.png", "good_2.png"]
    assert np.array_equal(Image.open("out/field_whole.png"), busy)
    assert main(["leaves", "in/empty.png", "--output", "none"]) == 0
    assert read_csv(Path("none/leaves.csv")) == []


def test_nothing_is_overwritten_or_written_outside_the_folder(tmp_path):
    sources = [save(name) for name in ("a/x.png", "b/X.png", "a/x.bmp")]
    write_csv(Path("tables/t.csv"), [{"path": "../a/x.png"}, {"path": str(tmp_path / "b/X.png")}])
    before = set(tmp_path.rglob("*"))
    rows = crop_leaves([*sources, "tables/t.csv", TWO.pixels], "out").rows
    assert len({row["path"].casefold() for row in rows}) == len(list(Path("out").glob("*.png"))) == 12
    assert all(file.is_relative_to(tmp_path / "out") for file in set(tmp_path.rglob("*")) - before)
    for taken in ("out", "a", "a/x.png"):
        with pytest.raises(LeafnetError, match="not an empty folder"):
            crop_leaves("b", taken)
