"""Fitting a `PrototypeNetwork` to photos: their features, their folds, and then the estimator."""

from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
import torch

from leafnet.data.loader import LeafDataset
from leafnet.data.splits import make_folds, split_units, units, units_per_class
from leafnet.decision.held_out import HeldOut
from leafnet.errors import LeafnetError
from leafnet.fewshot.estimator import PrototypeClassifier
from leafnet.fewshot.extraction import round_to_bf16
from leafnet.fewshot.features import extract_features, relighting_noise
from leafnet.fewshot.network import PrototypeNetwork
from leafnet.leaves.traits import mostly_leaves
from leafnet.nn.backbones import Backbone
from leafnet.nn.devices import exact_float32
from leafnet.setups import SetUp
from leafnet.taxonomy import Taxonomy

# On cut-out leaves every block is of use, and weights that fitted a few plants closely were worse on the next.
LEAF_WEIGHT_PRIOR = 150.0


@dataclass
class FrozenPrototypes:
    """Keep the backbone frozen, and classify by whitened prototypes of its stages.

    Args:
        views: How many poses of each image are extracted: 4 is the quarter turns, and 8 adds their mirror images.
            Cross-validation chooses how many of them an answer averages, and the others are further examples.
        extra_backbones: More backbones to join, each as `name`, or `name@size` for a smaller input.
        class_tokens: Describe a transformer by its class token at four depths, instead of by its pooled patches.
        view_budget: Halve the views, down to 1, while training images times views come to more than this.
        relighting: How much a change of light counts as variation within a class, which the whitening then plays down.
            Photos of one sitting lack it. A sample of the training images is relit to measure it. A leaf that was found
            is instead shown in grey or, on the plant, without its surroundings.
        answer_views: How many views an answer averages, in place of cross-validation's choice. 1 is the quickest.
        leaf_pooling: Pool over the leaf's blade and margin, and describe its outline too. It needs `find_leaves` in
            the data to tell where the leaf is.
        bf16: Round the backbones' linear layers to bf16. Fitting is then quicker on hardware that has bf16, and an
            export is half the size.

    Example:
        model = LeafClassifier("convnext_tiny.fb_in22k", frozen=FrozenPrototypes(views=2))
        Trainer().fit(model, LeafDataModule("photos", image_size=224, framing="pad", crop_share=1, test_share=0))
    """

    views: Literal[1, 2, 4, 8] = 4
    extra_backbones: list[str] = field(default_factory=list)
    class_tokens: bool = False
    view_budget: int | None = None
    relighting: float = 0.0
    answer_views: Literal[1, 2, 4, 8] | None = None
    leaf_pooling: bool = False
    bf16: bool = False

    def __post_init__(self) -> None:
        if not 0 <= self.relighting <= 1:
            raise LeafnetError(f"relighting is {self.relighting}; it must be from 0 to 1.")

    def views_for(self, images: int) -> int:
        views: int = self.views
        while views > 1 and self.view_budget is not None and images * views > self.view_budget:
            views //= 2
        return views

    def network_spec(self, backbone: Any, image_size: int) -> dict[str, Any]:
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
        options = {"views": self.views, "class_tokens": self.class_tokens, "leaf_pooling": self.leaf_pooling}
        return {"kind": "prototypes", "backbones": backbones, **options}

    def estimator(self, network: PrototypeNetwork, has_leaves: bool) -> PrototypeClassifier:
        """The estimator for this network's blocks. Photos that are used whole leave out the outline's."""
        if has_leaves and self.leaf_pooling:
            return PrototypeClassifier(network.widths, self.answer_views, LEAF_WEIGHT_PRIOR, network.distance_blocks)
        return PrototypeClassifier(network.pooled_widths, self.answer_views, distance_blocks=network.distance_blocks)


@dataclass
class FrozenFit:
    """What a fit found, beside the network that it filled in.

    Attributes:
        held_out: The cross-validated leaves, if there are any.
        photos: For each of them, its photo's index in the data set.
        views: How many views of each leaf went into the class means.
        caveats: Why the cross-validation may be optimistic.
        details: The facts that results.json gives beside the scores.
    """

    held_out: HeldOut | None
    photos: np.ndarray
    views: int
    setup: SetUp | None
    caveats: list[str]
    details: dict[str, Any]


