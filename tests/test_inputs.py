"""The images, folders and tables that `predict` is given, and their pools."""

import json
import os
import shutil
import sys
from pathlib import Path

import pytest
from conftest import run
from PIL import Image

from leafnet import Identifier
from leafnet.tables import read_csv, write_csv, write_workbook


def leaf(leaves, species, number=0):
    return leaves / f"images/{species}/synthetic_{number}.png"


def orchard(leaves, name, *rows):
    """A table with a different leaf in each row of a cultivar and a plant."""
    table = [
        {"path": leaf(leaves, "Lobia_dentata", number), "cultivar": cultivar, "plant": plant}
        for number, (cultivar, plant) in enumerate(rows)
    ]
    write_csv(Path(name), table)
    return name


def test_a_pool_that_spans_claimed_classes_is_refused_with_the_flag_to_type(quick_run, leaves, refused):
    table = orchard(leaves, "a.csv", ("Ak", "Tree 1"), ("ak", "tree  1"), ("Nazli", "Tree 1"), ("Nazli", "Tree 1"))
    message = refused("predict", quick_run, table, "--pool_by plant")
    assert "'Ak' and 'Nazli'" in message and "--pool_by cultivar,plant" in message
    assert "--pool_by cultivar,all" in refused("predict", quick_run, table, "--pool_by all")
    assert "no column 'row'" in refused("predict", quick_run, table, "--pool_by cultivar,row")
    for pool_by in ("cultivar, plant", ["Cultivar", "plant"]):
        answers = Identifier(quick_run).predict(table, pool_by=pool_by)
        assert [each.group for each in answers] == ["Ak/Tree 1"] * 2 + ["Nazli/Tree 1"] * 2
        assert answers[0].novelty == answers[1].novelty != answers[2].novelty == answers[3].novelty


def test_each_table_has_its_own_pools_and_a_row_without_one_is_noted(quick_run, leaves):
    tables = [orchard(leaves, "a.csv", ("Ak", "1"), ("Ak", "1")), orchard(leaves, "b.csv", ("Ak", "1"), ("Ak", ""))]
    model = Identifier(quick_run)
    with pytest.warns(UserWarning, match="answered one by one.*synthetic_1"):
        answers = model.predict(tables, pool_by="plant")
    assert [each.group for each in answers] == ["a.csv: 1", "a.csv: 1", "b.csv: 1", None]
    assert answers[2].novelty == pytest.approx(model.predict(tables[1])[0].novelty, abs=1e-5)
    assert {each.group for each in model.predict(tables, pool_by="all")} == {"all"}


def test_earlier_answers_can_be_pooled_by_an_added_column(quick_run, leaves):
    run("predict", quick_run, leaf(leaves, "Lobia_dentata"), leaf(leaves, "Palmia_integra"), "--output a.csv")
    write_csv(Path("a.csv"), [row | {"plant": "1"} for row in read_csv(Path("a.csv"))])
    assert [each.group for each in Identifier(quick_run).predict("a.csv", pool_by="plant")] == ["1", "1"]


def test_a_folders_labels_table_is_read_with_it(quick_run, leaves):
    Path("photos").mkdir()
    for number in range(4):
        shutil.copy(leaf(leaves, "Lobia_dentata", number), f"photos/{number}.png")
    rows = [{"file": name, "Plant": plant} for name, plant in [("2", "B"), ("0.png", "Tree 1"), ("1.png", "tree1")]]
    with Path("photos/labels.xlsx").open("wb") as file:
        write_workbook(file, rows)
    run("predict", quick_run, "photos --pool_by plant --output answers.csv")
    found = [(Path(row["path"]).name, row["Plant"], row["group"]) for row in read_csv(Path("answers.csv"))]
    assert found[:2] == [("0.png", "Tree 1", "Tree 1"), ("1.png", "tree1", "Tree 1")]
    assert found[2:] == [("2.png", "B", "B"), ("3.png", "", "")]


def test_a_photo_is_answered_once_however_its_folders_table_spells_it(quick_run, leaves):
    Path("photos").mkdir()
    for number in range(3):
        shutil.copy(leaf(leaves, "Lobia_dentata", number), f"photos/{number}.png")
    paths = [Path("photos/0.png").absolute(), "../photos/1.png", "./2.png"]
    Path("photos/labels.csv").write_text("path,plant\n" + "".join(f"{path},A\n" for path in paths))
    run("predict", quick_run, "photos --output answers.csv")
    assert [row["plant"] for row in read_csv(Path("answers.csv"))] == ["A"] * 3


def test_no_file_of_a_folder_is_passed_over_in_silence(quick_run, leaves, refused, capsys):
    Path("photos").mkdir()
    Path("photos/field.txt").write_text("words")
    assert "field.txt" in refused("predict", quick_run, "photos")
    shutil.copy(leaf(leaves, "Lobia_dentata"), "photos/a.png")
    run("predict", quick_run, "photos")
    assert "field.txt" in capsys.readouterr().err
    with pytest.warns(UserWarning, match="field.txt"):
        Identifier(quick_run).embed("photos")

    for name, kind in {"b.jp2": "JPEG2000", "c.pdf": "PDF", "d": "JPEG"}.items():
        Image.open("photos/a.png").save(f"photos/{name}", kind)
    notes = []
    answers = Identifier(quick_run).predict("photos", on_note=notes.append)
    told = " ".join(notes).replace(",", " ").replace(". ", " ").rstrip(".").split()
    assert {file.name for file in Path("photos").iterdir()} <= {*told, *(Path(each.path).name for each in answers)}
    Path("empty.csv").write_text("path\n")
    assert "lists no images" in refused("predict", quick_run, "empty.csv")


@pytest.mark.skipif(sys.platform != "linux", reason="Other systems allow no such name.")
def test_a_file_name_that_is_not_utf_8_is_answered(quick_run, leaves):
    Path("photos").mkdir()
    name = shutil.copy(leaf(leaves, "Lobia_dentata"), os.fsdecode(b"photos/caf\xe9.png"))
    for output in ("--output a.csv", "--output a.json", ""):
        run("predict", quick_run, "photos", output)
    assert read_csv(Path("a.csv"))[0]["path"] == r"photos/caf\udce9.png"
    assert json.loads(Path("a.json").read_bytes())[0]["path"] == name
