"""Generated data, and a network small enough to train in a blink. Only test_accuracy.py needs a hub."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest
import torch

from leafnet.cli.main import main
from leafnet.data.synthetic import draw_leaves
from leafnet.decision.calibration import CONFIDENCES, Calibration
from leafnet.decision.evidence import Evidence

TINY = "--model.backbone test_convnext --model.pretrained false --data.image_size 32 --trainer.accelerator cpu"
TINY += " --trainer.precision 32 --trainer.enable_progress_bar false"
TINY_ALONE = f"{TINY} --model.frozen.extra_backbones []"
TINY_FROZEN = f"{TINY} --model.frozen.extra_backbones [test_vit]"
QUIET = {"accelerator": "cpu", "logger": False, "enable_progress_bar": False, "enable_model_summary": False}


def pytest_configure(config):
    hub_settings = {name: os.environ[name] for name in ("HF_HOME", "HF_HUB_OFFLINE") if name in os.environ}
    os.environ.setdefault("USERS_HUB_SETTINGS", json.dumps(hub_settings))
    os.environ["HF_HUB_OFFLINE"] = "1"  # The hub client reads it once, when it is imported.
    if config.option.markexpr != "gpu":  # Every other test must give the same result on any machine.
        os.environ["CUDA_VISIBLE_DEVICES"] = ""


@pytest.fixture(scope="session", autouse=True)
def isolated(tmp_path_factory, request):
    torch.set_num_threads(4 if request.config.option.markexpr == "gpu" else 1)
    home = tmp_path_factory.mktemp("home")
    with pytest.MonkeyPatch.context() as patch:
        for name in ("LEAFNET_CACHE", "HF_HOME", "WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR"):
            patch.setenv(name, str(home / name.lower()))
        for name, value in {"WANDB_MODE": "offline", "OMP_NUM_THREADS": "1"}.items():
            patch.setenv(name, value)
        yield


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setenv("PL_GLOBAL_SEED", "0")
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def leaves(tmp_path_factory):
    """18 species in 6 genera and 3 families, with 54 training and 54 test images."""
    return draw_leaves(tmp_path_factory.mktemp("leaves"), size=64)


def words(*parts):
    """Text is split at spaces; a path stays one argument."""
    return [word for part in parts for word in (part.split() if isinstance(part, str) else [str(part)])]


def run(*parts):
    assert main(words(*parts)) == 0


@pytest.fixture
def refused(capsys):
    """Run a command that must fail, and return its message."""

    def attempt(*parts):
        capsys.readouterr()
        assert main(words(*parts)) == 1
        return capsys.readouterr().err

    return attempt


def in_new_process(*parts, status=0, launcher="", **environment):
    command = [sys.executable, *words(launcher), "-m", "leafnet", *words(*parts)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=240, env=os.environ | environment)
    assert done.returncode == status, done.stdout + done.stderr
    return done


def evidence(logits, novelty=0.1):
    logits = np.array(logits)
    return Evidence.of(logits, logits)._replace(novelty=np.full(len(logits), novelty))


def calibrated(**changes):
    """A calibration that takes the logits at their word."""
    return Calibration(**{"count": 100, "precisions": CONFIDENCES.tolist(), "novelty_limit": 0.5} | changes)


def state_of(run_folder):
    from leafnet.checkpoint import read_checkpoint

    return read_checkpoint(run_folder / "checkpoints" / "last.ckpt")["state_dict"]


@pytest.fixture(scope="session")
def pel_run(leaves, tmp_path_factory):
    folder = tmp_path_factory.mktemp("pel") / "run"
    run("fit --config pel.yaml", TINY, "--trainer.max_epochs 2 --data.root", leaves, "--run_dir", folder)
    return folder


@pytest.fixture(scope="session")
def quick_run(leaves, tmp_path_factory):
    folder = tmp_path_factory.mktemp("quick") / "run"
    run("fit --config quick.yaml", TINY_FROZEN, "--data.image_size 64 --data.root", leaves, "--run_dir", folder)
    return folder
