"""Every flag and callback that Lightning lists either gives a sound run folder, or is refused by name."""

import inspect
from pathlib import Path

import lightning.pytorch.callbacks as callbacks
import pytest
import torch
from conftest import QUIET
from lightning.pytorch import Trainer
from lightning.pytorch.loggers import CSVLogger, WandbLogger
from lightning.pytorch.plugins import MixedPrecision
from plugins import Noise

from leafnet import Identifier, LeafClassifier, LeafDataModule, LeafnetError, PELLoss, fit_run
from leafnet.tables import read_csv
from leafnet.training import internals

FLAGS = [
    {"accelerator": "cpu", "devices": 1, "num_nodes": 1, "strategy": "auto", "model_registry": None},
    {"precision": "bf16-true", "gradient_clip_val": 0.5, "gradient_clip_algorithm": "value"},
    {"plugins": MixedPrecision("bf16-mixed", "cpu"), "precision": None},
    {"logger": CSVLogger("logs"), "log_every_n_steps": 1, "enable_autolog_hparams": False},
    {"fast_dev_run": True},
    {"min_epochs": 2, "min_steps": 3, "max_time": "00:00:00:00"},
    {"max_epochs": -1, "max_steps": 9},
    {"limit_train_batches": 2, "limit_val_batches": 3, "limit_test_batches": 1, "limit_predict_batches": 1},
    {"limit_train_batches": 0},
    {"overfit_batches": 2},
    {"val_check_interval": 0.5, "num_sanity_val_steps": 2},
    {"check_val_every_n_epoch": 5},
    {"enable_checkpointing": False, "enable_progress_bar": True, "enable_model_summary": True},
    {"accumulate_grad_batches": 3, "reload_dataloaders_every_n_epochs": 1},
    {"deterministic": "warn", "benchmark": False, "inference_mode": False, "use_distributed_sampler": False},
    {"profiler": "simple", "detect_anomaly": True, "sync_batchnorm": True, "default_root_dir": "elsewhere"},
]
REFUSED_FLAGS = [("barebones", True, "barebones"), ("strategy", "ddp_spawn", "ddp_spawn"), ("strategy", "fsdp", "FSDP")]
CALLBACKS = {
    "BackboneFinetuning": [1],
    "DeviceStatsMonitor": [],
    "EMAWeightAveraging": [],
    "EarlyStopping": ["val/loss", 10, 1],
    "GradientAccumulationScheduler": [{1: 2}],
    "LambdaCallback": [],
    "LearningRateMonitor": [],
    "ModelCheckpoint": [],
    "ModelPruning": ["l1_unstructured"],
    "ModelSummary": [],
    "OnExceptionCheckpoint": ["rescue"],
    "RichModelSummary": [],
    "RichProgressBar": [],
    "SpikeDetection": ["min", 10, 100],
    "StochasticWeightAveraging": [0.01, 1],
    "TQDMProgressBar": [],
    "ThroughputMonitor": [lambda batch: len(batch[0])],
    "Timer": [],
    "WeightAveraging": [],
}
NEEDS = {"DeviceStatsMonitor": "psutil", "RichModelSummary": "rich", "RichProgressBar": "rich"}
REFUSED_CALLBACKS = ["BatchSizeFinder", "LearningRateFinder"]
BASE_CLASSES = ["BaseFinetuning", "BasePredictionWriter", "Callback", "Checkpoint", "ProgressBar"]


@pytest.fixture
def fit(leaves):
    def fit(**options):
        model = LeafClassifier("test_resnet", pretrained=False, criterion=PELLoss())
        data = LeafDataModule(leaves / "images", image_size=32, val_share=0.4)
        return fit_run(model, data, "run", QUIET | {"max_epochs": 2, "precision": "32"} | options)

    yield fit
    torch.use_deterministic_algorithms(False)


def assert_sound(results, leaves):
    """The recorded answers are the saved model's, and a score of part of the images says so."""
    rows = read_csv(Path("run/predictions.csv"))
    answers = Identifier("run")([leaves / "images" / row["path"] for row in rows])
    assert [a.confidence for a in answers] == pytest.approx([float(row["confidence"]) for row in rows], abs=1e-4)
    assert results["test"].get("part_of", results["test"]["count"]) == 18
    assert results["val"].get("part_of", results["val"]["count"]) == 36
    assert ("part_of" in results["test"]) == any("test images were scored" in text for text in results["warnings"])


def test_the_lists_are_complete():
    flags = {name for options in FLAGS for name in options} | {name for name, _, _ in REFUSED_FLAGS}
    assert flags | {"callbacks"} == set(inspect.signature(Trainer).parameters)
    assert {*CALLBACKS, *REFUSED_CALLBACKS, *BASE_CLASSES} == set(callbacks.__all__)


@pytest.mark.parametrize("options", FLAGS, ids=lambda options: " ".join(options))
def test_a_flag_works(fit, leaves, options):
    assert_sound(fit(**options), leaves)


@pytest.mark.parametrize("name", CALLBACKS)
def test_a_callback_works(fit, leaves, name):
    pytest.importorskip(NEEDS.get(name, "lightning"))
    callback = getattr(callbacks, name)(*CALLBACKS[name])
    results = fit(callbacks=callback, enable_progress_bar="ProgressBar" in name, log_every_n_steps=2)
    assert_sound(results, leaves)
    assert results["calibration"]["calibrated"]


@pytest.mark.parametrize(("name", "value", "message"), REFUSED_FLAGS)
def test_a_flag_is_refused(fit, name, value, message):
    with pytest.raises(LeafnetError, match=message):
        fit(**{name: value})


@pytest.mark.parametrize("name", REFUSED_CALLBACKS)
def test_a_finder_is_refused_in_a_run_folder(fit, name):
    with pytest.raises(LeafnetError, match=name):
        fit(callbacks=getattr(callbacks, name)())


def test_the_private_names_that_leafnet_uses_are_still_there():
    trainer, data = Trainer(max_epochs=1, enable_checkpointing=False, **QUIET), Noise()
    trainer.fit(model := LeafClassifier("test_resnet", pretrained=False), data)
    assert internals.given_data(trainer) is data
    trainer.test(model, loader := data.test_dataloader(), verbose=False)
    assert internals.given_data(trainer) is loader

    trainer = Trainer(strategy="ddp", sync_batchnorm=True, **QUIET)
    assert internals.take_over_sync_batchnorm(trainer) and not internals.take_over_sync_batchnorm(trainer)
    assert "_layer_sync" in inspect.getsource(type(trainer.strategy).setup)
    assert "_ddp_params_and_buffers_to_ignore" in inspect.getsource(torch.nn.parallel.DistributedDataParallel)
    options = internals.wandb_options(WandbLogger(offline=True, project="vines"))
    assert (options["mode"], options["project"]) == ("offline", "vines")
