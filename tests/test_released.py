"""What earlier releases wrote still opens. An archive holds two runs, an export, their images and their answers."""

import hashlib
import json
import tarfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from conftest import run
from PIL import Image

from leafnet import Identifier, LeafClassifier, PELLoss, find_leaves, preprocessing, synonyms, verify
from leafnet.leaves.finder import Leaf
from leafnet.tables import read_csv

ARCHIVES = sorted(Path(__file__).parent.glob("released/*.tar.xz"))


def recorded_finder(recorded):
    """A later finder may trace these tiny leaves differently. Everything after it must give the same answers."""

    def find(source, *options):
        sheet = find_leaves(source, *options)
        if (key := hashlib.sha256(sheet.pixels(1)).hexdigest()[:16]) not in recorded:
            return sheet
        *ground, is_plain, count = recorded[key].tolist()
        leaves = [Leaf(recorded[f"{key}-{number}"]) for number in range(count)]
        return replace(sheet, ground=tuple(ground), is_plain=bool(is_plain), leaves=leaves)

    return find


@pytest.fixture(autouse=True, params=ARCHIVES, ids=lambda file: file.name)
def unpacked(request, own_folder, monkeypatch):
    if (outlines := request.param.with_name(request.param.name.replace("tar.xz", "outlines.npz"))).exists():
        monkeypatch.setattr(preprocessing, "find_leaves", recorded_finder(dict(np.load(outlines))))
    with tarfile.open(request.param) as archive:
        archive.extractall()
    # A run stores the whole path of its data, which the archive leaves out.
    for file in [*Path().glob("*/config.yaml"), *Path().glob("*/results.json")]:
        text = file.read_text().replace("root: leaves", f"root: {Path('leaves').resolve()}")
        file.write_text(text.replace('"root": "leaves"', f'"root": {json.dumps(str(Path("leaves").resolve()))}'))


def assert_answers_as_released(model, released):
    expected = json.loads(Path("answers.json").read_text())[released]
    found = [
        [each.label, pytest.approx(each.confidence, abs=0.01), each.verdict] for each in Identifier(model)("leaves")
    ]
    assert expected == found


@pytest.mark.parametrize("model", ["frozen", "trained", "frozen.onnx"])
def test_a_model_gives_the_same_answers(model):
    assert_answers_as_released(model, model)


@pytest.mark.parametrize("name", ["frozen", "trained"])
def test_a_run_is_scored_reported_reprinted_and_resumed(name, capsys):
    labels = [row["label"] for row in read_csv(Path(name, "predictions.csv"))]
    run("test", name, "--output scored")
    assert [row["label"] for row in read_csv(Path("scored/predictions.csv"))] == labels
    run("report", name)
    run("compare frozen trained")
    again = f"fit --config {name}/config.yaml --run_dir {name}"
    run(again)
    assert "already finished" in capsys.readouterr().out
    Path(name, "results.json").unlink()
    run(again, "--model.compile false")
    assert "Resuming" in capsys.readouterr().out
    assert [row["label"] for row in read_csv(Path(name, "predictions.csv"))] == labels
    assert len(LeafClassifier.load_from_checkpoint(f"{name}/checkpoints/last.ckpt").taxonomy) == 5


def test_a_trained_model_goes_on_by_its_runs_method_and_at_a_new_rate():
    model = LeafClassifier.load_from_checkpoint("trained/checkpoints/last.ckpt")
    assert isinstance(model.criterion, PELLoss) and model.hparams["optimizer"]["init_args"]["momentum"] == 0
    longer = "--trainer.max_epochs 3 --model.optimizer.lr 0.01 --ckpt_path trained/checkpoints/last.ckpt"
    with pytest.warns(UserWarning, match="starts anew"):
        run("fit --config trained/config.yaml", longer, "--run_dir longer")
    assert read_csv(Path("longer/metrics.csv"))[-1]["train/lr"] == "0.01"


def test_a_frozen_run_knows_its_training_photos_and_its_synonyms_if_it_kept_their_scores():
    notes = []
    checks = verify("frozen", "leaves", on_note=notes.append)
    assert "trained on 25 of these" in " ".join(notes)
    if Path("frozen/cross_validation.npz").exists():
        held_out = {Path(row["path"]).parts: row["label"] for row in read_csv(Path("frozen/cross_validation.csv"))}
        assert held_out.items() <= {Path(check.name).parts[1:]: check.label for check in checks}.items()
        assert len(synonyms("frozen").pairs) == 10
    assert Identifier("frozen").card.calibration.leaf_correlation in (None, 1)


@pytest.mark.parametrize("saved", ["path;label;split\n", "path,label\na.png,Gamay\n"])
def test_a_model_answers_though_a_spreadsheet_saved_its_split(saved):
    Path("frozen/split.csv").write_text(saved)
    assert_answers_as_released("frozen", "frozen")


def test_a_frozen_model_takes_more_images_but_not_its_test_images():
    Image.new("RGB", (32, 32), "green").save("leaves/Lancea_dentata/new.png")
    run("enroll frozen leaves --output grown")
    assert len(Identifier("grown").card.trained_hashes) == 26
