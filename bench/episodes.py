"""A frozen recipe on new plants and a new camera, beside a linear probe. About 15 minutes, and 3 with a warm cache.

An episode is one choice of training images. A set's first episode is its own split, and the others draw as many plants
again. On leafsnap15 each episode takes three leaves a species from one domain, and is tested on all of the other.
"""

import itertools
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
import yaml
from common import parser_for, show
from PIL import Image, ImageDraw
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from leafnet import FrozenPrototypes, LeafDataModule, Taxonomy
from leafnet.card import ModelCard
from leafnet.checkpoint import build_network
from leafnet.cli.allocator import keep_freed_memory
from leafnet.data.loader import LeafDataset
from leafnet.fewshot.cache import FeatureCache
from leafnet.fewshot.extraction import Extractor
from leafnet.fewshot.fit import fit_frozen, own_squares
from leafnet.inference.answers import answer
from leafnet.inference.evidence import Evidence, weigh
from leafnet.inference.torch_engine import Scorer
from leafnet.leaves.finder import find_leaves
from leafnet.recipes import find_config
from leafnet.tables import read_csv

SETS = ("passiflora-a", "coca16", "grapevine60", "grapevine60-sheets", "leaves100", "flowers102", "trees103")
PARTS = ("plants", "strangers", "camera", "capture", "pasted")
PROBE = "vit_small_patch14_dinov2.lvd142m"


class Scored(NamedTuple):
    card: ModelCard
    evidence: Evidence
    truth: np.ndarray
    groups: np.ndarray

    def pooled(self):
        """A row for each plant."""
        order = np.argsort(self.groups, kind="stable")
        groups, firsts, sizes = np.unique(self.groups[order], return_index=True, return_counts=True)
        return Scored(self.card, self.evidence.take(order).pooled(sizes), self.truth[order][firsts], groups)

    def answers(self):
        """For each row: whether it is right, whether its short list holds the truth, its verdict and its label."""
        found = answer(self.card, self.evidence)
        labels, verdicts = (np.array([getattr(each, name) for each in found]) for name in ("label", "verdict"))
        is_listed = np.array([name in each.shortlist for name, each in zip(self.truth, found, strict=True)])
        return labels == self.truth, is_listed, verdicts, labels


class Recipe:
    """Fits and scores as `leafnet fit` does, but keeps the backbones loaded between episodes."""

    def __init__(self, name):
        config = yaml.safe_load(find_config(name).read_text(encoding="utf-8"))
        self.settings, self.data_options = FrozenPrototypes(**config["model"]["frozen"]), config["data"]["init_args"]
        spec = self.settings.network_spec(config["model"]["backbone"], self.data_options["image_size"])
        self.network = pretrained(spec)

    @cache  # noqa: B019
    def data(self, root):
        return LeafDataModule(root, group_by="photo" if root.name == "grapevine60" else None, **self.data_options)

    def fit(self, data, rows):
        rows = rows[~data.store.is_empty[rows]]
        present, labels = np.unique(data.index.labels[rows], return_inverse=True)
        index = replace(data.index, taxonomy=Taxonomy.flat([data.taxonomy.classes[label] for label in present]))
        index.labels = np.zeros_like(index.labels)
        index.labels[rows] = index.taxonomy.positions(data.taxonomy.classes[label] for label in present)[labels]
        fitted = fit_frozen(self.network, self.settings, LeafDataset(index, data.store, rows, torch.device("cpu")), 0)
        return ModelCard(index.taxonomy, data.preprocessing, {}, fitted.calibration, setup=fitted.setup)

    def score(self, card, data, rows):
        scorer, parts = Scorer(self.network, FeatureCache(data.store.feature_bytes)), []
        for squares, _ in own_squares(data.dataset(rows), "Scoring"):
            leaves = weigh(card, scorer(squares.images, squares.traits), squares.traits.numpy())
            parts.append(leaves.pooled(squares.counts))
        truth = np.array(data.taxonomy.classes)[data.index.labels[rows]]
        truth = np.where(data.store.is_empty[rows], "(called empty)", truth)
        return Scored(card, Evidence.joined(parts), truth, plants_of(data)[rows])

    def run(self, data, train, test):
        return self.score(self.fit(data, train), data, test)


