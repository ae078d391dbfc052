"""Fitting a `PrototypeNetwork`: one pass over the training images, and no gradient step."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
import torch
from torch.nn.functional import pad

from leafnet.calibration import Calibration, calibrate
from leafnet.data.loader import LeafDataset, Squares, evaluation_loader
from leafnet.data.selection import Shard, squares_of
from leafnet.data.splits import make_folds, units
from leafnet.data.store import ImageStore
from leafnet.errors import LeafnetError
from leafnet.fewshot.cache import FeatureCache
from leafnet.fewshot.extraction import Extractor, round_to_bf16
from leafnet.fewshot.network import PrototypeNetwork
from leafnet.fewshot.search import STRONG_PRIOR, WEAK_PRIOR, Choice, PrototypeSearch
from leafnet.leaves.traits import OUTLINE_PARTS, mostly_leaves
from leafnet.nn.augment import relight
from leafnet.nn.backbones import Backbone
from leafnet.nn.devices import exact_float32
from leafnet.progress import progress
from leafnet.setups import SetUp
from leafnet.taxonomy import Taxonomy

MOST_RELIT = 128
BATCH_SIZE = 64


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
            Photos of one sitting lack it. A sample of the training images is relit to measure it.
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


@dataclass
class FrozenFit:
    """What cross-validation chose and found.

    Attributes:
        photos: For each of the choice's cross-validated leaves, its photo's index in the data set.
        views: How many views of each leaf went into the class means.
        details: The facts that results.json gives beside the scores.
    """

    choice: Choice
    photos: np.ndarray
    views: int
    calibration: Calibration | None
    setup: SetUp | None
    details: dict[str, Any]


@torch.no_grad()
def fit_frozen(network: PrototypeNetwork, settings: FrozenPrototypes, dataset: LeafDataset, seed: int) -> FrozenFit:
    """Fit the network in place to the training images. Each leaf of a sheet is an example. `seed` draws the folds."""
    classes = len(dataset.taxonomy)
    photos, traits = leaves_of(dataset)
    labels = dataset.index.labels[photos]
    folds, single_plant_classes = _deal_leaves(dataset, photos, seed)

    if settings.bf16:
        round_to_bf16(network.backbones)
    network.centre_outlines(traits)
    views = settings.views_for(len(labels))
    view_options = [count for count in (1, 2, 4, 8) if count <= views]
    if settings.answer_views:
        view_options = [min(settings.answer_views, views)]
    has_leaves = network.leaf_pooling and mostly_leaves(traits)
    # Where most photos are used whole, the outline's blocks, which come last, get no weight.
    unused = len(OUTLINE_PARTS) if network.leaf_pooling and not has_leaves else 0
    widths = network.widths[: len(network.widths) - unused]
    search = PrototypeSearch(classes, widths, view_options, labels, folds)
    _extract_features(network, dataset, views, settings.relighting, search)
    choice = search.choose(STRONG_PRIOR if has_leaves else WEAK_PRIOR)

    network.views = choice.views
    network.block_weights.copy_(pad(choice.weights, (0, unused)))
    for whitening, fitted in zip(network.whitenings, choice.whitenings, strict=False):
        whitening.load_state_dict(fitted.state_dict())
    with exact_float32(dataset.device):
        network.set_classes(pad(choice.class_means, (0, network.width - sum(widths))), choice.class_counts)

    caveats = []
    if single_plant_classes:
        caveats.append(
            f"{single_plant_classes} of {classes} classes have all their training images from one plant or photo, so "
            "the cross-validated score and the confidences are optimistic. Add a second plant of each."
        )
    calibration = calibrate(choice.logits.numpy(), choice.similarity.numpy(), labels[choice.indices], caveats)
    if calibration and not single_plant_classes:
        # A fold's prototypes lack part of the plants, so the final model deserves more confidence than the folds'.
        calibration.temperature *= _training_share(labels, folds) ** 0.5
    details = {
        "folds": len(np.unique(folds)),
        "optimistic": bool(single_plant_classes),
        "grouped": any(dataset.index.groups),
        "unscorable": len(dataset) - len(np.unique(photos[search.scorable])),
        "chosen": {"views": choice.views, "shrinkage": choice.shrinkage, "block_weights": choice.weights.tolist()},
    }
    return FrozenFit(choice, photos[choice.indices], views, calibration, SetUp.of(traits, labels), details)


def _deal_leaves(dataset: LeafDataset, photos: np.ndarray, seed: int) -> tuple[np.ndarray, int]:
    """`make_folds` for leaves. A photo's leaves stay together, unless their class has no other plant or photo."""
    labels, pictures = dataset.index.labels[photos], [dataset.store.pictures[row] for row in dataset.rows]
    # Five folds waste less of the data, but three are enough for three images a class, and for very many.
    count = 5 if np.median(np.unique(labels, return_counts=True)[1]) >= 5 and len(labels) <= 20_000 else 3
    plants = [str(unit) for unit in units(dataset.index.groups, pictures)[photos]]
    places = np.arange(len(photos)) - np.searchsorted(photos, photos)
    leaves = [f"{pictures[photo]} {place}" for photo, place in zip(photos, places, strict=True)]
    return make_folds(labels, plants, leaves, count, seed)


