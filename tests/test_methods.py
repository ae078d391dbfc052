"""A method changes the loss, and the bank, the metrics, DDP and resuming go on working."""

import os
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
from conftest import QUIET, TINY, run, state_of
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import LambdaCallback
from plugins import Noise
from torch import nn
from torch.nn.functional import cross_entropy, normalize
from torch.testing import assert_close

from leafnet import (
    CutMix,
    FrozenPrototypes,
    Identifier,
    LeafClassifier,
    LeafDataModule,
    LeafnetError,
    Method,
    PELLoss,
    SecondView,
    Step,
    TaxonomicLoss,
    Taxonomy,
)
from leafnet.nn.losses.criterion import loss_terms
from leafnet.nn.network import LinearNetwork
from leafnet.tables import read_csv


class MapHead(Method):
    """A second classifier on an early map, in a pass of its own."""

    def __init__(self, strength: float = 0.5):
        super().__init__()
        self.strength = strength

    def setup(self, taxonomy, example):
        self.head = nn.Linear(example.maps[1].shape[1], len(taxonomy))

    def forward(self, step):
        plain, noisy = step.run(step.images), step.run(step.images * step.rand(3, 1, 1), maps=True)
        early = cross_entropy(self.head(noisy.maps[1].mean(dim=(2, 3))), step.labels)
        return {"loss": step.criterion(plain, step.labels) + self.strength * early, "early": early}


class TwoTerms(nn.Module):
    def forward(self, logits, labels, features):
        entropy, size = cross_entropy(logits, labels), features.square().mean()
        return {"loss": entropy + size, "entropy": entropy, "size": size}


def tiny(**options):
    torch.manual_seed(0)
    return LeafClassifier(**{"backbone": "test_convnext", "pretrained": False} | options)


def fit(model, data=None, ckpt_path=None, **options):
    trainer = Trainer(**QUIET | {"max_epochs": 1, "enable_checkpointing": False} | options)
    trainer.fit(model, data or Noise(), ckpt_path=ckpt_path)
    return trainer


def step_of(images, seed=0, backbone="test_convnext", stages=None):
    network = LinearNetwork(4, backbone, images.shape[-1], stages=stages)
    return Step(images, torch.arange(4), network, nn.CrossEntropyLoss(), Taxonomy.flat("abcd"), seed)


def weights(state):
    return {key: value for key, value in state.items() if key != "_extra_state"}


@pytest.mark.parametrize("seed", range(3))
def test_cutmix_weighs_each_label_by_its_pixels_and_the_bank_gets_unmixed_images(seed):
    step, seen = step_of((torch.arange(4) / 4).view(4, 1, 1, 1).repeat(1, 3, 32, 32), seed), []
    step.network.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    loss = CutMix(probability=1)(step)
    shares = torch.stack([(seen[0] == label / 4).float().mean(dim=(1, 2, 3)) for label in range(4)], dim=1)
    assert (shares > 0).sum() == 8
    assert_close(loss, cross_entropy(step.network(seen[0])[0], shares))
    assert_close(step.unaltered().features, step.network(step.images)[1])


@pytest.mark.parametrize(("size", "grid"), [(32, 2), (35, 4), (32, 1)])
def test_the_second_view_masks_a_square_and_shuffles_whole_tiles(size, grid):
    images = torch.rand(4, 3, size, size) + 1
    step, tile = step_of(images.clone()), size // grid
    masked, shuffled = SecondView(0.25, grid=1).second_view(step), SecondView(0, grid).second_view(step)
    assert (masked == 0).sum(dim=(2, 3)).unique().tolist() == [round(size / 2) ** 2]
    assert torch.equal(masked, images * (masked != 0)) and not torch.equal(masked[0] == 0, masked[1] == 0)
    before, after = (nn.functional.unfold(each, tile, stride=tile) for each in (images, shuffled))
    assert (before[..., None] == after[..., None, :]).all(dim=1).sum(dim=2).eq(1).all()
    assert torch.equal(shuffled, images) == (grid == 1) and torch.equal(step.images, images)


def test_the_second_views_loss_follows_its_formula():
    step, method = step_of(images := torch.rand(4, 3, 32, 32)), SecondView(contrast_weight=2)
    view = method.second_view(step_of(images))
    (logits, features), (view_logits, view_features) = step.network(images), step.network(view)
    image, copy = normalize(features), normalize(view_features)
    contrast = sum(max(0, image[i].dist(copy[i]) ** 2 - image[i].dist(image[i - 1]) ** 2 + 1) for i in range(4)) / 4
    expected = cross_entropy(logits, step.labels) + 0.75 * cross_entropy(view_logits, step.labels) + 2 * contrast
    assert_close(method(step)["loss"], expected)
    assert_close(step.unaltered().features, features)


