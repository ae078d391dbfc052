"""finetune.yaml and its parts."""

import math
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import QUIET, TINY, in_new_process, run, state_of
from lightning.pytorch import Trainer
from PIL import Image
from test_reports import offline_records
from torch.testing import assert_close
from torchvision.transforms import v2

from leafnet import Augmentation, Backbone, Identifier, LeafClassifier, LeafDataModule, LeafnetError, export, fit_run
from leafnet.nn.augment import jitter_colors, warp
from leafnet.nn.discriminant import start_head
from leafnet.nn.network import LinearNetwork
from leafnet.nn.schedules import layer_groups
from leafnet.nn.whitening import ClassSums
from leafnet.runs import RunFolder

FINETUNE = f"fit --config finetune.yaml {TINY} --data.batch_size 16"


def rates(folder):
    return [float(row["train/lr"]) for row in RunFolder(Path(folder)).read_metrics() if row.get("train/lr")]


def test_the_recipe_follows_its_schedule_resumes_exactly_and_trains_on(leaves, monkeypatch):
    command = (
        FINETUNE,
        "--model.backbone test_resnet --model.criterion PELLoss --trainer.max_epochs 3 --data.root",
        leaves,
    )
    command += ("--data.transform torchvision.transforms.v2.RandomErasing --trainer.callbacks plugins.Crash",)
    run(*command, "--run_dir whole")
    # Four steps an epoch. The first of all is the warm-up.
    assert rates("whole") == pytest.approx([0.001, *(0.0005 * (1 + math.cos(math.pi * k / 11)) for k in (3, 7))])

    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setenv("CRASH", "raise")
        run(*command, "--run_dir broken")
    run(*command, "--run_dir broken")
    assert_close(state_of(Path("broken")), state_of(Path("whole")), rtol=0, atol=0)

    run(*command, "--trainer.max_epochs 6 --ckpt_path whole/checkpoints/last.ckpt --run_dir longer")
    assert rates("longer")[-1] == pytest.approx(0.0005 * (1 + math.cos(math.pi * 18 / 22)))


def test_the_head_works_before_any_step_and_the_model_is_served_whole(leaves):
    still = "--model.optimizer.lr 0 --trainer.max_epochs 1 --data.batch_size 18 --data.image_size 64 --data.root"
    run(FINETUNE, still, leaves, "--model.criterion TaxonomicLoss --run_dir started")
    run(FINETUNE, still, leaves, "--model.head_init null --run_dir random")
    started, random = (RunFolder(Path(name)).read_results()["test"]["genus"] for name in ("started", "random"))
    assert started["accuracy"] > random["accuracy"] + 0.3
    export("started", "model.onnx")
    folder = leaves / "images/Lobia_dentata"
    labels = [[answer.label for answer in Identifier(model).predict(folder)] for model in ("started", "model.onnx")]
    assert labels[0] == labels[1]
    assert LeafClassifier.load_from_checkpoint("started/checkpoints/last.ckpt").hparams["stages"] == 3


def test_the_recipe_trains_in_two_processes(leaves):
    in_new_process(FINETUNE, "--trainer.devices 2 --trainer.max_epochs 1 --run_dir run --data.root", leaves)
    assert RunFolder(Path("run")).read_results()["test"]["count"] == 54


def test_layers_nearer_the_input_learn_more_slowly(leaves):
    optimizer = partial(torch.optim.AdamW, lr=0.01, weight_decay=0.3)
    model = LeafClassifier("test_vit", pretrained=False, optimizer=optimizer, scheduler=None, layer_decay=0.5)
    trainer = Trainer(**QUIET, max_steps=1, enable_checkpointing=False)
    trainer.fit(model, LeafDataModule(leaves, 32))
    groups = trainer.optimizers[0].param_groups
    of = {weight: (group["lr"], group["weight_decay"]) for group in groups for weight in group["params"]}
    body = model.backbone.body
    assert of.keys() == set(model.parameters()) and of[model.network.classifier.weight] == (0.01, 0.3)
    assert [of[block.attn.qkv.weight] for block in body.blocks] == [(0.01 / 2**k, 0.3) for k in (5, 4, 3, 2, 1, 0)]
    assert of[body.pos_embed] == (0.01 / 2**6, 0) and of[body.blocks[5].attn.qkv.bias] == (0.01, 0)


def test_the_head_is_the_cosine_to_whitened_prototypes():
    labels = torch.arange(60) % 4
    features = (torch.randn(60, 6) + torch.randn(4, 6)[labels]) @ torch.randn(6, 6) + 3
    sums, head = ClassSums.zeros(5, 6), torch.nn.Linear(6, 5)
    for batch in zip(features[:, None].split(7), labels.split(7), strict=True):
        sums.add(*batch)
    start_head(head, sums)
    means = torch.stack([features[labels == label].mean(0) for label in range(4)])
    variances, axes = torch.linalg.eigh((features - means[labels]).T.cov(correction=0))
    images, prototypes = (
        (each - means.mean(0)) @ axes / (variances + variances.mean()).sqrt() for each in (features, means)
    )
    expected = images @ torch.nn.functional.normalize(prototypes).T * 10 / prototypes.norm(dim=1).mean()
    assert_close(head(features)[:, :4], expected, atol=0.1, rtol=0.02)
    assert not head(features)[:, 4].any()


