"""What a refit gains when a person names the most doubtful of some new photos, or as many at random.

The new photos are dealt into two halves, by plant. As many photos as there are classes are named in one half and added
to the training photos, and the other half is scored. Then the halves change places. On leafsnap15 the model learns
three pressed leaves a species and the new photos are from phones; the other sets learn their own training split.
Features are extracted once, so a second run takes a few minutes.
"""

import numpy as np
from common import parser_for, show
from episodes import percent, some_of_each
from recipe import Recipe

SETS = ("leafsnap15", "passiflora-a", "coca16")


def old_and_new(data, seed):
    """The rows that the model learns, and those of the new season."""
    if data.index.root.name == "leafsnap15":
        return some_of_each(data.labels, data.domains == "lab", seed), np.flatnonzero(data.domains == "field")
    is_old = data.index.splits == "train"
    return np.flatnonzero(is_old), np.flatnonzero(~is_old)


def halves(data, rows, random):
    """Each class's plants are dealt in turn, so that no plant is in both halves."""
    plants = [random.permutation(np.unique(data.plants[rows][data.labels[rows] == each])) for each in set(data.labels)]
    is_first = np.isin(data.plants[rows], np.concatenate(plants)[::2])
    return rows[is_first], rows[~is_first]


def episode(recipe, data, seed):
    """For each way of choosing, whether each new photo was named rightly while it was in the scored half."""
    random, count = np.random.default_rng(seed), len(set(data.labels))
    old, new = old_and_new(data, seed)
    before = dict(zip(new, recipe.answers(recipe.fit(data, old), data, new), strict=True))
    first, second = halves(data, new, random)
    right = {"none": [], "at random": [], "most doubtful": []}
    for offered, scored in ((first, second), (second, first)):
        offered = random.permutation(offered[~data.store.is_empty[offered]])
        doubtful = sorted(offered, key=lambda row: before[row][0].confidence)  # The order of the served page.
        right["none"] += [before[row][1] for row in scored]
        for way, named in (("at random", offered[:count]), ("most doubtful", doubtful[:count])):
            model = recipe.fit(data, np.union1d(old, named))
            right[way] += [is_right for _, is_right in recipe.answers(model, data, scored)]
    return right


def main():
    parser = parser_for(__doc__)
    parser.add_argument("--recipe", default="quick.yaml")
    parser.add_argument("--sets", nargs="+", default=SETS)
    parser.add_argument("--episodes", type=int, default=10)
    options = parser.parse_args()
    recipe = Recipe(options.recipe)
    for name in options.sets:
        data = recipe.photos(options.data / name)
        episodes = [episode(recipe, data, seed) for seed in range(options.episodes)]
        gains = [100 * (np.mean(each["most doubtful"]) - np.mean(each["at random"])) for each in episodes]
        row = {"set": name, "named": len(set(data.labels)), "scored": len(episodes[0]["none"])}
        row |= {way: percent([each[way] for each in episodes]) for way in episodes[0]}
        show([row | {"doubtful less random, by episode": ", ".join(f"{gain:+.1f}" for gain in gains)}])


if __name__ == "__main__":
    main()
