"""What a run scored on each image, and intervals for the mean and the difference of repeated runs."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from leafnet.runs import RunFolder
from leafnet.saved_card import saved_card
from leafnet.statistics import Z_95, wilson_interval

TOP_1, DISTANCE, SEVERITY = "top-1", "taxonomic distance", "mistake severity"
# One run's value of one measure, for each image. The run's score is their mean.
Outcomes = Mapping[str, float]


def read_outcomes(
    run: RunFolder, split: list[dict[str, str]], answers: list[dict[str, str]], scores: Mapping[str, Any]
) -> dict[str, Outcomes]:
    """Whether each answer is right at each rank, its taxonomic distance, and its share in the mistakes' severity.

    `split` and `answers` are the rows of split.csv and predictions.csv, and `scores` is their part of results.json.
    An image is known by its content and its name, so that data which was moved still pairs.
    """
    is_right = np.array([row["label"] == row["truth"] for row in answers], dtype=float)
    measures: dict[str, Any] = {TOP_1: is_right}
    if card := saved_card(run.model) if len(scores["ranks"]) > 1 else None:
        is_wrong, distance = 1 - is_right, 1 - is_right
        for depth, rank in reversed(list(enumerate(card.taxonomy.ranks[:-1]))):
            ancestor = {lineage[-1]: lineage[depth] for lineage in card.taxonomy.lineages}
            measures[rank] = [ancestor.get(row["label"]) == ancestor[row["truth"]] for row in answers]
            distance += np.logical_not(measures[rank])
            if scores.get("rank_rule") == "sum":  # The table's column for a rank is the taxon with the greatest sum.
                measures[rank] = [row.get(rank) == ancestor[row["truth"]] for row in answers]
        measures[DISTANCE] = distance
        if is_wrong.any():
            # The delta method turns a ratio of means into a mean, with the same value and sampling error.
            severity = distance.sum() / is_wrong.sum()
            measures[SEVERITY] = severity + (distance - severity * is_wrong) / is_wrong.mean()
    hashes = {row["path"]: row["hash"] for row in split}
    images = [f"{hashes.get(row['path'], '')} {Path(row['path']).name} {row['truth']}" for row in answers]
    return {name: dict(zip(images, map(float, values), strict=True)) for name, values in measures.items()}


def accuracy_interval(accuracies: Sequence[float], images: int) -> tuple[float, float]:
    """The 95% interval of the runs' mean. More runs shrink the share of their spread, but not that of the images."""
    mean = float(np.mean(accuracies))
    spread = np.std(accuracies, ddof=1) / np.sqrt(len(accuracies)) if len(accuracies) > 1 else 0.0
    below, above = np.hypot(np.array(wilson_interval(mean, images)) - mean, Z_95 * spread)
    return max(mean - below, 0.0), min(mean + above, 1.0)


class Difference(NamedTuple):
    """A mean difference with its 95% interval, and its value on each image."""

    mean: float
    low: float
    high: float
    by_image: np.ndarray


def paired_difference(
    runs: Sequence[Outcomes], baseline: Sequence[Outcomes], informative: int | None = None
) -> Difference | None:
    """The mean of `runs` less that of `baseline`, on the images that both scored; or None if there are none.

    Images and runs are both taken as random. With `d` each of the `n` images' difference of means, the variance is

        (sum((d - mean(d))**2) + 1) / n**2  +  _run_variance(runs)  +  _run_variance(baseline)

    The 1 is Agresti and Min's correction, without which a few images would decide. The quantile is Student's, with
    Satterthwaite's degrees of freedom. If a measure rests on only `informative` images, as the severity does on the
    mistakes, that number takes the place of `n` in the correction and the degrees of freedom.

    >>> right, half = {str(i): 1.0 for i in range(100)}, {str(i): float(i % 2) for i in range(100)}
    >>> [round(value, 2) for value in paired_difference([right], [half])[:3]]
    [0.5, 0.4, 0.6]
    """
    from scipy.special import stdtrit

    ours, theirs = _by_image(runs), _by_image(baseline)
    shared = [image for image in ours if image in theirs]
    if not shared:
        return None
    by_image = np.array([_mean(ours[image]) - _mean(theirs[image]) for image in shared])
    mean, count = float(by_image.mean()), len(shared)
    informative = min(informative or count, count)
    of_images = np.square(by_image - mean).sum() / count**2 + 1 / informative**2
    variances = np.array([of_images, _run_variance(runs, ours), _run_variance(baseline, theirs)])
    freedoms = np.maximum([informative - 1, len(runs) - 1, len(baseline) - 1], 1)
    freedom = variances.sum() ** 2 / (variances**2 / freedoms).sum()
    half = float(stdtrit(freedom, 0.975) * np.sqrt(variances.sum()))
    return Difference(mean, mean - half, mean + half, by_image)


def _mean(values: list[float]) -> float:
    return sum(values) / len(values)  # For a few values, numpy takes 30 times as long.


def _by_image(runs: Sequence[Outcomes]) -> dict[str, list[float]]:
    values = defaultdict(list)
    for run in runs:
        for image, value in run.items():
            values[image].append(value)
    return values


def _run_variance(runs: Sequence[Outcomes], by_image: dict[str, list[float]]) -> float:
    """What it adds to the variance of the runs' mean that one run is better than another as a whole.

    Runs also disagree by chance on single images. That is in the images' variance already, so it is taken off here.
    """
    if len(runs) < 2:
        return 0.0
    squares = sum(sum(value**2 for value in values) - sum(values) * _mean(values) for values in by_image.values())
    repeats = sum(len(values) - 1 for values in by_image.values())
    by_chance = squares / max(repeats, 1) / len(runs[0])
    return max(float(np.var([_mean(list(run.values())) for run in runs], ddof=1)) - by_chance, 0.0) / len(runs)
