"""Making a model's parts again from what a checkpoint holds."""

import os
import warnings
from pathlib import Path
from typing import Any, NoReturn

from lightning.pytorch import Trainer
from torch import nn

from leafnet.card import ModelCard
from leafnet.checkpoint import read_checkpoint
from leafnet.errors import LeafnetError
from leafnet.migrations import UNKNOWN
from leafnet.settings import class_path, from_plain, same_settings, to_plain

Parts = dict[str, nn.Module | None]  # The criterion and the method, by their arguments' names.


class Unavailable(nn.Module):
    """Stands for a part that could not be made again. The model still scores and predicts, but refuses to train."""

    def __init__(self, argument: str, description: Any, cause: object) -> None:
        super().__init__()
        self.description = description
        self.message = (
            f"The checkpoint's {argument} cannot be made again: {cause}. To train on, pass it yourself: "
            f"LeafClassifier.load_from_checkpoint(FILE, {argument}=...)."
        )

    def forward(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise LeafnetError(self.message)


def part_from(argument: str, given: Any, base: type[nn.Module]) -> Any:
    """A criterion or a method as it is, or made from its plain description."""
    if not isinstance(given, dict | str):
        if not isinstance(given, base | Unavailable | None):
            raise LeafnetError(f"The {argument} must be an instance of {class_path(base)}, not {given!r}.")
        return given
    try:
        part = from_plain(given, base)()
    except (ValueError, TypeError) as error:
        return Unavailable(argument, given, error)
    stated = {name: value for name, value in dict(given).get("init_args", {}).items() if value}  # type: ignore[arg-type]
    kept = {name: value for name, value in to_plain(part)["init_args"].items() if value != UNKNOWN}
    if not same_settings(stated, kept):
        return Unavailable(argument, given, "it does not keep its arguments as they were given")
    return part


def describe_parts(parts: Parts) -> dict[str, Any]:
    return {name: part.description if isinstance(part, Unavailable) else to_plain(part) for name, part in parts.items()}


def match_parts(state: dict[str, Any], parts: Parts) -> None:
    """Give a state dict exactly these parts' entries. Those that were saved may be others, or absent."""
    for name, part in parts.items():
        own = {} if part is None else part.state_dict(prefix=f"{name}.")
        for key in [key for key in state if key.startswith(f"{name}.") and key not in own]:
            del state[key]
        for key, value in own.items():
            state.setdefault(key, value)


def saved_settings(file: Any) -> dict[str, Any]:
    """The `LeafClassifier` arguments of the checkpoint at a path. Lightning's own reading would not migrate them."""
    is_file = isinstance(file, str | Path) and Path(file).is_file()
    return read_checkpoint(Path(file)).get("hyper_parameters", {}) if is_file else {}


def check_same_network(saved: ModelCard, own: ModelCard) -> None:
    if _comparable(saved.network) != _comparable(own.network):
        raise LeafnetError(f"The checkpoint's network is {saved.network}, not {own.network}. Use its config.")


def _comparable(network: dict[str, Any]) -> dict[str, Any]:
    """Each fit chooses its views anew, and the format sets the blocks. A backbone goes by its name alone."""
    backbones = network.get("backbones") or [(network["backbone"], network["image_size"])]
    named = [(spec if isinstance(spec, str) else spec["name"], size) for spec, size in backbones]
    return network | dict.fromkeys(["views", "widths", "steady", "blades", "backbone"]) | {"backbones": named}


def is_stray(checkpoint: dict[str, Any], trainer: Trainer) -> bool:
    """Under SLURM, Lightning loads any `hpc_ckpt_*.ckpt` that it finds. Only a requeued fit's own should be."""
    file, job = Path(trainer.ckpt_path or ""), os.environ.get("SLURM_JOB_ID")
    if job is None or not file.match("hpc_ckpt_*"):
        return False
    if trainer.state.fn != "fit":
        warnings.warn(f"{file} is not loaded over this model. To score it, use load_from_checkpoint.", stacklevel=1)
        return True
    if checkpoint.get("slurm_job") != job:
        raise LeafnetError(
            f"Lightning would resume from {file}, which another SLURM job left. Delete it or give the Trainer another "
            "default_root_dir. To go on from it, rename it and pass it as ckpt_path."
        )
    return False
