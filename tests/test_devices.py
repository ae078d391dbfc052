"""The CUDA code, checked without a GPU: fake tensors know their device, and a fake process group its backend."""

from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from conftest import QUIET
from lightning.pytorch import Trainer
from plugins import Noise
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.testing._internal.distributed.fake_pg import FakeStore

from leafnet import (
    Augmentation,
    Backbone,
    LeafClassifier,
    LeafDataModule,
    LeafnetError,
    PELLoss,
    RankAccuracy,
    TaxonomicLoss,
    Taxonomy,
    distributed,
)
from leafnet.checkpoint import build_network
from leafnet.cli import allocator
from leafnet.nn.augment import relight, warp
from leafnet.nn.devices import exact_float32, find_device, usable_gpus
from leafnet.training import hardware, trainer

CUDA = torch.device("cuda", 0)
TREE = Taxonomy(["genus", "species"], [("Acer", "Acer rubrum"), ("Acer", "Acer mono"), ("Ilex", "Ilex mitis")])


def on_fake_cuda(module):
    """`Module.to` would ask the driver."""
    for layer in module.modules():
        for tensors in (layer._parameters, layer._buffers):
            for name, tensor in tensors.items():
                if tensor is not None:
                    tensors[name] = torch.empty(tensor.shape, dtype=tensor.dtype, device=CUDA)
    return module


@torch.no_grad()
def test_a_training_step_keeps_to_one_device():
    network = build_network(3, "linear", backbone="test_resnet", image_size=32)
    criterion, metric = TaxonomicLoss(TREE, base=PELLoss()), RankAccuracy(TREE)
    transforms = Augmentation().draw(4, np.random.default_rng(0))
    with FakeTensorMode(allow_non_fake_inputs=True):
        on_fake_cuda(network)
        metric.seen, metric.hits = metric.seen.to(CUDA), metric.hits.to(CUDA)
        labels = torch.zeros(4, dtype=torch.long, device=CUDA)
        images = warp(torch.zeros(4, 3, 36, 36, dtype=torch.uint8, device=CUDA), transforms.to(CUDA), 32)
        logits, features = network(images)
        assert criterion(logits, labels, features=features, bank=network.bank).device == CUDA
        network.bank.update(features, labels)
        metric.update(logits, labels)
        with pytest.raises(RuntimeError, match=r"(?i)device"):  # The check itself works.
            logits + torch.zeros(4, 3)


@torch.no_grad()
def test_the_frozen_network_keeps_to_one_device():
    network = build_network(3, "prototypes", backbones=[("test_convnext", 32), ("test_vit", 16)], views=2)
    with FakeTensorMode(allow_non_fake_inputs=True):
        on_fake_cuda(network)
        network.set_classes(torch.zeros(3, network.width), torch.ones(3))
        logits, _ = network(relight(torch.zeros(2, 3, 32, 32, dtype=torch.uint8, device=CUDA), [1, 2]))
    assert logits.device == CUDA


def test_cpu_tensors_are_summed_through_a_cuda_only_backend(monkeypatch):
    torch.distributed.init_process_group("cuda:fake", store=FakeStore(), rank=0, world_size=2)
    try:
        with pytest.raises(RuntimeError, match="cpu"):  # As NCCL does.
            torch.distributed.all_reduce(torch.ones(1))
        moved = []

        class OnCuda(torch.Tensor):
            is_cpu = False

        def all_reduce(tensor):
            moved.append(isinstance(tensor, OnCuda))
            tensor.mul_(2)

        monkeypatch.setattr(torch.Tensor, "cuda", lambda tensor: tensor.clone().as_subclass(OnCuda))
        monkeypatch.setattr(distributed.dist, "all_reduce", all_reduce)
        assert distributed.sum_across_processes(torch.ones(3)).tolist() == [2, 2, 2] and moved == [True]
    finally:
        torch.distributed.destroy_process_group()


@pytest.mark.parametrize(
    ("name", "device", "is_safe"),
    [("test_resnet", "mps", False), ("inception_v3", "cuda", False), ("densenet121", "cuda", True)],
)
def test_channels_last_is_avoided_where_an_older_torch_gets_it_wrong(monkeypatch, name, device, is_safe):
    backbone = Backbone(name, 96)
    monkeypatch.setattr("leafnet.nn.backbones.HAS_CHANNELS_LAST_FAULTS", True)
    assert (backbone.memory_format(torch.device(device)) == torch.channels_last) == is_safe
    assert backbone.memory_format(torch.device("cpu")) == torch.channels_last
    monkeypatch.setattr("leafnet.nn.backbones.HAS_CHANNELS_LAST_FAULTS", False)
    assert backbone.memory_format(torch.device(device)) == torch.channels_last


