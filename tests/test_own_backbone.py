"""A researcher's own backbone, from `fit` to the export, and her own data. A run folder imports neither."""

import shutil
import sys
from pathlib import Path

import pytest
import yaml
from conftest import QUIET, TINY, run

from leafnet import Identifier, LeafClassifier, LeafDataModule, LeafnetError, fit_run, score_run
from leafnet.checkpoint import load_model
from leafnet.runs import RunFolder

NET = """
import torch
from leafnet import LeafDataModule


class Data(LeafDataModule):
    pass


class Net(torch.nn.Module):
    def __init__(self, channels=4):
        super().__init__()
        self.convolution = torch.nn.Conv2d(3, channels, 3)

    def forward(self, images):
        return self.convolution(images).relu().mean(dim=(2, 3))
"""
FIT = f"fit {TINY} --model.pretrained true --model.backbone hers.Net --trainer.max_epochs 1 --run_dir run"


def forget():
    """As in a new process."""
    sys.modules.pop("hers", None)


@pytest.fixture(autouse=True)
def hers(own_folder, monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    Path("hers.py").write_text(NET)
    yield
    forget()


def test_it_is_fitted_by_name_opened_with_import_and_exported_to_need_nothing(leaves, refused):
    run(FIT, "--model.backbone_options.channels 7 --data.root", leaves)
    photos = leaves / "images/Lobia_dentata"
    expected = [answer.label for answer in Identifier("run").predict(photos)]
    assert load_model(Path("run/checkpoints/last.ckpt")).network.width == 7
    for command in (("predict run", photos), ("test run",), ("report run",), ("export run --output run.onnx",)):
        forget()
        assert "--import hers" in refused(*command) and "hers" not in sys.modules
        run(*command, "--import hers")
    forget()
    with pytest.raises(LeafnetError, match="import"):
        LeafClassifier.load_from_checkpoint("run/checkpoints/last.ckpt")
    assert [answer.label for answer in Identifier("run.onnx").predict(photos)] == expected and "hers" not in sys.modules

    Path("code").mkdir()
    Path("hers.py").rename("code/hers.py")
    assert "cannot be imported" in refused("predict run --import hers", photos)
    run("predict run --import code/hers.py", photos)
    assert "stands for another module" in refused("predict run --import other/hers.py", photos)

    forget()
    Path("code/hers.py").write_text(NET.replace("channels, 3", "channels, 5"))
    assert "undo any edit" in refused("predict run --import code/hers.py", photos)
    assert "the code of hers.Net has changed" in refused(FIT, "--model.backbone_options.channels 7 --data.root", leaves)


def test_it_serves_a_frozen_recipe_too(leaves):
    flags = "--model.backbone hers.Net --model.frozen.extra_backbones [hers.Net@16] --model.frozen.views 1"
    run("fit", leaves, TINY, "--model.pretrained true", flags, "--run_dir run")
    assert [backbone.name for backbone in Identifier("run").engine.network.backbones] == ["module:hers.Net"] * 2


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--model.backbone hers.Nett", "no backbone called 'hers.Nett'"),
        ("--model.backbone absent.Net", "no backbone called 'absent.Net'"),
        ("--model.backbone_options.chanels 3", "chanels"),
        ("--import", "takes a module's name"),
    ],
)
def test_a_slip_is_named(flags, message, leaves, refused):
    assert message in refused(FIT, "--data.root", leaves, flags) and not Path("run").exists()


def test_a_run_is_not_reprinted_for_the_same_class_with_other_arguments(leaves):
    from test_backbones import Small

    def fit(width):
        fit_run(LeafClassifier(Small(width)), LeafDataModule(leaves, 32), "run", QUIET | {"max_steps": 1})

    fit(6)
    fit(6)
    with pytest.raises(LeafnetError, match="Small has changed"):
        fit(9)


def test_scoring_a_run_imports_no_class_that_its_config_names(pel_run, refused):
    folder = RunFolder(Path(shutil.copytree(pel_run, "run")))
    config = folder.read_config()
    config["data"]["init_args"]["transform"] = [{"class_path": "hers.Net"}]
    folder.write_config(yaml.safe_dump(config))
    run("test run")
    assert score_run("run")["test"] == folder.read_results()["test"] and "hers" not in sys.modules

    config["data"]["class_path"] = "hers.Data"
    folder.write_config(yaml.safe_dump(config))
    assert "--import hers" in refused("test run") and "hers" not in sys.modules
    run("test run --import hers")

    config["data"]["init_args"]["transform"] = [{"class_path": "theirs.Net"}]
    folder.write_config(yaml.safe_dump(config))
    assert "--import theirs" in refused("test run --import hers")
