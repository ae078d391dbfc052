"""Predicting and enrolling give the right result or a refusal, and lose nothing in silence."""

import io
import json
import os
import shutil
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from conftest import TINY, calibrated, evidence, run
from PIL import Image

from leafnet import Identifier, Preprocessing, Taxonomy, enroll
from leafnet.card import ModelCard
from leafnet.checkpoint import SavedModel, load_model, save_model
from leafnet.inference.answers import OFF_LIST, answer
from leafnet.inference.enroll import NO_RECORD
from leafnet.inference.export import preprocessing_steps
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


@pytest.mark.parametrize(
    ("probabilities", "allowed", "verdict", "summary", "safe_rank"),
    [
        ([0.97, 0.02, 0.01], [1, 0, 0], "identified", "Quercus alba", "species"),
        ([0.01, 0.02, 0.97], [1, 0, 0], "unknown", OFF_LIST, None),
        ([0.2, 0.1, 0.7], [1, 1, 0], "uncertain", OFF_LIST, None),
        ([0.6, 0.39, 0.01], [1, 0, 0], "uncertain", "Quercus, species uncertain", "genus"),
        ([0.6, 0.01, 0.39], [1, 0, 0], "uncertain", "perhaps Quercus alba", None),
        ([0.5, 0.1, 0.4], [1, 1, 0], "uncertain", "Quercus alba or Quercus robur", None),
    ],
)
def test_a_list_limits_the_names_and_leaves_the_confidences(probabilities, allowed, verdict, summary, safe_rank):
    lineages = [("Quercus", "Quercus alba"), ("Quercus", "Quercus robur"), ("Acer", "Acer mono")]
    card = ModelCard(Taxonomy(["genus", "species"], lineages), Preprocessing(32), {}, calibrated())
    found = answer(card, evidence(np.log([probabilities])), allowed=np.array(allowed, bool))
    assert (found.verdict, found.summary, found.safe_rank) == (verdict, summary, safe_rank)
    assert (found.label, found.confidence) == ("Quercus alba", probabilities[0])
    assert found.top["genus"] == [("Quercus", pytest.approx(sum(probabilities[:2])))]
    assert "Acer mono" not in found.shortlist


def test_the_best_listed_class_is_named_however_improbable():
    card = ModelCard(Taxonomy.flat("abc"), Preprocessing(32), {})
    found = answer(card, evidence([[5000.0, 0, 1]]), allowed=np.array([False, True, True]))
    assert (found.label, found.confidence, found.top["label"]) == ("c", 0, [("c", 0), ("b", 0)])


def add_column(name):
    return lambda file: write_csv(file, [row | {name: "mine"} for row in read_csv(file)])


@pytest.mark.parametrize(
    ("option", "name", "edit"),
    [
        ("--output", "a.csv", add_column("checked by")),
        ("--output", "a.csv", add_column("group")),
        ("--output", "a.csv", lambda file: file.write_text(file.read_text().rstrip() + ",no heading\n")),
        ("--output", "a.json", lambda file: file.write_text(file.read_text().replace('"error"', '"a": 1, "error"'))),
        ("--embeddings", "a.npy", lambda file: np.save(file, np.ones((2, 3), "float32"))),
        ("--embeddings", "a.npy", lambda file: file.write_text("words")),
    ],
)
def test_only_untouched_outputs_are_replaced(option, name, edit, quick_run, leaves, refused):
    command = ["predict", quick_run, "gone.png", leaf(leaves, "Lobia_dentata"), option, name]
    for pooling in ("--pool_by all", "", ""):
        assert "1 of 2 images" in refused(*command, pooling)
    edit(Path(name))
    edited = Path(name).read_bytes()
    assert f"Give another {option}" in refused(*command)
    assert Path(name).read_bytes() == edited


@pytest.mark.parametrize("output", ["--output file/a.csv", "--embeddings file/a.npy", f"--output {'a' * 250}.csv"])
def test_an_unwritable_output_is_refused_before_the_model_is_opened(output, refused):
    Path("file").touch()
    assert "cannot be written" in refused("predict no-model leaf.png", output)
    assert list(Path().iterdir()) == [Path("file")]


@pytest.mark.skipif(sys.platform != "linux", reason="Other systems allow no such name.")
def test_a_file_name_that_is_not_utf_8_is_answered(quick_run, leaves):
    Path("photos").mkdir()
    name = shutil.copy(leaf(leaves, "Lobia_dentata"), os.fsdecode(b"photos/caf\xe9.png"))
    for output in ("--output a.csv", "--output a.json", ""):
        run("predict", quick_run, "photos", output)
    assert read_csv(Path("a.csv"))[0]["path"] == r"photos/caf\udce9.png"
    assert json.loads(Path("a.json").read_bytes())[0]["path"] == name


def draw(path, seed):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(np.random.default_rng(seed).integers(256, size=(32, 32, 3), dtype=np.uint8)).save(path)


