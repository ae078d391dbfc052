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
from leafnet.saved_card import saved_card
from leafnet.statistics import accuracy_by_frequency, paired_ratio_test, paired_test, wilson_interval
from leafnet.tables import read_csv

REPEATED = ("seed_everything", "data.split_seed", "test_curve")
TOP_1, DISTANCE, SEVERITY = "top-1", "taxonomic distance", "mistake severity"


@dataclass
class ScoredRun:
    run: RunFolder
    settings: dict[str, Any]
    results: dict[str, Any]
    part: str
    # For each measure, each image's value, by its content hash and name, so that moved data still pairs.
    outcomes: dict[str, dict[str, float]]
    by_frequency: dict[str, dict[str, Any]]

    @classmethod
    def load(cls, run: RunFolder) -> "ScoredRun":
        results = run.read_results()
        part = "test" if "test" in results else "cross_validation"
        if part not in results:
            raise LeafnetError(f"{run.path} trained on every image, and has no score to compare.")
        split = read_csv(run.split) if run.split.exists() else []
        hashes = {row["path"]: row["hash"] for row in split}
        rows = read_csv(run.predictions if part == "test" else run.cross_validation)
        images = [f"{hashes.get(row['path'], '')} {Path(row['path']).name} {row['truth']}" for row in rows]
        measures = _measures(run, rows, results[part])
        outcomes = {name: dict(zip(images, values, strict=True)) for name, values in measures.items()}
        settings = {key: value for key, value in experiment_settings(run.read_config()).items() if key not in REPEATED}
        return cls(run, settings, results, part, outcomes, accuracy_by_frequency(split, rows))

    @property
    def scores(self) -> dict[str, Any]:
        return self.results[self.part]


def _measures(run: RunFolder, rows: list[dict[str, str]], scores: dict[str, Any]) -> dict[str, list[float]]:
    """Whether each answer is right, at the finest rank and each coarser one, and its taxonomic distance."""
    measures: dict[str, list[float]] = {TOP_1: [row["label"] == row["truth"] for row in rows]}
    card = saved_card(run.model) if len(scores["ranks"]) > 1 else None
    if card is None:
        return measures
    distance = 1 - np.array(measures[TOP_1], dtype=float)
    for depth, rank in enumerate(card.taxonomy.ranks[:-1]):
        ancestor = {lineage[-1]: lineage[depth] for lineage in card.taxonomy.lineages}
        measures[rank] = [ancestor.get(row["label"]) == ancestor[row["truth"]] for row in rows]
        distance += np.logical_not(measures[rank])
        if scores.get("rank_rule") == "sum":  # The table's column for a rank is the taxon with the greatest sum.
            measures[rank] = [row.get(rank) == ancestor[row["truth"]] for row in rows]
    return measures | {DISTANCE: distance.tolist()}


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
        stated = {name: value for name, value in run.settings.items() if value}  # Old runs lack options that are off.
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
    if any(DISTANCE in row for row in rows):
        notes.append(
            "Taxonomic distance is the mean number of ranks at which an answer is wrong, and mistake severity the "
            "same over the mistakes alone. They are not percentages, and lower is better."
        )
    if any("rare classes" in row for row in rows):
        notes.append("A rare class has fewer training images than the mean class.")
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
    images = max(len({image for run in group for image in run.outcomes[TOP_1]}), lead.scores["count"])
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
    if all(DISTANCE in run.outcomes for run in group):
        distances = np.array([value for run in group for value in run.outcomes[DISTANCE].values()])
        row[DISTANCE] = f"{distances.mean():.3f}"
        row[SEVERITY] = f"{distances[distances > 0].mean():.3f}" if distances.any() else ""
    for name in ("rare", "common"):
        if all(name in run.by_frequency for run in group):
            row[f"{name} classes"] = f"{100 * np.mean([run.by_frequency[name]['accuracy'] for run in group]):.2f}"
    if all("best_test_epoch" in run.results for run in group):
        best = np.mean([run.results["best_test_epoch"]["accuracy"] for run in group])
        row["best test epoch (optimistic)"] = f"{100 * best:.2f}"
    return row


def _mean_outcomes(runs: list[ScoredRun], measure: str) -> dict[str, float]:
    """Each image's mean over the runs that scored it."""
    values = defaultdict(list)
    for run in runs:
        for image, value in run.outcomes[measure].items():
            values[image].append(value)
    return {image: sum(found) / len(found) for image, found in values.items()}


def _against(group: list[ScoredRun], baseline: list[ScoredRun]) -> dict[str, str]:
    measures = [name for name in group[0].outcomes if all(name in run.outcomes for run in group + baseline)]
    if group[0].scores["ranks"] != baseline[0].scores["ranks"]:
        measures = [name for name in measures if name != DISTANCE]  # Distances in two trees have different scales.
    ours, theirs = {}, {}
    for name in measures:
        own, other = _mean_outcomes(group, name), _mean_outcomes(baseline, name)
        shared = [image for image in own if image in other]
        ours[name], theirs[name] = (np.array([means[image] for image in shared]) for means in (own, other))
    if not shared:
        return {"difference": "no shared images"}

    row = {}
    for name in measures:
        differences, prefix = ours[name] - theirs[name], "" if name == TOP_1 else f"{name} "
        mean = differences.mean()
        row[f"{prefix}difference"] = f"{mean:+.3f}" if name == DISTANCE else f"{100 * mean:+.2f}"
        if name == TOP_1:
            row["paired images"] = str(len(shared))
        row[f"{prefix}p"] = f"{paired_test(differences):.3g}"
    if DISTANCE in measures and ours[DISTANCE].any() and theirs[DISTANCE].any():
        pairs = [np.stack([side[DISTANCE], 1 - side[TOP_1]], axis=1) for side in (ours, theirs)]
        severity, baseline_severity = (np.divide(*pair.sum(axis=0)) for pair in pairs)
        row[f"{SEVERITY} difference"] = f"{severity - baseline_severity:+.3f}"
        row[f"{SEVERITY} p"] = f"{paired_ratio_test(*pairs):.3g}"
    return row