@torch.no_grad()
def fit_frozen(network: PrototypeNetwork, settings: FrozenPrototypes, dataset: LeafDataset, seed: int) -> FrozenFit:
    """Fit the network in place to the training images. Each leaf of a sheet is an example. `seed` draws the folds.

    Under `torch.distributed` the processes share the extraction, and each then fits the same model.
    """
    photos, traits = dataset.photos, dataset.traits
    labels, classes = dataset.index.labels[photos], len(dataset.taxonomy)
    if settings.bf16:
        round_to_bf16(network.backbones)
    network.centre_outlines(traits)
    views = settings.views_for(len(labels))
    features = extract_features(network, dataset, views)
    noise = relighting_noise(network, dataset, features, settings.relighting) if settings.relighting else None
    folds = deal_leaves(dataset, seed)
    has_leaves = mostly_leaves(traits)
    estimator = settings.estimator(network, has_leaves)
    network.block_weights.fill_(1)  # `trust` must not go by an earlier fit.
    width, trust = sum(estimator.widths or []), _trust(network, traits) if has_leaves else None
    noise = noise and (noise[0], noise[1][:, :width])
    estimator.fit(features[..., :width], labels, folds, range(classes), noise, trust)
    network.views = estimator.views_
    with exact_float32(dataset.device):
        network.load_head(estimator.head_)

    weights = estimator.head_.block_weights.tolist()
    details = {
        "folds": len(np.unique(folds)),
        "grouped": any(dataset.index.groups),
        "unscorable": len(np.unique(photos[units_per_class(labels, folds)[labels] == 1])),
        "chosen": {"views": estimator.views_, "shrinkage": estimator.shrinkage_, "block_weights": weights},
    }
    held_out, scored = _held_out(estimator, dataset, labels), photos[estimator.held_out_rows_]
    return FrozenFit(held_out, scored, views, SetUp.of(traits, labels), _caveats(dataset, folds), details)


@torch.no_grad()
def add_images(network: PrototypeNetwork, taxonomy: Taxonomy, dataset: LeafDataset, views: int) -> HeldOut | None:
    """Take more images into the class means, in place, and return their held-out scores.

    `taxonomy` holds the network's classes, then any new ones.
    """
    labels = taxonomy.positions(dataset.taxonomy.classes[label] for label in dataset.index.labels)[dataset.photos]
    estimator = PrototypeClassifier.from_head(network, range(len(network.class_counts)), network.views)
    features = extract_features(network, dataset, views)
    with exact_float32(dataset.device):
        estimator.partial_fit(features, labels, deal_leaves(dataset, seed=0), _trust(network, dataset.traits))
    return _held_out(estimator, dataset, labels)


def _trust(network: PrototypeNetwork, traits: np.ndarray) -> np.ndarray:
    given = torch.tensor(traits, device=network.block_weights.device)
    return network.trust(network.traits_or_zeros(given, given)).cpu().numpy()


def deal_leaves(dataset: LeafDataset, seed: int) -> np.ndarray:
    """Each leaf's fold. A class is dealt by its sittings, plants, photos or leaves: the first of which it has two."""
    index, pictures, photos = dataset.index, dataset.pictures, dataset.photos
    levels = [each[photos] for each in (split_units(index, pictures), units(index.groups, pictures), units(pictures))]
    places = np.arange(len(photos)) - np.searchsorted(photos, photos)
    return make_folds(dataset.index.labels[photos], [*levels, levels[-1] * (places.max() + 1) + places], seed)


def _caveats(dataset: LeafDataset, folds: np.ndarray) -> list[str]:
    """A sentence on the classes whose only plant lies in several folds, and one on those whose only sitting does."""
    index, photos = dataset.index, dataset.photos
    labels, caveats = index.labels[photos], []
    kinds = [(index.groups, "plant or photo", "plant")]
    if any(index.sittings):
        kinds.append((index.sittings, "sitting", "sitting"))
    for names, kind, remedy in kinds:
        has_one = units_per_class(labels, units(names, dataset.pictures)[photos]) == 1
        if parted := int(np.sum(has_one & (units_per_class(labels, folds) > 1))):
            caveats.append(
                f"{parted} of {len(dataset.taxonomy)} classes have all their training images from one {kind}, so the "
                f"cross-validated score and the confidences are optimistic. Add a second {remedy} of each."
            )
    return caveats


def _held_out(estimator: PrototypeClassifier, dataset: LeafDataset, labels: np.ndarray) -> HeldOut | None:
    if estimator.held_out_ is None:
        return None
    rows, columns = estimator.held_out_rows_, (dataset.index.paths, dataset.hashes, dataset.index.groups)
    return HeldOut(estimator.held_out_, labels[rows], *(np.array(each)[dataset.photos[rows]] for each in columns))
