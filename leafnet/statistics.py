"""Intervals, tests and scores of trust."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

Z_95 = 1.959964


def wilson_interval(accuracy: float, count: int) -> list[float]:
    """The 95% interval of an accuracy that was measured on `count` independent images.

    >>> [round(end, 3) for end in wilson_interval(0.625, 240)]
    [0.562, 0.684]
    """
    if not count:
        return [0.0, 1.0]
    weight = Z_95**2 / count
    centre = (accuracy + weight / 2) / (1 + weight)
    half = Z_95 * math.sqrt(accuracy * (1 - accuracy) / count + weight / (4 * count)) / (1 + weight)
    return [max(centre - half, 0.0), min(centre + half, 1.0)]


def accuracy_rows(scores: Mapping[str, Any]) -> list[dict[str, str]]:
    """One part of results.json as a table, finest rank first."""
    return [
        {
            "rank": rank,
            "top-1": f"{scores[rank]['accuracy']:.2%}",
            "95% interval": "{:.1%} to {:.1%}".format(*scores[rank]["interval"]),
            "top-5": f"{scores[rank]['top5']:.2%}",
            "class-averaged": f"{scores[rank]['class_averaged']:.2%}",
        }
        for rank in reversed(scores["ranks"])
    ]


def paired_test(differences: Sequence[float] | np.ndarray) -> float:
    """The two-sided p-value that two settings do equally well, from each image's difference in being right.

    It flips the differences' signs at random. With one run a side that is McNemar's exact test, and is done exactly.

    >>> paired_test([1] * 6 + [0] * 100)
    0.03125
    """
    from scipy.stats import binomtest

    values = np.asarray(differences, dtype=float)
    values = values[np.abs(values) > 1e-9]
    if not len(values):
        return 1.0
    sizes, counts = np.unique(np.abs(values).round(9), return_counts=True)
    if len(sizes) == 1:
        return float(binomtest(int((values > 0).sum()), len(values)).pvalue)
    totals = (2 * np.random.default_rng(0).binomial(counts, 0.5, (20_000, len(sizes))) - counts) @ sizes
    return float((1 + np.sum(np.abs(totals) >= abs(values.sum()) - 1e-6)) / (1 + len(totals)))


def reliability(confidence: np.ndarray, right: np.ndarray, bins: int = 15) -> tuple[list[dict[str, float]], float]:
    """Each occupied bin's count, mean confidence and accuracy; and the expected calibration error."""
    bin_of = np.minimum((confidence * bins).astype(int), bins - 1)
    rows = [
        {
            "count": int(inside.sum()),
            "confidence": float(confidence[inside].mean()),
            "accuracy": float(right[inside].mean()),
        }
        for inside in (bin_of == number for number in np.unique(bin_of))
    ]
    return rows, sum(row["count"] * abs(row["confidence"] - row["accuracy"]) for row in rows) / len(confidence)
