"""A run folder says what was done: its parent, its chosen epoch, its device, and the data that it was fitted to."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import yaml
from conftest import QUIET, TINY, TINY_FROZEN, run, state_of
from lightning.pytorch.callbacks import EarlyStopping
from lightning.pytorch.loggers import WandbLogger
from plugins import Crash
from torch.testing import assert_close

from leafnet import Backbone, Identifier, LeafClassifier, LeafDataModule, PELLoss, fit_run, score_run
from leafnet.checkpoint import read_checkpoint
from leafnet.runs import RunFolder
from leafnet.tables import read_csv

FIT = f"fit --config pel.yaml {TINY} --trainer.max_epochs 2 --data.root"
QUICK = f"fit --config quick.yaml {TINY_FROZEN} --model.frozen.views 1 --data.root"


def results(folder):
    return json.loads(Path(folder, "results.json").read_text())


def test_python_makes_and_scores_the_run_that_the_command_does(leaves, pel_run, capsys):
    model = LeafClassifier("test_convnext", pretrained=False, criterion=PELLoss())
    options = QUIET | {"max_epochs": 2, "precision": 32}
    found = fit_run(model, LeafDataModule(leaves, image_size=32), "run", options)
    assert_close(state_of(Path("run")), state_of(pel_run), rtol=0, atol=0)
    assert found["test"] == results(pel_run)["test"] == score_run("run")["test"] == score_run("run", leaves)["test"]
    run("fit --config run/config.yaml --run_dir again")
    assert_close(state_of(Path("again")), state_of(pel_run), rtol=0, atol=0)
    assert found["hardware"] == {"device": "cpu", "processes": 1, "precision": "32-true"}
    assert "Device: cpu, precision 32-true" in capsys.readouterr().out


def test_a_wandb_logger_from_python_is_opened_in_the_run_folder_and_the_run_resumes(leaves, monkeypatch):
    def fit():
        model, data = LeafClassifier("test_resnet", pretrained=False), LeafDataModule(leaves, image_size=32)
        options = {
            "max_epochs": 3,
            "logger": WandbLogger(offline=True),
            "callbacks": [Crash(), EarlyStopping("train/loss")],
        }
        return fit_run(model, data, "run", QUIET | options)

    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setenv("CRASH", "raise")
        fit()
    assert fit()["test"]["count"] == 54
    assert list(Path("run").rglob("*.wandb")) and not Path("wandb").exists()


def test_a_run_from_a_checkpoint_trains_at_the_rate_that_it_records(leaves, pel_run, refused):
    parent = pel_run / "checkpoints/last.ckpt"
    assert "Nothing would be trained" in refused(FIT, leaves, "--config ce.yaml --ckpt_path", parent)
    with pytest.warns(UserWarning, match="starts anew"):
        run(FIT, leaves, "--trainer.max_epochs 3 --model.optimizer.lr 0.02 --run_dir run --ckpt_path", parent)
        run("fit --config run/config.yaml --run_dir again")
    assert [(row["epoch"], row["train/lr"]) for row in read_csv(Path("run/metrics.csv"))] == [("2", "0.02")]
    assert results("run")["parent"] == yaml.safe_load(Path("run/config.yaml").read_text())["parent"] == str(parent)
    assert_close(state_of(Path("again")), state_of(Path("run")), rtol=0, atol=0)


def test_a_frozen_recipe_refuses_a_criterion(leaves, refused):
    assert "would ignore --model.criterion" in refused(QUICK, leaves, "--config pel.yaml")


def test_the_validation_score_and_calibration_are_the_last_epochs(leaves):
    command = FIT, leaves, "--data.val_share 0.6 --trainer.max_epochs 3 --model.optimizer.lr 0.05"
    run(*command, "--run_dir every")
    run(*command, "--trainer.check_val_every_n_epoch 2 --run_dir second")
    assert results("second")["val"] == results("every")["val"]
    assert Identifier("second").card.calibration == Identifier("every").card.calibration
    assert Identifier("every").card.calibration.is_fitted
    last = [read_csv(Path(name, "metrics.csv"))[-1] for name in ("every", "second")]
    assert last[0] == last[1]


def test_a_monitored_checkpoint_is_the_runs_model(leaves, capsys):
    # The greatest loss is the first epoch's, so the choice is not the last.
    chooser = "--trainer.callbacks ModelCheckpoint --trainer.callbacks.monitor train/loss --trainer.callbacks.mode max"
    run(FIT, leaves, "--data.val_share 0.6", chooser, "--run_dir run")
    assert "checkpoints/best.ckpt: epoch 0" in capsys.readouterr().out
    run(FIT, leaves, "--data.val_share 0.6 --trainer.max_epochs 1 --run_dir short")
    assert read_checkpoint(Path("run/checkpoints/last.ckpt"))["global_step"] == 6
    assert all(results("run")[split] == results("short")[split] for split in ("val", "test"))
    assert read_csv(Path("run/predictions.csv")) == read_csv(Path("short/predictions.csv"))
    assert Identifier("run")(leaves / "images") == Identifier("short")(leaves / "images")
    assert score_run("run")["test"] == results("run")["test"]


def test_a_partial_score_and_an_overlong_accumulation_are_reported(leaves, capsys):
    with pytest.warns(UserWarning, match="only 7 batches"):
        run(FIT, leaves, "--trainer.limit_test_batches 2 --trainer.accumulate_grad_batches 14 --run_dir run")
    printed = capsys.readouterr().out
    assert "Only 16 of the 54 test images" in printed and "with 50% of the gradient" in printed
    assert results("run")["test"]["part_of"] == 54
    run("compare run")
    assert "test (partial)" in capsys.readouterr().out
    whole = score_run("run")
    assert whole["test"]["count"] == 54 and "partial" not in str(whole["warnings"])


def test_a_model_of_every_image_scores_other_data(leaves, refused):
    shutil.copytree(leaves / "images", "own", ignore=shutil.ignore_patterns("*_[3-9].png"))
    run(QUICK, "own --data.train_on_all true --run_dir run")
    assert score_run("run", leaves / "images")["test"]["count"] == 54
    run("test run --output scored --data.root", leaves / "images")
    assert results("scored")["test"]["left_out"] == 54
    assert "trained on all 54" in refused("test run --data.root own")


def test_changed_labels_are_noticed_by_fit_and_by_test(leaves, refused):
    shutil.copytree(leaves, "own")
    run(QUICK, "own --run_dir run")
    rows = Path("own/labels.csv").read_text().splitlines()
    last, first = rows[-1].split(","), rows[1].split(",")
    split = rows[0].split(",").index("split")
    relabelled = [last[column] if column in (0, split) else cell for column, cell in enumerate(first)]
    Path("own/labels.csv").write_text("\n".join([*rows[:-1], ",".join(relabelled)]))
    assert last[0] in refused(QUICK, "own --run_dir run") and last[0] in refused("test run")


def test_a_run_that_fails_before_its_first_checkpoint_can_be_repeated(leaves, monkeypatch, refused):
    with monkeypatch.context() as patch:
        patch.setattr(torch, "save", lambda *arguments: (_ for _ in ()).throw(OSError(28, "No space left on device")))
        assert "No space" in refused(FIT, leaves, "--run_dir run")
    run(FIT, leaves, "--run_dir run")


def test_a_local_weights_file_never_leaves_another_backbone_random(leaves, refused):
    torch.save(Backbone("test_convnext", 32).body.state_dict(), "weights.pth")
    assert "leave the others random" in refused(QUICK, leaves, "--model.weights weights.pth")


def test_a_run_goes_on_while_its_metrics_are_open_in_a_spreadsheet(leaves, pel_run, monkeypatch):
    replace = Path.replace

    def held_open(draft, target):
        if target.name == "metrics.csv":
            raise PermissionError(13, "Access is denied")
        return replace(draft, target)

    monkeypatch.setattr(Path, "replace", held_open)
    run(FIT, leaves, "--run_dir run")
    assert RunFolder(Path("run")).read_metrics() == read_csv(pel_run / "metrics.csv")


def test_a_requeued_slurm_job_resumes_its_own_run_and_no_other(leaves, pel_run, monkeypatch, capsys):
    command = FIT, leaves, "--trainer.max_epochs 3 --trainer.callbacks plugins.Crash"
    run(*command, "--run_dir whole")
    shutil.copy(pel_run / "checkpoints/last.ckpt", "hpc_ckpt_1.ckpt")
    for name in ("NTASKS=1", "JOB_NAME=leaves", "JOB_ID=7", "PROCID=0", "LOCALID=0", "NODEID=0"):
        monkeypatch.setenv(*f"SLURM_{name}".split("="))
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setenv("CRASH", "raise")
        run(*command)
    run(*command)
    (folder,) = Path("runs").iterdir()
    assert f"Resuming from {folder}" in capsys.readouterr().out
    assert_close(state_of(folder), state_of(Path("whole")), rtol=0, atol=0)
    run("test", folder, "--output scored")
    assert read_csv(Path("scored/predictions.csv")) == read_csv(folder / "predictions.csv")
