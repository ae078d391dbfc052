"""A frozen recipe on new plants and a new camera, beside a linear probe. About an hour on one core.

An episode is one choice of training images. A set's first episode is its own split, and the others draw as many plants
again. On leafsnap15 each episode takes three leaves a species from one domain, and is tested on all of the other.
"""

import itertools
from collections import defaultdict
from functools import cache
from pathlib import Path

import cv2
import numpy as np
from common import parser_for, show
from PIL import Image, ImageDraw
from recipe import Installed, Photos, Recipe, pretrained
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from leafnet import Preprocessing
from leafnet.fewshot.features import extract_features
from leafnet.leaves.finder import find_leaves
from leafnet.tables import read_csv

OUTLINES = ("passiflora-a", "coca16")
SETS = (*OUTLINES, "grapevine60", "grapevine60-sheets", "silva20", "leaves100", "flowers102", "trees103")
PARTS = ("plants", "camera", "capture", "pasted", "growing", "changed")
PROBE = "vit_small_patch14_dinov2.lvd142m"


def run(recipe, data, train, test, **options):
    return recipe.answers(recipe.fit(data, train), data, test, **options)


@cache
def probe_features(root):
    """DINOv2-S's class token of the whole photo at 224 px."""
    data = Photos(root, Preprocessing(224))
    network = pretrained({"kind": "prototypes", "backbones": [(PROBE, 224)], "class_tokens": True})
    return extract_features(network, data.dataset(data.rows), views=1)[:, 0, -network.widths[-1] :]


def probe_accuracy(data, train, test, shown=None):
    """The `test` rows are of `shown`, or else of `data`."""
    shown, model = shown or data, make_pipeline(StandardScaler(), LogisticRegression(max_iter=2000))
    model.fit(probe_features(data.root)[train], data.names[train])
    return model.score(probe_features(shown.root)[test], shown.names[test])


def plant_episodes(data, count):
    labels, plants, given = data.labels, data.plants, data.index.splits == "train"
    yield np.flatnonzero(given), np.flatnonzero(~given)
    for seed in range(1, count):
        random, train = np.random.default_rng(seed), []
        for label in np.unique(labels):
            own = labels == label
            drawn = random.permutation(np.unique(plants[own]))[: len(np.unique(plants[own & given]))]
            train += random.permutation(np.flatnonzero(own & np.isin(plants, drawn)))[: (own & given).sum()].tolist()
        yield np.sort(train), np.flatnonzero(~np.isin(plants, plants[train]))


def some_of_each(labels, eligible, seed, count=3):
    random = np.random.default_rng(seed)
    drawn = [random.permutation(np.flatnonzero(eligible & (labels == label)))[:count] for label in np.unique(labels)]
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
        data = recipe.photos(options.data / name)
        splits = list(plant_episodes(data, 1 if name == "trees103" else options.episodes))
        episodes = [run(recipe, data, *split) for split in splits]
        probe = [probe_accuracy(data, *split) for split in splits if options.probe]
        yield {"set": name, **summary(episodes[:1], probe[:1])}
        if len(splits) > 1:
            yield {"set": f"{name}, {len(splits)} episodes", **summary(episodes, probe)}
        if name in OUTLINES and not options.installed:
            yield {"set": f"{name}, a plant's leaves pooled", **summary([run(recipe, data, *splits[0], pooled=True)])}


def leafsnap(recipe, options):
    data = recipe.photos(options.data / "leafsnap15")
    return data, data.domains


def camera(recipe, options):
    data, domains = leafsnap(recipe, options)
    labels = data.index.labels
    for domain in ("lab", "field"):
        splits = [
            (some_of_each(labels, domains == domain, seed), np.flatnonzero(domains != domain)) for seed in range(5)
        ]
        episodes = [run(recipe, data, *split) for split in splits]
        probe = [probe_accuracy(data, *split) for split in splits if options.probe]
        yield {"leafsnap15, fitted on": domain, **summary(episodes, probe)}


def capture(recipe, options):
    """One class is learnt from the domain of the test photos, and the other 14 from the other."""
    data, domains = leafsnap(recipe, options)
    labels, taken, is_identified = data.index.labels, [], []
    for odd, domain in itertools.product(np.unique(labels), ("lab", "field")):
        train = some_of_each(labels, (domains == domain) != (labels == odd), odd)
        for found, _ in run(recipe, data, train, np.flatnonzero((domains != domain) & (labels != odd))):
            taken.append(found.label == data.index.taxonomy.classes[odd])
            is_identified.append(found.verdict == "identified")
    yield {"go to the odd class": percent(taken), "and are identified": percent(np.logical_and(taken, is_identified))}


