"""The PEL recipe beside plain PyTorch, on generated photos and random weights. Run it on a quiet machine.

It uses a GPU if there is one, and then also times batch 64, PNG files and a whole Cotton80-sized run, in under ten
minutes. Each loop has its own process and an empty compiler cache. On a GPU the loops warm up and compile together,
and are then timed one at a time while the others wait. Only the first backbone is compiled. A loop that fails shows as
`nan`.
"""

import contextlib
import math
import multiprocessing
import os
import sys
import tempfile
import time
import traceback
import warnings
from concurrent.futures import ProcessPoolExecutor
from typing import NamedTuple
from unittest.mock import patch

import plain
import timm
import torch
from common import fresh, leafnet, measure, parser_for, show
from photos import photos

from leafnet import PELLoss, PrototypeBank, RankAccuracy, TaxonomicLoss, Taxonomy
from leafnet.cli.allocator import keep_freed_memory
from leafnet.training.hardware import default_precision

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
LOOPS = ["plain", "tuned", "tuned, compiled", "bare step", "bare step, compiled", "leafnet", "leafnet, compiled"]
COTTON_IMAGES, COTTON_CLASSES = 240, 80
GRAPHS = "--model.cuda_graphs true"


class Case(NamedTuple):
    loop: str
    backbone: str
    batch: int
    suffix: str


def now():
    if DEVICE == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


class Clock:
    """Call `tick` after each epoch. The first is the warm-up; the rest are timed, with the machine to themselves."""

    def __init__(self, epochs, warmed, turn):
        self.epochs, self.warmed, self.turn = epochs, warmed, turn
        self.created, self.ticks = time.perf_counter(), 0

    def tick(self):
        self.ticks += 1
        if self.ticks == 1:
            self.warm_up = now() - self.created
            self.warmed.wait()
            self.turn.acquire()
            self.started = now()
        elif self.ticks == self.epochs + 1:
            self.seconds = now() - self.started
            self.turn.release()
            self.warmed.wait()  # Shutting down would disturb the next loop's timing.

    def give_up(self):
        """Let the other loops go on."""
        if self.ticks == 0:
            self.warmed.wait()
        elif self.ticks <= self.epochs:
            self.turn.release()
        if self.ticks <= self.epochs:
            self.warmed.wait()


def baseline(case, folder, size, clock):
    is_plain, is_bare = case.loop == "plain", "bare" in case.loop
    layout = torch.contiguous_format if is_plain else torch.channels_last
    network = timm.create_model(case.backbone, num_classes=COTTON_CLASSES).to(DEVICE, memory_format=layout)
    optimizer = torch.optim.SGD(network.parameters(), 0.001, 0.9, weight_decay=1e-4, fused=not is_plain or None)
    torch.backends.cudnn.benchmark = not is_plain
    uses_bf16 = not is_plain and default_precision(DEVICE) == "bf16-mixed"
    if "compiled" in case.loop:
        network.compile(mode="reduce-overhead" if DEVICE == "cuda" and not is_bare else None)

    def step(images, labels):
        optimizer.zero_grad()
        images = images.to(DEVICE, non_blocking=not is_plain).contiguous(memory_format=layout)
        with torch.autocast(DEVICE, torch.bfloat16, uses_bf16, cache_enabled=False):
            loss = torch.nn.functional.cross_entropy(network(images), labels.to(DEVICE, non_blocking=not is_plain))
        loss.backward()
        optimizer.step()

    # This process was spawned, and would spawn its loaders' workers too. A plain script on Linux forks them.
    multiprocessing.set_start_method("fork" if sys.platform == "linux" else "spawn", force=True)
    data = plain.Photos(sorted(folder.glob("*/*")), size, training=True)
    tuning = {} if is_plain else {"persistent_workers": True, "pin_memory": DEVICE == "cuda"}
    loader = torch.utils.data.DataLoader(data, case.batch, True, num_workers=os.cpu_count(), drop_last=True, **tuning)
    if is_bare:
        keep_freed_memory()
        images = torch.randn(case.batch, 3, size, size).to(DEVICE, memory_format=layout)
        loader = [(images, torch.randint(COTTON_CLASSES, (case.batch,), device=DEVICE))] * len(loader)
        step = as_one_graph(step, *loader[0]) if DEVICE == "cuda" else step
    for _ in range(clock.epochs + 1):
        for batch in loader:
            step(*batch)
        clock.tick()


