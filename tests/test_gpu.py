"""What only a CUDA device can show. Run it with `pytest -m gpu`; it needs no hub."""

import json
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import QUIET, run, state_of
from lightning.pytorch import Trainer, seed_everything
from lightning.pytorch.callbacks import (
    BackboneFinetuning,
    EMAWeightAveraging,
    GradientAccumulationScheduler,
    StochasticWeightAveraging,
)
from lightning.pytorch.tuner import Tuner
from plugins import CentreLoss, Noise
from torch.testing import assert_close

from leafnet import Backbone, Identifier, LeafClassifier, LeafDataModule, PELLoss, TaxonomicLoss, draw_leaves
from leafnet.tables import read_csv
from leafnet.training.cuda_graphs import Replay

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device"),
    pytest.mark.filterwarnings("error:Training goes on"),
]
ON_GPU = QUIET | {"accelerator": "cuda", "devices": 1, "enable_checkpointing": False}
RANDOM = "--model.pretrained false --trainer.enable_progress_bar false --model.cuda_graphs true"
SMALL = f"fit --config pel.yaml {RANDOM} --model.backbone test_resnet --data.image_size 64"


def results(folder):
    return json.loads(Path(folder, "results.json").read_text())


@pytest.fixture
def replays(monkeypatch):
    calls, apply = [], Replay.apply
    monkeypatch.setattr(Replay, "apply", lambda *arguments: (calls.append(1), apply(*arguments))[1])
    return calls


@pytest.fixture(autouse=True)
def default_algorithms():
    yield
    torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize("recipe", ["quick", "best", "pel", "taxonomic"])
def test_a_shipped_recipe_runs_and_its_model_answers_alike_on_the_cpu(leaves, recipe):
    run(f"fit --config {recipe} {RANDOM} --trainer.max_epochs 2 --data.val_share 0.4 --run_dir run --data.root", leaves)
    assert results("run")["hardware"]["device"].startswith("cuda (") and results("run")["test"]["count"] == 54
    rows = read_csv(Path("run/predictions.csv"))[::5]
    files = [leaves / row["path"] for row in rows]
    on_gpu, on_cpu = (Identifier("run", device).predict(files, embeddings=True) for device in (None, "cpu"))
    assert min(a.embedding @ b.embedding for a, b in zip(on_gpu, on_cpu, strict=True)) > 0.999
    for answers in (on_gpu, on_cpu):
        assert [a.confidence for a in answers] == pytest.approx([float(row["confidence"]) for row in rows], abs=0.01)


def test_every_command_takes_a_model_from_a_gpu(leaves, refused):
    tiny = "--model.backbone test_convnext --model.frozen.extra_backbones [test_vit] --data.image_size 64"
    run(f"fit --config quick.yaml {RANDOM} {tiny} --run_dir run --data.root", leaves)
    run("test run --output scored")
    assert results("scored")["test"] == results("run")["test"]
    run("enroll run", draw_leaves("more", train=1, test=0, size=64, seed=1), "--output grown")
    assert len(Identifier("grown").card.trained_hashes) == 72
    run("report run")
    run("export run --output run.onnx")
    assert [a.label for a in Identifier("run.onnx")(leaves / "images")] == [
        a.label for a in Identifier("run")(leaves / "images")
    ]
    torch.save(Backbone("test_resnet", 224).body.state_dict(), "weights.pth")
    run("inspect", leaves, "--backbone test_resnet --weights weights.pth --output found.json")
    assert len(json.loads(Path("found.json").read_text())["suspects"]) == 54
    assert "cuda:0" in refused("predict run", leaves / "images", "--device cuda:99")


HABITS = {
    "float32": lambda: ({}, {"precision": "32"}),
    "bf16": lambda: ({}, {}),
    "fp16": lambda: ({}, {"precision": "16-mixed"}),
    "bf16-true": lambda: ({}, {"precision": "bf16-true"}),
    "clipping": lambda: ({}, {"gradient_clip_val": 0.1}),
    "own criterion and AdamW": lambda: ({"criterion": CentreLoss(), "optimizer": partial(torch.optim.AdamW)}, {}),
    "transformer": lambda: ({"backbone": "test_vit"}, {}),
    "accumulation": lambda: ({}, {"callbacks": GradientAccumulationScheduler({1: 2, 2: 1})}),
    "unfreezing": lambda: ({}, {"callbacks": BackboneFinetuning(1)}),
    "EMA": lambda: ({}, {"callbacks": EMAWeightAveraging(decay=0.8)}),
    "SWA": lambda: ({}, {"callbacks": StochasticWeightAveraging(0.01, 1, annealing_epochs=1)}),
}


@pytest.mark.parametrize("habit", HABITS)
def test_cuda_graphs_change_no_weight(leaves, replays, habit):
    def fitted(cuda_graphs):
        seed_everything(0)
        parts, options = HABITS[habit]()
        parts = {"backbone": "test_resnet", "criterion": TaxonomicLoss(base=PELLoss())} | parts
        model = LeafClassifier(pretrained=False, cuda_graphs=cuda_graphs, **parts)
        trainer = Trainer(max_epochs=3, deterministic=True, **ON_GPU | {"precision": "bf16-mixed"} | options)
        trainer.fit(model, LeafDataModule(leaves, image_size=64, val_share=0.3))
        return model.network.state_dict()

    eager = fitted(False)
    assert not replays
    assert_close(fitted(True), eager, rtol=0, atol=0)
    assert len(replays) >= 10


