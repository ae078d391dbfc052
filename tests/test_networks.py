from pathlib import Path

import numpy as np
import pytest
import timm
import torch
import torchvision
from conftest import TINY, run
from torch.testing import assert_close
from torchvision.transforms.v2 import functional

from leafnet import (
    Augmentation,
    Backbone,
    FrozenPrototypes,
    Identifier,
    LeafnetError,
    Preprocessing,
    RankAccuracy,
    Taxonomy,
)
from leafnet.card import ModelCard
from leafnet.checkpoint import SavedModel, build_network, load_model, save_model
from leafnet.fewshot.network import view_of
from leafnet.nn.augment import warp
from leafnet.report.published import published_rows

WIDTHS = {
    "resnet50.tv_in1k": 2048,
    "densenet121.tv_in1k": 1024,
    "densenet169.tv_in1k": 1664,
    "inception_v3.tv_in1k": 2048,
    "inception_resnet_v2.tf_in1k": 1536,
    "legacy_senet154.in1k": 2048,
    "torchvision/googlenet": 1024,
    "torchvision/mobilenet_v2": 1280,
    "torchvision/shufflenet_v2_x1_0": 1024,
    "mobilenetv3_small_050": 1024,  # Its `num_features` is 288.
    "test_vit": 64,
}


def test_every_network_of_the_papers_is_covered():
    assert {row["backbone"] for row in published_rows()} <= set(WIDTHS)


@pytest.mark.parametrize("name", WIDTHS)
def test_a_network_takes_a_step_and_reloads_to_the_same_logits(name, tmp_path):
    size = 80 if "inception" in name else 32
    network = build_network(3, "linear", backbone=name, image_size=size)
    assert network.width == WIDTHS[name]
    images = torch.randint(256, (4, 3, size, size), dtype=torch.uint8)
    before = next(network.parameters()).clone()
    torch.nn.functional.cross_entropy(network(images)[0], torch.tensor([0, 1, 2, 0])).backward()
    assert all(parameter.grad is not None for parameter in network.parameters())  # DDP needs that.
    torch.optim.SGD(network.parameters(), lr=1e-3).step()
    assert not torch.equal(before, next(network.parameters()))
    file = tmp_path / "model.ckpt"
    save_model(SavedModel(network, ModelCard(Taxonomy.flat("abc"), Preprocessing(size), network.spec())), file)
    assert torch.equal(load_model(file)[0](images)[0], network.eval()(images)[0])
    file.unlink()


@pytest.mark.parametrize(
    "options",
    [
        # timm's test_vit raises an error at such a size, and its vit_tiny does not.
        "--model.backbone test_vit --data.image_size 40 --trainer.max_epochs 1",
        "--model.backbone vit_tiny_patch16_224 --data.image_size 40 --trainer.max_epochs 1",
        "--config quick.yaml --model.frozen.extra_backbones [test_vit] --data.image_size 40",
        "--config quick.yaml --model.frozen.extra_backbones [vit_tiny_patch16_224@40] --data.image_size 64",
    ],
)
def test_a_size_that_would_drop_the_edge_is_refused(options, leaves, refused):
    assert "Use 32 or 48" in refused("fit", TINY, options, "--run_dir run --data.root", leaves)
    assert not Path("run").exists()


def test_a_run_saved_at_such_a_size_answers_and_resumes(leaves, monkeypatch):
    command = ["fit", TINY, "--model.backbone vit_tiny_patch16_224 --data.image_size 40 --trainer.max_epochs 1"]
    with monkeypatch.context() as earlier_release:
        earlier_release.setattr(Backbone, "check_whole_patches", lambda self: None)
        run(*command, "--run_dir run --data.root", leaves)
        expected = Identifier("run").predict(leaves / "images/Lobia_dentata")
    Path("run/results.json").unlink()
    run(*command, "--run_dir run --data.root", leaves)
    assert Identifier("run").predict(leaves / "images/Lobia_dentata") == expected


@pytest.mark.parametrize(("image_size", "expected"), [(64, 56), (128, 126), (160, 154), (224, 196), (256, 196)])
def test_an_extra_backbone_is_reduced_to_whole_patches(image_size, expected):
    frozen = FrozenPrototypes(extra_backbones=["vit_small_patch14_dinov2.lvd142m@196", "test_convnext@448"])
    sizes = [size for _, size in frozen.network_spec("test_convnext", image_size)["backbones"]]
    assert sizes == [image_size, expected, image_size]


def test_normalisation_follows_the_weights():
    assert Backbone("resnet18.tv_in1k", 32).mean.flatten().tolist() == pytest.approx([0.485, 0.456, 0.406])
    assert Backbone("test_vit", 32).mean.flatten().tolist() == [0.5] * 3


