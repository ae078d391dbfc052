"""A frozen recipe that is fitted many times over, to parts of sets whose features are extracted once."""

import shutil
import subprocess
import sys
from dataclasses import replace
from functools import cache, cached_property
from typing import NamedTuple

import numpy as np
import torch
import yaml
from common import fit, leafnet

from leafnet import FrozenPrototypes, Preprocessing, Taxonomy
from leafnet.card import ModelCard
from leafnet.checkpoint import build_network
from leafnet.cli.allocator import keep_freed_memory
from leafnet.data.cache import open_store
from leafnet.data.loader import LeafDataset
from leafnet.data.readers.collection import read_collection
from leafnet.decision.calibration import Calibration
from leafnet.decision.evidence import Evidence
from leafnet.decision.held_out import HeldOut
from leafnet.fewshot.features import extract_features
from leafnet.fewshot.fit import fit_frozen
from leafnet.inference.answers import answer
from leafnet.inference.engines import Outputs
from leafnet.inference.scores import score_photos
from leafnet.recipes import find_config
from leafnet.tables import read_csv, write_csv


class Photos:
    """A collection with its pictures. If most give no leaf, all are used whole."""

    def __init__(self, root, preprocessing, rows=None):
        index = read_collection(root, group_by="photo" if root.name == "grapevine60" else None)
        self.index = index if rows is None else index.subset(rows(index.labels))
        self.root, self.preprocessing = root, preprocessing
        self.labels, self.rows = self.index.labels, np.arange(len(self.index))
        self.names = np.array(self.index.taxonomy.classes)[self.labels]
        self.plants = np.array([group or f"image {row}" for row, group in enumerate(self.index.groups)])

    @cached_property
    def store(self):
        store = open_store(self.root, self.index.paths, self.preprocessing)
        if np.mean([finding.leaves > 0 for finding in store.findings]) < 0.5:
            return open_store(self.root, self.index.paths, replace(self.preprocessing, find_leaves=False))
        return store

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

    def answers(self, model, photos, rows, pooled=False):
        """For each photo, or each plant if they are `pooled`: its `Answer`, and whether that is right."""
        evidence, groups = self.score(model, photos, rows), photos.plants[rows] if pooled else rows
        members = [np.flatnonzero(groups == group) for group in np.unique(groups)]
        found = [answer(model.card, Evidence.joined([evidence[row] for row in own])) for own in members]
        return [(each, each.label == photos.names[rows[own[0]]]) for each, own in zip(found, members, strict=True)]


class Row(NamedTuple):
    label: str
    verdict: str


class Installed:
    """`Recipe`'s `fit` and `answers` through `leafnet fit` and `leafnet test`, a new process each. A model is a run."""

    def __init__(self, name, work):
        self.name, self.work = name, work.resolve()

    @cache  # noqa: B019
    def photos(self, root):
        return Photos(root, None)

    def fit(self, photos, rows):
        """All the other photos are the test split. The run replaces this set's last."""
        table, groups = self.work / "tables" / photos.root.name / "labels.csv", photos.index.groups
        listed = [
            {"path": photos.root / path, "label": name, "split": "test", "group": f"image {row}"}
            for row, (path, name) in enumerate(zip(photos.index.paths, photos.names, strict=True))
        ]
        for row in rows:
            listed[row] |= {"split": "train", "group": groups[row] or f"image {row}"}
        table.parent.mkdir(parents=True, exist_ok=True)
        write_csv(table, listed)
        shutil.rmtree(run := table.parent / "run", ignore_errors=True)
        fit(run, "--config", self.name, "--data.root", table)
        return photos, run

    def answers(self, model, photos, rows):
        learnt, output = model
        if photos is not learnt:
            run, output = output, output.with_name("scored")
            shutil.rmtree(output, ignore_errors=True)
            command = leafnet("test", run, "--data.root", photos.root, "--output", output)
            subprocess.run(command, check=True, stdout=sys.stderr)
        found = {photos.root / row["path"]: row for row in read_csv(output / "predictions.csv")}
        shown = [found[photos.root / photos.index.paths[row]] for row in rows]
        return [(Row(row["label"], row["verdict"]), row["label"] == row["truth"]) for row in shown]


def pretrained(spec):
    network = build_network(1, **spec)
    for backbone in network.backbones:
        backbone.load_weights()
    return network
