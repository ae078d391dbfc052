"""The estimator of whitened prototypes, on arrays."""

import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from sklearn.base import clone
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import StandardScaler

from leafnet import PrototypeClassifier


def held_out_accuracy(model, labels):
    return (model.held_out_.logits.argmax(axis=1) == labels[model.held_out_rows_]).mean()


def test_it_needs_no_lightning():
    script = "import sys, leafnet.fewshot.fit; sys.exit('lightning' in sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)


def test_pure_noise_scores_at_chance():
    labels, features = np.arange(150) % 50, np.random.default_rng(0).normal(size=(150, 400))
    assert held_out_accuracy(PrototypeClassifier([200, 200]).fit(features, labels), labels) < 0.08


def test_the_telling_block_and_the_telling_view_are_chosen():
    random, labels = np.random.default_rng(0), np.arange(150) % 50
    features = random.normal(size=(150, 2, 64))
    features[:, 0, :32] += 1.5 * random.normal(size=(50, 32))[labels]
    model = clone(PrototypeClassifier([32, 32])).fit(features, labels)
    weights = model.head_.block_weights
    assert model.views_ == 1 and weights[0] > 5 * weights[1] and held_out_accuracy(model, labels) > 0.9


@pytest.mark.parametrize("sizes", [[200, 6], [60, 60, 60], [3, 40, 8, 100, 20] * 3])
def test_uneven_classes_do_about_as_well_as_a_linear_probe(sizes):
    random = np.random.default_rng(0)
    means, mixing = 0.5 * random.normal(size=(len(sizes), 40)), random.normal(size=(40, 40)) / 6 + np.eye(40) / 2

    def draw(labels):
        return (means[labels] + random.normal(size=(len(labels), 40))) @ mixing

    labels, tested = np.repeat(np.arange(len(sizes)), sizes), np.arange(3000) % len(sizes)
    features, unseen = draw(labels), draw(tested)
    scaler = StandardScaler().fit(features)
    probe = LogisticRegression().fit(scaler.transform(features), labels).score(scaler.transform(unseen), tested)
    assert PrototypeClassifier().fit(features, labels).score(unseen, tested) > probe - 0.02


def test_what_is_named_as_noise_no_longer_decides_the_class():
    random, labels, light = np.random.default_rng(0), np.arange(150) % 50, np.eye(16)[:8]
    shapes, sittings = random.normal(size=(50, 16)) * (1 - light.sum(0)), random.normal(size=(50, 8)) @ light
    features = (shapes + sittings)[labels] + 0.2 * random.normal(size=(150, 16))
    another_day = shapes + random.normal(size=(50, 8)) @ light

    def right(noise):
        model = PrototypeClassifier().fit(features, labels, folds=np.arange(150) // 50, noise=noise)
        return model.score(another_day, np.arange(50))

    assert right(None) < 0.7 and right((np.arange(150), random.normal(size=(150, 8)) @ light)) > 0.9


def test_every_leaf_of_a_large_collection_is_scored_held_out():
    random, labels = np.random.default_rng(0), np.arange(6000) % 20
    model = PrototypeClassifier().fit(np.eye(20)[labels] + 0.1 * random.normal(size=(6000, 20)), labels)
    assert model.held_out_rows_.tolist() == list(range(6000)) and held_out_accuracy(model, labels) == 1


def test_partial_fit_gives_the_class_means_of_all_the_leaves_and_scores_the_new_ones_held_out():
    random, labels = np.random.default_rng(0), np.array(list("abc") * 4 + list("cd") * 20)
    features = random.normal(size=(52, 200))
    model = PrototypeClassifier().fit(features[:12], labels[:12]).partial_fit(features[12:], labels[12:])
    means = [features[labels == name].mean(axis=0) for name in "abcd"]
    assert model.classes_.tolist() == list("abcd") and np.allclose(model.head_.class_means, means, atol=1e-5)
    assert model.score(features[12:], labels[12:]) > 0.95
    assert (model.classes_[model.held_out_.logits.argmax(axis=1)] == labels[12:]).mean() < 0.7


@pytest.mark.skipif(sys.platform != "linux", reason="It reads /proc.")
@pytest.mark.parametrize(("mode", "is_kept"), [("r+", False), ("c", True)])
def test_features_in_a_file_leave_memory_once_read_and_keep_their_values(mode, is_kept):
    labels = np.arange(4000) % 4
    values = (np.random.default_rng(0).normal(size=(4000, 64)) + labels[:, None]).astype(np.float32)
    np.zeros_like(values).tofile("features.f32")
    features = np.memmap("features.f32", np.float32, mode, shape=values.shape)
    features[:] = values
    model = PrototypeClassifier().fit(features[:, :32], labels)
    mapping = Path("/proc/self/smaps").read_text().partition(str(Path("features.f32").resolve()))[2]
    assert (int(re.search(r"Rss: +(\d+)", mapping)[1]) > 0) == is_kept
    assert np.array_equal(features, values)
    assert np.array_equal(model.held_out_.logits, PrototypeClassifier().fit(values[:, :32], labels).held_out_.logits)
