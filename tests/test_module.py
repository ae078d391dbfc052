"""What a Lightning user does without thinking must give the right result."""

import copy
import inspect
from functools import partial
from pathlib import Path
from unittest.mock import Mock

import lightning.pytorch.callbacks as callbacks
import numpy as np
import pytest
import timm
import torch
from conftest import QUIET
from lightning.pytorch import Trainer
from lightning.pytorch.loggers import CSVLogger, WandbLogger
from lightning.pytorch.tuner import Tuner
from plugins import CentreLoss, Noise
from torch.testing import assert_close
from torch.utils.data import DataLoader

from leafnet import (
    FrozenPrototypes,
    Identifier,
    LeafClassifier,
    LeafDataModule,
    LeafnetError,
    PELLoss,
    TaxonomicLoss,
)
from leafnet.checkpoint import read_checkpoint
from leafnet.decision.calibration import Calibration
from leafnet.migrations import UNKNOWN


def trainer_with(**options):
    return Trainer(**QUIET | {"max_epochs": 2, "enable_checkpointing": False} | options)


def tiny(**options):
    return LeafClassifier(**{"backbone": "test_resnet", "pretrained": False} | options)


@pytest.fixture
def data(leaves):
    """54 training, 36 validation and 18 test images."""
    return LeafDataModule(leaves / "images", image_size=32, val_share=0.4)


@pytest.fixture
def pretrained():
    torch.save(state := timm.create_model("test_resnet").state_dict(), "weights.pth")
    return state["conv1.0.weight"]


def stem(model):
    return model.backbone.body.conv1[0].weight.detach().clone()


def test_callbacks_find_the_pretrained_network_even_if_the_classes_come_late(pretrained):
    class Late(Noise):
        def __init__(self):
            super().__init__()
            self.later = vars(self).pop("taxonomy")

        def setup(self, stage):
            self.taxonomy = self.later

    seen = []
    look = callbacks.LambdaCallback(setup=lambda trainer, model, stage: seen.append(stem(model)))
    trainer_with(callbacks=look).fit(tiny(weights="weights.pth"), Late())
    assert torch.equal(seen[0], pretrained)


def test_the_tuner_keeps_the_pretrained_weights_and_its_findings_are_used(data, pretrained):
    model, starts = tiny(weights="weights.pth", criterion=PELLoss()), []
    trainer = trainer_with(
        max_epochs=9, callbacks=callbacks.LambdaCallback(on_train_start=lambda _, model: starts.append(stem(model)))
    )
    rate = Tuner(trainer).lr_find(model, datamodule=data, num_training=20, early_stop_threshold=None).suggestion()
    size = Tuner(trainer).scale_batch_size(model, datamodule=data, max_trials=4)
    trainer.fit(model, data)
    assert torch.equal(starts[-1], pretrained) and trainer.current_epoch == 9
    assert trainer.optimizers[0].param_groups[0]["lr"] == model.hparams["optimizer"]["init_args"]["lr"] == rate
    assert trainer.train_dataloader.batch_size == data.hparams["batch_size"] == size != 8
    assert_close(model.bank.prototypes.norm(dim=1), torch.ones(18))


@pytest.mark.parametrize(
    "averaging",
    [partial(callbacks.EMAWeightAveraging, decay=0.9), partial(callbacks.StochasticWeightAveraging, 0.01, 1, 1)],
    ids=["EMA", "SWA"],
)
def test_averaged_weights_are_saved_with_their_own_calibration(leaves, averaging):
    data, history = LeafDataModule(leaves, image_size=32, val_share=0.6), []
    note = callbacks.LambdaCallback(on_train_batch_end=lambda _, model, *rest: history.append(stem(model)))
    model = tiny(criterion=TaxonomicLoss(), optimizer=partial(torch.optim.SGD, lr=0.05))
    trainer = trainer_with(max_epochs=3, callbacks=[note, averaging()], enable_checkpointing=True)
    trainer.fit(model, data)
    trainer.save_checkpoint("final.ckpt")
    if averaging.func is callbacks.EMAWeightAveraging:
        expected = history[0]
        for weight in history[1:]:
            expected = 0.9 * expected + 0.1 * weight
        assert_close(stem(model), expected)
    else:
        assert not torch.allclose(stem(model), history[8])
    assert model.criterion.ancestors[1].tolist() == data.taxonomy.ancestors("genus").tolist()

    for file in ["final.ckpt", trainer.checkpoint_callback.best_model_path]:
        saved = LeafClassifier.load_from_checkpoint(file)
        assert len(saved.card.trained_hashes) == 18
        measured = Calibration.fit(saved.evaluator(data.val_dataloader(), "scores", data).run().held_out)
        assert saved.card.calibration.temperature == pytest.approx(measured.temperature)
        assert saved.card.calibration.novelty_limit == pytest.approx(measured.novelty_limit)
    best = stem(saved)
    with pytest.warns(UserWarning) if averaging.func is callbacks.EMAWeightAveraging else torch.no_grad():
        trainer.test(model, data, ckpt_path="best", verbose=False)
    assert torch.equal(stem(model), best)


