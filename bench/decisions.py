"""How often quick.yaml's verdicts and tag checks are right. Three core-minutes, and five more with an empty cache.

An episode draws some classes of a set, at most 40, and two, three or five plants of each to fit on (photos, where the
set names no plants). Every third draw is a small model of ten classes. The rest of the set is then answered:

- the other plants' photos, one at a time, and pooled by plant (three at random, where no plant is named)
- the training photos, by their held-out scores, as `verify` checks them
- the known classes in the set's other domain, such as another camera
- the classes that were left out, and another set's leaves

Each answer is also given its true tag, a random wrong one, and that of the class that the leaves are next most like.
"""

from collections import Counter, defaultdict

import numpy as np
from common import parser_for, show
from recipe import Recipe

from leafnet.decision.evidence import Evidence
from leafnet.decision.verdicts import decide

# How many plants a class each set can spare. grapevine60 has only two or three photos of a cultivar.
PLANTS = {
    **dict.fromkeys(["leafsnap15", "amazon5", "silva20", "leaves100", "flowers102", "trees103"], (2, 3, 5)),
    **dict.fromkeys(["passiflora-a", "coca16"], (2, 3)),
    **dict.fromkeys(["grapevine60", "grapevine60-sheets"], (1,)),
}
FOREIGN = {"grapevine60": ("leafsnap15", "silva20"), "leafsnap15": ("grapevine60",), "coca16": ("passiflora-a",)}
MOST_ANSWERS = 150
UNLEARNT = "leaves that were never learnt"


def part_of_trees(labels):
    """Ten photos of every second class."""
    random = np.random.default_rng(0)
    return np.sort(np.concatenate([random.permutation(np.flatnonzero(labels == c))[:10] for c in range(0, 103, 2)]))


def tally(model, leaves, truth, random):
    classes, decision = model.card.taxonomy.classes, decide(model.card.calibration, leaves)
    counts = Counter(["answers", decision.verdict])
    counts["wrong yet identified"] = int(decision.verdict == "identified" and classes[decision.best] != truth)
    if truth in classes:
        label = classes.index(truth)
        others = np.argsort(-decision.log_probabilities)
        others = others[others != label]
        tags = {"true": label, "wrong": random.choice(others), "nearest": others[0]}
        counts.update(f"{kind} {decision.check(tag)}" for kind, tag in tags.items())
    return counts


class Tallies(defaultdict):
    """Counts by the kind of answer, and then by set, by the number of plants a class, and for all."""

    def __init__(self, recipe):
        super().__init__(lambda: defaultdict(Counter))
        self.recipe, self.random = recipe, np.random.default_rng(0)

    def add(self, kind, keys, model, plants):
        for leaves, truth in plants:
            counts = tally(model, leaves, truth, self.random)
            for key in keys:
                self[kind][key].update(counts)

    def answer(self, kind, keys, model, photos, is_shown, pooled=False):
        rows = np.flatnonzero(is_shown & ~photos.store.is_empty)
        if not len(rows):
            return
        rows = self.random.permutation(rows)[: None if pooled else MOST_ANSWERS]
        evidence, names = self.recipe.score(model, photos, rows), photos.names[rows]
        self.add(kind, keys, model, list(zip(evidence, names, strict=True))[:MOST_ANSWERS])
        if pooled:
            is_named = any(photos.index.groups) and not photos.domains[0]
            plants = photos.plants[rows] if is_named else names
            members = [np.flatnonzero(plants == plant)[: None if is_named else 3] for plant in np.unique(plants)]
            joined = [(Evidence.joined([evidence[row] for row in own]), names[own[0]]) for own in members]
            self.add("other answers", ["new plants, pooled"], model, joined)

    def check_training(self, keys, model):
        held_out, classes = model.held_out, model.card.taxonomy.classes
        photos = [np.array(rows) for rows in held_out.rows_by_hash().values()][:MOST_ANSWERS]
        self.add(
            "training photos",
            keys,
            model,
            [(held_out.evidence.take(r), classes[held_out.labels[r[0]]]) for r in photos],
        )


def run_set(tallies, data, name, draws):
    recipe = tallies.recipe
    photos = recipe.photos(data / name, part_of_trees if name == "trees103" else None)
    domains = np.unique(photos.domains)
    plants = photos.plants if any(photos.index.groups) or len(domains) == 1 else np.array(photos.store.pictures)
    for count in PLANTS[name]:
        for draw in range(draws):
            random, is_usual = np.random.default_rng([draw, count]), photos.domains == domains[draw % len(domains)]
            classes = random.permutation(np.unique(photos.labels))
            classes = classes[: 10 if draw % 3 == 2 else min(40, max(len(classes) * 5 // 6, 5))]
            drawn = [random.permutation(np.unique(plants[is_usual & (photos.labels == c)])) for c in classes]
            is_trained = np.isin(plants, np.concatenate([own[: min(count, max(len(own) - 1, 1))] for own in drawn]))
            is_known = np.isin(photos.labels, classes)
            model = recipe.fit(photos, np.flatnonzero(is_trained & is_known))
            keys = [name, f"{count} a class", "all sets"]
            tallies.answer("new photos", keys, model, photos, is_known & is_usual & ~is_trained, pooled=True)
            tallies.answer("other answers", [f"{name}, the other domain"], model, photos, is_known & ~is_usual)
            tallies.answer(UNLEARNT, ["classes of the same set"], model, photos, ~is_known & is_usual)
            if model.held_out:
                tallies.check_training(keys, model)
            show_foreign(tallies, data, name, name, model)
    if name == "grapevine60":
        for draw in range(2 * draws):
            classes = np.random.default_rng(draw).permutation(np.unique(photos.labels))[: 5 if draw else None]
            model = recipe.fit(photos, np.flatnonzero(np.isin(photos.labels, classes)))
            show_foreign(tallies, data, name, name if draw == 0 else f"five cultivars of {name}", model)


def show_foreign(tallies, data, name, title, model):
    for other in FOREIGN.get(name, ()):
        photos = tallies.recipe.photos(data / other, None)
        tallies.answer(UNLEARNT, [f"{other}, for a model of {title}"], model, photos, photos.rows >= 0)


def row_of(kind, key, counts):
    def share(name, among="answers"):
        return f"{counts[name]:,} ({100 * counts[name] / max(counts[among], 1):.1f}%)"

    row = {kind: key, "answers": f"{counts['answers']:,}", "identified": share("identified")}
    if kind == UNLEARNT:
        return row | {"unknown": share("unknown")}
    return row | {
        "wrong among those": share("wrong yet identified", "identified"),
        "unknown": share("unknown"),
        "true tags contradicted": share("true contradicts"),
        "wrong tags contradicted": share("wrong contradicts"),
        "nearest tags contradicted": share("nearest contradicts"),
    }


def main():
    parser = parser_for(__doc__)
    parser.add_argument("--sets", nargs="+", default=PLANTS, choices=PLANTS)
    parser.add_argument("--draws", type=int, default=4)
    options, tallies = parser.parse_args(), Tallies(Recipe("quick.yaml"))
    for name in options.sets:
        run_set(tallies, options.data, name, options.draws)
    for kind, by_key in tallies.items():
        last = sorted(by_key, key=lambda key: (key == "all sets", key * key.endswith(" a class")))
        show([row_of(kind, key, by_key[key]) for key in last])


if __name__ == "__main__":
    main()