@pytest.fixture
def photos():
    """Fit `run` on two classes of five images, one of each for val and one for test."""
    for number in range(10):
        draw(f"photos/{'AB'[number % 2]}/{number}.png", number)
    options = "--model.frozen.extra_backbones [] --data.test_share 0.2 --data.val_share 0.25"
    run("fit --config quick.yaml", TINY, options, "--data.root photos --run_dir run")
    return read_csv(Path("run/split.csv"))


def test_held_out_images_are_never_enrolled(photos, refused):
    assert "4 are val or test images" in refused("enroll run photos --output new")
    shutil.copy("run/checkpoints/last.ckpt", "0.ckpt")
    for step in (0, 1):
        draw(f"photos/A/new-{step}.png", 100 + step)
        done = enroll(f"{step}.ckpt", "photos", f"{step + 1}.ckpt")
        assert (done.added, done.repeated, done.held_out) == (1, 6 + step, 4) and NO_RECORD not in done.warnings
    assert load_model(Path("2.ckpt"))[0].class_counts.tolist() == [5, 3]

    for seed, path in enumerate(["train/C/0.png", "test/C/1.png", "test/D/2.png"], start=200):
        draw(f"more/{path}", seed)
    done = enroll("2.ckpt", "more", "3.ckpt")
    assert (done.new_classes, done.held_out) == (["C"], 2) and "left out: D." in done.warnings[-1]
    assert "2 are val or test images" in refused("enroll 3.ckpt more/test --output new")


def test_enrolling_refuses_an_image_with_another_label(photos, refused):
    draw("more/C/new.png", 100)
    draw("more/D/copy.png", 100)
    assert "C/new.png ('C') = D/copy.png ('D')" in refused("enroll run more --output new")
    Path("more/D/copy.png").unlink()
    run("enroll run more --output grown")
    shutil.move("more/C", "more/B")
    assert "B/new.png ('C' then, 'B' now)" in refused("enroll grown more --output new")

    moved = next(row["path"] for row in photos if (row["label"], row["split"]) == ("A", "train"))
    shutil.move(f"photos/{moved}", "more/B")
    message = refused("enroll run more --output new")
    assert "('A' then, 'B' now)" in message and "leafnet fit" in message and not Path("new").exists()


def test_enrolling_knows_a_photo_that_was_saved_again(photos, refused):
    Path("more/B").mkdir(parents=True)
    for split in ("train", "test"):
        row = next(row for row in photos if (row["label"], row["split"]) == ("A", split))
        Image.open(f"photos/{row['path']}").save(f"more/B/{split}.tif")
    assert "train.tif ('A' then, 'B' now)" in refused("enroll run more --output new")
    Path("more/B").rename("more/A")
    assert "it has 1, and 1 are val or test images" in refused("enroll run more --output new")


def test_enrolling_warns_of_a_model_without_a_record(photos):
    network, card, _ = load_model(Path("run/checkpoints/last.ckpt"))
    unlabelled = replace(card, trained_labels={digest: [] for digest in card.trained_labels}, held_out_hashes={})
    save_model(SavedModel(network, unlabelled), Path("old.ckpt"))
    draw("more/C/new.png", 100)
    assert NO_RECORD in enroll("old.ckpt", "more", "new").warnings


def follow(steps, file):
    """Another program, which knows only the metadata."""
    steps = {step["step"]: step for step in steps}
    image, resize, crop = Image.open(file), steps["resize"], steps["crop"]

    def size(stated):
        if "pad" not in steps:
            return tuple(stated)
        return tuple(max(1, round(length * (steps["pad"]["size"][0] / max(image.size)))) for length in image.size)

    image.draft(None, size(steps["decode"]["jpeg_draft_size"]))
    (width, height), short = image.size, min(image.size)
    central = ((width - short) / 2, (height - short) / 2, (width + short) / 2, (height + short) / 2)
    box = central if "central" in resize["box"] else None
    image = image.resize(size(resize["size"]), Image.Resampling[resize["filter"].upper()], box, resize["reducing_gap"])
    if "pad" in steps:
        pixels, side = np.asarray(image), steps["pad"]["size"][0]
        fill = np.median(np.concatenate([pixels[0], pixels[-1], pixels[:, 0], pixels[:, -1]]), axis=0)
        square = Image.new("RGB", (side, side), tuple(map(int, fill)))
        square.paste(image, ((side - image.width) // 2, (side - image.height) // 2))
        image = square
    return np.asarray(image)[crop["top"] :, crop["left"] :][: crop["size"][1], : crop["size"][0]]


@pytest.mark.parametrize("kind", ["PNG", "JPEG"])
@pytest.mark.parametrize("framing", ["stretch", "crop", "pad"])
def test_the_exported_steps_reproduce_the_pixels(framing, kind):
    file, preprocessing = io.BytesIO(), Preprocessing(32, framing, 0.875)
    Image.fromarray(np.random.default_rng(0).integers(256, size=(333, 500, 3), dtype=np.uint8)).save(file, kind)
    assert np.array_equal(follow(preprocessing_steps(preprocessing), file), preprocessing.load(file.getvalue()))