def test_a_calibration_never_outlives_its_weights(data):
    saver = callbacks.ModelCheckpoint("epochs", "{epoch}", save_top_k=-1, save_on_train_epoch_end=True)
    model = tiny()
    trainer_with(max_epochs=3, check_val_every_n_epoch=2, callbacks=saver, enable_checkpointing=True).fit(model, data)
    assert [Identifier(f"epochs/epoch={epoch}.ckpt").card.calibration.is_fitted for epoch in range(3)] == [0, 1, 0]
    assert model.card.calibration.is_fitted
    trainer_with(limit_val_batches=0).fit(model, data)
    assert not model.card.calibration.is_fitted


PARTS = {
    "partials": {
        "optimizer": partial(torch.optim.AdamW, lr=0.01, betas=(0.8, 0.9)),
        "scheduler": partial(torch.optim.lr_scheduler.ExponentialLR, gamma=0.5),
    },
    "lambdas": {
        "optimizer": lambda weights: torch.optim.AdamW(weights, lr=0.01, betas=(0.8, 0.9)),
        "scheduler": lambda optimizer: torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5),
    },
}


@pytest.mark.parametrize("parts", PARTS)
def test_a_loaded_model_trains_on_by_the_same_method(leaves, parts):
    data, trainer = LeafDataModule(leaves, image_size=32, batch_size=16), trainer_with()
    smoothing = torch.nn.CrossEntropyLoss(torch.arange(18.0), label_smoothing=0.1)
    for criterion in (PELLoss(beta=3), TaxonomicLoss(weights={"genus": 2}, base=smoothing), CentreLoss(0.3)):
        trainer = trainer_with(max_epochs=1)
        trainer.fit(first := tiny(criterion=criterion, **PARTS[parts]), data)
        trainer.save_checkpoint("model.ckpt")
        loaded = LeafClassifier.load_from_checkpoint("model.ckpt", weights_only=True)
        assert type(loaded.criterion) is type(criterion)
        for model in (first, loaded):
            torch.manual_seed(1)
            (trainer := trainer_with()).fit(model, LeafDataModule.load_from_checkpoint("model.ckpt"))
            group = trainer.optimizers[0].param_groups[0]
            assert (group["lr"], list(group["betas"]), trainer.num_training_batches) == (0.0025, [0.8, 0.9], 4)
        assert torch.equal(stem(first), stem(loaded))


def test_a_part_that_cannot_be_made_again_stops_training_but_not_scoring():
    model = tiny(scheduler=lambda optimizer: torch.optim.lr_scheduler.LambdaLR(optimizer, lambda epoch: 1))
    (trainer := trainer_with()).fit(model, Noise())
    trainer.save_checkpoint("model.ckpt")
    assert UNKNOWN in str(model.hparams["scheduler"])
    loaded = LeafClassifier.load_from_checkpoint("model.ckpt")
    assert trainer_with().test(loaded, Noise(), verbose=False) == trainer.test(model, Noise(), verbose=False)
    with pytest.raises(LeafnetError, match=r"scheduler=\.\.\."):
        trainer_with().fit(loaded, Noise())
    trainer_with().fit(LeafClassifier.load_from_checkpoint("model.ckpt", scheduler=None), Noise())


def test_a_checkpoint_cannot_name_code_to_run(pel_run):
    checkpoint = read_checkpoint(pel_run / "checkpoints/last.ckpt")
    checkpoint["hyper_parameters"]["criterion"] = {"class_path": "os.mkdir", "init_args": {"path": "made"}}
    torch.save(checkpoint, "odd.ckpt")
    assert len(LeafClassifier.load_from_checkpoint("odd.ckpt").taxonomy) == 18 and not Path("made").exists()


def test_load_state_dict_only_loads(data):
    trainer_with(max_epochs=1).fit(model := tiny(), data)
    state, weights = copy.deepcopy(model.state_dict()), list(model.parameters())
    trainer_with(max_epochs=1).fit(model, data)
    model.load_state_dict(state)
    assert all(a is b for a, b in zip(weights, model.parameters(), strict=True))
    assert_close(model.state_dict(), state, rtol=0, atol=0)


