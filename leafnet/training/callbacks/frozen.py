"""The adapter that runs the frozen method inside a Lightning fit, for the sake of DDP, loggers and checkpoints."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import BaseFinetuning, ModelPruning, StochasticWeightAveraging, WeightAveraging

from leafnet.card import ModelCard
from leafnet.data.copies import recognise
from leafnet.data.loader import LeafDataset, LeafLoader
from leafnet.decision.calibration import MIN_IMAGES, Calibration
from leafnet.errors import LeafnetError, listing
from leafnet.fewshot.fit import FrozenFit, FrozenPrototypes, fit_frozen
from leafnet.inference.answers import labelled_row
from leafnet.inference.scores import ScoredPhoto
from leafnet.nn.metrics import RankAccuracy, RankRule
from leafnet.results import Scores, summarise
from leafnet.settings import same_settings, to_plain
from leafnet.setups import CUES
from leafnet.training.callbacks.fit import ModelCallback
from leafnet.training.optimization import DEFAULT_OPTIMIZER, DEFAULT_SCHEDULER
from leafnet.training.support import callbacks_of

WEIGHT_CALLBACKS = (BaseFinetuning, ModelPruning, StochasticWeightAveraging, WeightAveraging)


@dataclass
class CrossValidation:
    """`results` as in results.json, and a table row for each scored image."""

    results: Scores
    rows: list[dict[str, Any]]


def refuse_ignored_options(settings: Mapping[str, Any]) -> None:
    """Refuse a `LeafClassifier`'s training options beside `frozen`: the run would record what it did not do."""
    defaults = {
        "criterion": torch.nn.CrossEntropyLoss(),
        "optimizer": DEFAULT_OPTIMIZER,
        "scheduler": DEFAULT_SCHEDULER,
        "scheduler_interval": "epoch",
        "bank_old_weight": 0.9,
        "compile": False,
        **dict.fromkeys(["method", "layer_decay", "stages", "head_init"]),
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
        seed = int(os.environ.get("PL_GLOBAL_SEED", "0"))
        fitted = fit_frozen(pl_module.network, self.settings, loader.dataset, seed)
        card.network, card.setup, card.training_views = pl_module.network.spec(), fitted.setup, fitted.views
        labels = [data.taxonomy.classes[label] for label in loader.dataset.index.labels]
        reserved = data.store.fingerprints(np.flatnonzero(data.splits != "train"))
        card.note_labels(zip(loader.dataset.hashes, labels, strict=True), reserved)

        held_out, caveats = fitted.held_out, fitted.caveats
        if seen := recognise(data.training_hashes, pl_module.backbone_hashes):
            caveats.append(
                f"The backbone comes from a run on {len(seen):,} of these training images, so the cross-validated "
                "score and the confidences may be optimistic. Give both runs the same --data.val_share."
            )
        fitted.details["optimistic"] = bool(caveats)
        if data.has_split("val"):
            validation = pl_module.evaluation = pl_module.evaluator(data.val_dataloader(), "scores").run()
            pl_module.record(validation.loggable("val"), monitorable=False)
            if len(validation.held_out or ()) >= MIN_IMAGES and (caveats or len(held_out or ()) < MIN_IMAGES):
                held_out, caveats = validation.held_out, data.overlap("val")
        card.calibration = Calibration.fit(held_out, caveats)
        pl_module.held_out = fitted.held_out and fitted.held_out.without_hashes(seen)
        pl_module.cross_validation = _by_photo(card, fitted, loader.dataset, pl_module.rank_rule)
        trainer.should_stop = True


def _by_photo(card: ModelCard, fitted: FrozenFit, dataset: LeafDataset, rule: RankRule) -> CrossValidation | None:
    """The cross-validated scores, with each photo's leaves pooled as `predict` pools them."""
    if fitted.held_out is None:
        return None
    leaves, (photos, starts) = fitted.held_out.evidence, np.unique(fitted.photos, return_index=True)
    metric = RankAccuracy(card.taxonomy, rule, sync_on_compute=False)
    metric.update(torch.tensor(leaves.pooled(fitted.photos).logits), torch.tensor(dataset.index.labels[photos]))
    rows = []
    for photo, own in zip(photos, np.split(np.arange(len(fitted.photos)), starts[1:]), strict=True):
        finding, familiar = dataset.store.findings[dataset.rows[photo]], np.zeros((len(own), len(CUES)), bool)
        scored = ScoredPhoto(finding, leaves.take(own), familiar, embeddings=np.zeros((len(own), 0)))
        truth = card.taxonomy.classes[dataset.index.labels[photo]]
        rows.append(labelled_row(card, scored, dataset.index.paths[photo], truth))
    return CrossValidation(summarise(metric.compute(), **fitted.details), rows)
