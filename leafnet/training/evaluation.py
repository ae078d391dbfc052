"""One pass over labelled images, in one process or many, with each image counted once."""

import copy
import math
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch
from lightning.pytorch.utilities import move_data_to_device

from leafnet import distributed
from leafnet.calibration import Calibration, calibrate
from leafnet.card import ModelCard
from leafnet.checkpoint import Network, weights_checksum
from leafnet.data.loader import LeafDataset
from leafnet.data.selection import Shard, select_scored
from leafnet.data.source import DataSource
from leafnet.errors import LeafnetError
from leafnet.inference.answers import answer_rows
from leafnet.nn.devices import evaluation_mode, exact_float32
from leafnet.nn.metrics import RankAccuracy, RankRule, loggable
from leafnet.progress import progress
from leafnet.results import Scores, summarise

MAX_CALIBRATION_SCORES = 20_000_000

Keep = Literal["rows", "scores", "nothing"]


@dataclass
class Evaluation:
    """What a pass found.

    Attributes:
        results: The scores, as in results.json.
        weights: The checksum of the weights that were scored.
        kept: For each image, in order, a row of the predictions table or its `(logits, similarity, label)`.
    """

    results: Scores
    by_rank: dict[str, dict[str, Any]]
    loss: float
    weights: int
    kept: list[Any]

    def loggable(self, stage: str) -> dict[str, float]:
        return {f"{stage}/loss": self.loss, **loggable(stage, self.by_rank)}

    def calibration(self, caveats: list[str]) -> Calibration | None:
        if not self.kept:
            return None
        logits, similarity, labels = (np.array(column) for column in zip(*self.kept, strict=True))
        return calibrate(logits, similarity, labels, caveats) if np.isfinite(logits).all() else None


class Evaluator:
    """Call `add` for each batch of `loader` and then `finish`, or call `run`, in every process.

    Scores are in float32 whatever the training precision, so that they are the answers that `predict` gives. The
    data's classes are matched to the model's by name.

    Args:
        keep: What to hold on to besides the counts: table `rows`, `scores` to calibrate on, or `nothing`.
    """

    def __init__(
        self, network: Network, card: ModelCard, data: DataSource, loader: Any, rule: RankRule, keep: Keep
    ) -> None:
        card.check_preprocessing(data.preprocessing)
        if isinstance(loader, list | tuple):
            if len(loader) != 1:
                raise LeafnetError("LeafClassifier scores one loader at a time. Return a single DataLoader.")
            loader = loader[0]
        self.weights, self.device = weights_checksum(network.state_dict()), network.bank.prototypes.device
        self.network = network if network.bank.prototypes.dtype == torch.float32 else copy.deepcopy(network).float()
        self.card, self.loader, self.keep, self.shard = card, loader, keep, Shard(loader)
        self.paths: list[str] | None = None
        self.is_scored: np.ndarray | None = None
        present = np.arange(len(data.taxonomy))
        if isinstance(dataset := getattr(loader, "dataset", None), LeafDataset):
            is_own_data = bool(data.fingerprint) and data.fingerprint == card.data_fingerprint
            own_training = data.training_hashes if is_own_data else None
            self.is_scored = select_scored(card, dataset.hashes, dataset.signatures, own_training)
            if not self.is_scored.any():
                raise LeafnetError(
                    f"{dataset.index.root} has no images to score: the model was trained on all {len(dataset)}. "
                    "Give other data with --data.root."
                )
            # Only the classes that are scored need to be known to the model.
            self.paths, present = dataset.index.paths, np.unique(dataset.index.labels[self.is_scored])
        positions = np.zeros(len(data.taxonomy), dtype=np.int64)
        positions[present] = card.taxonomy.positions(data.taxonomy.classes[label] for label in present)
        self.positions = torch.from_numpy(positions).to(self.device)
        self.metric = RankAccuracy(card.taxonomy, rule).to(self.device)
        self.loss_sum = torch.zeros((), device=self.device)
        self.stride = math.ceil((self.shard.total or 1) * len(card.taxonomy) / MAX_CALIBRATION_SCORES)
        self.kept: list[tuple[int, Any]] = []

    @torch.no_grad()
    def add(self, batch: Any) -> None:
        rows, indices = self.shard.take(batch)
        if self.is_scored is not None:
            rows, indices = rows[self.is_scored[indices]], indices[self.is_scored[indices]]
        with exact_float32(self.device):
            logits, features = (output[rows] for output in self.network(batch[0]))
            similarity, labels = self.network.bank(features), self.positions[batch[1][rows]]
        self.metric.update(logits, labels)
        self.loss_sum += torch.nn.functional.cross_entropy(logits, labels, reduction="sum")
        if self.keep == "nothing":
            return
        scores = logits.cpu().numpy(), similarity.cpu().numpy(), labels.cpu().numpy()
        if self.keep == "rows":
            for index, row in zip(indices.tolist(), answer_rows(self.card, *scores), strict=True):
                # Images from another kind of loader are named by their position in it.
                self.kept.append((index, row | {"path": self.paths[index] if self.paths else str(index)}))
        else:
            found = zip(indices.tolist(), zip(*scores, strict=True), strict=True)
            self.kept += [(index, item) for index, item in found if index % self.stride == 0]

    def finish(self) -> Evaluation:
        by_rank = self.metric.compute()
        results = summarise(by_rank)
        results["rank_rule"] = self.metric.rule
        results["left_out"] = 0 if self.is_scored is None else int((~self.is_scored).sum())
        if self.shard.total and results["count"] < self.shard.total - results["left_out"]:
            results["part_of"] = self.shard.total - results["left_out"]
        loss = float(distributed.sum_across_processes(self.loss_sum)) / max(results["count"], 1)
        kept = [item for _, item in sorted(distributed.gather_items(self.kept), key=lambda pair: pair[0])]
        return Evaluation(results, by_rank, loss, self.weights, kept)

    def run(self) -> Evaluation:
        """The whole pass, outside Lightning's loops."""
        with evaluation_mode(self.network):
            for batch in progress(self.loader, "Scoring", unit="batch"):
                self.add(move_data_to_device(batch, self.device))
        return self.finish()
