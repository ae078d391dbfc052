"""A frozen fit with its card, its calibration and its results. It needs no Trainer."""

import os
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from leafnet.card import ModelCard
from leafnet.data.copies import Fingerprints, recognise
from leafnet.data.datamodule import LeafDataModule
from leafnet.data.loader import LeafDataset, LeafLoader
from leafnet.data.source import DataSource
from leafnet.decision.calibration import MIN_IMAGES, Calibration
from leafnet.decision.held_out import HeldOut
from leafnet.errors import LeafnetError
from leafnet.fewshot.fit import FrozenFit, FrozenPrototypes, fit_frozen
from leafnet.fewshot.network import PrototypeNetwork
from leafnet.inference.answers import labelled_row
from leafnet.inference.scores import ScoredPhoto
from leafnet.nn.metrics import RankAccuracy, RankRule
from leafnet.results import Scores, summarise
from leafnet.setups import CUES
from leafnet.training.evaluation import Evaluation, Evaluator


@dataclass
class CrossValidation:
    """`results` as in results.json, and a table row for each scored image."""

    results: Scores
    rows: list[dict[str, Any]]


def fit_and_calibrate(
    network: PrototypeNetwork,
    card: ModelCard,
    settings: FrozenPrototypes,
    data: DataSource,
    backbone_hashes: Fingerprints,
    rule: RankRule,
) -> tuple[HeldOut | None, CrossValidation | None, Evaluation | None]:
    """Fill in `network` and `card`, and return the cross-validated leaves, their results and any val split's.

    `backbone_hashes` are the photos that the backbone has learnt.
    """
    if not (isinstance(data, LeafDataModule) and isinstance(loader := data.prototype_dataloader(), LeafLoader)):
        raise LeafnetError("Frozen prototypes cross-validate on a LeafDataModule. Subclass it.")
    # Without `seed_everything` the folds are still the same each time, so the same photos give the same model.
    dataset, seed = loader.dataset, int(os.environ.get("PL_GLOBAL_SEED", "0"))
    fitted = fit_frozen(network, settings, dataset, seed)
    card.network, card.setup, card.training_views = network.spec(), fitted.setup, fitted.views
    labels = [data.taxonomy.classes[label] for label in dataset.index.labels]
    reserved = data.store.fingerprints(np.flatnonzero(data.splits != "train"))
    card.note_labels(zip(dataset.hashes, labels, strict=True), reserved)

    held_out, caveats = fitted.held_out, fitted.caveats
    if seen := recognise(data.training_hashes, backbone_hashes):
        caveats.append(
            f"The backbone comes from a run on {len(seen):,} of these training images, so the cross-validated "
            "score and the confidences may be optimistic. Give both runs the same --data.val_share."
        )
    fitted.details["optimistic"] = bool(caveats)
    validation = None
    if data.has_split("val"):
        validation = Evaluator(network, card, data, data.val_dataloader(), rule, "scores").run()
        if len(validation.held_out or ()) >= MIN_IMAGES and (caveats or len(held_out or ()) < MIN_IMAGES):
            held_out, caveats = validation.held_out, data.overlap("val")
    card.calibration = Calibration.fit(held_out, caveats)
    return fitted.held_out and fitted.held_out.without_hashes(seen), _by_photo(card, fitted, dataset, rule), validation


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
