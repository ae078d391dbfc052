"""Two processes must do the experiment that one does."""

import json
import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import plugins
import pytest
from conftest import TINY, TINY_FROZEN, in_new_process, run, state_of, words
from torch.testing import assert_close

from leafnet.tables import read_csv, write_csv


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
    command = "fit --config taxonomic.yaml", TINY, odd_table, "--trainer.max_epochs 1 --data.batch_size 4"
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
    in_new_process(*command, "--trainer.devices 2 --run_dir two")
    assert_same_run("one", "two", tolerance=0.05)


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
