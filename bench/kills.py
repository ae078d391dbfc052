"""Kill a run at 20 random moments, resuming each time, and check that it ends as an unbroken one does."""

import random
import shutil
import subprocess
import time

import torch
from common import leafnet, parser_for, show

from leafnet import draw_leaves
from leafnet.checkpoint import read_checkpoint
from leafnet.runs import RunFolder
from leafnet.tables import read_csv

RECIPE = "fit --config pel.yaml --model.backbone test_resnet --model.pretrained false --data.image_size 48"
RECIPE += " --trainer.max_epochs 80 --trainer.accelerator cpu --trainer.enable_progress_bar false"


def main():
    options = parser_for(__doc__, data=False).parse_args()
    work = options.work / "kills"
    shutil.rmtree(work, ignore_errors=True)
    leaves, whole, broken = draw_leaves(work / "leaves"), RunFolder(work / "whole"), RunFolder(work / "broken")

    def start(run):
        command = leafnet(RECIPE, "--data.root", leaves, "--run_dir", run.path)
        process = subprocess.Popen(command, stdout=subprocess.PIPE, text=True)
        process.stdout.readline()  # Until its first line it is only importing.
        return process, time.monotonic()

    process, started = start(whole)
    process.communicate()
    length = time.monotonic() - started

    moments, epochs = random.Random(0), []
    for _ in range(20):
        process, _ = start(broken)
        time.sleep(moments.uniform(0, length / 14))
        assert process.poll() is None, "the run ended before its kill"
        process.kill()
        process.communicate()
        epochs.append(read_checkpoint(broken.checkpoint)["epoch"] + 1 if broken.checkpoint.exists() else 0)
    start(broken)[0].communicate()

    states = [read_checkpoint(run.checkpoint)["state_dict"] for run in (whole, broken)]
    checks = {
        "no finished epoch was lost": epochs == sorted(epochs),
        "same weights and bank, bit for bit": all(
            torch.equal(value, states[1][key]) for key, value in states[0].items()
        ),
        "same metrics.csv": read_csv(whole.metrics) == read_csv(broken.metrics),
        "same predictions.csv": read_csv(whole.predictions) == read_csv(broken.predictions),
        "no draft files left": not list(broken.path.rglob("*.draft")),
    }
    print(f"Epochs finished at each kill: {epochs}\n")
    show([{"check": name, "holds": holds} for name, holds in checks.items()])
    raise SystemExit(not all(checks.values()))


if __name__ == "__main__":
    main()
