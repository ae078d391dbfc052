"""Two processes must do the experiment that one does."""

import json
import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path
from unittest.mock import patch

import plugins
import pytest
import torch
from conftest import QUIET, TINY, TINY_FROZEN, in_new_process, run, state_of, words
from lightning.pytorch import Trainer
from torch.testing import assert_close

from leafnet import Identifier, LeafClassifier, LeafDataModule
from leafnet.checkpoint import load_model
from leafnet.tables import read_csv, write_csv
from leafnet.training.callbacks.fit import BuildNetwork


@pytest.fixture
def odd_table(leaves):
    """53 training and 53 test images. With 18 classes and 2 images a process, most classes reach one rank only."""
    write_csv(
        Path("odd.csv"), [row | {"path": str(leaves / row["path"])} for row in read_csv(leaves / "labels.csv")[1:-1]]
    )
    return "--data.root odd.csv"


def assert_same_run(one, two, tolerance=1e-5):
    one, two = Path(one), Path(two)
    tensors = [{key: value for key, value in state_of(each).items() if key != "_extra_state"} for each in (one, two)]
    assert_close(*tensors, atol=tolerance, rtol=tolerance)
    scores = [json.loads((each / "results.json").read_text())["test"] for each in (one, two)]
    assert scores[0] == scores[1] and scores[0]["count"] == 53
    assert [[row["path"], row["label"]] for row in read_csv(one / "predictions.csv")] == [
        [row["path"], row["label"]] for row in read_csv(two / "predictions.csv")
    ]


def test_two_processes_with_accumulation_equal_one_on_the_joined_batch(odd_table):
    command = "fit --config pel.yaml", TINY, odd_table, "--trainer.max_epochs 2"
    run(*command, "--data.batch_size 8 --run_dir one")
    two = "--data.batch_size 4 --trainer.accumulate_grad_batches 2 --trainer.devices 2"
    in_new_process(*command, two)
    assert_same_run("one", *Path("runs").iterdir())


def test_two_torchrun_nodes_equal_one_process(odd_table):
    command = (
        "fit --config pel.yaml --model.criterion TaxonomicLoss",
        TINY,
        odd_table,
        "--trainer.max_epochs 1 --data.batch_size 4",
    )
    run(*command, "--run_dir one")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    launch = f"-m torch.distributed.run --nnodes 2 --master-addr 127.0.0.1 --master-port {port} --node-rank"
    nodes = [
        subprocess.Popen(
            [sys.executable, *words(launch, node, "-m leafnet", *command, "--trainer.num_nodes 2 --run_dir two")],
            env=os.environ | {"LEAFNET_CACHE": str(Path(f"cache{node}").resolve())},
        )
        for node in (0, 1)
    ]
    assert [node.wait(240) for node in nodes] == [0, 0]
    assert_same_run("one", "two")
    assert [len(list(Path(f"cache{node}").rglob("*.u8"))) for node in (0, 1)] == [1, 1]


def test_frozen_prototypes_under_ddp(odd_table):
    command = "fit --config quick.yaml", TINY_FROZEN, odd_table
    run(*command, "--run_dir one")
    done = in_new_process("demo odd.csv", TINY_FROZEN, "--trainer.devices 2 --run_dir two")
    assert_same_run("one", "two", tolerance=0.05)
    assert done.stdout.count("Report:") == 1


def test_batch_norm_under_ddp_matches_one_process_that_normalises_each_half(odd_table):
    """CPU processes keep their own batch statistics, so their step is the mean of the steps on their shares."""
    command = "fit --config ce.yaml", TINY, odd_table, "--model.backbone test_resnet --model.optimizer.lr 0.1"
    run(*command, "--trainer.max_epochs 0 --run_dir start")
    in_new_process(*command, "--trainer.max_steps 1 --trainer.devices 2 --run_dir two")
    network, *_ = load_model(Path("start/checkpoints/last.ckpt"))
    torch.manual_seed(0)
    images, labels = next(iter(LeafDataModule("odd.csv", image_size=32).train_dataloader()))
    for rank in (0, 1):
        (torch.nn.functional.cross_entropy(network.train()(images[rank::2])[0], labels[rank::2]) / 2).backward()
    torch.optim.SGD(network.parameters(), lr=0.1, weight_decay=1e-4).step()
    found, *_ = load_model(Path("two/checkpoints/last.ckpt"))
    assert_close(dict(found.named_parameters()), dict(network.named_parameters()), atol=1e-4, rtol=1e-4)
    rows = read_csv(Path("two/predictions.csv"))
    answers = Identifier("two")([row["path"] for row in rows])
    assert [a.confidence for a in answers] == pytest.approx([float(row["confidence"]) for row in rows], abs=1e-4)


def test_synchronised_batch_norm_keeps_the_activations_that_timm_fuses_into_it():
    model = LeafClassifier("test_efficientnet", pretrained=False)
    (trainer := Trainer(max_epochs=1, enable_checkpointing=False, **QUIET)).fit(model, plugins.Noise())
    images, keys = torch.rand(2, 3, 32, 32), list(model.state_dict())
    expected = model.eval()(images)
    with (
        patch.object(Trainer, "world_size", 2),
        patch.object(type(trainer.strategy), "root_device", torch.device("cuda")),
    ):
        BuildNetwork().setup(trainer, model, "fit")
    assert any(isinstance(module, torch.nn.SyncBatchNorm) for module in model.modules())
    assert torch.equal(model.eval()(images), expected) and list(model.state_dict()) == keys


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
def test_a_notebooks_ddp_brings_the_model_back_and_refuses_to_unfreeze(leaves):
    script = f"""
from lightning.pytorch import Trainer, callbacks
from leafnet import LeafClassifier, LeafDataModule
options = dict(strategy="ddp_notebook", devices=2, max_epochs=1, **{QUIET})
model, data = LeafClassifier("test_resnet", pretrained=False), LeafDataModule({str(leaves)!r}, image_size=32)
Trainer(**options).fit(model, data)
print(len(model.card.trained_hashes), "trained;", int(model.bank.prototypes.norm(dim=1).sum().round()), "prototypes")
Trainer(callbacks=callbacks.BackboneFinetuning(), **options).fit(model, data)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=120)
    assert "54 trained; 18 prototypes" in done.stdout and "BackboneFinetuning needs one device" in done.stderr


def test_own_classes_train_under_ddp_survive_a_dead_rank_and_predict_without_their_file(leaves):
    shutil.copy(plugins.__file__, "hers.py")
    Path("hers.yaml").write_text(
        "data: hers.Noise\n"
        "model: {backbone: test_convnext, pretrained: false, criterion: hers.CentreLoss}\n"
        "trainer: {max_epochs: 2, devices: 2, accelerator: cpu, callbacks: [hers.Crash]}\n"
    )
    command = [sys.executable, *words("-m leafnet fit --config hers.yaml --run_dir run")]
    died = subprocess.run(command, env=os.environ | {"CRASH": "kill"}, capture_output=True, text=True, timeout=120)
    assert died.returncode != 0 and "Traceback" not in died.stderr, died.stderr
    assert "Resuming" in in_new_process("fit --config hers.yaml --run_dir run").stdout
    assert json.loads(Path("run/results.json").read_text())["test"]["count"] == 5
    Path("hers.py").unlink()
    in_new_process("predict run", leaves / "images/Lobia_dentata", "--output answers.csv")
    assert {row["label"] for row in read_csv(Path("answers.csv"))} <= set("abc")
