"""The shipped quick.yaml, with its real weights, must stay as accurate as it is."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from leafnet import draw_leaves


def accuracy(root):
    # The other tests hide the hub and its cache. This one downloads the backbone once, as a user would.
    environment = {name: value for name, value in os.environ.items() if name not in ("HF_HOME", "HF_HUB_OFFLINE")}
    environment |= json.loads(os.environ["USERS_HUB_SETTINGS"])
    command = [sys.executable, "-m", "leafnet", "fit", "--config=quick.yaml", f"--data.root={root}", "--run_dir=run"]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    if "could not be fetched" in done.stderr and not os.environ.get("CI"):
        pytest.skip("the pretrained weights cannot be downloaded here")
    assert done.returncode == 0, done.stderr
    return json.loads(Path("run/results.json").read_text())["test"]["accuracy"]


def test_quick_on_drawn_leaves():
    assert accuracy(draw_leaves("leaves", train=2, test=3)) >= 50 / 54


@pytest.mark.skipif("LEAFNET_DATA" not in os.environ, reason="LEAFNET_DATA names the folder that holds grapevine60")
def test_quick_on_real_leaves():
    # It names 77 of the 86, and a linear probe 57.
    assert accuracy(Path(os.environ["LEAFNET_DATA"], "grapevine60")) >= 73 / 86
