"""The PEL recipe beside plain PyTorch, on generated photos and random weights. Run it on a quiet machine.

It uses a GPU if there is one, and then also times batch 64, PNG files and a whole Cotton80-sized run. Each loop has a
fresh process and an empty compiler cache, and its first epoch is reported as start-up.
"""

import itertools
import multiprocessing
import os
import sys
import tempfile
import time

import plain
import timm
import torch
from common import fresh, parser_for, show
from photos import photos

import leafnet
from leafnet.cli.allocator import keep_freed_memory
from leafnet.training.hardware import has_fast_bf16

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
LOOPS = ["plain", "tuned", "tuned, compiled", "ceiling", "ceiling, compiled", "leafnet", "leafnet, compiled"]
COTTON_IMAGES, COTTON_CLASSES = 240, 80


def now():
    if DEVICE == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def baseline_epochs(loop, folder, backbone, batch, epochs, size):
    """The start, and the end of each epoch."""
    times, is_plain = [now()], loop == "plain"
    layout = torch.contiguous_format if is_plain else torch.channels_last
    network = timm.create_model(backbone, num_classes=COTTON_CLASSES).to(DEVICE, memory_format=layout)
    optimizer = torch.optim.SGD(network.parameters(), 0.001, 0.9, weight_decay=1e-4, fused="ceiling" in loop or None)
    torch.backends.cudnn.benchmark = not is_plain
    # This process was spawned, and would spawn its loaders' workers too. A plain script on Linux forks them.
    multiprocessing.set_start_method("fork" if sys.platform == "linux" else "spawn", force=True)
    data = plain.Photos(sorted(folder.glob("*/*")), size, training=True)
    tuning = {} if is_plain else {"persistent_workers": True, "pin_memory": DEVICE == "cuda"}
    loader = torch.utils.data.DataLoader(data, batch, True, num_workers=os.cpu_count(), drop_last=True, **tuning)
    if "ceiling" in loop:
        keep_freed_memory()
        images = torch.randn(batch, 3, size, size).to(DEVICE, memory_format=layout)
        loader = [(images, torch.zeros(batch, dtype=torch.long, device=DEVICE))] * len(loader)
    if "compiled" in loop:
        network.compile(mode="reduce-overhead" if "ceiling" in loop and DEVICE == "cuda" else None)
    for _ in range(epochs):
        for images, labels in loader:
            optimizer.zero_grad()
            images = images.to(DEVICE, non_blocking=not is_plain, memory_format=layout)
            with torch.autocast(DEVICE, torch.bfloat16, enabled=not is_plain and has_fast_bf16(DEVICE)):
                loss = torch.nn.functional.cross_entropy(network(images), labels.to(DEVICE, non_blocking=not is_plain))
            loss.backward()
            optimizer.step()
        times.append(now())
    return times


def leafnet_epochs(loop, folder, backbone, batch, epochs, size):
    """Through the real command, so checkpoints, logs and the progress bar are paid for."""
    import warnings
    from unittest.mock import patch

    from leafnet.cli.main import main
    from leafnet.training.callbacks import RunRecorder

    warnings.filterwarnings("error", "Training goes on uncompiled")
    times, save = [now()], RunRecorder.on_train_epoch_end
    flags = f"--model.backbone {backbone} --model.pretrained false --model.compile {str('compiled' in loop).lower()}"
    flags += f" --data.image_size {size} --data.test_share 0 --data.batch_size {batch}"
    flags += f" --trainer.max_epochs {epochs} --trainer.devices 1 --trainer.accelerator {DEVICE}"
    places = [f"--data.root={folder}", f"--run_dir={os.environ['LEAFNET_CACHE']}/run"]
    sys.stdout = sys.stderr
    with patch.object(RunRecorder, "on_train_epoch_end", lambda *arguments: (save(*arguments), times.append(now()))):
        assert main(["fit", "--config=pel.yaml", *places, *flags.split()]) == 0
    return times


def epoch_ends(loop, *arguments):
    with tempfile.TemporaryDirectory() as scratch:
        os.environ.update(LEAFNET_CACHE=scratch, TORCHINDUCTOR_CACHE_DIR=scratch)
        return fresh(leafnet_epochs if "leafnet" in loop else baseline_epochs, loop, *arguments)


