"""Answers as CSV, xlsx and JSON, with the user's own columns."""

import csv
import datetime
import json
import tracemalloc
from pathlib import Path

import openpyxl
import pytest
from conftest import run
from PIL import Image, ImageDraw

from leafnet.inference.outputs import write_table
from leafnet.tables import read_csv, write_csv

OWN = {"Plant ID": "007", "label": "mine", "Notes": "=1+1", "Longitude": "-3.50", "Row": "12", "Señal": "<b>\x07"}


@pytest.fixture
def table(leaves):
    with Path("orchard.csv").open("w", encoding="utf-8", newline="") as file:
        rows = [["Photo", *OWN, "Row", ""]]
        rows += [[leaves / f"images/Lobia_dentata/synthetic_{n}.png", *OWN.values(), "b", ""] for n in (3, 4)]
        csv.writer(file).writerows(rows)
    return Path("orchard.csv")


def test_a_tables_own_columns_are_kept_as_typed(quick_run, table):
    for output in ("a.csv", "a.xlsx", "a.json"):
        run("predict", quick_run, table, "--output", output)
    first = read_csv(Path("a.csv"))[0]
    assert list(first)[-8:] == ["Photo", "Plant ID", "your_label", "Notes", "Longitude", "Row", "Señal", "Row 8"]
    assert list(first.values())[-7:] == [*OWN.values(), "b"] and first["label"] in first["shortlist"]
    assert ",'=1+1,-3.50,12," in Path("a.csv").read_text(encoding="utf-8")

    headings, row, _ = openpyxl.load_workbook("a.xlsx").active.iter_rows()
    cells = {heading.value: cell for heading, cell in zip(headings, row, strict=True)}
    assert list(cells) == list(first) and cells["confidence"].value == float(first["confidence"])
    assert [cells[name].value for name in ("Plant ID", "Notes", "Row", "Longitude")] == ["007", "=1+1", 12, -3.5]
    assert cells["Notes"].data_type == "s"
    assert OWN.items() <= json.loads(Path("a.json").read_bytes())[1]["columns"].items()


@pytest.mark.parametrize("output", ["a.csv", "a.xlsx"])
def test_an_output_is_replaced_until_someone_types_in_it(output, quick_run, table, leaves, refused):
    run("predict", quick_run, table, "--output", output)
    run("predict", quick_run, leaves / "images/Lobia_dentata", "--output", output)
    run("predict", quick_run, table, "--output", output)
    if output == "a.csv":
        write_csv(Path(output), [row | {"Notes": "checked"} for row in read_csv(Path(output))])
    else:
        book = openpyxl.load_workbook(output)
        book.active["B2"] = "corrected"
        book.save(output)
    assert "Give another --output" in refused("predict", quick_run, table, "--output", output)


def test_a_row_without_an_image_is_named_by_its_line(quick_run, leaves, refused):
    Path("t.csv").write_text(f"path,height\n,cm\n{leaves / 'images/Lobia_dentata/synthetic_3.png'},12\n")
    assert "1 of 2 images could not be read: <line 2 names no image>" in refused("predict", quick_run, "t.csv")


@pytest.mark.parametrize("output", ["a.csv", "a.json", "a.html"])
def test_a_name_that_was_corrected_inside_a_cell_is_not_lost(output, quick_run, leaves, refused):
    command = ["predict", quick_run, leaves / "images/Lobia_dentata/synthetic_3.png", "--output", output]
    run(*command)
    run(*command)
    corrected = Path(output).read_bytes().replace(b"Lobia", b"Lobiu", 1)
    Path(output).write_bytes(corrected)
    assert "Give another --output" in refused(*command)
    assert Path(output).read_bytes() == corrected


@pytest.mark.parametrize("command", ["predict", "verify"])
def test_cells_of_a_workbook_keep_their_types(command, quick_run, leaves):
    day = datetime.datetime(2024, 5, 1)
    values = [day, day.replace(hour=9), datetime.time(9, 30), True, False, 1e-5, -2.5e-7, 1 / 3, -3.5, 123456789012345]
    values += ["007", "1E5", "1887-06-01", "20240501T09", "12345678901234567890", "nan", "-"]
    headings = [f"c{number}" for number in range(len(values))]
    book = openpyxl.Workbook()
    book.active.append(["path", "tag", *headings])
    book.active.append([str(leaves / "images/Lobia_dentata/synthetic_3.png"), "Lobia dentata", *values])
    book.save("in.xlsx")
    for output in ("out.xlsx", "out.csv"):
        run(command, quick_run, "in.xlsx --output", output)
    found = dict(zip(*openpyxl.load_workbook("out.xlsx").active.values, strict=True))
    assert [(found[name], type(found[name])) for name in headings] == [(value, type(value)) for value in values]
    assert ",2024-05-01,2024-05-01 09:00:00,09:30:00,True,False,1e-05,-2.5e-07," in Path("out.csv").read_text()


@pytest.mark.parametrize("output", ["a.csv", "a.json"])
def test_rows_are_not_held_in_memory(output):
    tracemalloc.start()
    write_table(Path(output), ({"name": f"{number}é" + "x" * 2000} for number in range(3000)), ["name"])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < Path(output).stat().st_size / 5


def test_each_leaf_can_have_a_row_with_its_photos_columns(quick_run, leaves, refused):
    sheet = Image.new("RGB", (600, 300), "white")
    for left in (80, 340):
        ImageDraw.Draw(sheet).ellipse((left, 50, left + 110, 250), (40, 130, 40))
    sheet.save("two.png")
    write_csv(
        Path("a.csv"),
        [{"path": path, "bed": bed} for path, bed in zip(["two.png", "gone.png"] * 2, "ABCD", strict=True)],
    )
    for output in ("b.html", "b.csv"):
        assert "2 of 4 images" in refused("predict", quick_run, "a.csv --per_leaf --precision 0.99 --output", output)
    assert [row["bed"] + row["leaf"] for row in read_csv(Path("b.csv"))] == ["A1", "A2", "B", "C1", "C2", "D"]


def test_an_accent_in_a_late_row_still_gets_the_byte_order_mark():
    rows = [{"name": "a" * 100}] * 20_000 + [{"name": "Señal"}] * 2
    write_table(Path("a.csv"), iter(rows), ["name"])
    assert Path("a.csv").read_bytes().startswith(b"\xef\xbb\xbfname\r\n") and read_csv(Path("a.csv")) == rows