def test_googlenet_gets_the_input_transform_that_its_weights_expect(tmp_path):
    theirs = torchvision.models.googlenet(transform_input=True, init_weights=True).eval()
    torch.save(theirs.state_dict(), tmp_path / "weights.pth")
    ours = Backbone("torchvision/googlenet", 32).eval()
    ours.load_weights(str(tmp_path / "weights.pth"))
    images = torch.rand(2, 3, 32, 32)
    normalised = functional.normalize(images, [0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
    assert_close(ours.normalise(images), theirs._transform_input(normalised))
    assert torch.equal(ours.body.conv1.conv.weight, theirs.conv1.conv.weight)


def test_a_local_weights_file_is_loaded_whole_or_refused(tmp_path):
    source, file = timm.create_model("test_resnet"), str(tmp_path / "weights.pth")
    torch.save(source.state_dict(), file)
    backbone = Backbone("test_resnet", 32)
    backbone.load_weights(file)
    assert torch.equal(backbone.body.conv1[0].weight, source.conv1[0].weight)
    with pytest.raises(LeafnetError, match="not a whole test_efficientnet"):
        torch.save({"conv_stem.weight": timm.create_model("test_efficientnet").conv_stem.weight}, file)
        Backbone("test_efficientnet", 32).load_weights(file)


def test_warp_matches_torchvision():
    images = functional.resize(torch.randint(256, (1, 3, 8, 8), dtype=torch.uint8), [64, 64])
    maps = Augmentation(rotation=15, flip=False).draw(1, np.random.default_rng(1))
    degrees = float(torch.atan2(maps[0, 1, 0], maps[0, 0, 0]).rad2deg())
    turned = functional.rotate(images / 255, degrees, functional.InterpolationMode.BILINEAR)
    with torch.autocast("cpu", torch.bfloat16):
        assert_close(warp(images, maps, 48), functional.center_crop(turned, [48, 48]), atol=1e-4, rtol=0)


def test_each_image_has_its_own_draw_within_the_ranges():
    maps = Augmentation(10, True, 0.15, (0.8, 1.2), 10).draw(4000, np.random.default_rng(0))
    forward = torch.linalg.inv(maps[:, :, :2])
    zoom, shift = forward.det().abs().sqrt(), -(forward @ maps[:, :, 2:]) / 2
    assert (zoom.min(), zoom.max(), shift.abs().max()) == pytest.approx((0.8, 1.2, 0.15), abs=0.002)
    assert (forward.det() < 0).float().mean() == pytest.approx(0.5, abs=0.03)


def test_the_eight_views_are_the_symmetries_of_a_square():
    image = torch.arange(4).view(1, 1, 2, 2)
    expected = {
        tuple(mirrored.rot90(turns, (2, 3)).flatten().tolist())
        for mirrored in (image, image.flip(3))
        for turns in range(4)
    }
    assert {tuple(view_of(image, view).flatten().tolist()) for view in range(8)} == expected


@pytest.mark.parametrize("rule", ["ancestor", "sum"])
def test_metrics_match_counting_by_hand(rule):
    tree = Taxonomy(["family", "genus", "species"], [("f", f"g{c % 7}", f"s{c}") for c in range(20)])
    torch.manual_seed(0)
    logits, labels = torch.randn(200, 20), torch.randint(15, (200,))
    metric = RankAccuracy(tree, rule)
    for batch in zip(logits.split(64), labels.split(64), strict=True):
        metric.update(*batch)
    combine = torch.amax if rule == "ancestor" else torch.sum
    genera = torch.stack([combine(logits.softmax(1)[:, genus::7], 1) for genus in range(7)], dim=1)
    for rank, scores, truth in (("species", logits, labels), ("genus", genera, labels % 7)):
        right = (scores.argmax(1) == truth).float()
        found = {key: metric.compute()[rank][key] for key in ("count", "accuracy", "top5", "class_averaged")}
        assert found == pytest.approx(
            {
                "count": 200,
                "accuracy": right.mean().item(),
                "top5": (scores.topk(5).indices == truth[:, None]).sum().item() / 200,
                "class_averaged": np.mean([right[truth == taxon].mean() for taxon in truth.unique()]),
            }
        )
    assert metric.compute()["family"]["accuracy"] == 1
    answers = logits.argmax(1)
    distance = (answers != labels).float() + (answers % 7 != labels % 7)
    assert metric.compute()["species"]["taxonomic_distance"] == pytest.approx(distance.mean().item())
    assert metric.compute()["species"]["mistake_severity"] == pytest.approx(distance[distance > 0].mean().item())
