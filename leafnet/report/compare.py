"""Runs side by side: repeats of one setting are averaged, and settings are tested against each other."""

import json
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from leafnet.data.readers.folders import subfolders
from leafnet.errors import LeafnetError, listing
from leafnet.report.published import method_of, published_figure
from leafnet.runs import RunFolder, experiment_settings
from leafnet.statistics import paired_test, wilson_interval
from leafnet.tables import read_csv

REPEATED = ("seed_everything", "data.split_seed", "test_curve")


@dataclass
class ScoredRun:
    run: RunFolder
    settings: dict[str, Any]
    results: dict[str, Any]
    part: str
    # Whether each image was named rightly, by its content hash and path, so that moved data still pairs.
    right: dict[str, bool]

    @classmethod
    def load(cls, run: RunFolder) -> "ScoredRun":
        results = run.read_results()
        part = "test" if "test" in results else "cross_validation"
        if part not in results:
            raise LeafnetError(f"{run.path} trained on every image, and has no score to compare.")
        hashes = {row["path"]: row["hash"] for row in read_csv(run.split)} if run.split.exists() else {}
        rows = read_csv(run.predictions if part == "test" else run.cross_validation)
        right = {
            f"{hashes.get(r['path'], '')} {Path(r['path']).name} {r['truth']}": r["label"] == r["truth"] for r in rows
        }
        settings = {key: value for key, value in experiment_settings(run.read_config()).items() if key not in REPEATED}
        settings.setdefault("parent", None)  # Formats 1 and 2 did not record it.
        return cls(run, settings, results, part, right)

    @property
    def scores(self) -> dict[str, Any]:
        return self.results[self.part]


@dataclass
class Comparison:
    """`rows` has one entry for each setting, all as text. `notes` say how to read them."""

    rows: list[dict[str, str]]
    notes: list[str]


def find_runs(paths: Sequence[str | Path]) -> list[RunFolder]:
    """Each path is a run, or a folder of runs."""
    found = []
    for path in map(Path, paths):
        inside = [] if RunFolder(path).is_run() else [RunFolder(f) for f in subfolders(path) if RunFolder(f).is_run()]
        found += inside or [RunFolder.existing(path)]
    return list({run.path.resolve(): run for run in found}.values())


def compare(paths: Sequence[str | Path]) -> Comparison:
    runs = find_runs(paths)
    unfinished = [run.path for run in runs if not run.results.exists()]
    grouped = defaultdict(list)
    for run in (ScoredRun.load(run) for run in runs if run.results.exists() or len(unfinished) == len(runs)):
        # The same config on other data, or on half of it, is another setting.
        stated = {name: value for name, value in run.settings.items() if value is not None}  # Old runs lack some.
        key = [stated, run.part, run.results["data"].get("as_published"), run.results["data"].get("images")]
        grouped[json.dumps(key, sort_keys=True)].append(run)
    groups = list(grouped.values())
    first = groups[0][0].settings
    names = dict.fromkeys(name for group in groups for name in group[0].settings)
    # An option that only one criterion has is not a difference of its own.
    differing = [n for n in names if len({repr(g[0].settings[n]) for g in groups if n in g[0].settings}) > 1]
    differing += [n for n in names if n.startswith("model.frozen.") and n not in first and n not in differing]

    rows, notes = [], []
    for number, group in enumerate(groups, start=1):
        lead = group[0]
        figure, protocol = published_figure(lead.settings, lead.results)
        row = {"setting": str(number), "method": method_of(lead.settings, lead.scores["ranks"]), **_scores(group)}
        row |= _against(group, groups[0]) if number > 1 else {}
        row |= {"published": figure, "protocol": protocol} if protocol else {}
        row |= {name: str(lead.settings.get(name, "")) for name in differing}
        rows.append(row)
        notes.append(f"Setting {number}: {listing(run.run.path for run in group)}")
        notes += [f"Setting {number}: {w}" for w in dict.fromkeys(w for run in group for w in run.results["warnings"])]
    notes.append(
        "Figures are percentages; sd is over runs. The interval joins the images' sampling error with that spread."
    )
    if len(groups) > 1:
        notes.append("The difference and its p-value are against setting 1, on the images that both scored.")
    if unfinished:
        notes.append(f"Left out, since they have not finished: {listing(unfinished)}.")
    return Comparison(rows, notes)


def _scores(group: list[ScoredRun]) -> dict[str, str]:
    lead = group[0]
    accuracies = np.array([run.scores["accuracy"] for run in group])
    mean, spread = accuracies.mean(), accuracies.std(ddof=1) if len(group) > 1 else 0.0
    # More seeds on the same images shrink the spread of the mean, but not the sampling error.
    images = max(len({image for run in group for image in run.right}), lead.scores["count"])
    gaps = np.hypot(np.array(wilson_interval(mean, images)) - mean, 1.96 * spread / np.sqrt(len(group)))
    scored_on = lead.part.replace("_", "-")
    if lead.scores.get("optimistic"):
        scored_on += " (optimistic)"
    if "part_of" in lead.scores:
        scored_on += " (partial)"
    row = {
        "scored on": scored_on,
        "runs": str(len(group)),
        "images": str(images),
        "top-1": f"{100 * mean:.2f}",
        "sd": f"{100 * spread:.2f}" if len(group) > 1 else "",
        "95% interval": f"{100 * max(mean - gaps[0], 0):.1f} to {100 * min(mean + gaps[1], 1):.1f}",
    }
    for rank in lead.scores["ranks"][-2::-1]:
        row[rank] = f"{100 * np.mean([run.scores[rank]['accuracy'] for run in group]):.2f}"
    if all("best_test_epoch" in run.results for run in group):
        best = np.mean([run.results["best_test_epoch"]["accuracy"] for run in group])
        row["best test epoch (optimistic)"] = f"{100 * best:.2f}"
    return row


def _against(group: list[ScoredRun], baseline: list[ScoredRun]) -> dict[str, str]:
    def share_right(runs: list[ScoredRun]) -> dict[str, float]:
        outcomes = defaultdict(list)
        for run in runs:
            for image, right in run.right.items():
                outcomes[image].append(right)
        return {image: sum(rights) / len(rights) for image, rights in outcomes.items()}

    ours, theirs = share_right(group), share_right(baseline)
    differences = [share - theirs[image] for image, share in ours.items() if image in theirs]
    if not differences:
        return {"difference": "no shared images"}
    return {
        "difference": f"{100 * np.mean(differences):+.2f}",
        "paired images": str(len(differences)),
        "p": f"{paired_test(differences):.3g}",
    }