def test_a_fit_lays_its_weights_out_as_the_backbone_says(monkeypatch):
    monkeypatch.setattr(Backbone, "memory_format", lambda *arguments: torch.contiguous_format)
    model = LeafClassifier("test_resnet", pretrained=False)
    Trainer(max_epochs=1, enable_checkpointing=False, **QUIET).fit(model, Noise())
    assert all(weight.is_contiguous() for weight in model.parameters())


@pytest.mark.filterwarnings("ignore:.*CUDA is not available")
def test_scoring_turns_tf32_off_and_back_on():
    before = torch.backends.cudnn.conv.fp32_precision
    with exact_float32(CUDA):
        assert torch.backends.cudnn.conv.fp32_precision == "ieee"
    assert torch.backends.cudnn.conv.fp32_precision == before == "tf32"


@pytest.mark.parametrize(
    ("data", "platform", "environment", "expected"),
    [
        (None, "linux", {}, 1),
        (LeafDataModule(batch_size=8), "linux", {}, 1),
        (LeafDataModule(batch_size=64), "linux", {}, 2),
        (LeafDataModule(batch_size=64), "win32", {}, 1),
        (LeafDataModule(batch_size=8), "linux", {"SLURM_NTASKS": "3"}, "auto"),
    ],
)
def test_several_gpus_are_used_only_where_the_batch_pays(monkeypatch, data, platform, environment, expected):
    options = trainer.trainer_options({"accelerator": "cuda", "precision": "32"})
    monkeypatch.setattr(trainer, "trainer_options", dict)
    monkeypatch.setattr(trainer, "Trainer", dict)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 3)
    monkeypatch.setattr(hardware.sys, "platform", platform)
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    assert trainer.make_trainer(options, [], [], data)["devices"] == expected


def fake_gpus(monkeypatch, capabilities, built=("sm_75", "sm_80", "sm_90a", "sm_120", "compute_120")):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: len(capabilities))
    monkeypatch.setattr(torch.cuda, "get_device_capability", capabilities.__getitem__)
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: list(built))
    monkeypatch.setattr(trainer, "trainer_options", trainer.trainer_options(None).__or__)
    monkeypatch.setattr(trainer, "Trainer", dict)


def test_only_gpus_that_torch_has_kernels_for_are_chosen(monkeypatch):
    fake_gpus(monkeypatch, [(7, 0), (8, 9), (9, 0), (10, 0), (13, 0)])
    assert usable_gpus() == [1, 2, 4] and find_device() == torch.device("cuda", 1)
    assert trainer.make_trainer({}, [], [])["devices"] == [1]
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["gfx90a"])
    assert len(usable_gpus()) == 5


@pytest.mark.parametrize("cause", ["no kernels", "an old driver"])
def test_a_gpu_that_cannot_run_gives_way_to_the_cpu(monkeypatch, cause):
    fake_gpus(monkeypatch, [(7, 0)])
    if cause == "an old driver":
        monkeypatch.setattr(torch.cuda, "get_device_capability", Mock(side_effect=RuntimeError("too old")))
    with pytest.warns(UserWarning, match="not built for this GPU"):
        assert find_device().type == trainer.make_trainer({}, [], [])["accelerator"] == "cpu"
    with pytest.raises(LeafnetError, match="not built for this GPU"):
        find_device("cuda")


@pytest.mark.parametrize(("most", "expected"), [(32 << 20, 32 << 20), (1 << 62, 1 << 30)])
def test_the_allocator_gets_the_largest_threshold_that_its_glibc_takes(monkeypatch, most, expected):
    taken = {}

    def mallopt(setting, value):
        if setting != -3 or value <= most:
            taken[setting] = value

    monkeypatch.setattr(allocator.platform, "libc_ver", lambda: ("glibc", ""))
    monkeypatch.setattr(allocator.ctypes, "CDLL", lambda name: SimpleNamespace(mallopt=mallopt))
    allocator.keep_freed_memory()
    assert taken[-3] == expected


@pytest.mark.parametrize(("has_bf16", "expected"), [(True, "bf16-mixed"), (False, "16-mixed")])
def test_a_gpu_without_bf16_gets_fp16(monkeypatch, has_bf16, expected):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation: has_bf16)
    assert hardware.default_precision("cuda") == expected


@pytest.mark.parametrize("device", ["cuda", "gpu", "mps:3", "meta"])
def test_a_wrong_device_gets_a_message(pel_run, leaves, refused, device):
    assert "one of: cpu" in refused("predict", pel_run, leaves / "images", "--device", device, "--output a.csv")
    assert not Path("a.csv").exists()
