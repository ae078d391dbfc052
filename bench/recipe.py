"""A frozen recipe that is fitted many times over, to parts of sets whose features are extracted once."""

from dataclasses import replace
from functools import cache, cached_property
from typing import NamedTuple

import numpy as np
import torch
import yaml

from leafnet import FrozenPrototypes, Preprocessing, Taxonomy
from leafnet.card import ModelCard
from leafnet.checkpoint import build_network
from leafnet.cli.allocator import keep_freed_memory
from leafnet.data.cache import open_store
from leafnet.data.loader import LeafDataset
from leafnet.data.readers.collection import read_collection
from leafnet.decision.calibration import Calibration
from leafnet.decision.held_out import HeldOut
from leafnet.fewshot.features import extract_features
from leafnet.fewshot.fit import fit_frozen
from leafnet.inference.engines import Outputs
from leafnet.inference.scores import score_photos
from leafnet.recipes import find_config
from leafnet.tables import read_csv


class Photos:
    """A collection with its pictures. If most give no leaf, all are used whole."""

    def __init__(self, root, preprocessing, rows=None):
        index = read_collection(root, group_by="photo" if root.name == "grapevine60" else None)
        self.index = index if rows is None else index.subset(rows(index.labels))
        self.store = open_store(root, self.index.paths, preprocessing)
        if np.mean([finding.leaves > 0 for finding in self.store.findings]) < 0.5:
            self.store = open_store(root, self.index.paths, replace(preprocessing, find_leaves=False))
        self.labels, self.rows = self.index.labels, np.arange(len(self.index))
        self.names = np.array(self.index.taxonomy.classes)[self.labels]
        self.plants = np.array([group or f"image {row}" for row, group in enumerate(self.index.groups)])

    @cached_property
    def domains(self):
        domains = {row["path"]: row.get("domain", "") for row in read_csv(self.index.root / "labels.csv")}
        return np.array([domains[path] for path in self.index.paths])

    def dataset(self, rows, names=None):
        """Some rows, under only their own classes. `names` stand in for those of all the rows."""
        names = self.names if names is None else names
        classes = np.unique(names[rows])
        index = replace(self.index, taxonomy=Taxonomy.flat(classes.tolist()), labels=classes.searchsorted(names))
        return LeafDataset(index, self.store, rows, torch.device("cpu"))


class Model(NamedTuple):
    card: ModelCard
    held_out: HeldOut


class Recipe:
    """Fits and scores as `leafnet fit` does, but keeps the backbones loaded, and scores in the precision of a fit."""

    def __init__(self, name):
        keep_freed_memory()
        config = yaml.safe_load(find_config(name).read_text(encoding="utf-8"))
        self.settings, data = FrozenPrototypes(**config["model"]["frozen"]), config["data"]["init_args"]
        self.preprocessing = Preprocessing(data["image_size"], data["framing"], data["crop_share"], data["find_leaves"])
        self.network = pretrained(self.settings.network_spec(config["model"]["backbone"], data["image_size"]))

    @cache  # noqa: B019
    def photos(self, root, rows=None):
        return Photos(root, self.preprocessing, rows)

    def fit(self, photos, rows, names=None):
        """The network then is this model's, until the next fit."""
        dataset = photos.dataset(rows[~photos.store.is_empty[rows]], names)
        fitted = fit_frozen(self.network, self.settings, dataset, seed=0)
        calibration = Calibration.fit(fitted.held_out, fitted.caveats)
        card = ModelCard(dataset.taxonomy, photos.store.preprocessing, {}, calibration, setup=fitted.setup)
        return Model(replace(card, training_views=fitted.views), fitted.held_out)

    @torch.no_grad()
    def score(self, model, photos, rows):
        """The evidence of each photo's leaves."""
        dataset = photos.dataset(rows)
        features = torch.from_numpy(extract_features(self.network, dataset, self.network.views))
        scores = self.network.score_squares(
            features, self.network.traits_or_zeros(features, torch.tensor(dataset.traits))
        )
        outputs = Outputs(**{name: values.numpy() for name, values in scores.items()})
        scored = score_photos(model.card, outputs, dataset.traits, [photos.store.findings[row] for row in rows])
        return [photo.evidence for photo in scored]


def pretrained(spec):
    network = build_network(1, **spec)
    for backbone in network.backbones:
        backbone.load_weights()
    return network
