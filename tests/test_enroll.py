"""Which images are enrolled, which are left out and which are refused."""

import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from conftest import TINY, run
from PIL import Image

from leafnet import enroll
from leafnet.checkpoint import SavedModel, load_model, save_model
from leafnet.inference.enroll import NO_RECORD
from leafnet.tables import read_csv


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
