"""A Trainer with leafnet's defaults, for `fit_run` and `score_run`."""

import inspect
import logging
import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import Checkpoint, ProgressBar
from lightning.pytorch.loggers import WandbLogger
from lightning.pytorch.plugins import CheckpointIO, Precision

from leafnet.errors import LeafnetError
from leafnet.nn.devices import default_device, usable_gpus
from leafnet.training.callbacks.monitoring import RunProgressBar
from leafnet.training.callbacks.recording import AtomicCheckpoints
from leafnet.training.hardware import default_gpus, default_precision, is_launched_by_cluster, resolve_accelerator

TRAINER_DEFAULTS = {"max_epochs": 120, "enable_model_summary": False, "num_sanity_val_steps": 0}


def trainer_options(given: Mapping[str, Any] | None) -> dict[str, Any]:
    """Every argument of `Trainer`: those given, then leafnet's defaults, then Lightning's."""
    lightning = {name: each.default for name, each in inspect.signature(Trainer).parameters.items()}
    return lightning | TRAINER_DEFAULTS | dict(given or {})


def make_trainer(
    given: Mapping[str, Any] | None, callbacks: list[Any], loggers: list[Any], trained_data: Any = None
) -> Trainer:
    """`callbacks` and `loggers` join those given. `trained_data` is the DataModule, if gradient steps will be taken."""
    options = trainer_options(given)
    gpus = list(range(torch.cuda.device_count()))
    if options["accelerator"] == "auto" and torch.cuda.is_available():  # Lightning would take a GPU that cannot run.
        options["accelerator"], gpus = default_device().type, usable_gpus()
    accelerator = resolve_accelerator(options["accelerator"])
    callbacks, plugins = [*_as_list(options["callbacks"]), *callbacks], _as_list(options["plugins"])
    if options["enable_progress_bar"] is not False and not any(isinstance(c, ProgressBar) for c in callbacks):
        callbacks.append(RunProgressBar(refresh_rate=1 if accelerator == "cpu" and sys.stdout.isatty() else 20))
    if not any(isinstance(plugin, CheckpointIO) for plugin in plugins):
        plugins.append(AtomicCheckpoints())
    if trained_data and options["precision"] is None and not any(isinstance(plugin, Precision) for plugin in plugins):
        options["precision"] = default_precision(accelerator)
    if options["benchmark"] is None and not options["deterministic"]:
        options["benchmark"] = True  # Every training batch has one shape, so cuDNN's search is paid once.
    is_left_open = (options["devices"], options["strategy"], options["num_nodes"]) == ("auto", "auto", 1)
    if accelerator == "cuda" and is_left_open and not is_launched_by_cluster():
        size = getattr(getattr(trained_data, "preprocessing", None), "image_size", 0)
        count = default_gpus(len(gpus), getattr(trained_data, "batch_size", 1), size)
        options["devices"] = count if len(gpus) == torch.cuda.device_count() else gpus[:count]
    if any(word in str(options["strategy"]).lower() for word in ("spawn", "fork", "notebook")):
        raise LeafnetError(f"A run folder cannot use the strategy {options['strategy']}. Use --trainer.strategy ddp.")
    # With a Checkpoint among the callbacks Lightning adds none of its own.
    options["enable_checkpointing"] = any(isinstance(callback, Checkpoint) for callback in callbacks)
    options.update(callbacks=callbacks, plugins=plugins, logger=[*loggers, *_as_list(options["logger"])] or False)
    logging.getLogger("lightning.pytorch.utilities.rank_zero").addFilter(_is_no_advertisement)
    try:
        return Trainer(**options)
    except (MisconfigurationException, ValueError, TypeError, ModuleNotFoundError) as error:
        raise LeafnetError(f"The --trainer options do not work here: {error}") from error


def _is_no_advertisement(record: logging.LogRecord) -> bool:
    return "Tip: For seamless cloud" not in record.getMessage()


def _as_list(value: Any) -> list[Any]:
    if value is None or isinstance(value, bool):
        return []
    return list(value) if isinstance(value, list | tuple) else [value]


@contextmanager
def dashboards(trainer: Trainer, folder: Path, config: dict[str, Any], resumable: bool) -> Iterator[list[Any]]:
    """The open W&B run of each W&B logger, in the first process."""
    loggers = [logger for logger in trainer.loggers if isinstance(logger, WandbLogger)]
    if not loggers or not trainer.is_global_zero:
        yield []
        return
    from leafnet.training.dashboard import opened  # Importing wandb takes a second.

    with ExitStack() as stack:
        yield [stack.enter_context(opened(logger, folder, config, resumable)) for logger in loggers]
