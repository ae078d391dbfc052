"""Fitting a `PrototypeNetwork`: one pass over the training images, and no gradient step."""

from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
import torch

from leafnet.calibration import calibrate
from leafnet.card import ModelCard
from leafnet.data.datamodule import LeafDataModule, global_seed
from leafnet.data.splits import make_folds
from leafnet.errors import LeafnetError
from leafnet.inference.answers import answer_rows
from leafnet.nn.augment import relight
from leafnet.nn.network import PrototypeNetwork
from leafnet.nn.search import PrototypeSearch
from leafnet.progress import progress
from leafnet.training.metrics import RankAccuracy, RankRule, summarise
from leafnet.training.shards import Shard

MOST_RELIT = 128


@dataclass
class FrozenPrototypes:
    """Keep the backbone frozen, and classify by whitened prototypes of its stages.

    Args:
        views: How many poses of each image are extracted: 4 is the quarter turns, and 8 adds their mirror images.
            Cross-validation may keep fewer.
        extra_backbones: More backbones to join, each as `name`, or `name@size` for a smaller input.
        class_tokens: Describe a transformer by its class token at four depths, instead of by its pooled patches.
        view_budget: Halve the views, down to 2, while training images times views come to more than this.
        relighting: How much a change of light counts as variation within a class, which the whitening then plays down.
            Photos of one sitting lack it. A sample of the training images is relit to measure it.
    """

    views: Literal[1, 2, 4, 8] = 4
    extra_backbones: list[str] = field(default_factory=list)
    class_tokens: bool = False
    view_budget: int | None = None
    relighting: float = 0.0

    def __post_init__(self) -> None:
        if not 0 <= self.relighting <= 1:
            raise LeafnetError(f"relighting is {self.relighting}; it must be from 0 to 1.")

    def views_for(self, images: int) -> int:
        views: int = self.views
        while views > 2 and self.view_budget is not None and images * views > self.view_budget:
            views //= 2
        return views

    def network_spec(self, backbone: str, image_size: int) -> dict[str, Any]:
        backbones = [(backbone, image_size)]
        for name, _, size in (extra.partition("@") for extra in self.extra_backbones):
            if size and not size.isdecimal():
                raise LeafnetError(f"'{name}@{size}' should be a backbone's name and a size, as in resnet18@224.")
            backbones.append((name, min(int(size or image_size), image_size)))
        return {"kind": "prototypes", "backbones": backbones, "views": self.views, "class_tokens": self.class_tokens}


@dataclass
class CrossValidation:
    """`results` as in results.json, and a table row for each image that was scored."""

    results: dict[str, Any]
    rows: list[dict[str, Any]]


@torch.no_grad()
def fit_frozen(
    network: PrototypeNetwork, card: ModelCard, data: LeafDataModule, settings: FrozenPrototypes, rule: RankRule
) -> CrossValidation | None:
    """Fit the network and calibrate its card, in place. Returns None where no class has two separate images."""
    rows = data.rows("train")
    index = data.index.subset(rows.tolist())
    labels = card.taxonomy.positions(data.taxonomy.classes)[index.labels]
    hashes = [data.store.hashes[row] for row in rows]
    # Five folds waste less of the data, but three are enough for three images a class, and for very many.
    fold_count = 5 if np.median(np.unique(labels, return_counts=True)[1]) >= 5 and len(rows) <= 20_000 else 3
    folds, parted = make_folds(labels, index.groups, hashes, fold_count, global_seed())

    views = settings.views_for(len(rows))
    options = [count for count in (1, 2, 4, 8) if count <= views]
    search = PrototypeSearch(len(card.taxonomy), network.widths, options, labels, folds)
    # Chosen and lit by their contents, so that the order of the images and the number of processes do not matter.
    relit = set(np.argsort(hashes, kind="stable")[:MOST_RELIT].tolist() if settings.relighting else [])
    noise_scale = (settings.relighting * len(rows) / max(len(relit), 1)) ** 0.5
    loader = data.prototype_dataloader()
    shard = Shard(loader)
    for images, _ in progress(loader, "Extracting features", len(loader), "batch"):
        mine, places = shard.take(len(images))
        pooled = network.pooled(images, views)[mine]
        search.add(pooled, places)
        if picked := [row for row, place in enumerate(places) if place in relit]:
            lit = relight(images[mine][picked], [int(hashes[places[row]], 16) for row in picked])
            changes = network.pooled(lit, views=1)[:, 0] - pooled[picked, 0]
            search.add_noise(noise_scale * changes, [places[row] for row in picked])
    choice = search.choose()

    network.views = choice.views
    network.block_weights.copy_(choice.weights)
    for whitening, fitted in zip(network.whitenings, choice.whitenings, strict=True):
        whitening.load_state_dict(fitted.state_dict())
    network.set_classes(choice.class_means, choice.class_counts)
    card.network = network.spec()

    caveats = []
    if parted:
        caveats.append(
            f"{parted} of {len(card.taxonomy)} classes have all their training images from one plant or photo, so the "
            "cross-validated score and the confidences are optimistic. Add a second plant of each."
        )
    truth, logits, similarity = labels[choice.places], choice.logits.numpy(), choice.similarity.numpy()
    card.calibration = calibrate(logits, similarity, truth, caveats)
    if not len(truth):
        return None
    metric = RankAccuracy(card.taxonomy, rule, sync_on_compute=False)
    metric.update(choice.logits, torch.from_numpy(truth))
    results = summarise(metric.compute()) | {
        "folds": fold_count,
        "optimistic": bool(parted),
        "grouped": any(index.groups),
        "unscorable": len(rows) - len(search.scorable),
        "chosen": {"views": choice.views, "shrinkage": choice.shrinkage, "block_weights": choice.weights.tolist()},
    }
    answers = zip(answer_rows(card, logits, similarity, truth), choice.places, strict=True)
    return CrossValidation(results, [row | {"path": index.paths[place]} for row, place in answers])
