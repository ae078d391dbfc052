"""Switching off the usage reports that dependencies send by default."""

import os
import sys

SWITCHES = {
    "ORT_DISABLE_TELEMETRY": "1",  # onnxruntime, from 1.29: a device id and the model's file name, to Microsoft.
    "HF_HUB_DISABLE_TELEMETRY": "1",  # huggingface_hub and hf_xet: reports on each download.
    "WANDB_ERROR_REPORTING": "false",  # wandb: its own errors and usage.
}


def disable_telemetry() -> None:
    """Set each switch that the user has not. The libraries read them once, so this must precede their import."""
    for name, value in SWITCHES.items():
        os.environ.setdefault(name, value)
    if "onnxruntime" in sys.modules:  # Too late for its switch. This still keeps the models out of its reports.
        sys.modules["onnxruntime"].disable_telemetry_events()