@pytest.mark.parametrize(("backbone", "stages"), [("test_convnext", None), ("test_convnext", 3), ("test_vit", None)])
def test_maps_and_tokens_come_from_the_pass_that_gives_the_logits(backbone, stages):
    step = step_of(torch.rand(4, 3, 32, 32), backbone=backbone, stages=stages)
    step.network.eval()
    output, _ = step.run_views(step.images, step.images[:1], maps=True)
    assert_close(output[:2], step.network(step.images))
    assert [(len(each), each.ndim, each.requires_grad) for each in output.maps] == [(4, 4, True)] * 4
    assert output.tokens.shape[:2] == (4, 5) if backbone == "test_vit" else output.tokens is None


@pytest.mark.parametrize("method", [partial(CutMix, probability=0.8), SecondView, MapHead])
def test_a_method_resumes_exactly(method, leaves):
    def model():
        return tiny(criterion=PELLoss(), method=method())

    data = partial(LeafDataModule, leaves, image_size=32, batch_size=18)
    fit(whole := model(), data(), max_epochs=2)
    fit(half := model(), data()).save_checkpoint("half.ckpt")
    fit(resumed := model(), data(), "half.ckpt", max_epochs=2)
    assert_close(weights(resumed.state_dict()), weights(whole.state_dict()), rtol=0, atol=0)
    assert not torch.equal(half.bank.prototypes, whole.bank.prototypes)
    loaded = LeafClassifier.load_from_checkpoint("half.ckpt")
    assert type(loaded.method) is type(half.method) and loaded.hparams["method"] == half.hparams["method"]
    assert_close(loaded.method.state_dict(), half.method.state_dict())
    assert len(Identifier("half.ckpt").card.taxonomy) == 18


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
def test_each_method_gives_the_same_bank_and_weights_on_two_processes_as_on_one(leaves):
    script = f"""
import torch
from functools import partial
from lightning.pytorch import Trainer
from leafnet import CutMix, LeafClassifier, LeafDataModule, PELLoss, SecondView
for options in (dict(strategy="ddp_fork", devices=2), dict(devices=1)):
    for method in (CutMix(probability=0.8), SecondView()):
        torch.manual_seed(0)
        model = LeafClassifier(
            "test_convnext", False, criterion=PELLoss(), method=method, optimizer=partial(torch.optim.SGD, lr=0.02)
        )
        trainer = Trainer(max_epochs=1, enable_checkpointing=False, **options, **{QUIET})
        trainer.fit(model, LeafDataModule({str(leaves)!r}, image_size=32))
        found = model.network.state_dict(), trainer.callback_metrics["train/loss"].float()
        torch.save(found, f"{{type(method).__name__}}{{options['devices']}}.pt")
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=240, env=os.environ | {"PL_GLOBAL_SEED": "0"})
    for name in ("CutMix", "SecondView"):
        assert_close(torch.load(f"{name}1.pt"), torch.load(f"{name}2.pt"), atol=1e-5, rtol=1e-5)


def test_a_method_draws_by_the_first_process_seed():
    trainer = Trainer(**QUIET, max_steps=1, enable_checkpointing=False)
    trainer.strategy.broadcast = lambda value, src=0: 7 if value == 123 else value
    model = tiny(method=CutMix())
    torch.manual_seed(123)
    trainer.fit(model, Noise())
    assert model.seed == 7


def test_the_command_line_chooses_a_method_and_logs_its_terms(leaves):
    flags = "--model.method SecondView --model.method.view_weight 0.5 --trainer.max_epochs 1 --data.batch_size 18"
    run("fit --config pel.yaml", TINY, flags, "--run_dir first --data.root", leaves)
    row = {name.removeprefix("train/"): float(cell) for name, cell in read_csv(Path("first/metrics.csv"))[0].items()}
    assert row["loss"] == pytest.approx(row["first_view"] + 0.5 * row["second_view"] + row["contrast"])
    assert row["bank/drift"] > 0
    run("fit --config first/config.yaml --run_dir again")
    assert_close(state_of(Path("first")), state_of(Path("again")))


def test_a_criterions_terms_are_logged_through_a_method_and_the_taxonomic_loss(leaves):
    logged = fit(tiny(criterion=TwoTerms())).callback_metrics
    assert_close(logged["train/loss"], logged["train/entropy"] + logged["train/size"], atol=1e-5, rtol=0)
    model = tiny(criterion=TaxonomicLoss(base=TwoTerms()), method=CutMix(probability=1))
    logged = fit(model, LeafDataModule(leaves, image_size=32, batch_size=54)).callback_metrics
    assert logged["train/loss"] > logged["train/entropy"] + logged["train/size"] > 0


def test_a_methods_parameters_are_trained_and_may_be_left_behind():
    starts = []
    note = LambdaCallback(on_train_start=lambda _, model: starts.append(model.method.head.weight.clone()))
    fit(model := tiny(method=MapHead()), callbacks=note).save_checkpoint("model.ckpt")
    assert not torch.equal(starts[0], model.method.head.weight)
    with pytest.warns(UserWarning, match="starts anew"):
        fit(tiny(), None, "model.ckpt", max_epochs=2)


@pytest.mark.parametrize(("method", "passes"), [(None, 6), (CutMix(), 6), (SecondView(), 6), (MapHead(), 0)])
def test_only_a_method_of_a_single_pass_gets_the_fast_one(method, passes):
    def attach(trainer, model):
        model.training_pass = lambda images: shapes.append(images.shape) or model.network(images)

    shapes = []
    fit(tiny(method=method), callbacks=LambdaCallback(on_train_epoch_start=attach))
    assert len(shapes) == passes and len(set(shapes)) <= 1


@pytest.mark.parametrize("method", [CutMix(probability=1), SecondView()])
def test_a_method_keeps_to_the_device_and_reads_no_value_back(method):
    network = LinearNetwork(4, "test_resnet", 32).to("meta")  # A tensor there has no values to read.
    images, labels = torch.empty(4, 3, 32, 32, device="meta"), torch.arange(4, device="meta")
    step = Step(images, labels, network, nn.CrossEntropyLoss(), Taxonomy.flat("abcd"), 0)
    assert loss_terms(method(step), method)["loss"].is_meta and step.unaltered().features.is_meta


def test_a_method_that_spoils_the_images_or_ignores_the_criterion_is_told_so():
    class InPlace(Method):
        def forward(self, step):
            step.images[:, :, :8] = 0
            return cross_entropy(step.run(step.images).logits, step.labels)

    with pytest.raises(LeafnetError, match="in place"), pytest.warns(UserWarning, match=r"step\.criterion"):
        fit(tiny(method=InPlace()))


def test_a_training_step_that_would_freeze_the_bank_is_refused():
    class Own(LeafClassifier):
        def training_step(self, batch, batch_index):
            return cross_entropy(self(batch[0]), batch[1])

    class Scaled(LeafClassifier):
        def training_step(self, batch, batch_index):
            return 2 * super().training_step(batch, batch_index) if batch_index else None

    with pytest.raises(LeafnetError, match=r"Own\.training_step.*leafnet\.Method"):
        fit(Own("test_convnext", pretrained=False))
    assert fit(Scaled("test_convnext", pretrained=False)).callback_metrics["train/loss"] > 0


@pytest.mark.parametrize(
    ("forward", "message"),
    [
        (lambda self, logits, labels, images: 0, "any of logits, labels, features, bank and taxonomy"),
        (lambda self, batch: 0, r"Odd\.forward\(self, batch\)"),
        (lambda self, logits: {"total": logits.sum()}, "total under 'loss'"),
        (lambda self, features, labels: features.sum(dim=1), r"returned \{loss: \[2\]\}"),
        (lambda self, logits, labels: {"loss": logits.sum(), "accuracy": logits.sum()}, "train/accuracy itself"),
    ],
)
def test_a_mistaken_criterion_is_told_what_it_may_take_and_return(forward, message):
    with pytest.raises(LeafnetError, match=message):
        fit(tiny(criterion=type("Odd", (nn.Module,), {"forward": forward})()))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: CutMix(alpha=0), "alpha > 0"),
        (lambda: SecondView(mask=1), "mask"),
        (lambda: fit(tiny(method=MapHead(), backbone="torchvision/resnet18")), "timm gives none"),
        (lambda: tiny(method=CutMix), "instance of leafnet"),
        (lambda: tiny(method=CutMix(), frozen=FrozenPrototypes(1)), "--model.method"),
    ],
)
def test_bad_settings_are_refused(make, message):
    with pytest.raises(LeafnetError, match=message):
        make()
