"""How well synonyms and off-types are found, with quick.yaml.

synonyms  Each class in turn has its plants split under two names, and all of the set's images are fitted.
enrolled  The same, but the plants under the second name are enrolled after the fit.
offtypes  One plant in each of some classes is given another class's name, and all of the set's images are fitted.
"""

from dataclasses import replace

import numpy as np
from common import parser_for, show
from recipe import Recipe

from leafnet import Taxonomy
from leafnet.fewshot.fit import add_images
from leafnet.inference.synonyms import find_synonyms

PARTS = ("synonyms", "offtypes")
SETS = ("leaves100", "passiflora-a", "coca16")
TWIN = "(twin)"


def fitted_together(recipe, photos, names):
    return recipe.fit(photos, photos.rows, names)


def enrolled(recipe, photos, names):
    card, held_out = recipe.fit(photos, np.flatnonzero(names != TWIN))
    taxonomy, dataset = (
        Taxonomy.flat([*card.taxonomy.classes, TWIN]),
        photos.dataset(np.flatnonzero(names == TWIN), names),
    )
    added = add_images(recipe.network, taxonomy, dataset, card.training_views)
    return replace(card, taxonomy=taxonomy), held_out.extended(added)


def synonyms(recipe, photos, options):
    for make in (fitted_together, enrolled):
        places, is_called, is_open, others = [], [], [], []
        for seed, name in enumerate(np.unique(photos.names)[:: options.step]):
            own = np.random.default_rng(seed).permutation(np.unique(photos.plants[photos.names == name]))
            names = np.where(np.isin(photos.plants, own[: len(own) // 2]), TWIN, photos.names)
            pairs = find_synonyms(*make(recipe, photos, names)).pairs
            is_wanted = [{pair.first, pair.second} == {name, TWIN} for pair in pairs]
            is_same = [pair.finding == "cannot be told apart" for pair in pairs]
            places.append(is_wanted.index(True) if any(is_wanted) else np.inf)
            is_called.append(np.logical_and(is_wanted, is_same).any())
            is_open.append(
                np.logical_and(is_wanted, [pair.finding == "too few plants to tell" for pair in pairs]).any()
            )
            others.append(sum(is_same) - is_called[-1])
        yield {
            "second name": make.__name__.replace("_", " "),
            "classes split": len(places),
            "first": f"{np.mean(np.array(places) == 0):.0%}",
            "in the top three": f"{np.mean(np.array(places) < 3):.0%}",
            "cannot be told apart": f"{np.mean(is_called):.0%}",
            "other pairs called so": f"{np.mean(others):.1f}",
            "too few plants to tell": f"{np.mean(is_open):.0%}",
        }


def offtypes(recipe, photos, options):
    plant_of, count = dict(zip(photos.index.paths, photos.plants, strict=True)), len(set(photos.names)) // 5
    is_moved = []
    for seed in range(options.draws):
        random, names = np.random.default_rng(seed), photos.names.copy()
        classes = random.permutation(np.unique(names))
        moved = [random.choice(np.unique(photos.plants[photos.names == name])) for name in classes[:count]]
        for plant, name in zip(moved, classes[count:], strict=False):
            names[photos.plants == plant] = name
        listed = find_synonyms(*fitted_together(recipe, photos, names)).off_types
        is_moved += [plant_of[plant.paths[0]] in moved for plant in listed]
    clean = options.draws * (len(set(photos.plants)) - count)
    yield {
        "wrong plants listed": f"{sum(is_moved)} of {options.draws * count}",
        "others listed": f"{is_moved.count(False) / clean:.1%}",
    }


def main():
    parser = parser_for(__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--sets", nargs="+", choices=SETS, default=SETS)
    parser.add_argument("--draws", type=int, default=5, help="for offtypes")
    parser.add_argument("--step", type=int, default=1, help="for synonyms, split only every so many classes")
    options, recipe = parser.parse_args(), Recipe("quick.yaml")
    for part in options.only:
        found = ((name, globals()[part](recipe, recipe.photos(options.data / name), options)) for name in options.sets)
        show([{"set": name} | row for name, rows in found for row in rows])


if __name__ == "__main__":
    main()
