"""Whether a model that an earlier release fitted keeps its labels with today's leaf finder.

    python bench/upgrade.py DATA RELEASE

RELEASE is a checkout of that release, such as `git worktree add ../format-3 72d0452`. It fits each set with
quick.yaml. The finder learnt from none of the test photos, but from some of leafsnap15's specimens.
"""

import os
import subprocess
import sys
from pathlib import Path

from common import leafnet, parser_for, show

from leafnet import Identifier
from leafnet.tables import read_csv, write_csv

SETS = ("leafsnap15", "grapevine60", "leaves100", "passiflora-a", "coca16", "silva20")


def table_of(folder):
    """leafsnap15 has no split: half of its lab photos train, and the other half of all its photos test."""
    rows = read_csv(folder / "labels.csv")
    for number, row in enumerate(rows):
        split = row.get("split") or ("test" if number % 2 else "train" if row["domain"] == "lab" else None)
        if split:
            yield {"path": str(folder / row["path"]), "label": row.get("species") or row["cultivar"], "split": split}


if __name__ == "__main__":
    parser = parser_for(__doc__)
    parser.add_argument("release", type=Path)
    parser.add_argument("--sets", nargs="*", default=SETS, choices=SETS)
    options = parser.parse_args()
    work, results = options.work.resolve(), []
    for name in options.sets or SETS:
        if not (work / f"released-{name}/results.json").exists():
            write_csv(table := work / f"{name}.csv", list(table_of(options.data / name)))
            command = leafnet("fit --config quick.yaml --data.root", table, "--run_dir", work / f"released-{name}")
            environment = os.environ | {"PYTHONPATH": "", "LEAFNET_CACHE": str(work / "released-cache")}
            subprocess.run(command, cwd=options.release, env=environment, check=True, stdout=sys.stderr)
    for name in options.sets:
        truth = {row["path"]: row["label"] for row in table_of(options.data / name)}
        before = {row["path"]: row["label"] for row in read_csv(work / f"released-{name}/predictions.csv")}
        answers = Identifier(work / f"released-{name}").predict(list(before))
        after = dict(zip(before, (answer.label for answer in answers), strict=True))
        pairs = {"same label": (before, after), "right before": (before, truth), "right after": (after, truth)}
        counts = {key: sum(one[path] == other[path] for path in before) for key, (one, other) in pairs.items()}
        results.append({"set": name, "photos": len(before), **counts})
    if results:
        show([*results, {key: "all" if key == "set" else sum(row[key] for row in results) for key in results[0]}])
