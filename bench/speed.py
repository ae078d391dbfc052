"""leafnet beside plain PyTorch, on generated photos and random weights. Run it on a quiet machine.

Training uses a GPU if there is one. Each variant runs in a fresh process, and its first epoch is reported as start-up.
"""

import multiprocessing
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import plain
import timm
import torch
from common import fresh, leafnet, parser_for, show
from PIL import Image

from leafnet.cli.allocator import keep_freed_memory
from leafnet.data.synthetic import sample_leaves
from leafnet.training.hardware import has_fast_bf16

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
SIZES = {3: (2000, 1500), 12: (4000, 3000)}


def photos(work, count, megapixels):
    """Two class folders of JPEGs, with grain so that they are as heavy to decode as a camera's."""
    folder = work / f"photos-{count}-{megapixels}mp"
    if not folder.exists():
        grain = np.random.default_rng(0).integers(0, 12, (*SIZES[megapixels][::-1], 1), dtype=np.uint8)
        for number, leaf in enumerate(sample_leaves(count)):
            (folder / str(number % 2)).mkdir(parents=True, exist_ok=True)
            pixels = np.maximum(np.asarray(leaf.resize(SIZES[megapixels], Image.Resampling.BILINEAR)), 12) - grain
            Image.fromarray(pixels).save(folder / f"{number % 2}/{number}.jpg", quality=92)
    return folder


def now():
    if DEVICE == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def baseline_epochs(variant, folder, backbone, options):
    """The start, and the end of each epoch."""
    times, is_plain = [now()], variant == "plain"
    layout = torch.contiguous_format if is_plain else torch.channels_last
    network = timm.create_model(backbone, num_classes=2).to(DEVICE, memory_format=layout)
    optimizer = torch.optim.SGD(network.parameters(), 0.001, 0.9, weight_decay=1e-4, fused="ceiling" in variant or None)
    torch.backends.cudnn.benchmark = not is_plain
    # This process was spawned, and would spawn its loaders' workers too. A plain script on Linux forks them.
    multiprocessing.set_start_method("fork" if sys.platform == "linux" else "spawn", force=True)
    data = plain.Photos(sorted(folder.rglob("*.jpg")), options.size, training=True)
    tuning = {} if is_plain else {"persistent_workers": True, "pin_memory": DEVICE == "cuda"}
    loader = torch.utils.data.DataLoader(data, options.batch, True, num_workers=os.cpu_count(), **tuning)
    if "ceiling" in variant:
        keep_freed_memory()
        images = torch.randn(options.batch, 3, options.size, options.size).to(DEVICE, memory_format=layout)
        loader = [(images, torch.zeros(options.batch, dtype=torch.long, device=DEVICE))] * len(loader)
    if "compiled" in variant:
        network.compile(mode="reduce-overhead" if "ceiling" in variant and DEVICE == "cuda" else None)
    for _ in range(options.epochs):
        for images, labels in loader:
            images = images.to(DEVICE, non_blocking=not is_plain, memory_format=layout)
            with torch.autocast(DEVICE, torch.bfloat16, enabled=not is_plain and has_fast_bf16(DEVICE)):
                loss = torch.nn.functional.cross_entropy(network(images), labels.to(DEVICE, non_blocking=not is_plain))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        times.append(now())
    return times


def leafnet_epochs(folder, backbone, options):
    """Through the real command, so checkpoints, logs and the progress bar are paid for."""
    from unittest.mock import patch

    from leafnet.cli.main import main
    from leafnet.training.callbacks import RunRecorder

    times, save = [now()], RunRecorder.on_train_epoch_end
    shutil.rmtree(run := options.work / "speed-run", ignore_errors=True)
    os.environ["LEAFNET_CACHE"] = str(run / "cache")
    flags = f"--model.backbone {backbone} --model.pretrained false --data.image_size {options.size} --data.test_share 0"
    flags += f" --data.batch_size {options.batch} --trainer.max_epochs {options.epochs} --trainer.devices 1"
    sys.stdout = sys.stderr
    with patch.object(RunRecorder, "on_train_epoch_end", lambda *arguments: (save(*arguments), times.append(now()))):
        assert main(["fit", "--config=pel.yaml", f"--data.root={folder}", f"--run_dir={run}", *flags.split()]) == 0
    return times