def _training_share(labels: np.ndarray, folds: np.ndarray) -> float:
    """The mean share of an image's class that lies outside its fold, where any does."""
    in_fold = np.zeros((labels.max() + 1, folds.max() + 1))
    np.add.at(in_fold, (labels, folds), 1)
    shares = 1 - in_fold[labels, folds] / in_fold.sum(axis=1)[labels]
    return float(shares[shares > 0].mean())


def _photos_of(dataset: LeafDataset) -> np.ndarray:
    return np.repeat(np.arange(len(dataset)), dataset.store.counts[dataset.rows])


def leaves_of(dataset: LeafDataset) -> tuple[np.ndarray, np.ndarray]:
    """For each of a data set's squares, its photo's index and its traits."""
    return _photos_of(dataset), dataset.store.traits[dataset.store.squares_of(dataset.rows)]


def own_squares(dataset: LeafDataset, task: str) -> Iterator[tuple[Squares, np.ndarray]]:
    """This process's share of the squares, a batch at a time, with their positions among all the data set's."""
    loader = evaluation_loader(dataset, BATCH_SIZE)
    shard, counts = Shard(loader), dataset.store.counts[dataset.rows]
    starts = np.cumsum(counts) - counts
    for batch in progress(loader, task, unit="batch"):
        rows, indices = shard.take(batch)
        if len(rows):
            positions = np.concatenate([starts[index] + np.arange(counts[index]) for index in indices])
            yield squares_of(batch, rows), positions


def fitting_extractor(network: PrototypeNetwork, store: ImageStore) -> Extractor:
    return Extractor(network, FeatureCache(store.feature_bytes), for_fitting=True)


def _extract_features(
    network: PrototypeNetwork, dataset: LeafDataset, views: int, relighting: float, search: PrototypeSearch
) -> None:
    extract = fitting_extractor(network, dataset.store)
    hashes = [dataset.hashes[photo] for photo in _photos_of(dataset)]
    # Chosen and lit by their contents, so that the order of the images and the number of processes do not matter.
    relit = np.argsort(hashes, kind="stable")[: MOST_RELIT if relighting else 0]
    noise_scale = (relighting * len(hashes) / max(len(relit), 1)) ** 0.5
    for squares, positions in own_squares(dataset, "Extracting features"):
        pooled = extract(squares.images, squares.traits, views)
        search.add(pooled, positions.tolist())
        if len(rows := np.flatnonzero(np.isin(positions, relit))):
            lit = relight(squares.images[rows], [int(hashes[position], 16) for position in positions[rows]])
            changes = extract(lit, squares.traits[rows], views=1)[:, 0] - pooled[rows, 0]
            search.add_noise(noise_scale * changes, positions[rows].tolist())


@torch.no_grad()
def add_images(network: PrototypeNetwork, taxonomy: Taxonomy, dataset: LeafDataset, views: int) -> None:
    """Take more images into the class means, in place. `taxonomy` holds the network's classes, then any new ones."""
    new_classes, extract = len(taxonomy) - len(network.class_counts), fitting_extractor(network, dataset.store)
    labels = taxonomy.positions(dataset.taxonomy.classes[label] for label in dataset.index.labels)[_photos_of(dataset)]
    counts = pad(network.class_counts, (0, new_classes))
    sums = pad(network.class_means, (0, 0, 0, new_classes)) * counts[:, None]
    for squares, positions in own_squares(dataset, "Enrolling"):
        classes = torch.from_numpy(labels[positions]).to(dataset.device)
        sums.index_add_(0, classes, extract(squares.images, squares.traits, views).mean(dim=1))
        counts.index_add_(0, classes, counts.new_ones(len(classes)))
    with exact_float32(dataset.device):
        network.set_classes(sums / counts.clamp(min=1)[:, None], counts)
