"""How often tag checks are wrong or undecided, and how well synonyms and off-types are found, with quick.yaml.

tags      Each seed draws the training images anew, as bench/episodes.py does, and then three leaves of each test plant
          (of each class, where a set has no groups). A plant is given its true tag, a random wrong one, and that of
          the class most like its own. A stranger is a plant of a class that was left out of the model.
small     The same for models of five classes of five photos.
synonyms  Each class in turn has its plants split under two names, and all of the set's images are fitted.
offtypes  One plant in each of some classes is given another class's name, and all of the set's images are fitted.
"""

from collections import Counter, defaultdict
from dataclasses import replace

import numpy as np
import torch
from common import parser_for, show
from episodes import Recipe, leafsnap, plant_episodes, plants_of, three_each

from leafnet import Taxonomy
from leafnet.card import ModelCard
from leafnet.cli.allocator import keep_freed_memory
from leafnet.data.loader import LeafDataset
from leafnet.fewshot.fit import fit_frozen
from leafnet.inference.synonyms import find_synonyms
from leafnet.inference.verify import judge

PARTS = ("tags", "small", "synonyms", "offtypes")
SETS = ("leaves100", "passiflora-a", "coca16")
KINDS = ("true tag", "wrong tag", "nearest class's tag")


def tag_outcomes(scored, by_plant, leaves, random):
    """The kind of tag and the outcome, for each tag that each plant is given."""
    card, classes = scored.card, scored.card.taxonomy.classes
    for name in np.unique(scored.truth):
        own, others = scored.truth == name, [label for label, other in enumerate(classes) if other != name]
        nearest = max(others, key=scored.evidence.logits[own].mean(axis=0).__getitem__)
        plants = [own & (scored.groups == group) for group in np.unique(scored.groups[own])] if by_plant else [own] * 3
        for rows in plants:
            plant = scored.evidence.take(random.permutation(np.flatnonzero(rows))[:leaves]).pooled()
            tags = [classes.index(name) if name in classes else None, random.choice(others), nearest]
            for kind, label in zip(KINDS, tags, strict=True):
                if label is not None:
                    yield kind, judge(card, plant, classes[label], label).outcome


def tag_row(name, episodes, by_plant, leaves):
    counts = defaultdict(Counter)
    for seed, scored in enumerate(episodes):
        for kind, outcome in tag_outcomes(scored, by_plant, leaves, np.random.default_rng(seed)):
            counts[kind][outcome] += 1
    row = {"set": name, "plants": counts[KINDS[1]].total()}
    for kind, found in counts.items():
        shares = (100 * found[outcome] / found.total() for outcome in ("agrees", "cannot tell", "contradicts"))
        row[kind] = " / ".join(f"{share:.1f}" for share in shares)
    return row


def tags(recipe, options):
    """Each set's name, its scored episodes, and whether its groups are plants with several leaves."""
    for name in SETS:
        data = recipe.data(options.data / name)
        splits, by_plant = list(plant_episodes(data, options.draws)), any(data.index.groups)
        yield name, [recipe.run(data, *split) for split in splits], by_plant
        strangers = []
        for fifth, (train, test) in enumerate(splits[:5]):
            is_known = data.index.labels % 5 != fifth
            strangers.append(recipe.run(data, train[is_known[train]], test[~is_known[test]]))
        yield f"{name}, strangers", strangers, by_plant
    _, data, domains = leafsnap(recipe, options)
    for source, target in (("lab", "field"), ("field", "lab")):
        trains = [three_each(data.index.labels, domains == source, seed) for seed in range(options.draws)]
        episodes = [recipe.run(data, train, np.flatnonzero(domains == target)) for train in trains]
        yield f"leafsnap15, {source} to {target}", episodes, False


def small(recipe, options):
    for name in SETS:
        data, episodes = recipe.data(options.data / name), []
        labels, plants, by_plant = data.index.labels, plants_of(data), any(data.index.groups)
        for seed in range(options.draws):
            random, train = np.random.default_rng(seed), []
            for label in random.permutation(np.unique(labels))[:5]:
                drawn = random.permutation(np.unique(plants[labels == label]))[: 2 if by_plant else 5]
                train += random.permutation(np.flatnonzero(np.isin(plants, drawn)))[:5].tolist()
            test = np.flatnonzero(np.isin(labels, labels[train]) & ~np.isin(plants, plants[train]))
            episodes.append(recipe.run(data, np.sort(train), test))
        yield name, episodes, by_plant