def pretrained(spec):
    network = build_network(1, **spec)
    for backbone in network.backbones:
        backbone.load_weights()
    return network


@cache
def probe_features(root):
    """DINOv2-S's class token of the whole photo at 224 px."""
    data = LeafDataModule(root, 224, crop_share=1)
    network = pretrained({"kind": "prototypes", "backbones": [(PROBE, 224)], "class_tokens": True})
    extract = Extractor(network, FeatureCache(data.store.feature_bytes))
    batches = own_squares(data.dataset(np.arange(len(data.index))), "Probe")
    return torch.cat([extract(squares.images)[:, 0, -network.widths[-1] :] for squares, _ in batches]).numpy()


def probe_accuracy(root, labels, train, test):
    features, model = probe_features(root), make_pipeline(StandardScaler(), LogisticRegression(max_iter=2000))
    return model.fit(features[train], labels[train]).score(features[test], labels[test])


def plants_of(data):
    return np.array([group or f"image {row}" for row, group in enumerate(data.index.groups)])


def plant_episodes(data, count):
    labels, plants, given = data.index.labels, plants_of(data), data.splits == "train"
    yield np.flatnonzero(given), np.flatnonzero(~given)
    for seed in range(1, count):
        random, train = np.random.default_rng(seed), []
        for label in np.unique(labels):
            own = labels == label
            drawn = random.permutation(np.unique(plants[own]))[: len(np.unique(plants[own & given]))]
            train += random.permutation(np.flatnonzero(own & np.isin(plants, drawn)))[: (own & given).sum()].tolist()
        yield np.sort(train), np.flatnonzero(~np.isin(plants, plants[train]))


def three_each(labels, eligible, seed):
    random = np.random.default_rng(seed)
    drawn = [random.permutation(np.flatnonzero(eligible & (labels == label)))[:3] for label in np.unique(labels)]
    return np.sort(np.concatenate(drawn))


def percent(marks):
    return f"{100 * np.mean(marks):.1f}" if len(marks) else ""


def joined_answers(episodes):
    return map(np.concatenate, zip(*(scored.answers() for scored in episodes), strict=True))


def summary(episodes, probe=None):
    right, is_listed, verdicts, _ = joined_answers(episodes)
    row = {"right": percent(right)}
    if probe:
        row |= {"probe": percent(probe), "error ratio": f"{(1 - right.mean()) / (1 - np.mean(probe)):.2f}"}
    return row | {
        "identified": percent(verdicts == "identified"),
        "right if identified": percent(right[verdicts == "identified"]),
        "wrong yet identified": percent(~right & (verdicts == "identified")),
        "unknown": percent(verdicts == "unknown"),
        "short list holds": percent(is_listed),
        "unlike": percent(np.concatenate([scored.evidence.shift > 0 for scored in episodes])),
    }


def plants(recipe, options):
    for name in options.sets:
        root = options.data / name
        data = recipe.data(root)
        splits = list(plant_episodes(data, 1 if name in SETS[3:] else options.episodes))
        episodes = [recipe.run(data, *split) for split in splits]
        probe = [probe_accuracy(root, data.index.labels, *split) for split in splits if options.probe]
        yield {"set": name, **summary(episodes[:1], probe[:1])}
        if len(splits) > 1:
            yield {"set": f"{name}, {len(splits)} episodes", **summary(episodes, probe)}
        if name in SETS[:2]:
            yield {"set": f"{name}, a plant's leaves pooled", **summary([episodes[0].pooled()])}


def strangers(recipe, options):
    """Each fifth of the classes is left out in turn."""
    for name in options.sets:
        data, episodes = recipe.data(options.data / name), []
        for fifth in range(5):
            is_known = data.index.labels % 5 != fifth
            train, test = (
                rows[is_known[rows] == known]
                for rows, known in [(data.rows("train"), True), (data.rows("test"), False)]
            )
            episodes.append(recipe.run(data, train, test))
        _, _, verdicts, _ = joined_answers(episodes)
        yield {"strangers in": name} | {each: percent(verdicts == each) for each in ("identified", "unknown")}


