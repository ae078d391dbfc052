"""A run is not reprinted once what it started from has changed."""

import shutil
from pathlib import Path

import pytest
import timm
from conftest import TINY, run
from timm.models import _hub as timm_hub

from leafnet.tables import read_csv, write_csv

BRIEF = f"{TINY} --trainer.limit_train_batches 1"


@pytest.mark.parametrize("source", ["--model.weights parent", "--ckpt_path parent/checkpoints/last.ckpt"])
def test_a_run_is_not_reprinted_once_its_parent_was_fitted_again(source, leaves, refused, capsys):
    parent = "fit", BRIEF, "--trainer.max_epochs 1 --run_dir parent --data.root", leaves
    child = "fit", BRIEF, source, "--trainer.max_epochs 2 --run_dir child --data.root", leaves
    run(*parent, "--seed_everything 1")
    run(*child)
    run(*child)
    assert "child has already finished" in capsys.readouterr().out
    shutil.rmtree("parent")
    run(*parent, "--seed_everything 2")
    assert "the weights that it started from have changed" in refused(*child)


@pytest.mark.parametrize("folder", ["published", "me@home"])
def test_a_run_is_not_reprinted_once_its_folder_has_weights_under_another_name(folder, leaves, refused):
    flags = f"--trainer.max_epochs 1 --model.pretrained true --model.backbone local-dir:{folder} --run_dir run"
    timm_hub.save_for_hf(timm.create_model("test_convnext"), folder, safe_serialization=False)
    run("fit", BRIEF, flags, "--data.root", leaves)
    Path(folder, "pytorch_model.bin").unlink()
    timm_hub.save_for_hf(timm.create_model("test_convnext"), folder, safe_serialization=True)
    assert "model.safetensors). To fit from them" in refused("fit", BRIEF, flags, "--data.root", leaves)


def test_a_run_of_an_archive_outlives_the_copy_in_the_cache(leaves, refused, monkeypatch, tmp_path):
    monkeypatch.setenv("LEAFNET_CACHE", str(tmp_path / "cache"))
    shutil.make_archive("photos", "zip", shutil.copytree(leaves, "photos"))
    run(*(command := ("fit", BRIEF, "--trainer.max_epochs 1 --run_dir run --data.root photos.zip")))
    for page in ("before.html", "after.html"):
        run("report run --output", page)
        shutil.rmtree("cache/archives")
    assert Path("after.html").read_text().count("data:image") == Path("before.html").read_text().count("data:image")
    Path("photos.zip").write_bytes(Path("photos.zip").read_bytes()[:1000])
    run("report run --output damaged.html")
    assert "no picture" in Path("damaged.html").read_text()
    write_csv(Path("photos/labels.csv"), read_csv(Path("photos/labels.csv"))[:-1])
    shutil.make_archive("photos", "zip", "photos")
    assert "its data has changed" in refused(*command)
