"""A run is not reprinted once what it started from has changed."""

import shutil
from pathlib import Path

import pytest
import timm
from conftest import TINY, run
from timm.models import _hub as timm_hub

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


@pytest.mark.parametrize("folder", ["published"])
def test_a_run_is_not_reprinted_once_its_folder_has_weights_under_another_name(folder, leaves, refused):
    flags = f"--trainer.max_epochs 1 --model.pretrained true --model.backbone local-dir:{folder} --run_dir run"
    timm_hub.save_for_hf(timm.create_model("test_convnext"), folder, safe_serialization=False)
    run("fit", BRIEF, flags, "--data.root", leaves)
    Path(folder, "pytorch_model.bin").unlink()
    timm_hub.save_for_hf(timm.create_model("test_convnext"), folder, safe_serialization=True)
    assert "model.safetensors). To fit from them" in refused("fit", BRIEF, flags, "--data.root", leaves)
