"""A photo that was saved twice is one photo, to the splits, the folds, the scores and `inspect`."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from conftest import TINY_FROZEN, run
from PIL import Image, ImageDraw

from leafnet import Identifier, LeafDataModule, Preprocessing, draw_leaves, score_run
from leafnet.data.cache import open_store
from leafnet.tables import read_csv

QUICK = f"fit --config quick.yaml {TINY_FROZEN} --model.frozen.views 1 --data.root"


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    return draw_leaves(tmp_path_factory.mktemp("photos"), train=3, test=0, size=300) / "images"


@pytest.fixture
def doubled(photos):
    """Each of the 54 photos, and a smaller JPEG of it. A third of those are turned too."""
    root = Path(shutil.copytree(photos, "doubled"))
    for number, file in enumerate(sorted(root.rglob("*.png"))):
        copy = Image.open(file).convert("RGB").resize((171, 171))
        copy.rotate(90 if number % 3 == 0 else 0).save(file.with_suffix(".jpg"), quality=80)
    return root


@pytest.mark.parametrize(
    "preprocessing", [Preprocessing(32, "crop", 0.875), Preprocessing(224, "pad"), Preprocessing(64, find_leaves=True)]
)
def test_copies_are_found_whatever_the_preprocessing(doubled, preprocessing):
    paths = sorted(file.relative_to(doubled).as_posix() for file in doubled.glob("*/*"))
    pictures = open_store(doubled, paths, preprocessing).pictures
    assert pictures[::2] == pictures[1::2] and len(set(pictures)) == 54


def test_outlines_that_look_alike_and_plain_pages_are_different_pictures():
    for number in range(12):
        page = Image.new("RGB", (400, 400), "white")
        ImageDraw.Draw(page).ellipse((80, 150 - 2 * number, 320, 250 + 2 * number), "black")
        page.save(f"{number}.png")
        Image.new("L", (40, 40), 20 * number).save(f"plain{number}.png")
    paths = [file.name for file in Path().glob("*.png")]
    assert len(set(open_store(Path(), paths, Preprocessing(32)).pictures)) == 24


def test_a_split_and_the_folds_keep_copies_together(doubled, photos):
    splits = LeafDataModule(doubled, image_size=32, val_share=0.3).splits
    assert (splits[::2] == splits[1::2]).all() and set(splits) == {"train", "val", "test"}
    run(QUICK, doubled, "--run_dir doubled-run")
    run(QUICK, photos, "--run_dir single-run")
    scores = [json.loads(Path(name, "results.json").read_text()) for name in ("doubled-run", "single-run")]
    assert scores[0]["cross_validation"]["accuracy"] < scores[1]["cross_validation"]["accuracy"] + 0.15 < 0.9


def test_other_data_is_scored_without_copies_of_the_training_photos(doubled, photos):
    shutil.copytree(photos, "own", ignore=shutil.ignore_patterns("*_2.png"))
    run(QUICK, "own --run_dir run")
    for model in ("run", "run/checkpoints/last.ckpt"):
        scores = score_run(model, doubled)["test"]
        assert (scores["count"], scores["left_out"]) == (36, 72)
    run("export run --output model.onnx")
    signatures = Identifier("run").card.trained_hashes.popitem()[1]
    assert len(signatures) > 500 and signatures[:200].encode() not in Path("model.onnx").read_bytes()


def test_copies_of_what_an_earlier_run_taught_the_backbone_are_not_scored(doubled, photos):
    shutil.copytree(photos, "own", ignore=shutil.ignore_patterns("*_2.png"))
    run(QUICK, "own --run_dir first")
    for file in doubled.glob("*/*.jpg"):
        target = Path("given", "train" if "_0" in file.stem else "test", file.parent.name)
        target.mkdir(parents=True, exist_ok=True)
        shutil.copy(file, target)
    run(QUICK, "given --model.weights first --model.frozen.extra_backbones [] --run_dir second")
    scores = json.loads(Path("second/results.json").read_text())
    assert (scores["test"]["count"], scores["test"]["left_out"]) == (18, 18)


def test_a_file_name_that_is_not_utf8_survives_the_run_folder(photos, capsys):
    root = Path(shutil.copytree(photos, "own"))
    for file in root.glob("Lobia_dentata/*"):
        file.rename(file.with_name(os.fsdecode(b"caf\xe9" + file.name.encode())))
    for _ in range(2):
        run(QUICK, "own --data.test_share 0.3 --run_dir run")
    assert "already finished" in capsys.readouterr().out and score_run("run")["test"]["count"] == 18


def test_a_given_split_with_copies_on_both_sides_is_reported(doubled):
    for file in sorted(doubled.glob("*/*")):
        target = Path("given", "test" if file.suffix == ".jpg" else "train", file.parent.name)
        target.mkdir(parents=True, exist_ok=True)
        shutil.copy(file, target)
    run(QUICK, "given --run_dir run")
    assert "54 of 54 test images are copies" in json.loads(Path("run/results.json").read_text())["warnings"][0]
    assert np.all([row["split"] == row["path"].split("/")[0] for row in read_csv(Path("run/split.csv"))])
