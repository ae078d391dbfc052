"""The severity of mistakes, and accuracy for rare and common classes."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from scipy.stats import binomtest

from leafnet.report.compare import compare
from leafnet.runs import RunFolder
from leafnet.statistics import accuracy_by_frequency, mistake_notes, paired_ratio_test
from leafnet.tables import read_csv


def test_compare_tests_each_rank_and_the_severity(leaves, pel_run, quick_run):
    lineage = {row["species"]: [row["family"], row["genus"], row["species"]] for row in read_csv(leaves / "labels.csv")}
    wrong = []
    for run in (pel_run, quick_run):
        rows = read_csv(run / "predictions.csv")
        wrong.append(np.array([np.not_equal(lineage[row["label"]], lineage[row["truth"]]) for row in rows]))
    distances = [each.sum(axis=1) for each in wrong]
    severities = [each[each > 0].mean() for each in distances]
    rows = compare([pel_run, quick_run]).rows
    for run, row, distance, severity in zip((pel_run, quick_run), rows, distances, severities, strict=True):
        scores = RunFolder(run).read_results()["test"]
        assert (scores["taxonomic_distance"], scores["mistake_severity"]) == pytest.approx((distance.mean(), severity))
        assert (row["taxonomic distance"], row["mistake severity"]) == (f"{distance.mean():.3f}", f"{severity:.3f}")
        assert f"Mistake severity: {severity:.2f}" in mistake_notes(scores)[0]
    first, second = (each[:, 1] for each in wrong)
    assert rows[1]["genus p"] == f"{binomtest(int((first & ~second).sum()), int((first != second).sum())).pvalue:.3g}"
    assert rows[1]["mistake severity difference"] == f"{severities[1] - severities[0]:+.3f}"


def test_a_run_whose_checkpoint_was_deleted_still_compares(pel_run, quick_run):
    shutil.copytree(pel_run, "light", ignore=shutil.ignore_patterns("checkpoints"))
    row = compare([quick_run, Path("light")]).rows[1]
    assert "p" in row and "mistake severity" not in row


def test_fewer_mistakes_are_not_taken_for_milder_ones():
    random = np.random.default_rng(0)

    def outcomes(error_rate, severities):
        is_wrong = random.random(400) < error_rate
        return np.stack([is_wrong * random.choice(severities, 400), is_wrong], axis=1).astype(float)

    equal = [paired_ratio_test(outcomes(0.2, [1, 2, 3]), outcomes(0.5, [1, 2, 3])) for _ in range(100)]
    assert 0.01 <= np.mean(np.less(equal, 0.05)) <= 0.11
    assert paired_ratio_test(outcomes(0.3, [1, 1, 2]), outcomes(0.3, [1, 2, 3])) < 0.001


def test_rare_classes_are_those_below_the_mean_size():
    split = [{"split": "train", "label": name} for name in "a" * 9 + "bbc"] + [{"split": "test", "label": "c"}] * 20
    answers = [{"truth": truth, "label": label} for truth, label in ("aa", "aa", "ba", "bb", "ca", "da")]
    found = accuracy_by_frequency(split, answers)
    assert found["common"] == {"count": 2, "accuracy": 1, "classes": 1, "training_images": [9, 9]}
    assert found["rare"] == {"count": 4, "accuracy": 0.25, "classes": 3, "training_images": [0, 2]}
    assert "25.0% of 4 images" in mistake_notes({"by_frequency": found})[0]
    assert accuracy_by_frequency(split[9:11], answers) == {}