def extras_seconds(classes, batch, width=2048, repeats=30):
    """What PEL, the taxonomic loss, the bank and the metrics add to a step of cross-entropy."""
    lineages = [(f"f{c // 30}", f"g{c // 3}", f"s{c}") for c in range(classes)]
    tree = leafnet.Taxonomy(["family", "genus", "species"], lineages)
    criterion = leafnet.TaxonomicLoss(tree, base=leafnet.PELLoss()).to(DEVICE)
    bank, metric = leafnet.PrototypeBank(classes, width).to(DEVICE), leafnet.RankAccuracy(tree).to(DEVICE)
    logits, features = torch.randn(batch, classes, device=DEVICE), torch.randn(batch, width, device=DEVICE)
    labels = torch.randint(classes, (batch,), device=DEVICE)

    def everything():
        criterion(logits.requires_grad_(), labels, features=features, bank=bank).backward()
        bank.update(features, labels)
        metric.update(logits, labels)

    def seconds(step):
        step()
        started = now()
        for _ in range(repeats):
            step()
        return (now() - started) / repeats

    return seconds(everything) - seconds(lambda: torch.nn.functional.cross_entropy(logits, labels).backward())


def compare_loops(options, backbone, batch, suffix):
    count = max(options.images // batch, 1) * batch
    folder = photos(options.work, count, options.megapixels, min(count, COTTON_CLASSES), suffix)
    rates, rows = {}, []
    for loop in options.loops:
        times = epoch_ends(loop, folder, backbone, batch, options.epochs, options.size)
        rates[loop] = count * (options.epochs - 1) / (times[-1] - times[1])
        rows.append(
            {
                f"{backbone}, batch {batch}, {suffix}, {DEVICE}": loop,
                "images a second": f"{rates[loop]:.2f}",
                f"over {options.loops[0]}": f"{rates[loop] / rates[options.loops[0]]:.2f}",
                "start-up and first epoch, s": f"{times[1] - times[0]:.0f}",
            }
        )
        print(rows[-1], file=sys.stderr)
    show(rows)
    step = batch / max(rates.values())
    shares = {classes: fresh(extras_seconds, classes, batch) / step for classes in (COTTON_CLASSES, 10_000)}
    show(
        [{"classes": f"{c:,}", "losses, bank and metrics, of the fastest step": f"{s:.2%}"} for c, s in shares.items()]
    )


def whole_run(options, backbone):
    folder = photos(options.work, COTTON_IMAGES, options.megapixels, COTTON_CLASSES)
    times = epoch_ends(options.loops[-1], folder, backbone, 8, options.whole_run, options.size)
    return {
        f"{options.whole_run} epochs of {COTTON_IMAGES} images": f"{backbone}, {options.loops[-1]}",
        "start-up and first epoch, s": f"{times[1] - times[0]:.0f}",
        "the other epochs, s": f"{times[-1] - times[1]:.0f}",
    }


def main():
    has_gpu, parser = DEVICE == "cuda", parser_for(__doc__, data=False)
    parser.add_argument("--loops", nargs="+", default=LOOPS, choices=LOOPS, metavar="LOOP", help=" | ".join(LOOPS))
    parser.add_argument("--backbones", nargs="+", default=["resnet50.tv_in1k", "densenet121.tv_in1k"])
    parser.add_argument("--batches", nargs="+", type=int, default=[8, 64] if has_gpu else [8])
    parser.add_argument("--suffixes", nargs="+", default=["jpg", "png"] if has_gpu else ["jpg"])
    parser.add_argument("--size", type=int, default=448)
    parser.add_argument("--megapixels", type=float, default=3)
    parser.add_argument("--images", type=int, default=COTTON_IMAGES if has_gpu else 24, help="in an epoch")
    parser.add_argument("--epochs", type=int, default=6 if has_gpu else 2)
    parser.add_argument("--whole_run", type=int, default=120 if has_gpu else 0, help="epochs of a Cotton80-sized set")
    options = parser.parse_args()
    for case in itertools.product(options.backbones, options.batches, options.suffixes):
        compare_loops(options, *case)
    if options.whole_run:
        show([whole_run(options, backbone) for backbone in options.backbones])


if __name__ == "__main__":
    main()
