"""What writes the run folder while Lightning trains."""

import math
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import Checkpoint
from lightning.pytorch.loggers import Logger
from lightning.pytorch.plugins.io import TorchCheckpointIO
from lightning.pytorch.utilities import rank_zero_only

from leafnet.checkpoint import read_checkpoint, write_checkpoint
from leafnet.results import describe_hardware
from leafnet.runs import RunFolder
from leafnet.tables import write_csv
from leafnet.training.hardware import hardware_of

SAVING_SHARE = 0.05
WRITING_SECONDS = 5


class AtomicCheckpoints(TorchCheckpointIO):
    """Checkpoints that are replaced whole or not at all, and are only ever loaded weights-only."""

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        # Lightning saves one mid-step when SLURM requeues a job. The run resumes exactly from last.ckpt instead.
        if not Path(path).match("hpc_ckpt_*"):
            write_checkpoint(checkpoint, Path(path))

    def load_checkpoint(self, path: Any, map_location: Any = None, weights_only: bool | None = None) -> dict[str, Any]:
        return read_checkpoint(Path(path))


class MetricsTable(Logger):
    """metrics.csv, a row for each epoch. Lightning's CSV logger would delete it when a run is resumed."""

    def __init__(self, run: RunFolder) -> None:
        super().__init__()
        self.run = run
        self.rows: list[dict[str, Any]] | None = None
        self.is_saved, self.next_write = True, -math.inf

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
            self.rows = [row for row in self.run.read_metrics() if int(row["step"]) <= step]
        if not self.rows or int(self.rows[-1]["step"]) != step:
            self.rows.append({"epoch": metrics.get("epoch"), "step": step})
        elif self.rows[-1]["epoch"] in (None, ""):
            self.rows[-1]["epoch"] = metrics.get("epoch")
        self.rows[-1].update({name: float(value) for name, value in metrics.items() if name != "epoch"})
        self.is_saved = False
        if time.monotonic() >= self.next_write:
            self.flush()

    @rank_zero_only
    def flush(self) -> None:
        if self.rows and not self.is_saved:
            self.run.write_metrics(self.rows)
            self.is_saved, self.next_write = True, time.monotonic() + WRITING_SECONDS

    def finalize(self, status: str) -> None:
        self.flush()


class RunRecorder(Checkpoint):
    """Says how the data was read, stores the config and the split, and saves last.ckpt.

    It saves after every epoch, unless epochs are so short that saving would take over a twentieth of the time.
    """

    def __init__(self, run: RunFolder, config: str, metrics: MetricsTable) -> None:
        self.run, self.config, self.metrics = run, config, metrics
        self.next_save = -math.inf

    def on_fit_start(self, trainer: Trainer, pl_module: Any) -> None:
        split = pl_module.data_source().split_table()
        self.run.check_same_data(split)
        if not trainer.is_global_zero:
            return
        self.run.write_config(self.config)
        if split:
            write_csv(self.run.split, split)

    def setup(self, trainer: Trainer, pl_module: Any, stage: str) -> None:
        if stage != "fit":
            return
        data = pl_module.data_source()
        if trainer.is_global_zero:
            print(data.describe(), *(f"  Warning: {warning}" for warning in data.warnings), sep="\n")
            print(describe_hardware(hardware_of(trainer)), f"Run: {self.run.path}", sep="\n", flush=True)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: Any) -> None:
        if trainer.current_epoch + 1 == trainer.max_epochs:
            return  # Weights may still be averaged and calibrated, and are saved after that.
        started = time.monotonic()
        if trainer.strategy.broadcast(started >= self.next_save):  # The first process's clock decides for all.
            self._save(trainer)
            self.next_save = started + (time.monotonic() - started) / SAVING_SHARE

    def on_fit_end(self, trainer: Trainer, pl_module: Any) -> None:
        self._save(trainer)

    def _save(self, trainer: Trainer) -> None:
        self.metrics.flush()  # First, so that the table never lacks an epoch that the checkpoint holds.
        trainer.save_checkpoint(self.run.checkpoint)