def as_one_graph(step, *batch):
    """The whole step as one CUDA graph, so that the host plays no part in its time."""
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        for _ in range(3):
            step(*batch)
    with torch.cuda.graph(graph, stream=stream):
        step(*batch)
    return lambda images, labels, keeps_weights_alive=step: graph.replay()


def fit_flags(case, size, epochs):
    flags = f"fit --config pel.yaml --model.backbone {case.backbone} --model.pretrained false --data.test_share 0"
    return f"{flags} --data.image_size {size} --data.batch_size {case.batch} --trainer.max_epochs {epochs} {GRAPHS}"


def through_leafnet(case, folder, size, clock):
    """The real command, so checkpoints, logs and the progress bar are paid for."""
    from leafnet.cli.main import main
    from leafnet.training.callbacks.recording import RunRecorder

    warnings.filterwarnings("error", "Training goes on")
    flags = f"{fit_flags(case, size, clock.epochs + 1)} --model.compile {str('compiled' in case.loop).lower()}"
    places = [f"--data.root={folder}", f"--run_dir={os.environ['LEAFNET_CACHE']}/run"]
    save = RunRecorder.on_train_epoch_end
    with (
        patch.object(RunRecorder, "on_train_epoch_end", lambda *arguments: (save(*arguments), clock.tick())),
        open(os.devnull, "w") as nowhere,  # noqa: PTH123
        contextlib.redirect_stdout(nowhere),
    ):
        assert main([*flags.split(), *places, "--trainer.devices=1", f"--trainer.accelerator={DEVICE}"]) == 0


def time_case(case, folder, options, warmed, turn):
    """Images a second, and the seconds of the warm-up."""
    is_ours = "leafnet" in case.loop
    # A GPU's epochs are so short that leafnet needs more of them to include its usual share of checkpoints.
    clock = Clock(options.epochs * (6 if is_ours and DEVICE == "cuda" else 1), warmed, turn)
    with tempfile.TemporaryDirectory() as scratch:
        os.environ.update(LEAFNET_CACHE=scratch, TORCHINDUCTOR_CACHE_DIR=scratch, TORCHINDUCTOR_COMPILE_THREADS="4")
        try:
            (through_leafnet if is_ours else baseline)(case, folder, options.size, clock)
        except Exception:
            traceback.print_exc()
            clock.give_up()
            return math.nan, math.nan
    return len(list(folder.glob("*/*"))) * clock.epochs / clock.seconds, clock.warm_up


