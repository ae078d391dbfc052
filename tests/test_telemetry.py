"""Each script checks the switch before it imports the library, so a failing test sends nothing either."""

import os
import subprocess
import sys
from pathlib import Path
from unittest.mock import Mock

import pytest

from leafnet.telemetry import SWITCHES, disable_telemetry


def run_without_switches(script):
    environment = {name: value for name, value in os.environ.items() if name not in (*SWITCHES, "HF_HUB_OFFLINE")}
    home = {"HOME": str(Path.cwd()), "XDG_CACHE_HOME": str(Path.cwd())}
    subprocess.run([sys.executable, "-c", script], env=environment | home, check=True)


@pytest.mark.parametrize("module", ["leafnet", "leafnet.cli.main", "leafnet.inference.engines"])
def test_the_switches_are_set_before_any_library_can_read_them(module):
    run_without_switches(f"""
import os, sys

def check(event, arguments):
    if event == "import" and arguments[0] in ("onnxruntime", "huggingface_hub", "wandb"):
        assert os.environ["ORT_DISABLE_TELEMETRY"] == "1"

sys.addaudithook(check)
import {module}
assert os.environ["ORT_DISABLE_TELEMETRY"] == "1"
""")


def test_each_library_takes_its_switch():
    run_without_switches("""
import os, leafnet
assert os.environ["ORT_DISABLE_TELEMETRY"] == "1"
import huggingface_hub.constants, onnxruntime.datasets, wandb.env
assert huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY and not wandb.env.error_reporting_enabled()
onnxruntime.InferenceSession(onnxruntime.datasets.get_example("sigmoid.onnx"))
""")
    assert not list(Path().rglob("Microsoft"))  # Where onnxruntime keeps its device id and its queue of reports.


def test_an_onnxruntime_that_was_imported_first_is_told_to_stop(monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", onnxruntime := Mock())
    disable_telemetry()
    onnxruntime.disable_telemetry_events.assert_called_once()