def test_resuming_needs_no_hub_and_a_new_rate_takes_effect(monkeypatch):
    monkeypatch.setattr("timm.models._builder.load_pretrained", Mock(side_effect=OSError("no network")))
    (trainer := trainer_with()).fit(tiny(), Noise())
    trainer.save_checkpoint("model.ckpt")
    schedule = partial(torch.optim.lr_scheduler.MultiStepLR, milestones=[1], gamma=0.5)
    model = tiny(pretrained=True, optimizer=partial(torch.optim.SGD, lr=0.04), scheduler=schedule)
    with pytest.warns(UserWarning, match="starts anew"):
        (trainer := trainer_with(max_epochs=3)).fit(model, Noise(), ckpt_path="model.ckpt")
    assert (trainer.optimizers[0].param_groups[0]["lr"], trainer.global_step) == (0.02, 18)
    model = tiny(pretrained=True)
    for _ in range(2):
        with pytest.raises(LeafnetError, match="could not be fetched"):
            trainer_with().fit(model, Noise())


def test_validate_test_and_predict_return_their_results(data):
    (trainer := trainer_with()).fit(model := tiny(), data)
    named = np.array([answer.label for answer in predictions(trainer, data)])
    assert [data.taxonomy.classes[label] for label in torch.cat(trainer.predict(model, data)).argmax(1)] == list(named)
    right = named == np.array(data.taxonomy.classes)[data.index.labels]
    for stage, loop in (("val", trainer.validate), ("test", trainer.test)):
        assert loop(model, data, verbose=False)[0][f"{stage}/accuracy"] == pytest.approx(right[data.rows(stage)].mean())
    trainer.test(model, data.predict_dataloader(), verbose=False)
    assert (model.evaluation.results["count"], model.evaluation.results["left_out"]) == (54, 54)


def predictions(trainer, data):
    trainer.save_checkpoint("predicting.ckpt")
    return Identifier("predicting.ckpt")([data.root / path for path in data.index.paths])


def test_a_batch_says_which_images_it_holds(data):
    loader = data.train_dataloader()
    assert isinstance(loader, DataLoader)
    for batch in loader:
        paths = [loader.dataset.index.paths[index] for index in batch.indices]
        assert [data.taxonomy.classes[label] for label in batch.labels] == [path.split("/")[0] for path in paths]
    ours, torchs = next(iter(data.test_dataloader())), next(iter(DataLoader(data.test_dataloader().dataset, 8)))
    assert_close(list(ours), torchs)


def test_plain_loaders_train_and_are_scored_by_their_class_names():
    noise, model, trainer = Noise(), tiny(), trainer_with()
    with pytest.raises(LeafnetError, match="`classes`"):
        trainer.fit(model, noise.train_dataloader())
    noise.train.classes = ["a", "b", "c"]
    trainer.fit(model, noise.train_dataloader(), noise.test_dataloader())
    assert model.taxonomy.classes == ("a", "b", "c") and model.card.preprocessing.image_size == 32
    expected, other = trainer.test(model, noise, verbose=False), Noise("cab")
    other.test.classes = ["c", "a", "b"]
    assert trainer.test(model, other.test_dataloader(), verbose=False) == expected


def test_overfit_batches_repeats_the_same_images(data):
    seen = []
    note = callbacks.LambdaCallback(on_train_batch_start=lambda trainer, model, batch, index: seen.append(batch[0]))
    trainer_with(overfit_batches=1, max_epochs=3, callbacks=note).fit(tiny(), data)
    assert len(seen) == 3 and torch.equal(seen[0], seen[2])


def test_backbone_finetuning_thaws_on_time_with_its_own_rate_and_resumes(pretrained):
    def fit(epochs, **resume):
        model, thaw = tiny(weights="weights.pth"), callbacks.BackboneFinetuning(1, should_align=False)
        (trainer := trainer_with(max_epochs=epochs, callbacks=thaw)).fit(model, Noise(), **resume)
        trainer.save_checkpoint(f"{epochs}.ckpt")
        return stem(model), [group["lr"] for group in trainer.optimizers[0].param_groups]

    assert torch.equal(fit(1)[0], pretrained)
    thawed, rates = fit(2)
    assert not torch.equal(thawed, pretrained) and rates[1] < rates[0]
    assert not torch.equal(fit(3, ckpt_path="2.ckpt")[0], thawed)


@pytest.mark.parametrize("precision", ["bf16-true", "bf16-mixed", "64-true"])
def test_any_precision_scores_as_predict_answers(data, precision):
    (trainer := trainer_with(precision=precision)).fit(model := tiny(criterion=PELLoss()), data)
    trainer.test(model, data, verbose=False)
    answers = np.array([answer.confidence for answer in predictions(trainer, data)])[data.rows("test")]
    assert [row["confidence"] for row in model.evaluation.rows] == pytest.approx(answers, abs=1e-4)
    assert torch.cat(trainer.predict(model, data)).shape == (108, 18)


