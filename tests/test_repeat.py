"""`repeat`, and what keeps a study's runs comparable: equal settings, and digests of the user's code."""

import importlib
import subprocess
import sys
from pathlib import Path

import pytest
from conftest import QUIET, TINY, run

from leafnet import LeafClassifier, LeafDataModule, PELLoss, compare, fit_run
from leafnet.cli.main import main
from leafnet.training.digests import code_digests

MINE = '''
import torch
import tools

WEIGHTS, RANKS = [1, 2], {'genus', 'family'}
ENTROPY = torch.nn.CrossEntropyLoss(label_smoothing=0.1)


def scale(loss):
    return WEIGHTS[0] * tools.twice(loss) / len(RANKS)


class Base(torch.nn.Module):
    shift = 3


class Loss(Base):
    def __init__(self):
        super(Loss, self).__init__()

    def forward(self, logits, labels):
        """As it says."""
        return scale(ENTROPY(logits, labels)) + self.shift
'''
TOOLS = "def twice(value):\n    return 2 * value\n"


@pytest.fixture
def fits(monkeypatch):
    """The arguments of each fit that `repeat` starts. They run in this process, which saves importing torch."""
    started = []

    def in_this_process(command, env):
        started.append(command[4:])
        return subprocess.CompletedProcess(command, main(command[3:]))

    monkeypatch.setattr("leafnet.cli.repeat.subprocess", type("Stub", (), {"run": in_this_process}))
    return started


@pytest.fixture
def write_code(monkeypatch):
    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def forget():
        for name in ("mine", "tools"):
            sys.modules.pop(name, None)

    def write(old="", new=""):
        Path("mine.py").write_text(MINE.replace(old, new))
        Path("tools.py").write_text(TOOLS.replace(old, new))
        forget()
        importlib.invalidate_caches()
        return importlib.import_module("mine")

    yield write
    forget()


def test_a_repeat_goes_on_from_a_run_that_python_made_with_equal_settings(leaves, capfd):
    model = LeafClassifier("test_convnext", pretrained=False, criterion=PELLoss(beta=6))
    fit_run(model, LeafDataModule(leaves, image_size=32), "pel/seed0", QUIET | {"max_epochs": 1, "precision": 32})
    run("repeat --config pel.yaml", TINY, "--trainer.max_epochs 1 --seeds 0-1 --run_dir pel --data.root", leaves)
    assert "seed0 has already finished" in capfd.readouterr().out
    assert [(row["method"], row["runs"]) for row in compare("pel")] == [("PEL", 2)]


def test_grids_are_crossed_with_the_seeds_and_a_setting_that_fails_is_passed_over(leaves, fits, refused):
    grids = "--grid config=pel.yaml --grid model.criterion.beta=4,oops,6,6.0 --grid=data.augmentation.scale=[0.9,1]"
    brief = "--trainer.max_epochs 1 --trainer.limit_train_batches 1"
    message = refused("repeat", grids, TINY, brief, "--seeds 0-1 --run_dir study --data.root", leaves)
    assert "model.criterion.beta=oops" in message and "failed" in message
    assert [fit[1].partition("=")[2] for fit in fits] == ["4", "oops", "6", "4", "6"]
    assert fits[0][2] == "--data.augmentation.scale=[0.9,1]"
    assert [(row["method"], row["runs"]) for row in compare("study")] == [("PEL, beta 4", 2), ("PEL, beta 6", 2)]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--grid model.criterion.beta", "its values"),
        ("--grid", "its values"),
        ("--grid a=[1,2", "cannot read"),
        ("--grid a=1,2 --a 3", "Give it once"),
        ("--grid a=1,2 --grid a=3", "Give it once"),
        ("--grid seed_everything=1,2 --seeds 0", "Give it once"),
        ("", "Say what to repeat over"),
    ],
)
def test_a_faulty_grid_is_refused_before_any_fit(flags, message, fits, refused):
    assert message in refused("repeat --run_dir study", flags) and not fits


@pytest.mark.parametrize(
    ("old", "new", "counts"),
    [
        ("+ self.shift", "- self.shift", True),
        ("shift = 3", "shift = 4", True),
        ("[1, 2]", "[3, 2]", True),
        ("2 * value", "3 * value", True),
        ("smoothing=0.1", "smoothing=0.2", True),
        ("'family'", "'order'", True),
        ("As it says.", "Better words.", False),
        ("+ self.shift", "+ (self.shift)  # Why.", False),
        ("class Base", "class Another:\n    pass\n\n\nclass Base", False),
    ],
)
def test_a_digest_follows_the_code_that_a_class_uses_and_nothing_else(old, new, counts, write_code):
    before = code_digests([write_code().Loss, PELLoss])
    assert list(before) == ["mine.Loss"]
    assert (code_digests([write_code(old, new).Loss]) != before) == counts


def test_a_run_is_not_reprinted_once_its_code_was_edited(leaves, write_code, refused):
    fit = "fit", TINY, "--model.criterion mine.Loss --trainer.max_epochs 1 --data.root", leaves
    write_code()
    run(*fit, "--run_dir runs/old")
    run(*fit, "--run_dir runs/old")
    write_code("2 * value", "20 * value")
    assert "the code of mine.Loss has changed" in refused(*fit, "--run_dir runs/old")
    run(*fit, "--seed_everything 1 --run_dir runs/new")
    assert [row["runs"] for row in compare("runs")] == [1, 1]
