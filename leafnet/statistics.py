"""Intervals, tests and scores of trust."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

Z_95 = 1.959964


def wilson_interval(accuracy: float, count: int) -> list[float]:
    """The 95% interval of an accuracy that was measured on `count` independent images.

    >>> [round(end, 3) for end in wilson_interval(0.625, 240)]
    [0.562, 0.684]
    """
    weight = Z_95**2 / count
    centre = (accuracy + weight / 2) / (1 + weight)
    half = Z_95 * math.sqrt(accuracy * (1 - accuracy) / count + weight / (4 * count)) / (1 + weight)
    return [max(centre - half, 0.0), min(centre + half, 1.0)]


def accuracy_by_frequency(
    split: Iterable[Mapping[str, Any]], predictions: Iterable[Mapping[str, Any]]
) -> dict[str, dict[str, Any]]:
    """Accuracy for the `rare` classes, which have fewer training images than the mean class, and the `common` ones.

    The arguments are the rows of split.csv and of predictions.csv. The result is empty unless the largest class has
    at least twice the training images of the smallest.

    >>> split = [{"split": "train", "label": name} for name in "aaab"]
    >>> accuracy_by_frequency(split, [{"truth": "a", "label": "a"}, {"truth": "b", "label": "a"}])["rare"]
    {'count': 1, 'accuracy': 0.0, 'classes': 1, 'training_images': [1, 1]}
    """
    sizes = Counter(row["label"] for row in split if row["split"] == "train")
    if not sizes or max(sizes.values()) < 2 * min(sizes.values()):
        return {}
    mean_size = sizes.total() / len(sizes)
    parts: dict[str, list[Mapping[str, Any]]] = {"rare": [], "common": []}
    for row in predictions:
        parts["rare" if sizes[row["truth"]] < mean_size else "common"].append(row)
    scores = {}
    for name, rows in parts.items():
        if class_sizes := [sizes[label] for label in {row["truth"] for row in rows}]:
            scores[name] = {
                "count": len(rows),
                "accuracy": sum(row["label"] == row["truth"] for row in rows) / len(rows),
                "classes": len(class_sizes),
                "training_images": [min(class_sizes), max(class_sizes)],
            }
    return scores


def mistake_notes(scores: Mapping[str, Any]) -> list[str]:
    """Sentences on the severity of the mistakes, and on rare and common classes, from one part of results.json."""
    notes = []
    if scores.get("mistake_severity"):
        ranks = scores["ranks"]
        notes.append(
            f"Mistake severity: {scores['mistake_severity']:.2f}, from 1 (the {ranks[-2]} is right) to {len(ranks)} "
            f"(even the {ranks[0]} is wrong)."
        )
    for name, part in scores.get("by_frequency", {}).items():
        least, most = part["training_images"]
        notes.append(
            f"{name.capitalize()} classes ({part['classes']:,}, with {least:,} to {most:,} training images each): "
            f"{part['accuracy']:.1%} of {part['count']:,} images right."
        )
    return notes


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
