"""How often tag checks are wrong or undecided, and how well synonyms and off-types are found, with quick.yaml.

tags      A plant is three leaves of one test plant (of one class, where a set has no groups), drawn anew for each seed.
          It is given its true tag, a random wrong one, and that of the class nearest its own. A stranger is a plant of
          a class that was left out of the model, tagged with a random class and with the one that it is most like.
small     The same for models of five classes of five photos.
synonyms  Each class in turn has its plants split under two names, and all of the set's images are fitted.
offtypes  One plant in each of some classes is given another class's name, and all of the set's images are fitted.
"""

import contextlib
import shutil
import sys
from collections import Counter, defaultdict

import numpy as np
from common import parser_for, show

from leafnet import Identifier
from leafnet.cli.main import main as leafnet
from leafnet.inference.evidence import Evidence
from leafnet.inference.inputs import Picture
from leafnet.inference.synonyms import synonyms
from leafnet.inference.verify import judge, read_photo
from leafnet.tables import read_csv, write_csv

PARTS = ("tags", "small", "synonyms", "offtypes")
LEAVES = 3


def read_set(folder):
    rows = read_csv(folder / "labels.csv")
    for row in rows:
        row.update(path=str(folder / row["path"]), label=row.get("cultivar") or row["species"])
        row.setdefault("group", "")
    return rows


def by(rows, key):
    found = defaultdict(list)
    for row in rows:
        found[key(row)].append(row)
    return found


def fit(rows, work):
    """A run on these rows, in this process. It replaces the one before, as each holds the networks' weights."""
    shutil.rmtree(work / "run", ignore_errors=True)
    columns = ["path", "label", "group"] if rows[0]["group"] else ["path", "label"]
    write_csv(work / "photos.csv", rows, columns)
    with contextlib.redirect_stdout(sys.stderr):
        assert leafnet(["fit", str(work / "photos.csv"), "--run_dir", str(work / "run")]) == 0
    return work / "run"


def look(run, rows, by_plant):
    """The model's card, and for each test plant its class and the evidence of each photo."""
    model, plants = Identifier(run), defaultdict(list)
    for row, seen in zip(rows, model.look([Picture("", row["path"]) for row in rows]), strict=True):
        if (evidence := read_photo(model.card, "", seen)[1]) is not None:
            plants[row["label"], row["group"] if by_plant else ""].append(evidence)
    return model.card, [(name, photos) for (name, _), photos in plants.items()]


def outcomes(card, plants, draws, leaves=LEAVES):
    """The count of each outcome for each kind of tag."""
    classes, counts = card.taxonomy.classes, defaultdict(Counter)
    means = by(plants, lambda plant: plant[0])
    for seed in range(draws):
        random = np.random.default_rng(seed)
        for name, photos in plants:
            plant = Evidence.joined([photos[place] for place in random.permutation(len(photos))[:leaves]]).pooled()
            others = [label for label, other in enumerate(classes) if other != name]
            # The class that the test photos of this one are most like: the hardest swap that there is.
            scores = Evidence.joined([photo for _, found in means[name] for photo in found]).pooled().logits[0]
            tags = {"wrong": random.choice(others), "nearest": max(others, key=scores.__getitem__)}
            if name in classes:
                tags["true"] = classes.index(name)
            else:
                tags = {f"stranger, {kind}": label for kind, label in tags.items()}
            for kind, label in tags.items():
                counts[kind][judge(card, plant, classes[label], label).outcome] += 1
    return counts


def tag_row(name, episodes, draws, leaves=LEAVES):
    counts = defaultdict(Counter)
    for card, plants in episodes:
        for kind, found in outcomes(card, plants, draws, leaves).items():
            counts[kind] += found
    row = {"set": name, "plants": sum(len(plants) for _, plants in episodes)}
    for kind in sorted(counts, key=["true", "wrong", "nearest", "stranger, wrong", "stranger, nearest"].index):
        shares = (100 * counts[kind][each] / counts[kind].total() for each in ("agrees", "cannot tell", "contradicts"))
        row[kind] = " / ".join(f"{share:.1f}" for share in shares)
    return row


