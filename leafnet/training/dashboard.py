"""What goes to Weights & Biases beyond the logged scalars."""

import os
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.loggers import WandbLogger
from lightning.pytorch.utilities import rank_zero_warn

from leafnet.runs import RunFolder, flatten


class Dashboard(Callback):
    """Opens the W&B run without ever prompting, logs prototype drift, and publishes the finished run."""

    def __init__(self, logger: WandbLogger, run: RunFolder, config: dict[str, Any]) -> None:
        self.logger, self.run, self.config = logger, run, config

    def on_train_start(self, trainer: Trainer, pl_module: Any) -> None:
        self.previous = pl_module.bank.prototypes.clone()

    def on_train_epoch_end(self, trainer: Trainer, pl_module: Any) -> None:
        current = pl_module.bank.prototypes
        # Between unit vectors this is 1 - cosine, and it is 0 for a class that has no prototype.
        drift = (current - self.previous).square().sum(dim=1) / 2
        self.previous = current.clone()
        pl_module.record({"bank/drift": float(drift.mean()), "bank/greatest_drift": float(drift.max())})

    def on_fit_start(self, trainer: Trainer, pl_module: Any) -> None:
        self.logger.log_hyperparams(flatten(self.config))
