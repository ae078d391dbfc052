"""Prediction and streaming beside plain PyTorch, on generated photos and random weights. Run it on a quiet machine."""

import shutil
import sys
import time
from pathlib import Path

import numpy as np
import plain
import timm
import torch
from common import fresh, leafnet, measure, parser_for, show
from photos import photos

from leafnet import LeafDataModule
from leafnet.cli.allocator import keep_freed_memory

BACKBONE, SIZE = "resnet50.tv_in1k", 448


def stream_rate(who, folder):
    torch.set_num_threads(1)
    if who == "plain":
        loader = torch.utils.data.DataLoader(plain.Photos(sorted(folder.rglob("*.jpg")), SIZE, True), 8)
    else:
        keep_freed_memory()  # As `leafnet fit` does.
        data = LeafDataModule(folder, SIZE, test_share=0, cache_gb=0, num_workers=1)
        loader = data.train_dataloader() if who == "leafnet" else data.prototype_dataloader()
    started = time.process_time()
    return sum(len(labels) for _ in range(4) for _, labels in loader) / (time.process_time() - started)


def streaming(work):
    rates = {}
    for who in ("plain", "leafnet", "leafnet, less the augmentation that a GPU takes over"):
        rates[who] = fresh(stream_rate, who, photos(work, 48, 3))
        yield {
            "streaming 3 MP JPEGs": who,
            "images a core-second": f"{rates[who]:.1f}",
            "ratio": f"{rates[who] / rates['plain']:.1f}",
        }


def prediction(work):
    folder, run = photos(work, 48, 12), work / "speed-predict"
    shutil.rmtree(run, ignore_errors=True)
    flags = f"--model.backbone {BACKBONE} --model.pretrained false --data.image_size {SIZE} --trainer.max_epochs 0"
    measure(leafnet("fit --config pel.yaml", flags, "--data.root", photos(work, 4, 3), "--run_dir", run))
    measure(leafnet("export", run, "--output", run / "model.onnx"))
    torch.save(timm.create_model(BACKBONE, num_classes=2).state_dict(), run / "plain.pt")
    for name, path in (("48 photos", folder), ("one photo", folder / "0/0.jpg")):
        theirs = measure([sys.executable, Path(plain.__file__), BACKBONE, run / "plain.pt", str(SIZE), path]).seconds
        ours = measure(leafnet("predict", run / "model.onnx", path)).seconds
        yield {
            "12 MP, whole process": name,
            "plain, s": f"{theirs:.1f}",
            "leafnet, s": f"{ours:.2f}",
            "ratio": f"{theirs / ours:.1f}",
        }


def start(work):
    for command in ("--help", "recipes"):
        seconds = np.median([measure(leafnet(command)).seconds for _ in range(5)])
        yield {"command": f"leafnet {command}", "seconds": f"{seconds:.2f}"}


def main():
    parts = {part.__name__: part for part in (prediction, start, streaming)}
    parser = parser_for(__doc__, data=False)
    parser.add_argument("--only", nargs="+", default=parts, choices=parts)
    options = parser.parse_args()
    for name in options.only:
        show(list(parts[name](options.work)))


if __name__ == "__main__":
    main()