def tag_episodes(data, work):
    """Pairs of a name and its episodes, which are results of `look`."""
    for name in ("leaves100", "passiflora-a", "coca16"):
        rows = read_set(data / name)
        splits, has_plants = by(rows, lambda row: row["split"]), bool(rows[0]["group"])
        yield name, [look(fit(splits["train"], work), splits["test"], has_plants)]
        left_out = sorted({row["label"] for row in rows})[2::5]
        run = fit([row for row in splits["train"] if row["label"] not in left_out], work)
        yield f"{name}, strangers", [look(run, [row for row in splits["test"] if row["label"] in left_out], has_plants)]
    domains, random = by(read_set(data / "leafsnap15"), lambda row: row["domain"]), np.random.default_rng(0)
    for source, target in (("lab", "field"), ("field", "lab")):
        episodes = []
        for _ in range(2):
            classes = by(domains[source], lambda row: row["label"]).values()
            train = [row for rows in classes for row in random.permutation(rows)[:3]]
            episodes.append(look(fit(train, work), domains[target], by_plant=False))
        yield f"leafsnap15, {source} to {target}", episodes


def small_episodes(data, work):
    for name in ("leaves100", "passiflora-a", "coca16", "leafsnap15"):
        rows, random, episodes = read_set(data / name), np.random.default_rng(0), []
        classes = by([row for row in rows if row.get("domain") != "lab"], lambda row: row["label"])
        by_plant = name in ("passiflora-a", "coca16")
        for _ in range(4):
            train, test = [], []
            for label in random.permutation(sorted(classes))[:5]:
                photos = list(random.permutation(classes[label]))
                plants = list(dict.fromkeys(row["group"] for row in photos))[:2]
                seen = [row for row in photos if row["group"] in plants] if by_plant else photos[:5]
                train += seen[:5]
                test += [row for row in photos if row not in seen][:12]
            episodes.append(look(fit(train, work), test, by_plant))
        yield name, episodes


def plant_of(row):
    return row["group"] or row["path"]


def synonym_row(data, name, work, step):
    rows, places, findings, others = read_set(data / name), [], [], []
    for seed, (label, members) in list(enumerate(by(rows, lambda row: row["label"]).items()))[::step]:
        plants = np.random.default_rng(seed).permutation(sorted(set(map(plant_of, members))))
        moved = set(plants[: len(plants) // 2])
        renamed = [row | {"label": "twin"} if row["label"] == label and plant_of(row) in moved else row for row in rows]
        pairs = synonyms(fit(renamed, work)).pairs
        place = next((n for n, pair in enumerate(pairs) if {pair.first, pair.second} == {label, "twin"}), np.inf)
        places.append(place)
        findings.append(place < np.inf and pairs[place].finding == "cannot be told apart")
        others.append(sum(pair.finding == "cannot be told apart" for pair in pairs) - findings[-1])
    return {
        "set": name,
        "classes split": len(places),
        "first": f"{np.mean(np.array(places) == 0):.0%}",
        "in the top three": f"{np.mean(np.array(places) < 3):.0%}",
        "called 'cannot be told apart'": f"{np.mean(findings):.0%}",
        "other pairs called so": f"{np.mean(others):.1f}",
    }


def off_type_row(data, name, work):
    rows, found, planted, alarms, clean = read_set(data / name), 0, 0, 0, 0
    classes = by(rows, lambda row: row["label"])
    for seed in range(4):
        random = np.random.default_rng(seed)
        names = random.permutation(sorted(classes))
        count = len(names) // 5
        moved = {plant_of(random.choice(classes[names[n]])): names[count + n] for n in range(count)}
        run = fit([row | {"label": str(moved.get(plant_of(row), row["label"]))} for row in rows], work)
        paths = {row["path"] for row in rows if plant_of(row) in moved}
        are_moved = [plant.paths[0] in paths for plant in synonyms(run).off_types]
        found, alarms = found + sum(are_moved), alarms + are_moved.count(False)
        planted, clean = planted + count, clean + len(set(map(plant_of, rows))) - count
    return {"set": name, "wrong plants listed": f"{found} of {planted}", "right plants listed": f"{alarms / clean:.1%}"}


def main():
    parser = parser_for(__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--sets", nargs="+", default=["passiflora-a", "leaves100"], help="for synonyms and offtypes")
    parser.add_argument("--draws", type=int, default=20)
    parser.add_argument("--step", type=int, default=1, help="for synonyms, split only every so many classes")
    options = parser.parse_args()
    data, work = options.data, options.work / "verify"
    for part, episodes_of in (("tags", tag_episodes), ("small", small_episodes)):
        if part in options.parts:
            found = list(episodes_of(data, work))
            for leaves in (LEAVES, 1):
                print(f"{part}, plants of {leaves}: % agrees / cannot tell / contradicts, by the kind of tag")
                show([tag_row(name, episodes, options.draws, leaves) for name, episodes in found])
    if "synonyms" in options.parts:
        show([synonym_row(data, name, work, options.step) for name in options.sets])
    if "offtypes" in options.parts:
        show([off_type_row(data, name, work) for name in options.sets])


if __name__ == "__main__":
    main()
