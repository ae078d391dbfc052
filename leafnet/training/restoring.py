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
from leafnet.settings import from_plain, same_settings, to_plain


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


def criterion_from(given: Any) -> nn.Module:
    """A criterion as it is, or made from its plain description."""
    if not isinstance(given, dict | str):
        return given
    try:
        criterion = from_plain(given, nn.Module)()
    except (ValueError, TypeError) as error:
        return Unavailable("criterion", given, error)
    stated = {name: value for name, value in dict(given).get("init_args", {}).items() if value}  # type: ignore[arg-type]
    kept = {name: value for name, value in to_plain(criterion)["init_args"].items() if value != UNKNOWN}
    if not same_settings(stated, kept):
        return Unavailable("criterion", given, "it does not keep its arguments as they were given")
    return criterion


def describe_criterion(criterion: nn.Module) -> Any:
    return criterion.description if isinstance(criterion, Unavailable) else to_plain(criterion)


def match_criterion(state: dict[str, Any], criterion: nn.Module) -> None:
    """Give a state dict exactly this criterion's entries. The one that was saved may be another, or absent."""
    own = criterion.state_dict(prefix="criterion.")
    for key in [key for key in state if key.startswith("criterion.") and key not in own]:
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
    """Each fit chooses its views anew. Beside a backbone's name, a card may hold what builds it without a hub."""
    backbones = network.get("backbones") or [(network["backbone"], network["image_size"])]
    named = [(spec if isinstance(spec, str) else spec["name"], size) for spec, size in backbones]
    return network | {"views": None, "backbone": None, "backbones": named}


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
