"""One pass over labelled images, in one process or many, with each image counted once."""

import math
from collections import Counter
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch
from lightning.pytorch.utilities import move_data_to_device

from leafnet import distributed
from leafnet.card import ModelCard
from leafnet.checkpoint import Network, weights_checksum
from leafnet.data.loader import LeafDataset, Squares
from leafnet.data.selection import Shard, select_scored, squares_of
from leafnet.data.source import DataSource
from leafnet.decision.calibration import log_softmax
from leafnet.decision.evidence import Evidence
from leafnet.decision.held_out import HeldOut
from leafnet.errors import LeafnetError
from leafnet.fewshot.cache import FeatureCache
from leafnet.inference.answers import labelled_row
from leafnet.inference.scores import ScoredPhoto, score_photos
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
        rows: The predictions table, if it was kept.
        held_out: The leaves' scores, if they were kept.
    """

    results: Scores
    by_rank: dict[str, dict[str, Any]]
    loss: float
    weights: int
    rows: list[dict[str, Any]]
    held_out: HeldOut | None

    def loggable(self, stage: str) -> dict[str, float]:
        return {f"{stage}/loss": self.loss, **loggable(stage, self.by_rank)} if self.results["count"] else {}


class Evaluator:
    """Call `add` for each batch of `loader` and then `finish`, or call `run`, in every process.

    Scores are in float32 whatever the training precision, so that they are the answers that `predict` gives. The
    data's classes are matched to the model's by name. Images of other classes are answered, but not scored.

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
        self.dataset: LeafDataset | None = None
        self.is_scored: np.ndarray | None = None
        self.names, cache = data.taxonomy.classes, None
        if isinstance(dataset := getattr(loader, "dataset", None), LeafDataset):
            is_own_data = bool(data.fingerprint) and data.fingerprint == card.data_fingerprint
            self.is_scored = select_scored(card, dataset, data.training_hashes if is_own_data else ())
            if not self.is_scored.any():
                raise LeafnetError(
                    f"{dataset.index.root} has no images to score: the model was trained on all {len(dataset)}. "
                    "Give other data with --data.root."
                )
            self.dataset, cache = dataset, FeatureCache(dataset.store.feature_bytes)
        else:  # Another kind of loader gives only metrics, in which images that were left out would not show.
            card.taxonomy.positions(self.names)
        self.positions = [card.taxonomy.find(name) for name in self.names]
        self.scorer = Scorer(network, cache)
        self.metric = RankAccuracy(card.taxonomy, rule).to(self.device)
        self.loss_sum = 0.0
        self.stride = math.ceil((self.shard.total or 1) * len(card.taxonomy) / MAX_CALIBRATION_SCORES)
        self.kept: list[tuple[int, Any]] = []
        self.new_classes: list[tuple[str, str]] = []  # The name and the verdict of each image of another class.

    @torch.no_grad()
    def add(self, batch: Any) -> None:
        rows, indices = self.shard.take(batch)
        if self.is_scored is not None:
            rows, indices = rows[self.is_scored[indices]], indices[self.is_scored[indices]]
        if not len(rows):
            return
        photos = score_batch(self.card, self.scorer, squares_of(batch, rows), self._findings(indices))
        logits, labels = [], []
        for index, photo, given in zip(indices.tolist(), photos, batch[1][rows].tolist(), strict=True):
            # Images from another kind of loader are named by their position in it.
            path, label = self.dataset.index.paths[index] if self.dataset else str(index), self.positions[given]
            if self.keep == "rows" or label is None:
                truth = self.names[given] if label is None else self.card.taxonomy.classes[label]
                row = labelled_row(self.card, photo, path, truth)
            if self.keep == "rows":
                self.kept.append((index, row))
            if label is None:
                self.new_classes.append((row["truth"], row["verdict"]))
                continue
            if self.keep == "scores" and index % self.stride == 0 and not photo.finding.is_empty:
                self.kept.append((index, (photo.evidence, label, path)))
            mean = photo.evidence.pooled().logits[0]
            self.loss_sum -= float(log_softmax(mean)[label])
            logits.append(self._least_like(label) if photo.finding.is_empty else mean)
            labels.append(label)
        scores = torch.tensor(np.array(logits, np.float32), device=self.device).reshape(-1, len(self.card.taxonomy))
        self.metric.update(scores, torch.tensor(labels, dtype=torch.long, device=self.device))

    def _findings(self, indices: np.ndarray) -> list[Finding]:
        if self.dataset is None:
            return [Finding()] * len(indices)
        return [self.dataset.store.findings[row] for row in self.dataset.rows[indices]]

    def _least_like(self, label: int) -> np.ndarray:
        """Logits that are wrong at every rank where they can be, for an empty page, which gets no name."""
        taxonomy = self.card.taxonomy
        shared = sum(taxonomy.ancestors(rank) == taxonomy.ancestors(rank)[label] for rank in taxonomy.ranks)
        return -100.0 * np.asarray(shared)

    def finish(self) -> Evaluation:
        by_rank = self.metric.compute()
        results = summarise(by_rank)
        results["rank_rule"] = self.metric.rule
        results["left_out"] = 0 if self.is_scored is None else int((~self.is_scored).sum())
        if new := distributed.gather_items(self.new_classes):
            names, verdicts = zip(*new, strict=True)
            results["new_classes"] = {
                "count": len(new),
                "names": sorted(set(names)),
                "verdicts": dict(Counter(verdicts)),
            }
        if results["count"] < (expected := (self.shard.total or 0) - results["left_out"] - len(new)):
            results["part_of"] = expected
        loss = sum(distributed.gather_items([self.loss_sum])) / max(results["count"], 1)
        kept = dict(sorted(distributed.gather_items(self.kept), key=lambda pair: pair[0]))
        if self.keep == "rows":
            return Evaluation(results, by_rank, loss, self.weights, list(kept.values()), None)
        return Evaluation(results, by_rank, loss, self.weights, [], self._held_out(kept) if kept else None)

    def _held_out(self, kept: dict[int, tuple[Evidence, int, str]]) -> HeldOut:
        evidence, labels, paths = zip(*kept.values(), strict=True)
        hashes = [self.dataset.hashes[index] if self.dataset else "" for index in kept]
        groups = [self.dataset.index.groups[index] if self.dataset else "" for index in kept]
        sizes = [len(each.leaves) for each in evidence]
        return HeldOut(Evidence.joined(evidence), *(np.repeat(each, sizes) for each in (labels, paths, hashes, groups)))

    def run(self) -> Evaluation:
        """The whole pass, outside Lightning's loops."""
        with evaluation_mode(self.scorer.network):
            for batch in progress(self.loader, "Scoring", unit="batch"):
                self.add(move_data_to_device(batch, self.device))
        return self.finish()


def score_batch(card: ModelCard, scorer: Scorer, squares: Squares, findings: list[Finding]) -> list[ScoredPhoto]:
    return score_photos(card, scorer(squares.images, squares.traits), squares.traits.cpu().numpy(), findings)