def test_one_image_a_class_is_enough_for_the_head():
    features, sums, head = torch.randn(5, 30) + 4, ClassSums.zeros(5, 30), torch.nn.Linear(30, 5)
    sums.add(features[:, None], torch.arange(5))
    start_head(head, sums)
    assert head(features).argmax(1).tolist() == [0, 1, 2, 3, 4]


@pytest.mark.parametrize("name", ["test_resnet", "test_convnext", "test_efficientnet", "test_vit", "test_byobnet"])
def test_joined_stages_end_with_the_backbones_own_features_and_use_every_weight(name):
    backbone, images = Backbone(name, 64).eval(), torch.rand(2, 3, 64, 64)
    own, joined = backbone(images), backbone(images, stages=3)
    assert joined.shape[1] > own.shape[1]
    assert_close(joined[:, -own.shape[1] :], own)
    network = LinearNetwork(3, name, 64, stages=3)
    network(images[:1])[0].sum().backward()
    assert all(weight.grad is not None for weight in network.parameters())


def test_colour_jitter_matches_torchvision():
    images = torch.rand(3, 3, 8, 8)
    factors = Augmentation(color_jitter=0.5).draw_colors(3, np.random.default_rng(0))
    for image, found, own in zip(images, jitter_colors(images, factors), factors.tolist(), strict=True):
        expected = v2.functional.adjust_contrast(v2.functional.adjust_brightness(image, own[0]), own[1])
        assert_close(found, v2.functional.adjust_saturation(expected, own[2]), atol=1e-5, rtol=0)


def test_bicubic_keeps_more_detail_and_edge_fill_leaves_no_black():
    maps = Augmentation(rotation=40).draw(4, np.random.default_rng(0))
    noise, white = torch.randint(256, (4, 3, 32, 32), dtype=torch.uint8), torch.full((4, 3, 32, 32), 255).byte()
    sharp = warp(noise, maps, 16, "bicubic")
    assert sharp.std() > 1.2 * warp(noise, maps, 16).std() and 0 <= sharp.min() <= sharp.max() <= 1
    assert warp(white, maps, 32).min() == 0 and warp(white, maps, 32, "bicubic", "edge").min() > 0.999


def test_a_transform_is_drawn_for_each_training_image_and_is_not_needed_to_score(leaves):
    def mark(image):
        return torch.full_like(image, float(torch.rand(())))

    data = LeafDataModule(leaves, 32, transform=[v2.GaussianBlur(3), v2.Lambda(mark)])
    images = next(iter(data.train_dataloader())).images
    assert len(images.unique()) == 8 and len(next(iter(data.test_dataloader())).images.unique()) > 8
    fit_run(LeafClassifier("test_resnet", pretrained=False), data, "run", QUIET | {"max_steps": 1})
    run("test run")
    with pytest.raises(LeafnetError, match="only text"):
        LeafDataModule.load_from_checkpoint("run/checkpoints/last.ckpt").train_dataloader()


@pytest.mark.parametrize(
    ("transform", "message"),
    [(v2.Compose([v2.Normalize([0.5], [0.5])]), "normalises"), (v2.Resize(20), r"shape \[3, 32, 32\]")],
)
def test_a_transform_that_would_not_match_prediction_is_refused(leaves, transform, message):
    with pytest.raises(LeafnetError, match=message):
        next(iter(LeafDataModule(leaves, 32, transform=transform).train_dataloader()))


def noise_folder(sizes):
    random = np.random.default_rng(0)
    for label, size in enumerate(sizes):
        Path(f"noise/c{label}").mkdir(parents=True)
        for number in range(size):
            Image.fromarray(random.integers(256, size=(16, 16, 3), dtype=np.uint8)).save(f"noise/c{label}/{number}.png")
    return "noise"


@pytest.mark.parametrize(("sizes", "expected"), [([70, 50, 4], [14, 10, 0]), ([40, 40, 4], [0, 0, 0])])
def test_validation_images_are_held_out_only_where_they_can_calibrate(sizes, expected):
    root = noise_folder(sizes)
    data = LeafDataModule(root, 32, test_share=0, val_share="auto")
    assert np.bincount(data.index.labels[data.rows("val")], minlength=3).tolist() == expected
    run(FINETUNE, "--trainer.max_steps 1 --data.test_share 0 --run_dir run --data.root", root)
    assert RunFolder(Path("run")).read_results()["calibration"]["calibrated"] == any(expected)


def test_class_balance_draws_rare_classes_more_often():
    root = noise_folder([36, 4])
    for balance, share in ((0, 0.1), (0.5, 0.25), (1, 0.5)):
        loader = LeafDataModule(root, 16, test_share=0, class_balance=balance).train_dataloader()
        drawn = np.concatenate([loader.dataset.index.labels[list(loader.sampler)] for _ in range(100)])
        assert drawn.mean() == pytest.approx(share, abs=0.03)


def test_a_network_that_timm_does_not_know_gets_layers_too():
    body = torch.nn.Sequential(*(torch.nn.Linear(2, 2) for _ in range(18)))
    groups = layer_groups(list(body.parameters()), body, 0.5)
    scale = {weight: group["lr_scale"] for group in groups for weight in group["params"]}
    assert [scale[body[depth].weight] for depth in (0, 6, 17)] == [0.25, 0.5, 1]


def test_repeat_groups_its_wandb_runs(leaves):
    run(
        "repeat --config finetune.yaml --config wandb.yaml",
        TINY,
        "--trainer.max_steps 1 --seeds 0 --run_dir trial --data.root",
        leaves,
    )
    assert {record.run.run_group for record in offline_records("trial") if record.HasField("run")} == {"trial"}
