"""The Trainer settings that would give a wrong result, each refused or reported by name."""

from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import BaseFinetuning, BatchSizeFinder, LearningRateFinder
from lightning.pytorch.strategies import DDPStrategy, DeepSpeedStrategy, SingleDeviceStrategy

from leafnet.errors import LeafnetError


def callbacks_of(trainer: Any, *kinds: type) -> list[Any]:
    return [callback for callback in trainer.callbacks if isinstance(callback, kinds)]


def refuse_unsupported(trainer: Trainer) -> None:
    """In any fit."""
    strategy = trainer.strategy
    if not isinstance(strategy, SingleDeviceStrategy | DDPStrategy) or isinstance(strategy, DeepSpeedStrategy):
        raise LeafnetError(f"{type(strategy).__name__} shards the model, which leafnet does not support. Use ddp.")
    if trainer.world_size > 1 and (found := callbacks_of(trainer, BaseFinetuning)):
        raise LeafnetError(
            f"{type(found[0]).__name__} needs one device: DDP does not share the gradients of a layer that is "
            "unfrozen later."
        )


def refuse_unrecorded(trainer: Trainer) -> None:
    """In a fit that writes a run folder."""
    if found := callbacks_of(trainer, LearningRateFinder, BatchSizeFinder):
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