def relabelled(recipe, data, labels):
    """What `leafnet synonyms` finds after a fit of all the images under these labels."""
    taxonomy = Taxonomy.flat(map(str, range(labels.max() + 1)))
    index, rows = replace(data.index, taxonomy=taxonomy, labels=labels), np.arange(len(labels))
    fitted = fit_frozen(recipe.network, recipe.settings, LeafDataset(index, data.store, rows, torch.device("cpu")), 0)
    scores = {"logits": fitted.choice.logits.numpy(), "similarity": fitted.choice.similarity.numpy()}
    for name, column in (("labels", labels), ("paths", index.paths), ("groups", index.groups)):
        scores[name] = np.array(column)[fitted.photos]
    return find_synonyms(ModelCard(taxonomy, data.preprocessing, {}, fitted.calibration), scores)


def synonyms(recipe, options):
    for name in options.sets:
        data, places, is_called, others = recipe.data(options.data / name), [], [], []
        labels, plants = data.index.labels, plants_of(data)
        twin = labels.max() + 1
        for label in range(0, twin, options.step):
            own = np.random.default_rng(label).permutation(np.unique(plants[labels == label]))
            pairs = relabelled(recipe, data, np.where(np.isin(plants, own[: len(own) // 2]), twin, labels)).pairs
            names, wanted = [(pair.first, pair.second) for pair in pairs], (str(label), str(twin))
            same = [(pair.first, pair.second) for pair in pairs if pair.finding == "cannot be told apart"]
            places.append(names.index(wanted) if wanted in names else np.inf)
            is_called.append(wanted in same)
            others.append(len(same) - is_called[-1])
        yield {
            "set": name,
            "classes split": len(places),
            "first": f"{np.mean(np.array(places) == 0):.0%}",
            "in the top three": f"{np.mean(np.array(places) < 3):.0%}",
            "cannot be told apart": f"{np.mean(is_called):.0%}",
            "other pairs called so": f"{np.mean(others):.1f} of {twin * (twin + 1) // 2 - 1:,}",
        }


def offtypes(recipe, options):
    for name in options.sets:
        data, found, planted, alarms, clean = recipe.data(options.data / name), 0, 0, 0, 0
        labels, plants = data.index.labels, plants_of(data)
        plant_of, count = dict(zip(data.index.paths, plants, strict=True)), (labels.max() + 1) // 5
        for seed in range(5):
            random, changed = np.random.default_rng(seed), labels.copy()
            classes = random.permutation(np.unique(labels))
            moved = [random.choice(np.unique(plants[labels == label])) for label in classes[:count]]
            for plant, label in zip(moved, classes[count:], strict=False):
                changed[plants == plant] = label
            is_moved = [plant_of[plant.paths[0]] in moved for plant in relabelled(recipe, data, changed).off_types]
            found, alarms = found + sum(is_moved), alarms + is_moved.count(False)
            planted, clean = planted + count, clean + len(set(plants)) - count
        yield {"set": name, "wrong plants listed": f"{found} of {planted}", "others listed": f"{alarms / clean:.1%}"}


def main():
    parser = parser_for(__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--sets", nargs="+", choices=SETS, default=SETS, help="for synonyms and offtypes")
    parser.add_argument("--draws", type=int, default=20)
    parser.add_argument("--step", type=int, default=1, help="for synonyms, split only every so many classes")
    options = parser.parse_args()
    keep_freed_memory()
    recipe = Recipe("quick.yaml")
    for part in options.only:
        found = list(globals()[part](recipe, options))
        if part in ("synonyms", "offtypes"):
            show(found)
            continue
        for leaves in (3, 1):
            print(f"{part}, {leaves} leaves a plant: % that agrees / cannot tell / contradicts")
            show([tag_row(*each, leaves) for each in found])


if __name__ == "__main__":
    main()
