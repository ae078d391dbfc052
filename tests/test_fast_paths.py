"""What makes training quick must not change its result. Speed itself is measured in bench/."""

import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from conftest import TINY, in_new_process, run, state_of
from torch.testing import assert_close

from leafnet.checkpoint import build_network
from leafnet.training import cuda_graphs
from leafnet.training.callbacks.recording import RunRecorder
from leafnet.training.callbacks.speed import pays_to_compile

FIT = f"fit --config pel.yaml {TINY} --model.backbone test_resnet --trainer.max_epochs 1 --data.root"
BENCH = Path(__file__).parent.parent / "bench"


@pytest.mark.skipif(not shutil.which("g++"), reason="needs a C++ compiler")
@pytest.mark.filterwarnings("error:Training goes on uncompiled")
def test_compiled_and_eager_checkpoints_are_the_same(leaves):
    torch._dynamo.utils.counters.clear()
    run(FIT, leaves, "--trainer.max_steps 3 --run_dir eager")
    assert not torch._dynamo.utils.counters["stats"]["unique_graphs"]
    run(FIT, leaves, "--trainer.max_steps 3 --model.compile true --run_dir compiled")
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == 1
    assert_close(state_of(Path("compiled")), state_of(Path("eager")), rtol=1e-3, atol=1e-4)


def test_a_machine_with_no_compiler_still_trains(leaves):
    run(FIT, leaves, "--run_dir eager")
    missing = {"CXX": "no-such-compiler", "TORCHINDUCTOR_CACHE_DIR": str(Path("inductor").resolve())}
    done = in_new_process(FIT, leaves, "--model.compile true --run_dir tried", **missing)
    assert "uncompiled" in done.stderr and "Traceback" not in done.stderr
    assert_close(state_of(Path("tried")), state_of(Path("eager")), rtol=0, atol=0)


def test_only_long_runs_on_one_gpu_are_compiled_by_default():
    soygene = 200 * 1596
    assert pays_to_compile("cuda", 1, soygene)
    assert not any(pays_to_compile(*run) for run in [("cuda", 1, 300), ("cuda", 2, soygene), ("cpu", 1, soygene)])


@pytest.mark.parametrize(("epoch_seconds", "saved_epochs"), [(60, list(range(12))), (4, [0, 5, 10])])
def test_saving_takes_a_bounded_share_of_short_epochs(monkeypatch, epoch_seconds, saved_epochs):
    clock, saved = SimpleNamespace(now=0), []

    def save(file):
        clock.now += 1
        saved.append(epoch)

    monkeypatch.setattr("leafnet.training.callbacks.recording.time", SimpleNamespace(monotonic=lambda: clock.now))
    trainer = SimpleNamespace(
        save_checkpoint=save, strategy=SimpleNamespace(broadcast=bool), current_epoch=0, max_epochs=99
    )
    recorder = RunRecorder(SimpleNamespace(checkpoint=None), "", SimpleNamespace(flush=list))
    for epoch in range(12):  # noqa: B007 - `save` reads it.
        clock.now += epoch_seconds
        recorder.on_train_epoch_end(trainer, None)
    assert saved == saved_epochs
    recorder.on_fit_end(trainer, None)
    assert saved == [*saved_epochs, 11]


def test_the_gpu_benchmark_runs_on_a_cpu():
    flags = "--backbones test_resnet --size 32 --images 8 --megapixels 0.01 --variants 0 --whole_run 2 --work work"
    command = [sys.executable, BENCH / "training.py", *flags.split(), "--loops", "tuned", "bare step", "leafnet"]
    table = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert all(f"| {row} " in table for row in ("tuned", "bare step", "leafnet", "10,000", "test_resnet"))
    assert "nan" not in table


def test_a_graph_is_replayed_only_while_it_still_describes_the_network(monkeypatch):
    """With a stand-in for the two graphs. tests/test_gpu.py records real ones."""

    def record(network, run, images):
        weights = [weight for weight in network.parameters() if weight.requires_grad]
        graph = SimpleNamespace(weights=weights, images=images.clone(), anchor=torch.zeros((), requires_grad=True))
        graph.output_gradients = [torch.zeros(4, 3), torch.zeros(4, network.width)]

        def forward():
            with torch.enable_grad():
                graph.outputs = run(graph.images)
            events.append("replay")

        def backward():
            graph.gradients = torch.autograd.grad(graph.outputs, weights, graph.output_gradients)

        graph.forward, graph.backward = SimpleNamespace(replay=forward), SimpleNamespace(replay=backward)
        events.append("record")
        return graph

    def step(run, count=4):
        events.clear()
        network.zero_grad()
        logits, features = run(images[:count])
        (logits.square().sum() + features.sum()).backward()
        return [weight.grad for weight in network.parameters()]

    monkeypatch.setattr(cuda_graphs.Recording, "of", record)
    network, events = build_network(3, "linear", backbone="test_resnet", image_size=32), []
    images, trainer = torch.rand(4, 3, 32, 32), SimpleNamespace(current_epoch=0, accumulate_grad_batches=1)
    graphed = cuda_graphs.GraphedPass(network, None, trainer)
    assert_close(step(network), step(graphed))
    assert events == ["record", "replay"]
    step(graphed, count=3)
    assert events == []
    network.classifier.bias.requires_grad_(False)
    assert step(graphed)[-1] is None and events == []
    trainer.current_epoch = 1
    assert step(graphed)[-1] is None and events == ["record", "replay"]
    with network.classifier.register_forward_hook(lambda *arguments: None):
        step(graphed)
        assert events == []
    trainer.accumulate_grad_batches = 2
    step(graphed)
    assert events == []
