"""The frozen recipes, from photos to a run."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from conftest import TINY_FROZEN, run, state_of
from torch.testing import assert_close

from leafnet import FrozenPrototypes, Identifier
from leafnet.fewshot import extraction, fast_layers
from leafnet.fewshot.network import PrototypeNetwork
from leafnet.nn.augment import relight
from leafnet.nn.whitening import ClassSums
from leafnet.tables import read_csv

QUICK = f"fit --config quick.yaml {TINY_FROZEN} --run_dir run --data.root"


def test_streamed_whitening_matches_its_definition():
    torch.manual_seed(0)
    features, labels = torch.randn(60, 5) @ torch.randn(5, 5) + 7, torch.arange(60) % 4
    sums = ClassSums.zeros(4, 5)
    for rows in torch.arange(60).split(7):
        sums.add(features[rows, None], labels[rows])
    spread = features.std(0, correction=0)
    spread = spread + 1e-3 * spread.mean()
    residuals = (features - torch.stack([features[labels == c].mean(0) for c in range(4)])[labels]) / spread
    within = residuals.T @ residuals / 60
    precision = torch.linalg.inv(within + 0.1 * within.trace() / 5 * torch.eye(5)) / spread / spread[:, None]
    (whitening,) = sums.whitenings([0.1])
    assert_close(whitening.matrix @ whitening.matrix.T, precision, atol=1e-3, rtol=1e-3)


def test_without_a_split_it_cross_validates_and_keeps_every_image(leaves):
    run(QUICK, leaves / "images")
    results = json.loads(Path("run/results.json").read_text())
    assert "test" not in results and results["cross_validation"]["count"] == 108
    assert results["cross_validation"]["accuracy"] > 3 / 18 and not results["cross_validation"]["optimistic"]
    assert len(read_csv(Path("run/cross_validation.csv"))) == len(Identifier("run").card.trained_hashes) == 108


def test_one_plant_a_class_is_called_optimistic(leaves, capsys):
    for folder in (leaves / "images").iterdir():
        shutil.copytree(folder, Path("own", folder.name, "plant 1"))
    run(QUICK, "own --data.levels cultivar,group")
    assert "(optimistic)" in capsys.readouterr().out and "18 of 18 classes" in Identifier("run").notes[0]


def test_one_image_a_class_fits_and_says_it_is_not_calibrated(leaves):
    shutil.copytree(leaves / "images", "own", ignore=shutil.ignore_patterns("*_[1-9].png"))
    run(QUICK, "own")
    model = Identifier("run")
    answers = model.predict("own")
    assert [each.label for each in answers] == list(model.taxonomy.classes)
    assert {each.verdict for each in answers} == {"uncertain"} and "not calibrated" in model.notes[0]


def test_a_val_split_is_scored_and_everything_can_be_refitted(leaves):
    run(QUICK, leaves, "--data.val_share 0.3")
    run("validate run --output val")
    fitted, validated = (json.loads(Path(name, "results.json").read_text()) for name in ("run", "val"))
    assert fitted["val"]["accuracy"] == validated["val"]["accuracy"] and validated["val"]["count"] == 18
    run(QUICK, leaves, "--data.train_on_all true --run_dir all")
    assert len(Identifier("all").card.trained_hashes) == 108


def test_a_transformer_can_be_described_by_its_class_tokens_alone():
    images = torch.rand(2, 3, 32, 32)
    network = PrototypeNetwork(2, [("test_convnext", 32), ("test_vit", 32)], class_tokens=True)
    convolutional, transformer = network.backbones
    alone = PrototypeNetwork(2, [(convolutional.name, 32)]).widths
    assert network.widths == alone + [transformer.body.embed_dim] * 4
    assert_close(network.pooled(images)[:, 0, -network.widths[-1] :], transformer(images))


@pytest.mark.parametrize(
    ("views", "budget", "images", "expected"),
    [(4, 800, 200, 4), (4, 800, 201, 2), (8, 800, 150, 4), (8, 800, 10**6, 1), (1, 800, 10**6, 1), (8, None, 10**6, 8)],
)
def test_many_images_get_fewer_views(views, budget, images, expected):
    assert FrozenPrototypes(views, view_budget=budget).views_for(images) == expected


def test_relighting_depends_on_the_seed_alone_and_keeps_the_picture():
    images = torch.randint(40, 200, (3, 3, 8, 8), dtype=torch.uint8).repeat_interleave(4, 2).repeat_interleave(4, 3)
    lit = relight(images, [5, 6, 7])
    assert torch.equal(lit[1:2], relight(images[1:2], [6])) and not torch.equal(lit[:1], relight(images[:1], [6]))
    assert lit.dtype == torch.uint8 and torch.corrcoef(torch.stack([lit[0], images[0]]).flatten(1).float())[0, 1] > 0.9


def test_features_are_the_same_without_torchs_private_operators(monkeypatch):
    network, images = PrototypeNetwork(2, [("test_convnext", 32)]), torch.rand(2, 3, 32, 32)
    monkeypatch.setattr(torch.ops, "mkldnn", object())
    monkeypatch.setattr(fast_layers, "_private_operators_work", fast_layers._private_operators_work.__wrapped__)
    assert_close(extraction.Extractor(network)(images), network.pooled(images).detach())


def test_relighting_moves_the_whitening_but_no_class_mean(leaves):
    run(QUICK, leaves, "--model.frozen.views 1 --model.frozen.relighting 0.05")
    run(QUICK, leaves, "--model.frozen.views 1 --model.frozen.relighting 0 --run_dir plain")
    lit, plain = state_of(Path("run")), state_of(Path("plain"))
    assert torch.equal(lit["network.class_means"], plain["network.class_means"])
    assert not torch.allclose(lit["network.whitenings.0.matrix"], plain["network.whitenings.0.matrix"])
