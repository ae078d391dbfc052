"""The severity of mistakes, and accuracy for rare and common classes."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from scipy.stats import binomtest

from leafnet.report.compare import Comparison, compare
from leafnet.runs import RunFolder
from leafnet.statistics import accuracy_by_frequency, mistake_notes
from leafnet.tables import read_csv


def test_compare_tests_each_rank_and_the_severity(leaves, pel_run, quick_run):
    lineage = {row["species"]: [row["family"], row["genus"], row["species"]] for row in read_csv(leaves / "labels.csv")}
    wrong = []
    for run in (pel_run, quick_run):
        rows = read_csv(run / "predictions.csv")
        wrong.append(np.array([np.not_equal(lineage[row["label"]], lineage[row["truth"]]) for row in rows]))
    distances = [each.sum(axis=1) for each in wrong]
    severities = [each[each > 0].mean() for each in distances]
    rows = compare([pel_run, quick_run], ranks=True)
    for run, row, distance, severity in zip((pel_run, quick_run), rows, distances, severities, strict=True):
        scores = RunFolder(run).read_results()["test"]
        assert (scores["taxonomic_distance"], scores["mistake_severity"]) == pytest.approx((distance.mean(), severity))
        assert (row["taxonomic distance"], row["mistake severity"]) == pytest.approx((distance.mean(), severity))
        assert f"Mistake severity: {severity:.2f}" in mistake_notes(scores)[0]
    first, second = (each[:, 1] for each in wrong)
    assert rows[1]["genus p"] == binomtest(int((first & ~second).sum()), int((first != second).sum())).pvalue
    assert rows[1]["mistake severity difference"] == pytest.approx(severities[1] - severities[0], abs=1e-6)
    assert "genus" in (plain := compare([pel_run, quick_run])[1]) and "genus p" not in plain


def test_a_run_whose_checkpoint_was_deleted_still_compares(pel_run, quick_run):
    shutil.copytree(pel_run, "light", ignore=shutil.ignore_patterns("checkpoints"))
    row = compare([quick_run, Path("light")], ranks=True)[1]
    assert "p" in row and "mistake severity" not in row
    assert "ranks are not tested" in str(Comparison.of([quick_run, "light"], [], None, ranks=True).notes)


def test_rare_classes_are_those_below_the_mean_size():
    split = [{"split": "train", "label": name} for name in "a" * 9 + "bbc"] + [{"split": "test", "label": "c"}] * 20
    answers = [{"truth": truth, "label": label} for truth, label in ("aa", "aa", "ba", "bb", "ca", "da")]
    found = accuracy_by_frequency(split, answers)
    assert found["common"] == {"count": 2, "accuracy": 1, "classes": 1, "training_images": [9, 9]}
    assert found["rare"] == {"count": 4, "accuracy": 0.25, "classes": 3, "training_images": [0, 2]}
    assert "25.0% of 4 images" in mistake_notes({"by_frequency": found})[0]
    assert accuracy_by_frequency(split[9:11], answers) == {}
