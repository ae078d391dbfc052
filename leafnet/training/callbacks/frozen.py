"""The frozen method inside a Lightning fit."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import BaseFinetuning, ModelPruning, StochasticWeightAveraging, WeightAveraging

from leafnet.card import ModelCard
from leafnet.data.loader import LeafDataset, LeafLoader
from leafnet.errors import LeafnetError, listing
from leafnet.fewshot.fit import FrozenFit, FrozenPrototypes, fit_frozen
from leafnet.inference.answers import labelled_rows
from leafnet.inference.evidence import Evidence
from leafnet.nn.metrics import RankAccuracy, RankRule
from leafnet.results import Scores, summarise
from leafnet.settings import same_settings, to_plain
from leafnet.training.callbacks.fit import ModelCallback
from leafnet.training.optimization import DEFAULT_OPTIMIZER, DEFAULT_SCHEDULER
from leafnet.training.support import callbacks_of

WEIGHT_CALLBACKS = (BaseFinetuning, ModelPruning, StochasticWeightAveraging, WeightAveraging)


@dataclass
class CrossValidation:
    """`results` as in results.json, a table row for each scored image, and the arrays of cross_validation.npz."""

    results: Scores
    rows: list[dict[str, Any]]
    scores: dict[str, np.ndarray]


def refuse_ignored_options(settings: Mapping[str, Any]) -> None:
    """Refuse a `LeafClassifier`'s training options beside `frozen`: the run would record what it did not do."""
    defaults = {
        "criterion": torch.nn.CrossEntropyLoss(),
        "optimizer": DEFAULT_OPTIMIZER,
        "scheduler": DEFAULT_SCHEDULER,
        "scheduler_interval": "epoch",
        "bank_old_weight": 0.9,
        "compile": False,
    }
    changed = {name: value for name, value in to_plain(defaults).items() if not same_settings(settings[name], value)}
    _refuse([f"--model.{name}" for name in changed if settings[name] is not None])
    if settings["weights"] and not settings["pretrained"] and settings["frozen"].get("extra_backbones"):
        raise LeafnetError(
            "--model.weights serves only the first backbone, so --model.pretrained false would leave the others "
            "random. Leave that flag out, or add --model.frozen.extra_backbones []."
        )


def _refuse(ignored: list[str]) -> None:
    if ignored:
        raise LeafnetError(
            f"A frozen recipe takes no gradient step, so it would ignore {listing(ignored)}. Leave that out, or use a "
            "recipe that trains, such as pel.yaml, by itself."
        )


class FitFrozen(ModelCallback):
    """Fits and calibrates the network as the fit starts, and then ends the fit, whatever its `max_epochs`."""

    def __init__(self, settings: FrozenPrototypes) -> None:
        self.settings = settings

    def setup(self, trainer: Trainer, pl_module: Any, stage: str) -> None:
        ignored = [type(callback).__name__ for callback in callbacks_of(trainer, *WEIGHT_CALLBACKS)]
        ignored += [name for name in ("min_epochs", "min_steps", "overfit_batches") if getattr(trainer, name)]
        _refuse(ignored)
        if trainer.precision not in ("32-true", "16-mixed", "bf16-mixed"):
            raise LeafnetError(f"A frozen recipe works in float32, not in the precision {trainer.precision}.")

    def on_fit_start(self, trainer: Trainer, pl_module: Any) -> None:
        data, card = pl_module.data_source(), pl_module.card
        loader = data.prototype_dataloader()
        if not (isinstance(loader, LeafLoader) and data.fingerprint):
            raise LeafnetError("Frozen prototypes cross-validate on a LeafDataModule. Subclass it.")
        # Without `seed_everything` the folds are still the same each time, so the same photos give the same model.
        fitted = fit_frozen(
            pl_module.network, self.settings, loader.dataset, int(os.environ.get("PL_GLOBAL_SEED", "0"))
        )
        card.network, card.calibration = pl_module.network.spec(), fitted.calibration
        card.setup, card.training_views = fitted.setup, fitted.views
        if data.has_split("val"):
            validation = pl_module.evaluation = pl_module.evaluator(data.val_dataloader(), "scores").run()
            pl_module.record(validation.loggable("val"), monitorable=False)
            if card.calibration is None or card.calibration.caveats:
                card.calibration = validation.calibration(data.overlap("val")) or card.calibration
        trainer.should_stop = True

        if len(fitted.photos):
            pl_module.cross_validation = _by_photo(card, fitted, loader.dataset, pl_module.rank_rule)


def _by_photo(card: ModelCard, fitted: FrozenFit, dataset: LeafDataset, rule: RankRule) -> CrossValidation:
    """The cross-validated scores, with each photo's leaves pooled as `predict` pools them."""
    photos, sizes = np.unique(fitted.photos, return_counts=True)
    leaves, truth = (
        Evidence.of(fitted.choice.logits.numpy(), fitted.choice.similarity.numpy()),
        dataset.index.labels[photos],
    )
    logits = leaves.pooled(sizes).logits.astype(np.float32)
    metric = RankAccuracy(card.taxonomy, rule, sync_on_compute=False)
    metric.update(torch.from_numpy(logits), torch.from_numpy(truth))
    findings = [dataset.store.findings[row] for row in dataset.rows[photos]]
    table = labelled_rows(card, leaves, findings, sizes, truth)
    rows = [row | {"path": dataset.index.paths[photo]} for row, photo in zip(table, photos, strict=True)]
    scores = {
        "logits": leaves.logits,
        "similarity": leaves.similarity,
        "labels": dataset.index.labels[fitted.photos],
        "paths": np.array([dataset.index.paths[photo] for photo in fitted.photos]),
        "groups": np.array([dataset.index.groups[photo] for photo in fitted.photos]),
    }
    return CrossValidation(summarise(metric.compute(), **fitted.details), rows, scores)
