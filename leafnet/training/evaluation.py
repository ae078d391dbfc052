"""One pass over labelled images, in one process or many, with each image counted once."""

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
from leafnet.data.selection import Shard, select_scored, squares_of
from leafnet.data.source import DataSource
from leafnet.errors import LeafnetError
from leafnet.fewshot.cache import FeatureCache
from leafnet.inference.answers import labelled_rows
from leafnet.inference.evidence import weigh
from leafnet.inference.torch_engine import Scorer
from leafnet.nn.devices import evaluation_mode
from leafnet.nn.metrics import RankAccuracy, RankRule, loggable
from leafnet.preprocessing import Finding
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
        self.card, self.loader, self.keep, self.shard = card, loader, keep, Shard(loader)
        self.paths: list[str] | None = None
        self.is_scored: np.ndarray | None = None
        self.findings: list[Finding] | None = None
        cache = None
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
            self.findings = [dataset.store.findings[row] for row in dataset.rows]
            cache = FeatureCache(dataset.store.feature_bytes)
            # Only the classes that are scored need to be known to the model.
            self.paths, present = dataset.index.paths, np.unique(dataset.index.labels[self.is_scored])
        positions = np.zeros(len(data.taxonomy), dtype=np.int64)
        positions[present] = card.taxonomy.positions(data.taxonomy.classes[label] for label in present)
        self.positions = torch.from_numpy(positions).to(self.device)
        self.scorer = Scorer(network, cache)
        self.metric = RankAccuracy(card.taxonomy, rule).to(self.device)
        self.loss_sum = torch.zeros((), device=self.device)
        self.stride = math.ceil((self.shard.total or 1) * len(card.taxonomy) / MAX_CALIBRATION_SCORES)
        self.kept: list[tuple[int, Any]] = []

    @torch.no_grad()
    def add(self, batch: Any) -> None:
        rows, indices = self.shard.take(batch)
        if self.is_scored is not None:
            rows, indices = rows[self.is_scored[indices]], indices[self.is_scored[indices]]
        if not len(rows):
            return
        squares, labels = squares_of(batch, rows), self.positions[batch[1][rows]]
        findings = [self.findings[index] if self.findings else Finding() for index in indices]
        leaves = weigh(self.card, self.scorer(squares.images, squares.traits), squares.traits.cpu().numpy())
        photos, truth = leaves.pooled(squares.counts), labels.cpu().numpy()
        logits = torch.tensor(photos.logits, dtype=torch.float32, device=self.device)
        self.loss_sum += torch.nn.functional.cross_entropy(logits, labels, reduction="sum")
        for empty in np.flatnonzero([finding.is_empty for finding in findings]):
            logits[empty] = self._least_like(truth[empty])
        self.metric.update(logits, labels)
        if self.keep == "rows":
            table = labelled_rows(self.card, leaves, findings, squares.counts, truth)
            for index, row in zip(indices.tolist(), table, strict=True):
                # Images from another kind of loader are named by their position in it.
                self.kept.append((index, row | {"path": self.paths[index] if self.paths else str(index)}))
        elif self.keep == "scores":
            for photo, index in enumerate(indices.tolist()):
                if index % self.stride == 0 and not findings[photo].is_empty:
                    self.kept.append((index, (photos.logits[photo], photos.similarity[photo], truth[photo])))

    def _least_like(self, label: int) -> torch.Tensor:
        """Logits that are wrong at every rank where they can be, for an empty page, which gets no name."""
        taxonomy = self.card.taxonomy
        shared = sum(taxonomy.ancestors(rank) == taxonomy.ancestors(rank)[label] for rank in taxonomy.ranks)
        return torch.tensor(-100.0 * shared, device=self.device)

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
        with evaluation_mode(self.scorer.network):
            for batch in progress(self.loader, "Scoring", unit="batch"):
                self.add(move_data_to_device(batch, self.device))
        return self.finish()
