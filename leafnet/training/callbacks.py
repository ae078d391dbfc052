"""What writes the run folder while Lightning trains."""

import math
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import Checkpoint, TQDMProgressBar
from lightning.pytorch.loggers import Logger
from lightning.pytorch.plugins.io import TorchCheckpointIO
from lightning.pytorch.utilities import rank_zero_only
from tqdm import tqdm

from leafnet.data.datamodule import LeafDataModule
from leafnet.errors import LeafnetError, some
from leafnet.nn.checkpoint import read_checkpoint, write_checkpoint
from leafnet.runs import RunFolder
from leafnet.tables import read_csv, write_csv

SAVING_SHARE = 0.05


class AtomicCheckpoints(TorchCheckpointIO):
    """Checkpoints that are replaced whole or not at all, and are only ever loaded weights-only."""

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        write_checkpoint(checkpoint, Path(path))

    def load_checkpoint(self, path: Any, map_location: Any = None, weights_only: bool | None = None) -> dict[str, Any]:
        return read_checkpoint(Path(path))


class MetricsTable(Logger):
    """metrics.csv, a row for each epoch. Lightning's CSV logger would delete it when a run is resumed."""

    def __init__(self, run: RunFolder) -> None:
        super().__init__()
        self.run = run
        self.rows: list[dict[str, Any]] | None = None

    @property
    def name(self) -> str:
        return ""

    @property
    def version(self) -> str:
        return ""

    @property
    def save_dir(self) -> str:
        return str(self.run.path)

    def log_hyperparams(self, params: Any, *args: Any, **kwargs: Any) -> None:
        """config.yaml holds them."""

    @rank_zero_only
    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        if not metrics.keys() - {"epoch"}:
            return
        step = step or 0
        if self.rows is None:
            # A killed run may have logged steps past its last checkpoint. They are being taken again.
            earlier = read_csv(self.run.metrics) if self.run.metrics.exists() else []
            self.rows = [row for row in earlier if int(row["step"]) <= step]
        if not self.rows or int(self.rows[-1]["step"]) != step:
            self.rows.append({"epoch": metrics.get("epoch"), "step": step})
        self.rows[-1].update({name: float(value) for name, value in metrics.items() if name != "epoch"})
        write_csv(self.run.metrics, self.rows)


class RunRecorder(Checkpoint):
    """Says how the data was read, stores the config and the split, and saves last.ckpt.

    It saves after every epoch, unless epochs are so short that saving would take over a twentieth of the time.
    """

    def __init__(self, run: RunFolder, config: str) -> None:
        self.run, self.config = run, config
        self.next_save = -math.inf

    def on_fit_start(self, trainer: Trainer, pl_module: Any) -> None:
        data = getattr(trainer, "datamodule", None)
        split = data.split_table() if isinstance(data, LeafDataModule) else []
        if split and self.run.checkpoint.exists() and self.run.split.exists():
            stored = read_csv(self.run.split)
            if stored != split:
                now, then = ({(row["path"], row["label"], row["hash"]) for row in rows} for rows in (split, stored))
                changed = some(sorted({row[0] for row in now ^ then})) or "the split, or the order of the rows"
                raise LeafnetError(
                    f"{self.run.path} cannot be resumed: its data has changed ({changed}). Use a new --run_dir."
                )
        if not trainer.is_global_zero:
            return
        if isinstance(data, LeafDataModule):
            print("\n".join([data.describe(), *(f"  Warning: {warning}" for warning in data.warnings)]), flush=True)
        print(f"Run: {self.run.path}", flush=True)
        if not self.run.checkpoint.exists():
            self.run.metrics.unlink(missing_ok=True)
        self.run.write_config(self.config)
        if split:
            write_csv(self.run.split, split)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: Any) -> None:
        started = time.monotonic()
        if trainer.strategy.broadcast(started >= self.next_save):  # The first process's clock decides for all.
            trainer.save_checkpoint(self.run.checkpoint)
            self.next_save = started + (time.monotonic() - started) / SAVING_SHARE

    def on_fit_end(self, trainer: Trainer, pl_module: Any) -> None:
        trainer.save_checkpoint(self.run.checkpoint)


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
        pl_module.evaluate("test_curve", trainer.datamodule.test_dataloader())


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