def test_a_compiled_run_agrees_with_an_eager_one(leaves, replays):
    command = SMALL, "--trainer.max_steps 3 --trainer.precision 32 --data.root", leaves
    run(*command, "--model.compile true --run_dir compiled")
    run(*command, "--model.cuda_graphs false --run_dir eager")
    assert len(replays) == 3
    assert_close(state_of(Path("compiled")), state_of(Path("eager")), rtol=1e-2, atol=2e-3)


def test_training_learns_and_streaming_gives_the_same_run(leaves):
    command = (
        SMALL,
        "--trainer.max_epochs 15 --model.optimizer.lr 0.02 --trainer.deterministic true --data.root",
        leaves,
    )
    run(*command, "--run_dir resident")
    run(*command, "--data.cache_gb 0 --run_dir streamed")
    assert results("resident")["test"]["family"]["accuracy"] > 0.6
    assert_close(state_of(Path("streamed")), state_of(Path("resident")), rtol=0, atol=0)


def test_a_resumed_run_equals_an_unbroken_one_and_goes_on_on_a_cpu(leaves, monkeypatch):
    command = SMALL, "--trainer.max_epochs 3 --trainer.callbacks plugins.Crash --trainer.deterministic true"
    command += "--data.root", leaves
    run(*command, "--run_dir whole")
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setenv("CRASH", "raise")
        run(*command, "--run_dir broken")
    run(*command, "--run_dir broken")
    assert_close(state_of(Path("broken")), state_of(Path("whole")), rtol=0, atol=0)
    run(
        *command,
        "--trainer.max_epochs 4 --trainer.accelerator cpu --ckpt_path whole/checkpoints/last.ckpt --run_dir cpu",
    )
    assert results("cpu")["hardware"]["device"] == "cpu"


@pytest.mark.parametrize("name", ["inception_v3.tv_in1k", "inception_resnet_v2.tf_in1k", "densenet121.tv_in1k"])
def test_gradients_agree_with_the_cpus(name):
    backbone, images, gradients = Backbone(name, 96).double(), torch.rand(4, 3, 96, 96), []
    for device in map(torch.device, ("cpu", "cuda")):
        backbone.to(device, memory_format=backbone.memory_format(device))
        stem = next(backbone.parameters())
        gradients.append(torch.autograd.grad(backbone(images.to(device)).square().sum(), stem)[0].cpu())
    assert (gradients[0] - gradients[1]).norm() < 1e-4 * gradients[0].norm()


def test_a_step_never_waits_for_the_device(leaves):
    class Watch(torch.nn.Module):
        def forward(self, logits, labels, **extras):
            torch.cuda.set_sync_debug_mode("error" if trainer.global_step in (2, 3, 4) else "default")
            return loss(logits, labels, **extras)

    data = LeafDataModule(leaves, image_size=64)
    loss, trainer = (
        TaxonomicLoss(data.taxonomy, base=PELLoss()),
        Trainer(max_epochs=1, precision="bf16-mixed", **ON_GPU),
    )
    try:
        trainer.fit(LeafClassifier("test_resnet", pretrained=False, criterion=Watch(), cuda_graphs=True), data)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert trainer.global_step == 7


def test_the_tuner_foreign_data_and_prediction():
    model, trainer = LeafClassifier("test_resnet", pretrained=False, cuda_graphs=True), Trainer(max_epochs=2, **ON_GPU)
    Tuner(trainer).lr_find(model, datamodule=Noise(), num_training=15)
    trainer.fit(model, Noise())
    logits = torch.cat(trainer.predict(model, Noise().test_dataloader()))
    right = np.mean((logits.argmax(dim=1) == Noise().test.tensors[1]).numpy())
    assert trainer.test(model, Noise(), verbose=False)[0]["test/accuracy"] == pytest.approx(right)


def test_a_network_that_cannot_be_recorded_still_trains(leaves, monkeypatch):
    forward = Backbone.forward
    monkeypatch.setattr(Backbone, "forward", lambda self, images: forward(self, images / max(float(images.max()), 1)))
    with pytest.warns(UserWarning, match="without CUDA graphs"):
        run(SMALL, "--trainer.max_epochs 2 --model.criterion plugins.CentreLoss --run_dir run --data.root", leaves)
    assert results("run")["test"]["count"] == 54


@pytest.mark.parametrize("recipe", ["quick.yaml --model.frozen.extra_backbones []", "pel.yaml"])
def test_nccl_takes_every_collective(leaves, recipe, monkeypatch):
    """One GPU cannot hold two NCCL processes, so the helpers are made to communicate within a group of one."""
    from leafnet import distributed

    torch.distributed.init_process_group("nccl", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        monkeypatch.setattr(distributed, "is_distributed", lambda: True)
        run(SMALL.replace("pel.yaml", recipe), "--trainer.max_epochs 1 --run_dir run --data.root", leaves)
        with pytest.raises(RuntimeError):
            torch.distributed.all_reduce(torch.ones(1))
    finally:
        torch.distributed.destroy_process_group()
    assert results("run")["test"]["count"] == 54
