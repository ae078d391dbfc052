"""Fitting a `PrototypeNetwork`: one pass over the training images, and no gradient step."""

from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
import torch

from leafnet.calibration import Calibration, calibrate
from leafnet.data.loader import LeafLoader
from leafnet.data.selection import Shard
from leafnet.data.splits import make_folds
from leafnet.errors import LeafnetError
from leafnet.fewshot.network import PrototypeNetwork
from leafnet.fewshot.search import Choice, PrototypeSearch
from leafnet.nn.augment import relight
from leafnet.nn.backbones import Backbone
from leafnet.nn.devices import exact_float32
from leafnet.progress import progress
from leafnet.taxonomy import Taxonomy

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

    Example:
        model = LeafClassifier("convnext_tiny.fb_in22k", frozen=FrozenPrototypes(views=2))
        Trainer().fit(model, LeafDataModule("photos", image_size=224, framing="pad", crop_share=1, test_share=0))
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
            side = int(size or image_size)
            if side > image_size:
                # The user did not choose the reduced size, so it is rounded down to whole patches and not refused.
                patch = Backbone(name, side).patch_size
                side = image_size // patch * patch or image_size
            backbones.append((name, side))
        return {"kind": "prototypes", "backbones": backbones, "views": self.views, "class_tokens": self.class_tokens}


@dataclass
class FrozenFit:
    """What cross-validation chose and found. `details` are the facts that results.json gives beside the scores."""

    choice: Choice
    calibration: Calibration | None
    details: dict[str, Any]


@torch.no_grad()
def fit_frozen(network: PrototypeNetwork, settings: FrozenPrototypes, loader: LeafLoader, seed: int) -> FrozenFit:
    """Fit the network in place to an evaluation loader of the training images. `seed` draws the folds."""
    dataset = loader.dataset
    labels, classes = dataset.index.labels, len(dataset.taxonomy)
    # Five folds waste less of the data, but three are enough for three images a class, and for very many.
    fold_count = 5 if np.median(np.unique(labels, return_counts=True)[1]) >= 5 and len(dataset) <= 20_000 else 3
    pictures = [dataset.store.pictures[row] for row in dataset.rows]
    folds, single_plant_classes = make_folds(labels, dataset.index.groups, pictures, fold_count, seed)

    views = settings.views_for(len(dataset))
    view_options = [count for count in (1, 2, 4, 8) if count <= views]
    search = PrototypeSearch(classes, network.widths, view_options, labels, folds)
    with exact_float32(dataset.device):
        _extract_features(network, loader, views, settings.relighting, search)
    choice = search.choose()

    network.views = choice.views
    network.block_weights.copy_(choice.weights)
    for whitening, fitted in zip(network.whitenings, choice.whitenings, strict=True):
        whitening.load_state_dict(fitted.state_dict())
    with exact_float32(dataset.device):
        network.set_classes(choice.class_means, choice.class_counts)

    caveats = []
    if single_plant_classes:
        caveats.append(
            f"{single_plant_classes} of {classes} classes have all their training images from one plant or photo, so "
            "the cross-validated score and the confidences are optimistic. Add a second plant of each."
        )
    calibration = calibrate(choice.logits.numpy(), choice.similarity.numpy(), labels[choice.indices], caveats)
    details = {
        "folds": fold_count,
        "optimistic": bool(single_plant_classes),
        "grouped": any(dataset.index.groups),
        "unscorable": len(dataset) - len(search.scorable),
        "chosen": {"views": choice.views, "shrinkage": choice.shrinkage, "block_weights": choice.weights.tolist()},
    }
    return FrozenFit(choice, calibration, details)


def _extract_features(
    network: PrototypeNetwork, loader: LeafLoader, views: int, relighting: float, search: PrototypeSearch
) -> None:
    hashes, shard = loader.dataset.hashes, Shard(loader)
    # Chosen and lit by their contents, so that the order of the images and the number of processes do not matter.
    relit = np.argsort(hashes, kind="stable")[: MOST_RELIT if relighting else 0]
    noise_scale = (relighting * len(hashes) / max(len(relit), 1)) ** 0.5
    for batch in progress(loader, "Extracting features", unit="batch"):
        rows, indices = shard.take(batch)
        pooled = network.pooled(batch.images, views)
        search.add(pooled[rows], indices.tolist())
        is_relit = np.isin(indices, relit)
        if is_relit.any():
            rows, indices = rows[is_relit], indices[is_relit]
            lit = relight(batch.images[rows], [int(hashes[index], 16) for index in indices])
            changes = network.pooled(lit, views=1)[:, 0] - pooled[rows, 0]
            search.add_noise(noise_scale * changes, indices.tolist())


@torch.no_grad()
def add_images(network: PrototypeNetwork, taxonomy: Taxonomy, loader: LeafLoader) -> None:
    """Take more images into the class means, in place. `taxonomy` holds the network's classes, then any new ones."""
    dataset, new_classes = loader.dataset, len(taxonomy) - len(network.class_counts)
    labels = taxonomy.positions(dataset.taxonomy.classes[label] for label in dataset.index.labels)
    counts = torch.nn.functional.pad(network.class_counts, (0, new_classes))
    sums = torch.nn.functional.pad(network.class_means, (0, 0, 0, new_classes)) * counts[:, None]
    with exact_float32(dataset.device):
        for batch in progress(loader, "Enrolling", unit="batch"):
            classes = torch.from_numpy(labels[batch.indices]).to(dataset.device)
            sums.index_add_(0, classes, network.pooled(batch.images).mean(dim=1))
            counts.index_add_(0, classes, counts.new_ones(len(classes)))
        network.set_classes(sums / counts.clamp(min=1)[:, None], counts)