def pasted(recipe, options):
    """leafsnap15's field leaves, learnt cut out, and shown cut out, in the corner of a page, and on brown card."""
    source, domains = leafsnap(recipe, options)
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
        model = recipe.fit(data, train := some_of_each(data.index.labels, everything >= 0, seed))
        for name, folder in folders.items():
            episodes[name].append(recipe.answers(model, recipe.photos(folder), np.setdiff1d(everything, train)))
    for name in folders:
        yield {"the same leaves": name, **summary(episodes[name])}


def growing(recipe, options):
    """amazon5 with five photos a class, of picked leaves on the ground or of leaves on the plant."""
    data = recipe.photos(options.data / "amazon5")
    for learnt, shown in (("ground", "plant"), ("plant", "ground"), ("plant", "plant")):
        drawn = [some_of_each(data.labels, data.domains == learnt, seed, 5) for seed in range(5)]
        splits = [(train, np.setdiff1d(np.flatnonzero(data.domains == shown), train)) for train in drawn]
        episodes = [run(recipe, data, *split) for split in splits]
        probe = [probe_accuracy(data, *split) for split in splits if options.probe]
        unknown = percent([found.verdict == "unknown" for episode in episodes for found, _ in episode])
        yield {"amazon5": f"{learnt} to {shown}", **summary(episodes, probe), "unknown": unknown}


def altered(picture, change, blade):
    """A picture in grey, or with all but its `blade` painted out, or with a bite out of the blade's side."""
    if change == "grey":
        return picture.convert("L")
    pixels, blade = np.array(picture), np.array(Image.open(blade))
    down, across = np.nonzero(blade)
    if change == "no stalk":
        gone = cv2.dilate(blade.astype(np.uint8), np.ones((5, 5), np.uint8)) == 0
    else:
        rows, columns = np.indices(blade.shape)
        gone = np.hypot(rows - down[across.argmax()], columns - across.max()) < 0.25 * len(down) ** 0.5
    pixels[gone] = np.median(pixels[~blade], axis=0)
    return Image.fromarray(pixels)


def changed(recipe, options):
    """Another collection, imitated: silva20's leaves that have a mask, and leafsnap15's phone photos, are altered."""
    for name, changes in (("silva20", ("no stalk", "bitten", "grey")), ("leafsnap15", ("grey",))):
        data = recipe.photos(root := options.data / name)
        masks = {row["path"]: row.get("blade_mask") for row in read_csv(root / "labels.csv")}
        is_shown = np.array([bool(masks[path]) for path in data.index.paths]) | (data.domains == "field")
        copies = {}
        for change in changes:
            folder = options.work.resolve() / "changed" / name / change
            for row in np.flatnonzero(is_shown):
                if not (file := folder / data.names[row] / f"{row}.png").exists():
                    file.parent.mkdir(parents=True, exist_ok=True)
                    path = data.index.paths[row]
                    altered(Image.open(root / path), change, root / (masks[path] or "")).save(file, compress_level=1)
            copies[change] = recipe.photos(folder)
        episodes, probe = defaultdict(list), defaultdict(list)
        for seed in range(5):
            model = recipe.fit(data, train := some_of_each(data.labels, data.domains != "field", seed))
            tests = {"none": (data, np.setdiff1d(np.flatnonzero(is_shown), train))}
            for change, copy in copies.items():
                tests[change] = copy, np.flatnonzero([int(Path(path).stem) not in train for path in copy.index.paths])
            for change, (shown, test) in tests.items():
                episodes[change].append(recipe.answers(model, shown, test))
                probe[change] += [probe_accuracy(data, train, test, shown)] if options.probe else []
        for change, found in episodes.items():
            yield {"set": name, "change": change, **summary(found, probe[change])}


def main():
    parser = parser_for(__doc__)
    parser.add_argument("--recipe", default="quick.yaml")
    parser.add_argument("--sets", nargs="+", default=SETS, choices=SETS)
    parser.add_argument("--only", nargs="+", default=PARTS, choices=PARTS)
    parser.add_argument("--episodes", type=int, default=4)
    parser.add_argument("--probe", type=int, default=1, help="0 leaves the probe out")
    parser.add_argument("--installed", action="store_true", help="fit and test with the command, which is slower")
    options = parser.parse_args()
    recipe = Installed(options.recipe, options.work) if options.installed else Recipe(options.recipe)
    for part in options.only:
        show(list(globals()[part](recipe, options)))


if __name__ == "__main__":
    main()
