"""A frozen recipe on new plants and a new camera, beside a linear probe. About 15 minutes, and 3 with a warm cache.

An episode is one choice of training images. A set's first episode is its own split, and the others draw as many plants
again. On leafsnap15 each episode takes three leaves a species from one domain, and is tested on all of the other.
"""

import itertools
from dataclasses import replace
from functools import cache

import numpy as np
from common import parser_for, show
from PIL import Image, ImageDraw
from recipe import Photos, Recipe, pretrained
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from leafnet import Preprocessing
from leafnet.decision.evidence import Evidence
from leafnet.fewshot.features import extract_features
from leafnet.inference.answers import answer
from leafnet.leaves.finder import find_leaves

SETS = ("passiflora-a", "coca16", "grapevine60", "grapevine60-sheets", "leaves100", "flowers102", "trees103")
PARTS = ("plants", "camera", "capture", "pasted", "growing")
PROBE = "vit_small_patch14_dinov2.lvd142m"


def answers(recipe, model, data, test, pooled=False):
    """For each test photo, or each plant if they are `pooled`: its `Answer`, and whether that is right."""
    evidence, groups = recipe.score(model, data, test), data.plants[test] if pooled else test
    members = [np.flatnonzero(groups == group) for group in np.unique(groups)]
    found = [answer(model.card, Evidence.joined([evidence[row] for row in own])) for own in members]
    truths = [None if data.store.is_empty[test[own]].all() else data.names[test[own[0]]] for own in members]
    return [(each, each.label == truth) for each, truth in zip(found, truths, strict=True)]


def run(recipe, data, train, test, pooled=False):
    return answers(recipe, recipe.fit(data, train), data, test, pooled)


@cache
def probe_features(root):
    """DINOv2-S's class token of the whole photo at 224 px."""
    data = Photos(root, Preprocessing(224))
    network = pretrained({"kind": "prototypes", "backbones": [(PROBE, 224)], "class_tokens": True})
    return extract_features(network, data.dataset(data.rows), views=1)[:, 0, -network.widths[-1] :]


def probe_accuracy(root, labels, train, test):
    features, model = probe_features(root), make_pipeline(StandardScaler(), LogisticRegression(max_iter=2000))
    return model.fit(features[train], labels[train]).score(features[test], labels[test])


def plant_episodes(data, count):
    labels, plants, given = (
        data.index.labels,
        data.plants,
        data.index.splits == "train",
    )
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


def summary(episodes, probe=None):
    right = np.array([is_right for episode in episodes for _, is_right in episode])
    row = {"right": percent(right)}
    if probe:
        row |= {"probe": percent(probe), "error ratio": f"{(1 - right.mean()) / (1 - np.mean(probe)):.2f}"}
    return row


def plants(recipe, options):
    for name in options.sets:
        root = options.data / name
        data = recipe.photos(root)
        splits = list(plant_episodes(data, 1 if name in SETS[3:] else options.episodes))
        episodes = [run(recipe, data, *split) for split in splits]
        probe = [probe_accuracy(root, data.index.labels, *split) for split in splits if options.probe]
        yield {"set": name, **summary(episodes[:1], probe[:1])}
        if len(splits) > 1:
            yield {"set": f"{name}, {len(splits)} episodes", **summary(episodes, probe)}
        if name in SETS[:2]:
            yield {"set": f"{name}, a plant's leaves pooled", **summary([run(recipe, data, *splits[0], pooled=True)])}


def leafsnap(recipe, options):
    root = options.data / "leafsnap15"
    return root, recipe.photos(root), recipe.photos(root).domains


def camera(recipe, options):
    root, data, domains = leafsnap(recipe, options)
    labels = data.index.labels
    for domain in ("lab", "field"):
        splits = [(three_each(labels, domains == domain, seed), np.flatnonzero(domains != domain)) for seed in range(5)]
        episodes = [run(recipe, data, *split) for split in splits]
        probe = [probe_accuracy(root, labels, *split) for split in splits if options.probe]
        yield {"leafsnap15, fitted on": domain, **summary(episodes, probe)}


def capture(recipe, options):
    """One class is learnt from the domain of the test photos, and the other 14 from the other."""
    _, data, domains = leafsnap(recipe, options)
    labels, taken, is_identified = data.index.labels, [], []
    for odd, domain in itertools.product(np.unique(labels), ("lab", "field")):
        train = three_each(labels, (domains == domain) != (labels == odd), odd)
        for found, _ in run(recipe, data, train, np.flatnonzero((domains != domain) & (labels != odd))):
            taken.append(found.label == data.index.taxonomy.classes[odd])
            is_identified.append(found.verdict == "identified")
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
            if not (file := folders[name] / source.names[row] / f"{row}.jpg").exists():
                file.parent.mkdir(parents=True, exist_ok=True)
                page.save(file, quality=92)
    data = recipe.photos(folders["cut out"])
    everything, episodes = np.arange(len(data.index)), {name: [] for name in folders}
    for seed in range(3):
        model = recipe.fit(data, train := three_each(data.index.labels, everything >= 0, seed))
        for name, folder in folders.items():
            episodes[name].append(answers(recipe, model, recipe.photos(folder), np.setdiff1d(everything, train)))
    for name in folders:
        yield {"the same leaves": name, **summary(episodes[name])}


def growing(recipe, options):
    """amazon5's photos on the plant, with the leaves cut out and whole."""
    for find in (True, False):
        data, episodes = Photos(options.data / "amazon5", replace(recipe.preprocessing, find_leaves=find)), []
        on_plant = np.flatnonzero(data.domains == "plant")
        for seed in range(3):
            drawn = np.random.default_rng(seed).permutation(on_plant)
            train = np.concatenate([drawn[data.labels[drawn] == label][:5] for label in np.unique(data.labels)])
            episodes.append(run(recipe, data, np.sort(train), np.setdiff1d(on_plant, train)))
        yield {"on the plant": "cut out" if find else "whole", **summary(episodes)}


def main():
    parser = parser_for(__doc__)
    parser.add_argument("--recipe", default="quick.yaml")
    parser.add_argument("--sets", nargs="+", default=SETS, choices=SETS)
    parser.add_argument("--only", nargs="+", default=PARTS, choices=PARTS)
    parser.add_argument("--episodes", type=int, default=4, help="for the sets that name their plants")
    parser.add_argument("--probe", type=int, default=1, help="0 leaves the probe out")
    options = parser.parse_args()
    recipe = Recipe(options.recipe)
    for part in options.only:
        show(list(globals()[part](recipe, options)))


if __name__ == "__main__":
    main()
