"""Every private name of Lightning's that leafnet uses, where no public one serves. Each has a test."""

from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.loggers import WandbLogger
from lightning.pytorch.strategies import ParallelStrategy


def given_data(trainer: Trainer) -> Any:
    """The DataModule or loader of the present call. `trainer.datamodule` may be left from an earlier one."""
    loops: dict[str, Any] = {
        "validate": trainer.validate_loop,
        "test": trainer.test_loop,
        "predict": trainer.predict_loop,
    }
    return loops.get(trainer.state.fn or "fit", trainer.fit_loop)._data_source.instance


def take_over_sync_batchnorm(trainer: Trainer) -> bool:
    """Keep Lightning from converting BatchNorm layers, and say whether it had been asked to."""
    strategy = trainer.strategy
    if not isinstance(strategy, ParallelStrategy):
        return False
    was_asked = strategy._layer_sync is not None
    strategy._layer_sync = None
    return was_asked


def wandb_options(logger: WandbLogger) -> dict[str, Any]:
    """What the logger will pass to `wandb.init`. It takes these only in its constructor."""
    if logger._offline:  # The logger only sets an environment variable, which W&B may have read already.
        logger._wandb_init["mode"] = "offline"
    return logger._wandb_init
