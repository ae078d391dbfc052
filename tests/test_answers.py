"""A decision in names and words, limited to a list."""

import numpy as np
import pytest
from conftest import calibrated, evidence

from leafnet import Preprocessing, Taxonomy
from leafnet.card import ModelCard
from leafnet.inference.answers import OFF_LIST, answer


@pytest.mark.parametrize(
    ("probabilities", "allowed", "verdict", "summary", "safe_rank"),
    [
        ([0.97, 0.02, 0.01], [1, 0, 0], "identified", "Quercus alba", "species"),
        ([0.01, 0.02, 0.97], [1, 0, 0], "unknown", OFF_LIST, None),
        ([0.2, 0.1, 0.7], [1, 1, 0], "uncertain", OFF_LIST, None),
        ([0.6, 0.39, 0.01], [1, 0, 0], "uncertain", "Quercus, species uncertain", "genus"),
        ([0.6, 0.01, 0.39], [1, 0, 0], "uncertain", "perhaps Quercus alba", None),
        ([0.5, 0.1, 0.4], [1, 1, 0], "uncertain", "Quercus alba or Quercus robur", None),
    ],
)
def test_a_list_limits_the_names_and_leaves_the_confidences(probabilities, allowed, verdict, summary, safe_rank):
    lineages = [("Quercus", "Quercus alba"), ("Quercus", "Quercus robur"), ("Acer", "Acer mono")]
    card = ModelCard(Taxonomy(["genus", "species"], lineages), Preprocessing(32), {}, calibrated())
    found = answer(card, evidence(np.log([probabilities])), allowed=np.array(allowed, bool))
    assert (found.verdict, found.summary, found.safe_rank) == (verdict, summary, safe_rank)
    assert (found.label, found.confidence) == ("Quercus alba", probabilities[0])
    assert found.top["genus"] == [("Quercus", pytest.approx(sum(probabilities[:2])))]
    assert "Acer mono" not in found.shortlist


def test_the_best_listed_class_is_named_however_improbable():
    card = ModelCard(Taxonomy.flat("abc"), Preprocessing(32), {})
    found = answer(card, evidence([[5000.0, 0, 1]]), allowed=np.array([False, True, True]))
    assert (found.label, found.confidence, found.top["label"]) == ("c", 0, [("c", 0), ("b", 0)])