def training(options):
    folder = photos(options.work, options.images, 3)
    for backbone in options.backbones:
        rates = {}
        for variant in [
            "plain",
            "tuned",
            "ceiling",
            *["tuned, compiled", "ceiling, compiled"] * options.compile,
            "leafnet",
        ]:
            timed = (leafnet_epochs,) if variant == "leafnet" else (baseline_epochs, variant)
            times = fresh(*timed, folder, backbone, options)
            rates[variant] = options.images * (options.epochs - 1) / (times[-1] - times[1])
            yield {
                "training": f"{backbone}, {variant}",
                "images a second": f"{rates[variant]:.2f}",
                "over plain": f"{rates[variant] / rates['plain']:.2f}",
                "start-up and first epoch, s": f"{times[1] - times[0]:.0f}",
            }


def streaming(options):
    from leafnet import LeafDataModule

    torch.set_num_threads(1)
    folder = photos(options.work, 48, 3)
    loaders = {
        "plain": torch.utils.data.DataLoader(plain.Photos(sorted(folder.rglob("*.jpg")), options.size, True), 8),
        "leafnet": LeafDataModule(folder, options.size, test_share=0, cache_gb=0, num_workers=1).train_dataloader(),
    }
    for name, loader in loaders.items():
        started = time.process_time()
        count = sum(len(labels) for _ in range(2) for _, labels in loader)
        yield {"streaming 3 MP JPEGs": name, "images a core-second": f"{count / (time.process_time() - started):.1f}"}


def seconds(command):
    started = time.perf_counter()
    subprocess.run(command, check=True, capture_output=True)
    return time.perf_counter() - started


def prediction(options):
    folder, backbone = photos(options.work, 48, 12), options.backbones[0]
    shutil.rmtree(work := options.work / "speed-predict", ignore_errors=True)
    flags = (
        f"--model.backbone {backbone} --model.pretrained false --data.image_size {options.size} --trainer.max_epochs 0"
    )
    seconds(leafnet("fit --config pel.yaml", flags, "--data.root", photos(options.work, 4, 3), "--run_dir", work))
    seconds(leafnet("export", work, "--output", work / "model.onnx"))
    torch.save(timm.create_model(backbone, num_classes=2).state_dict(), work / "plain.pt")
    for name, path in (("48 photos", folder), ("one photo", folder / "0/0.jpg")):
        theirs = seconds([sys.executable, Path(plain.__file__), backbone, work / "plain.pt", str(options.size), path])
        ours = seconds(leafnet("predict", work / "model.onnx", path))
        yield {
            "12 MP, whole process": name,
            "plain, s": f"{theirs:.1f}",
            "leafnet, s": f"{ours:.2f}",
            "ratio": f"{theirs / ours:.1f}",
        }


def start(options):
    for command in ("--help", "recipes"):
        yield {
            "command": f"leafnet {command}",
            "seconds": f"{np.median([seconds(leafnet(command)) for _ in range(5)]):.2f}",
        }


def main():
    parts = {part.__name__: part for part in (training, prediction, start, streaming)}
    parser = parser_for(__doc__, data=False)
    parser.add_argument("--only", nargs="+", default=parts, choices=parts)
    parser.add_argument("--backbones", nargs="+", default=["resnet50.tv_in1k", "densenet121.tv_in1k"])
    parser.add_argument("--size", type=int, default=448)
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--images", type=int, default=240 if DEVICE == "cuda" else 24, help="in an epoch")
    parser.add_argument("--epochs", type=int, default=6 if DEVICE == "cuda" else 2)
    parser.add_argument("--compile", action="store_true", help="add the baselines under torch.compile")
    options = parser.parse_args()
    for name in options.only:
        show(list(parts[name](options)))


if __name__ == "__main__":
    main()
