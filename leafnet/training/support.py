"""The settings that would give a wrong result, each refused or reported by name."""

from collections.abc import Mapping
from typing import Any

import torch
from lightning.pytorch import Trainer, callbacks
from lightning.pytorch.strategies import DDPStrategy, DeepSpeedStrategy, SingleDeviceStrategy

from leafnet.errors import LeafnetError, listing
from leafnet.settings import same_settings, to_plain
from leafnet.training.optimization import DEFAULT_OPTIMIZER, DEFAULT_SCHEDULER


def callbacks_of(trainer: Any, *kinds: type) -> list[Any]:
    return [callback for callback in trainer.callbacks if isinstance(callback, kinds)]


def refuse_unsupported(trainer: Trainer, is_frozen: bool) -> None:
    """In any fit."""
    strategy = trainer.strategy
    if not isinstance(strategy, SingleDeviceStrategy | DDPStrategy) or isinstance(strategy, DeepSpeedStrategy):
        raise LeafnetError(f"{type(strategy).__name__} shards the model, which leafnet does not support. Use ddp.")
    if trainer.world_size > 1 and (found := callbacks_of(trainer, callbacks.BaseFinetuning)):
        raise LeafnetError(
            f"{type(found[0]).__name__} needs one device: DDP does not share the gradients of a layer that is "
            "unfrozen later."
        )
    if is_frozen:
        averaging = callbacks.StochasticWeightAveraging, callbacks.WeightAveraging
        found = callbacks_of(trainer, callbacks.BaseFinetuning, callbacks.ModelPruning, *averaging)
        limits = [name for name in ("min_epochs", "min_steps", "overfit_batches") if getattr(trainer, name)]
        _refuse_ignored([type(callback).__name__ for callback in found] + limits)
        if trainer.precision not in ("32-true", "16-mixed", "bf16-mixed"):
            raise LeafnetError(f"A frozen recipe works in float32, not in the precision {trainer.precision}.")


def refuse_ignored_options(settings: Mapping[str, Any]) -> None:
    """Refuse a `LeafClassifier`'s training options beside `frozen`: the run would record what it did not do."""
    defaults = {
        "criterion": torch.nn.CrossEntropyLoss(),
        "optimizer": DEFAULT_OPTIMIZER,
        "scheduler": DEFAULT_SCHEDULER,
        "scheduler_interval": "epoch",
        "bank_old_weight": 0.9,
        "compile": False,
        **dict.fromkeys(["method", "layer_decay", "stages", "head_init"]),
    }
    changed = {name: value for name, value in to_plain(defaults).items() if not same_settings(settings[name], value)}
    _refuse_ignored([f"--model.{name}" for name in changed if settings[name] is not None])
    if settings["weights"] and not settings["pretrained"] and settings["frozen"].get("extra_backbones"):
        raise LeafnetError(
            "--model.weights serves only the first backbone, so --model.pretrained false would leave the others "
            "random. Leave that flag out, or add --model.frozen.extra_backbones []."
        )


def _refuse_ignored(ignored: list[str]) -> None:
    if ignored:
        raise LeafnetError(
            f"A frozen recipe takes no gradient step, so it would ignore {listing(ignored)}. Leave that out, or use a "
            "recipe that trains, such as pel.yaml, by itself."
        )


def refuse_unrecorded(trainer: Trainer) -> None:
    """In a fit that writes a run folder."""
    if found := callbacks_of(trainer, callbacks.LearningRateFinder, callbacks.BatchSizeFinder):
        raise LeafnetError(
            f"{type(found[0]).__name__} would change a setting that the run's config.yaml has recorded. Run "
            "Lightning's Tuner in Python first, and give the value that it finds."
        )


def accumulation_warnings(trainer: Trainer) -> list[str]:
    wanted, batches = trainer.accumulate_grad_batches, trainer.num_training_batches
    if not 0 < batches < wanted:
        return []
    return [
        f"accumulate_grad_batches is {wanted}, but an epoch has only {batches} batches. Each epoch takes one step, "
        f"with {batches / wanted:.0%} of the gradient."
    ]
