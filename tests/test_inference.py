"""Predicting, calibrating, enrolling and exporting."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from conftest import TINY_FROZEN, calibrated, evidence, in_new_process, run, state_of
from PIL import Image
from sheets import on_plant

from leafnet import Identifier, LeafnetError, Preprocessing, Taxonomy, enroll, export
from leafnet.card import ModelCard
from leafnet.inference.answers import answer
from leafnet.inference.export import preprocessing_steps
from leafnet.tables import read_csv, write_csv


def test_a_new_process_without_data_or_hub_gives_the_runs_own_answers(pel_run, leaves):
    shutil.copy(pel_run / "checkpoints/last.ckpt", "model.ckpt")
    in_new_process("predict model.ckpt", leaves / "labels.csv", "--output answers.csv")
    found = {row["path"]: row for row in read_csv(Path("answers.csv"))}
    assert list(found) == [row["path"] for row in read_csv(leaves / "labels.csv")]
    for row in read_csv(pel_run / "predictions.csv"):
        assert found[row["path"]]["label"] == row["label"]
        assert float(found[row["path"]]["confidence"]) == pytest.approx(float(row["confidence"]), abs=1e-5)


def test_paths_pil_images_and_arrays_agree(quick_run, leaves):
    model, file = Identifier(quick_run), leaves / "images/Lobia_dentata/synthetic_4.png"
    pixels = np.asarray(Image.open(file))
    answers = [
        *model.predict([file, str(file), Image.open(file)]),
        *model.predict(pixels),
        *model.predict(pixels[None]),
    ]
    assert len({each.label for each in answers}) == 1 and len(answers) == 5
    assert [len(names) for names in answers[0].top.values()] == [3, 5, 5]
    assert np.linalg.norm(model.embed(file.parent), axis=1) == pytest.approx(np.ones(6))


def test_an_unreadable_file_gets_an_error_row_and_the_rest_go_on(quick_run, leaves, refused):
    Path("broken.jpg").write_text("words")
    good = leaves / "images/Lobia_dentata/synthetic_0.png"
    for output in ("out.csv", "out.json", "out.json"):
        assert "2 of 3 images" in refused(
            "predict", quick_run, "broken.jpg", good, "gone.png --embeddings e.npy --output", output
        )
    for rows in (read_csv(Path("out.csv")), json.loads(Path("out.json").read_text())):
        assert [row["verdict"] == "error" for row in rows] == [True, False, True] and rows[1][
            "label"
        ] == "Lobia dentata"
    assert np.isnan(np.load("e.npy")).all(axis=1).tolist() == [True, False, True]


def test_a_table_of_labels_is_never_overwritten(quick_run, leaves, refused):
    assert "Give another --output" in refused(
        "predict", quick_run, leaves / "images", "--output", leaves / "labels.csv"
    )


def test_answers_can_be_limited_to_a_list(quick_run, leaves, capsys):
    Path("region.txt").write_text("\ufeffOvalia\r\nPalmia integra\r\nQuercus robur\r\n", encoding="utf-8")
    run("predict", quick_run, leaves / "images", "--only region.txt --output out.json")
    assert "Quercus robur" in capsys.readouterr().err
    answers = json.loads(Path("out.json").read_text())
    allowed = {"Ovalia serrata", "Ovalia dentata", "Ovalia integra", "Palmia integra"}
    assert {name for each in answers for name, _ in each["top"]["species"]} == allowed
    # A leaf from off the list must not be handed a name from it.
    assert {each["verdict"] for each in answers if "Lancea" in each["path"]} == {"unknown"}
    with pytest.raises(LeafnetError, match="knows none"):
        Identifier(quick_run).predict([], only=["Quercus"])


def test_leaves_of_one_plant_share_an_answer(quick_run, leaves):
    model = Identifier(quick_run)
    by_folder = model.predict(leaves / "images", pool_by="folder")
    assert len(by_folder) == 108 and len({(each.group, each.label, each.confidence) for each in by_folder}) == 18
    by_column = model.predict(leaves / "labels.csv", pool_by="species")
    assert sorted(each.confidence for each in by_column) == pytest.approx(
        sorted(each.confidence for each in by_folder), abs=1e-4
    )


@pytest.mark.parametrize(
    ("probabilities", "distance", "verdict", "summary"),
    [
        ([0.97, 0.02, 0.01], 0.1, "identified", "Quercus alba"),
        ([0.6, 0.39, 0.01], 0.1, "uncertain", "Quercus, species uncertain"),
        ([0.6, 0.01, 0.39], 0.1, "uncertain", "Quercus alba or Acer mono"),
        ([0.97, 0.02, 0.01], 0.9, "unknown", "unlike the known classes"),
    ],
)
def test_verdicts(probabilities, distance, verdict, summary):
    tree = Taxonomy(
        ["genus", "species"], [("Quercus", "Quercus alba"), ("Quercus", "Quercus robur"), ("Acer", "Acer mono")]
    )
    card = ModelCard(tree, Preprocessing(32), {}, calibrated(temperature=2.0))
    found = answer(card, evidence(2 * np.log([probabilities]), distance))
    assert (found.verdict, found.summary, found.confidence) == (verdict, summary, probabilities[0])


def test_enrolling_gives_the_class_means_of_fitting_everything(quick_run, leaves, refused):
    rows = [row | {"path": str(leaves / row["path"])} for row in read_csv(leaves / "labels.csv")]
    later = [row for row in rows if row["genus"] == "Lobia" or row["path"].endswith("_2.png")]
    write_csv(Path("first.csv"), [row for row in rows if row not in later])
    write_csv(Path("later.csv"), [*later, rows[0]])
    run("fit --config quick.yaml", TINY_FROZEN, "--model.frozen.views 1 --data.root first.csv --run_dir first")
    run("fit --config quick.yaml", TINY_FROZEN, "--model.frozen.views 1 --run_dir all --data.root", leaves)
    done = enroll("first", "later.csv", "new")
    assert (len(done.new_classes), done.added, done.repeated, done.held_out) == (3, 24, 1, 9)
    order = Identifier("all").taxonomy.positions(Identifier("new").taxonomy.classes)
    torch.testing.assert_close(
        state_of(Path("new"))["network.class_means"], state_of(Path("all"))["network.class_means"][order]
    )
    run("test new --output scored --data.root", leaves)
    assert json.loads(Path("scored/results.json").read_text())["test"]["count"] == 54
    assert "new folder" in refused("enroll first later.csv --output new")
    assert "does not have already" in refused("enroll new later.csv --output newer")


def test_enrolling_says_why_not(pel_run, quick_run, leaves, refused):
    assert "trained linear layer" in refused("enroll", pel_run, leaves, "--output new")
    assert "looks like the known class" in refused("enroll", quick_run, leaves / "images", "--output new")
    shutil.copytree(leaves / "images/Lobia_dentata", "more/Nova")
    assert "needs its family, genus" in refused("enroll", quick_run, "more --output new")


@pytest.mark.parametrize("kind", ["pel_run", "quick_run"])
def test_an_export_answers_as_its_checkpoint_does_without_torch(kind, request, leaves, refused):
    folder = request.getfixturevalue(kind)
    run("export", folder, "--output model.onnx")
    assert [file.name for file in Path().iterdir()] == ["model.onnx"]
    assert os.fsencode(Path(torch.__file__).parent) not in Path("model.onnx").read_bytes()
    script = "import sys; from leafnet.cli.main import main; sys.exit(main() or 'torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", script, "predict", "model.onnx", leaves, "--output", "out.json"], check=True)
    for found, expected in zip(
        json.loads(Path("out.json").read_text()), Identifier(folder).predict(leaves), strict=True
    ):
        assert (found["label"], found["verdict"], found["shortlist"]) == (
            expected.label,
            expected.verdict,
            expected.shortlist,
        )
        assert (found["confidence"], found["novelty"]) == pytest.approx(
            (expected.confidence, expected.novelty), abs=1e-3
        )
    exported = Identifier("model.onnx")
    others = [on_plant()[0], np.random.default_rng(0).integers(256, size=(64, 64, 3), dtype=np.uint8)]
    for found, expected in zip(exported.predict(others), Identifier(folder).predict(others), strict=True):
        assert found.verdict == expected.verdict and found.confidence == pytest.approx(expected.confidence, abs=1e-3)
    shapes = [list(weight.dims) for weight in onnx.load("model.onnx").graph.initializer]
    assert [133, 133] not in shapes and ([5, 5] in shapes) == (kind == "quick_run")  # A whitening's last strip.
    steps = json.loads(exported.engine.session.get_modelmeta().custom_metadata_map["preprocessing"])
    assert steps == preprocessing_steps(exported.card.preprocessing)
    assert not (exported.card.trained_hashes or exported.card.trained_labels or exported.card.held_out_hashes)
    assert "exported graph" in refused("enroll model.onnx", leaves, "--output new")
    with pytest.raises(LeafnetError, match="exists"):
        export(folder, "model.onnx")


class Trap:
    def __reduce__(self):
        return Path.touch, (Path("sprung"),)


def test_a_model_file_runs_no_code_and_states_its_format(quick_run):
    torch.save({"state_dict": Trap()}, "trap.ckpt")
    with pytest.raises(LeafnetError, match="could run code"):
        Identifier("trap.ckpt")
    assert not Path("sprung").exists()
    torch.save(
        {"state_dict": {"_extra_state": torch.tensor(list(b'{"format": 99}'), dtype=torch.uint8)}}, "future.ckpt"
    )
    with pytest.raises(LeafnetError, match="format 99"):
        Identifier("future.ckpt")
    Path("cut.onnx").write_bytes(b"\x08\x07")
    with pytest.raises(LeafnetError, match="cut short"):
        Identifier("cut.onnx")
