"""What a run shows while it trains."""

import time
from typing import Any

from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import TQDMProgressBar
from tqdm import tqdm

from leafnet.nn.metrics import loggable


class PrototypeDrift(Callback):
    """Logs how far the prototypes moved in each epoch, as 1 - cosine."""

    def on_train_start(self, trainer: Trainer, pl_module: Any) -> None:
        self.previous = pl_module.bank.prototypes.clone()

    def on_train_epoch_end(self, trainer: Trainer, pl_module: Any) -> None:
        drift = (pl_module.bank.prototypes - self.previous).square().sum(dim=1) / 2
        self.previous = pl_module.bank.prototypes.clone()
        pl_module.record({"bank/drift": float(drift.mean()), "bank/greatest_drift": float(drift.max())})


class TestCurve(Callback):
    """Logs `test_curve/...` after every epoch. No callback can monitor it, so it never selects a checkpoint."""

    __test__ = False

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        evaluation = pl_module.evaluator(trainer.datamodule.test_dataloader(), "nothing").run()
        pl_module.record(loggable("test_curve", evaluation.by_rank), monitorable=False)


class RunProgressBar(TQDMProgressBar):
    """Lightning's bar, with the time left in the whole run beside that of the epoch."""

    def on_train_start(self, trainer: Trainer, *args: Any) -> None:
        super().on_train_start(trainer, *args)
        self.started, self.first_step = time.monotonic(), trainer.global_step
        self.last_step = trainer.estimated_stepping_batches

    def get_metrics(self, trainer: Trainer, pl_module: Any) -> dict[str, Any]:
        metrics: dict[str, Any] = dict(trainer.progress_bar_metrics)
        done = trainer.global_step - getattr(self, "first_step", trainer.global_step)
        if done and 0 < self.last_step < float("inf"):
            left = (time.monotonic() - self.started) / done * (self.last_step - trainer.global_step)
            metrics["run ends in"] = tqdm.format_interval(max(left, 0))
        return metrics
