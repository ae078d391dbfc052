"""One pass over labelled images, in one process or many, with each image counted once."""

import math
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from leafnet import distributed
from leafnet.calibration import Calibration, calibrate
from leafnet.card import ModelCard
from leafnet.data.loader import BatchLoader
from leafnet.inference.answers import answer_rows
from leafnet.nn.network import Network
from leafnet.taxonomy import Taxonomy
from leafnet.training.metrics import RankAccuracy, RankRule, summarise
from leafnet.training.shards import Shard

MAX_CALIBRATION_SCORES = 20_000_000

Keep = Literal["rows", "scores", "nothing"]


class Evaluation:
    """Call `add` for each batch of `loader`, then `finish` in every process.

    Args:
        data_taxonomy: What the loader's labels number. They are matched to the model's classes by name.
        keep: What to hold on to besides the counts: table `rows`, `scores` to calibrate on, or `nothing`.
    """

    def __init__(
        self,
        network: Network,
        card: ModelCard,
        data_taxonomy: Taxonomy,
        loader: Any,
        rule: RankRule,
        keep: Keep,
    ) -> None:
        self.network, self.card, self.keep, self.shard = network, card, keep, Shard(loader)
        device = network.bank.prototypes.device
        is_ours = isinstance(loader, BatchLoader)
        self.paths = [loader.store.paths[row] for row in loader.dataset] if is_ours else None
        # Only the classes that are scored need to be known to the model.
        present = np.unique(loader.labels[loader.dataset]) if is_ours else np.arange(len(data_taxonomy))
        positions = np.zeros(len(data_taxonomy), dtype=np.int64)
        positions[present] = card.taxonomy.positions(data_taxonomy.classes[label] for label in present)
        self.positions = torch.from_numpy(positions).to(device)
        self.metric = RankAccuracy(card.taxonomy, rule).to(device)
        self.loss_sum = torch.zeros((), device=device)
        self.stride = math.ceil((self.shard.total or 1) * len(card.taxonomy) / MAX_CALIBRATION_SCORES)
        self.kept: list[tuple[int, Any]] = []

    @torch.no_grad()
    def add(self, images: Tensor, labels: Tensor) -> None:
        mine, places = self.shard.take(len(labels))
        # Float32, whatever the training precision, so that these are the answers that `predict` gives.
        with torch.autocast(images.device.type, enabled=False):
            logits, features = (output[mine] for output in self.network(images))
        labels = self.positions[labels[mine]]
        self.metric.update(logits, labels)
        self.loss_sum += torch.nn.functional.cross_entropy(logits.float(), labels, reduction="sum")
        if self.keep == "nothing":
            return
        scores = logits.float().cpu().numpy(), self.network.bank(features).float().cpu().numpy(), labels.cpu().numpy()
        if self.keep == "rows":
            self.kept += zip(places, answer_rows(self.card, *scores), strict=True)
        else:
            found = zip(places, zip(*scores, strict=True), strict=True)
            self.kept += [(place, item) for place, item in found if place % self.stride == 0]

    def finish(self) -> None:
        self.by_rank = self.metric.compute()
        self.results: dict[str, Any] = summarise(self.by_rank) | {"rank_rule": self.metric.rule}
        self.loss = float(distributed.sum_across_processes(self.loss_sum)) / max(self.results["count"], 1)
        self.kept = sorted(distributed.gather_items(self.kept), key=lambda item: item[0])

    def rows(self) -> list[dict[str, Any]]:
        """The predictions table. Images from a foreign loader are named by their place in it."""
        return [row | {"path": self.paths[place] if self.paths else str(place)} for place, row in self.kept]

    def calibration(self, caveats: list[str]) -> Calibration | None:
        if not self.kept:
            return None
        logits, similarity, labels = (np.array(column) for column in zip(*(item for _, item in self.kept), strict=True))
        return calibrate(logits, similarity, labels, caveats) if np.isfinite(logits).all() else None
