"""The fastest safe settings for the machine at hand."""

import os
import sys

import torch
from lightning.pytorch import Trainer

from leafnet.nn.devices import cpu_has_bf16
from leafnet.results import Hardware

# A GPU with less than this to do in a step spends it waiting for the others' BatchNorm statistics.
MIN_PIXELS_PER_GPU = 16 * 448 * 448


def resolve_accelerator(accelerator: object) -> str:
    """`cuda`, `mps` or `cpu`, as Lightning will choose for `auto` and `gpu`."""
    if accelerator not in ("auto", "gpu"):
        return str(accelerator)
    return "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"


def default_precision(accelerator: str) -> str:
    """bf16 where it runs in hardware, since emulated it is slower than float32. An older GPU gets fp16."""
    if accelerator == "cuda" and torch.cuda.is_available():
        return "bf16-mixed" if torch.cuda.is_bf16_supported(including_emulation=False) else "16-mixed"
    if accelerator == "cpu" and cpu_has_bf16():
        return "bf16-mixed"
    return "32-true"


def default_gpus(available: int, batch_size: int, image_size: int) -> int:
    """The most GPUs that share a batch evenly and each get enough of it. Windows has no NCCL, and gets one.

    >>> default_gpus(8, batch_size=8, image_size=448)
    1
    """
    most = 1 if sys.platform == "win32" else min(available, batch_size * image_size**2 // MIN_PIXELS_PER_GPU)
    return max((count for count in range(1, most + 1) if batch_size % count == 0), default=1)


def is_launched_by_cluster() -> bool:
    """Whether torchrun or SLURM has started the processes, and so has decided their number."""
    return torch.distributed.is_torchelastic_launched() or int(os.environ.get("SLURM_NTASKS", "1")) > 1


def hardware_of(trainer: Trainer) -> Hardware:
    device = trainer.strategy.root_device
    name = f"cuda ({torch.cuda.get_device_name(device)})" if device.type == "cuda" else device.type
    return {"device": name, "processes": trainer.world_size, "precision": str(trainer.precision)}
