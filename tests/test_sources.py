"""A run is not reprinted once what it started from has changed."""

import shutil

import pytest
from conftest import TINY, run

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
