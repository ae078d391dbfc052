"""What a validation pass hands to the calibration."""

from pathlib import Path

import numpy as np
import pytest
from conftest import TINY, run
from PIL import Image

from leafnet import Identifier
from leafnet.data.synthetic import draw_leaf


def save_sheet(file, seed):
    """Four leaves of one kind. Four seeds in a row share a kind, so every class gets the same kinds."""
    random, page = np.random.default_rng(seed), Image.new("RGB", (800, 400), (240, 240, 240))
    family, genus = divmod(seed // 4 % 6, 2)
    for place in range(4):
        leaf = draw_leaf(family, genus, 0, random, 180)
        page.paste(leaf, (20 + 190 * place, 100), Image.fromarray(np.asarray(leaf)[..., 2] < 170))
    Path(file).parent.mkdir(parents=True, exist_ok=True)
    page.save(file)


def test_a_trained_network_is_calibrated_on_single_leaves_and_so_pools_a_sheet_only_once():
    for seed in range(32):
        save_sheet(f"sheets/{'train' if seed < 8 else 'val'}/{seed % 4}/{seed}.png", seed)
    run("fit sheets --config ce.yaml", TINY, "--data.find_leaves true --trainer.max_epochs 1 --run_dir run")
    model = Identifier("run")
    answers = model.predict("sheets/val")
    assert model.card.calibration.count == sum(each.leaves for each in answers) > 24
    assert model.card.calibration.leaf_correlation is not None
    # The classes are alike, so nothing but chance can be promised.
    assert np.mean([each.confidence for each in answers]) == pytest.approx(0.25, abs=0.08)
