"""Record what this version writes, for test_released.py. Run it once for each new format."""

import contextlib
import hashlib
import json
import shutil
import tarfile
import tempfile
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch

from leafnet import Backbone, Identifier, draw_leaves, find_leaves
from leafnet.cli.main import main
from leafnet.migrations import FORMAT

TINY = "--model.backbone test_convnext --data.image_size 32 --data.root leaves --data.test_share 0.2"
TINY += " --trainer.accelerator cpu --trainer.precision 32"
COMMANDS = [
    f"fit --config quick.yaml {TINY} --model.frozen.views 1 --model.frozen.extra_backbones [test_vit] --run_dir frozen",
    f"fit --config pel.yaml {TINY} --trainer.max_epochs 2 --model.optimizer.lr 0 --model.optimizer.momentum 0 "
    "--run_dir trained",
    "export frozen --output frozen.onnx",
]


def sparse_weights(backbone, file=None):
    """Three values, mostly zero, and a rate of zero to keep them so: the archive then stays small."""
    for weight in backbone.body.parameters():
        if weight.ndim > 1:
            weight.data = torch.where(torch.rand(weight.shape) < 0.04, torch.randint(2, weight.shape) / 2 - 0.25, 0)


def record_outlines(file):
    """What this version's finder makes of each image, by its pixels, so that a later finder can be told the same."""
    found = {}
    for sheet in map(find_leaves, sorted(Path("leaves").rglob("*.png"))):
        key = hashlib.sha256(sheet.pixels(1)).hexdigest()[:16]
        found[key] = [*sheet.ground, sheet.is_plain, len(sheet.leaves)]
        found |= {f"{key}-{number}": leaf.outline for number, leaf in enumerate(sheet.leaves)}
    np.savez_compressed(file, **found)


def record(archive):
    for folder in sorted((draw_leaves("drawn", size=32) / "images").iterdir())[::4]:
        shutil.copytree(folder, Path("leaves", folder.name))
    with patch.object(Backbone, "load_weights", sparse_weights):
        assert all(main(command.split()) == 0 for command in COMMANDS)
    models = ["frozen", "trained", "frozen.onnx"]
    answers = {model: [[a.label, a.confidence, a.verdict] for a in Identifier(model)("leaves")] for model in models}
    Path("answers.json").write_text(json.dumps(answers))
    for file in [*Path().glob("*/config.yaml"), *Path().glob("*/results.json")]:
        file.write_text(file.read_text().replace(f"{Path.cwd()}/", ""))
    with tarfile.open(archive, "x:xz") as packed:
        record_outlines(archive.with_name(f"format-{FORMAT}.outlines.npz"))
        for name in [*models, "leaves", "answers.json"]:
            packed.add(name, filter=lambda entry: entry.replace(uid=0, gid=0, uname="", gname="", deep=False))


if __name__ == "__main__":
    target = Path(__file__).resolve().with_name(f"format-{FORMAT}.tar.xz")
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        record(target)