def time_together(cases, options):
    context = multiprocessing.get_context("spawn")
    with context.Manager() as manager, ProcessPoolExecutor(len(cases), context) as pool:
        signals, futures = (manager.Barrier(len(cases)), manager.Lock()), {}
        for case in cases:
            count = max(options.images // 8, 1) * case.batch  # The same number of steps at every batch size.
            count = min(count, 16 * 64) if case.batch > 8 else count
            folder = photos(options.work, count, options.megapixels, min(count, COTTON_CLASSES), case.suffix)
            futures[case] = pool.submit(time_case, case, folder, options, *signals)
        return {case: future.result() for case, future in futures.items()}


def compare_loops(cases, options):
    timings = {}
    for group in [cases] if DEVICE == "cuda" else [[case] for case in cases]:
        timings |= time_together(group, options)
    show(
        [
            {**case._asdict(), "images a second": f"{rate:.2f}", "warm-up, s": f"{warm_up:.0f}"}
            for case, (rate, warm_up) in timings.items()
        ]
    )
    return timings


def extras_seconds(classes, batch, width=2048, repeats=30):
    """What PEL, the taxonomic loss, the bank and the metrics add to a step of cross-entropy, on the device."""
    tree = Taxonomy(["family", "genus", "species"], [(f"f{c // 30}", f"g{c // 3}", f"s{c}") for c in range(classes)])
    criterion = TaxonomicLoss(tree, base=PELLoss()).to(DEVICE)
    bank, metric = PrototypeBank(classes, width).to(DEVICE), RankAccuracy(tree).to(DEVICE)
    logits, features = torch.randn(batch, classes, device=DEVICE), torch.randn(batch, width, device=DEVICE)
    labels = torch.randint(classes, (batch,), device=DEVICE)

    def everything():
        torch.autograd.grad(criterion(logits.requires_grad_(), labels, features=features, bank=bank), logits)
        bank.update(features, labels)
        metric.update(logits, labels)

    def seconds(work):
        step = as_one_graph(lambda *_: work()) if DEVICE == "cuda" else lambda *_: work()
        step(logits, labels)
        started = now()
        for _ in range(repeats):
            step(logits, labels)
        return (now() - started) / repeats

    def cross_entropy():
        torch.autograd.grad(torch.nn.functional.cross_entropy(logits, labels), logits)

    return seconds(everything) - seconds(cross_entropy)


def extras_shares(batch, step_seconds):
    return [
        {
            "classes": f"{classes:,}",
            "losses, bank and metrics, of the fastest step": f"{extras_seconds(classes, batch) / step_seconds:.2%}",
        }
        for classes in (COTTON_CLASSES, 10_000)
    ]


def whole_run(options, backbone):
    """The default command alone on the machine, from its first import, with an empty image cache."""
    folder = photos(options.work, options.images, options.megapixels, min(options.images, COTTON_CLASSES))
    flags = fit_flags(Case("leafnet", backbone, 8, "jpg"), options.size, options.whole_run)
    with tempfile.TemporaryDirectory() as scratch, patch.dict(os.environ, LEAFNET_CACHE=scratch):
        cost = measure([*leafnet(flags, "--data.root", folder), f"--run_dir={scratch}/run"])
    return {f"{options.whole_run} epochs of {options.images} images": backbone, "seconds": f"{cost.seconds:.0f}"}


def main():
    has_gpu, parser = DEVICE == "cuda", parser_for(__doc__, data=False)
    parser.add_argument("--loops", nargs="+", default=LOOPS, choices=LOOPS, metavar="LOOP", help=" | ".join(LOOPS))
    parser.add_argument("--backbones", nargs="+", default=["resnet50.tv_in1k", "densenet121.tv_in1k"])
    parser.add_argument("--size", type=int, default=448)
    parser.add_argument("--megapixels", type=float, default=3)
    parser.add_argument("--images", type=int, default=COTTON_IMAGES if has_gpu else 24, help="in an epoch at batch 8")
    parser.add_argument("--epochs", type=int, default=4 if has_gpu else 1, help="to time")
    parser.add_argument("--variants", type=int, default=int(has_gpu), help="1 adds PNG files and batch 64")
    parser.add_argument("--whole_run", type=int, default=120 if has_gpu else 0, help="epochs of a Cotton80-sized set")
    options = parser.parse_args()
    print(f"{torch.cuda.get_device_name() if has_gpu else 'CPU'}, {os.cpu_count()} cores, torch {torch.__version__}\n")

    first = options.backbones[0]
    uncompiled = [loop for loop in options.loops if "compiled" not in loop]
    cases = [Case(loop, first, 8, "jpg") for loop in options.loops]
    cases += [Case(loop, backbone, 8, "jpg") for backbone in options.backbones[1:] for loop in uncompiled]
    if options.variants:
        cases += [Case(loop, first, 8, "png") for loop in uncompiled if loop != "bare step"]
    timings = compare_loops(cases, options)
    show(fresh(extras_shares, 8, 8 / max(rate for rate, _ in timings.values())))
    if options.variants:
        compare_loops([Case(loop, first, 64, "jpg") for loop in uncompiled], options)
    if options.whole_run:
        show([whole_run(options, backbone) for backbone in options.backbones])


if __name__ == "__main__":
    main()