def leafsnap(recipe, options):
    root = options.data / "leafsnap15"
    return root, recipe.data(root), np.array([row["domain"] for row in read_csv(root / "labels.csv")])


def camera(recipe, options):
    root, data, domains = leafsnap(recipe, options)
    labels = data.index.labels
    for domain in ("lab", "field"):
        splits = [(three_each(labels, domains == domain, seed), np.flatnonzero(domains != domain)) for seed in range(5)]
        episodes = [recipe.run(data, *split) for split in splits]
        probe = [probe_accuracy(root, labels, *split) for split in splits if options.probe]
        yield {"leafsnap15, fitted on": domain, **summary(episodes, probe)}


def capture(recipe, options):
    """One class is learnt from the domain of the test photos, and the other 14 from the other."""
    _, data, domains = leafsnap(recipe, options)
    labels, taken, is_identified = data.index.labels, [], []
    for odd, domain in itertools.product(np.unique(labels), ("lab", "field")):
        train = three_each(labels, (domains == domain) != (labels == odd), odd)
        _, _, verdicts, named = recipe.run(data, train, np.flatnonzero((domains != domain) & (labels != odd))).answers()
        taken += (named == data.taxonomy.classes[odd]).tolist()
        is_identified += (verdicts == "identified").tolist()
    yield {"go to the odd class": percent(taken), "and are identified": percent(np.logical_and(taken, is_identified))}


def pasted(recipe, options):
    """leafsnap15's field leaves, learnt cut out, and shown cut out, in the corner of a page, and on brown card."""
    _, source, domains = leafsnap(recipe, options)
    folders = {name: options.work / "pasted" / name for name in ("cut out", "page", "card")}
    for row in np.flatnonzero(domains == "field"):
        sheet = find_leaves(source.index.root / source.index.paths[row])
        if not sheet.leaves:
            continue
        leaf, mask = sheet.leaves[0], Image.new("L", sheet.size)
        ImageDraw.Draw(mask).polygon(leaf.outline.ravel().tolist(), 255)
        picture, mask = Image.fromarray(sheet.pixels(1)).crop(leaf.box), mask.crop(leaf.box)
        grounds = {"cut out": ((picture.width + 60, picture.height + 60), "white"), "page": ((2480, 3508), "white")}
        for name, (size, colour) in (grounds | {"card": ((3000, 2000), (165, 125, 85))}).items():
            page = Image.new("RGB", size, colour)
            page.paste(picture, (30, 30) if name == "cut out" else (150, 150), mask)
            if not (file := folders[name] / source.taxonomy.classes[source.index.labels[row]] / f"{row}.jpg").exists():
                file.parent.mkdir(parents=True, exist_ok=True)
                page.save(file, quality=92)
    data = recipe.data(folders["cut out"])
    everything, episodes = np.arange(len(data.index)), {name: [] for name in folders}
    for seed in range(3):
        card = recipe.fit(data, train := three_each(data.index.labels, everything >= 0, seed))
        for name, folder in folders.items():
            episodes[name].append(recipe.score(card, recipe.data(folder), np.setdiff1d(everything, train)))
    for name in folders:
        yield {"the same leaves": name, **summary(episodes[name])}


def main():
    parser = parser_for(__doc__)
    parser.add_argument("--recipe", default="quick.yaml")
    parser.add_argument("--sets", nargs="+", default=SETS, choices=SETS)
    parser.add_argument("--only", nargs="+", default=PARTS, choices=PARTS)
    parser.add_argument("--episodes", type=int, default=4, help="for the sets that name their plants")
    parser.add_argument("--probe", type=int, default=1, help="0 leaves the probe out")
    options = parser.parse_args()
    keep_freed_memory()
    recipe = Recipe(options.recipe)
    for part in options.only:
        show(list(globals()[part](recipe, options)))


if __name__ == "__main__":
    main()