def test_a_logger_from_python_gets_every_setting(data):
    logger = WandbLogger(offline=True, save_dir=".")
    try:
        trainer_with(logger=[logger, CSVLogger("logs")], max_epochs=1).fit(tiny(criterion=PELLoss(beta=3)), data)
        config = dict(logger.experiment.config)
    finally:
        logger.experiment.finish()
    expected = {"model.criterion.beta": 3, "model.optimizer.lr": 0.001, "data.val_share": 0.4, "trainer.max_epochs": 1}
    assert expected.items() <= config.items()
    names = {name.split(".")[1] for name in config if name.startswith(("model.", "data."))}
    assert names >= {*inspect.signature(LeafClassifier).parameters, *inspect.signature(LeafDataModule).parameters}


def test_the_callers_seed_decides_the_batches_and_outlasts_the_fit(leaves):
    def fit(seed):
        batches = []
        note = callbacks.LambdaCallback(on_train_batch_start=lambda _, model, batch, index: batches.append(batch[0]))
        torch.manual_seed(seed)
        trainer_with(callbacks=note).fit(tiny(), LeafDataModule(leaves, image_size=32))
        assert torch.initial_seed() == seed
        return torch.cat(batches), torch.rand(4)

    first, again, other = fit(1), fit(1), fit(2)
    assert_close(first, again)
    assert not any(torch.equal(a, b) for a, b in zip(first, other, strict=True))


def test_a_frozen_fit_leaves_its_trainer_fit_for_another_model(data):
    trainer, frozen = trainer_with(), tiny(frozen=FrozenPrototypes(1))
    before = list(trainer.callbacks)
    trainer.fit(frozen, data)
    assert frozen.cross_validation.results["count"] == 54 and trainer.global_step == 0 and trainer.callbacks == before
    trainer.save_checkpoint("frozen.ckpt")
    assert LeafClassifier.load_from_checkpoint("frozen.ckpt").frozen == FrozenPrototypes(1)
    trainer.fit(tiny(), data)
    assert trainer.global_step == 14


@pytest.mark.parametrize(
    ("parts", "options", "name"),
    [
        ({"criterion": PELLoss()}, {}, "criterion"),
        ({"optimizer": torch.optim.AdamW}, {}, "optimizer"),
        ({"compile": True}, {}, "compile"),
        ({}, {"callbacks": callbacks.EMAWeightAveraging()}, "EMAWeightAveraging"),
        ({}, {"min_epochs": 1}, "min_epochs"),
        ({}, {"precision": "bf16-true"}, "bf16-true"),
    ],
)
def test_a_frozen_fit_refuses_what_it_would_ignore(data, parts, options, name):
    with pytest.raises(LeafnetError, match=name):
        trainer_with(**options).fit(tiny(frozen=FrozenPrototypes(1), **parts), data)


def test_under_slurm_only_a_jobs_own_checkpoint_is_resumed(monkeypatch):
    for name, value in {"SLURM_NTASKS": "1", "SLURM_JOB_NAME": "leaves", "SLURM_JOB_ID": "7"}.items():
        monkeypatch.setenv(name, value)
    for name in ("SLURM_PROCID", "SLURM_LOCALID", "SLURM_NODEID"):
        monkeypatch.setenv(name, "0")
    trainer_with(max_epochs=1).fit(mine := tiny(), Noise())
    (trainer := trainer_with()).fit(tiny(), Noise())
    trainer.save_checkpoint("hpc_ckpt_1.ckpt")
    before = stem(mine)
    with pytest.warns(UserWarning, match="not loaded"):
        trainer_with().test(mine, Noise(), verbose=False)
    assert torch.equal(stem(mine), before)
    (trainer := trainer_with()).fit(requeued := tiny(), Noise())
    assert torch.equal(stem(requeued), stem(LeafClassifier.load_from_checkpoint("hpc_ckpt_1.ckpt")))
    monkeypatch.setenv("SLURM_JOB_ID", "8")
    with pytest.raises(LeafnetError, match="another SLURM job"):
        trainer_with().fit(tiny(), Noise())


def test_a_criterion_may_be_annotated_with_types_that_are_not_imported():
    class Scaled(torch.nn.Module):
        def __init__(self, scale: Number = 2):  # noqa: F821
            super().__init__()
            self.scale = scale

        def forward(self, logits: Tensor, labels: Tensor) -> Tensor:  # noqa: F821
            return self.scale * torch.nn.functional.cross_entropy(logits, labels)

    model = LeafClassifier("test_resnet", pretrained=False, criterion=Scaled())
    trainer = Trainer(max_steps=1, enable_checkpointing=False, **QUIET)
    trainer.fit(model, Noise())
    assert trainer.global_step == 1 and model.hparams["criterion"]["init_args"] == {"scale": 2}
