"""Verdicts and tag checks. The rates are measured on plants that are drawn first, and then scored by a fitted model."""

from collections import Counter

import numpy as np
import pytest
from conftest import calibrated, evidence
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from leafnet import PrototypeClassifier
from leafnet.decision.calibration import Calibration
from leafnet.decision.evidence import Evidence
from leafnet.decision.held_out import HeldOut
from leafnet.decision.verdicts import decide

WIDTH = 60


class Orchard:
    """Features of leaves: what the species shares, and a deviation for the class, the plant and the leaf."""

    def __init__(self, seed, classes=8, plant_spread=1.0, leaf_spread=1.0):
        self.random, self.spreads = np.random.default_rng(seed), (plant_spread, leaf_spread)
        self.means = 3 * self.random.normal(size=WIDTH) + 0.7 * self.random.normal(size=(classes, WIDTH))

    def draw(self, plants_a_class, leaves):
        plants = np.repeat(np.arange(len(self.means) * plants_a_class), leaves)
        labels, deviations = plants % len(self.means), self.random.normal(size=(plants[-1] + 1, WIDTH))
        noise = self.spreads[0] * deviations[plants] + self.spreads[1] * self.random.normal(size=(len(plants), WIDTH))
        return self.means[labels] + noise, labels, plants

    def fit(self, plants_a_class, leaves=3):
        features, labels, plants = self.draw(plants_a_class, leaves)
        model = PrototypeClassifier().fit(features, labels, folds=plants // len(self.means))
        held_out = HeldOut(model.held_out_, labels, *[plants.astype(str)] * 3)
        return model, held_out, Calibration.fit(held_out)


def tally(calibration, leaves, labels, plants, **rates):
    counts = Counter()
    for plant in np.unique(plants):
        decision, truth = decide(calibration, leaves.take(plants == plant), **rates), labels[plants == plant][0]
        counts.update(["plants", decision.verdict, f"true tag {decision.check(truth)}"])
        counts.update([f"wrong tag {decision.check(truth - 1)}"])
    return counts


@pytest.mark.parametrize(("plants_a_class", "leaves"), [(2, 1), (2, 4), (4, 1), (4, 4)])
def test_the_rates_hold_for_new_plants_and_for_training_plants(plants_a_class, leaves):
    new, training = Counter(), Counter()
    for seed in range(20):
        orchard = Orchard(seed, 8, *[0.6 + seed / 40] * 2)  # From classes that are easy to ones that are hard.
        model, held_out, calibration = orchard.fit(plants_a_class)
        features, labels, plants = orchard.draw(10, leaves)
        new += tally(calibration, model.evidence(features), labels, plants)
        training += tally(calibration, held_out.evidence, held_out.labels, np.arange(len(held_out)))
    for counts in (new, training):
        assert counts["true tag agrees"] >= 0.95 * counts["identified"] > 0
        assert counts["true tag contradicts"] <= 0.03 * counts["plants"]
        assert counts["unknown"] <= 0.07 * counts["plants"]
        assert counts["wrong tag contradicts"] > 0.3 * counts["plants"]


def test_stricter_rates_are_kept_too():
    counts = Counter()
    for seed in range(20):
        orchard = Orchard(seed)
        model, _, calibration = orchard.fit(5)
        features, labels, plants = orchard.draw(10, 1)
        counts += tally(calibration, model.evidence(features), labels, plants, precision=0.99, error_rate=0.01)
    assert counts["true tag agrees"] >= 0.985 * counts["identified"] > 100
    assert counts["true tag contradicts"] <= 0.012 * counts["plants"]


def test_the_correlation_of_leaves_is_measured_or_left_unstated():
    def measured(*spreads):
        return np.mean([Orchard(seed, 30, *spreads).fit(4, leaves=4)[2].leaf_correlation for seed in range(3)])

    assert measured(0.3, 2.5) < 0.25 and measured(1.7, 0.3) > 0.65
    assert Orchard(0).fit(4, leaves=1)[2].leaf_correlation is None


def test_no_answer_is_invented_to_vouch_for_a_few_real_ones():
    labels, names = np.arange(20) % 2, np.arange(20).astype(str)
    logits = np.eye(2)[np.where(np.arange(20) < 3, 1 - labels, labels)]
    calibration = Calibration.fit(HeldOut(evidence(logits), labels, names, names, names))
    assert decide(calibration, evidence([[1.0, 0]])).verdict == "uncertain"


@pytest.mark.parametrize("plants_a_class", [2, 5])
def test_a_foreign_leaf_is_unknown_even_in_another_set_up_and_for_a_small_model(plants_a_class):
    model, _, calibration = Orchard(0, classes=5).fit(plants_a_class, leaves=1)
    features, labels, plants = Orchard(1).draw(5, 1)
    foreign = model.evidence(features)._replace(shift=np.ones(len(features)))
    assert tally(calibration, foreign, labels % 5, plants)["unknown"] == len(plants)


def test_a_leaf_that_is_clearly_of_one_class_and_near_it_is_never_unknown():
    calibration = calibrated(usual_novelty=0.4, distance_limit=5.0)
    verdicts = [decide(calibration, evidence([[lead, 0.0]], novelty=0.9)).verdict for lead in (9, 0.5)]
    assert verdicts == ["uncertain", "unknown"]


def test_more_leaves_are_surer_unless_they_disagree():
    leaf = evidence([[2.0, 0, 0]])
    confidences = [decide(calibrated(), Evidence.joined([leaf] * count)).log_probabilities[0] for count in (1, 2, 5)]
    assert confidences[0] < confidences[1] < confidences[2]
    mixed = decide(calibrated(), evidence([[20.0, 0, 0], [0, 8, 0]]))
    assert mixed.is_mixed and mixed.verdict == "uncertain"
    assert [mixed.check(tag) for tag in range(3)] == ["cannot tell", "cannot tell", "contradicts"]


CALIBRATIONS = [Orchard(0).fit(3)[2], calibrated(), Calibration()]
LOGITS = arrays(float, st.tuples(st.integers(1, 4), st.integers(2, 9)), elements=st.floats(-30, 30))


@settings(derandomize=True, deadline=None, database=None, max_examples=300)
@given(st.sampled_from(CALIBRATIONS), LOGITS, st.floats(0, 1), st.floats(0, 1))
def test_a_plant_agrees_with_the_tag_that_it_is_identified_as_and_with_no_other(calibration, logits, novelty, shift):
    leaves = evidence(logits, novelty)._replace(shift=np.full(len(logits), shift), distance=np.full(len(logits), -9))
    decision = decide(calibration, leaves)
    outcomes = [decision.check(tag) for tag in range(logits.shape[1])]
    is_identified = decision.verdict == "identified"
    assert [tag for tag, outcome in enumerate(outcomes) if outcome == "agrees"] == [decision.best] * is_identified
    assert outcomes[decision.best] != "contradicts"
    if is_identified:
        assert all(outcomes[tag] == "contradicts" for tag in np.flatnonzero(decision.log_probabilities < np.log(0.01)))
