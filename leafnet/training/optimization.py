"""The optimiser and its schedule: making them, describing them, and going on from a checkpoint's."""

import math
import warnings
from functools import partial
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.utilities import rank_zero_warn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, MultiStepLR, ReduceLROnPlateau

from leafnet.errors import LeafnetError
from leafnet.migrations import UNKNOWN
from leafnet.nn.schedules import layer_groups
from leafnet.settings import from_plain, same_settings, to_plain
from leafnet.training.restoring import Unavailable

# The PEL paper's settings.
DEFAULT_OPTIMIZER = partial(torch.optim.SGD, lr=0.001, momentum=0.9, weight_decay=1e-4)
DEFAULT_SCHEDULER = partial(MultiStepLR, milestones=[60, 80, 100], gamma=0.5)


class Optimization:
    """Takes factories, or the plain descriptions of them that it keeps in `settings`.

    Attributes:
        restoring: The checkpoint that Lightning is about to restore the optimiser from, and its model's settings.
    """

    def __init__(self, optimizer: Any, scheduler: Any, interval: str, layer_decay: float | None) -> None:
        if layer_decay is not None and not 0 < layer_decay <= 1:
            raise LeafnetError(f"layer_decay is {layer_decay}; it must be above 0, and 1 at most.")
        self.make_optimizer = _factory("optimizer", optimizer, Optimizer)
        self.make_scheduler = _factory("scheduler", scheduler, LRScheduler)
        self.settings = to_plain({"optimizer": optimizer, "scheduler": scheduler, "scheduler_interval": interval})
        self.settings["layer_decay"] = to_plain(layer_decay)
        self.restoring: tuple[dict[str, Any], dict[str, Any]] | None = None

    def with_rate(self, rate: float) -> dict[str, Any]:
        """The settings, now recording another learning rate."""
        if self.settings["optimizer"] != UNKNOWN:
            self.settings["optimizer"]["init_args"]["lr"] = float(rate)
        return self.settings

    def configure(
        self,
        parameters: list[torch.nn.Parameter],
        body: torch.nn.Module,
        rate: float | None,
        parts: dict[str, Any],
        trainer: Trainer,
    ) -> dict[str, Any]:
        """What `configure_optimizers` returns.

        Args:
            parameters: All that are trained.
            body: The backbone's network, whose layers `layer_decay` applies to.
            rate: A learning rate that replaces the factory's.
            parts: The descriptions of the criterion and the method.
            trainer: It knows the length of the run.
        """
        decay = self.settings["layer_decay"]
        try:
            optimizer = self.make_optimizer(parameters if decay is None else layer_groups(parameters, body, decay))
            if rate is not None:
                for group in (optimizer.defaults, *optimizer.param_groups):
                    group["lr"] = float(rate)
            if decay is not None:
                for group in optimizer.param_groups:
                    group["lr"] = group["lr"] * group["lr_scale"]
            scheduler = self.make_scheduler(optimizer, **self._run_length(trainer)) if self.make_scheduler else None
        except (ValueError, TypeError) as error:
            raise LeafnetError(f"Check the options of --model.optimizer and --model.scheduler: {error}") from error
        # A lambda cannot be described, but what it made can, unless it gave layers their own settings.
        if self.settings["optimizer"] == UNKNOWN and (len(optimizer.param_groups) == 1 or decay is not None):
            self.settings["optimizer"] = to_plain(optimizer)
        if self.settings["scheduler"] == UNKNOWN:
            self.settings["scheduler"] = to_plain(scheduler)
        if rate is not None:
            self.with_rate(rate)
        if self.restoring and not self._continues(optimizer, parts, *self.restoring):
            self._start_anew(scheduler, self.restoring[0])
        self.restoring = None

        if scheduler is None:
            return {"optimizer": optimizer}
        config = {"scheduler": scheduler, "interval": self.settings["scheduler_interval"]}
        if isinstance(scheduler, ReduceLROnPlateau):
            config["monitor"] = getattr(scheduler, "monitor", "train/loss")
        return {"optimizer": optimizer, "lr_scheduler": config}

    def _run_length(self, trainer: Trainer) -> dict[str, int]:
        """`total_steps`, for a scheduler that takes it and was not told its length."""
        described = self.settings["scheduler"]
        stated = {} if described == UNKNOWN else described["init_args"]
        if stated.get("total_steps", UNKNOWN) is not None or stated.get("steps_per_epoch"):
            return {}
        by_epoch = self.settings["scheduler_interval"] == "epoch"
        length = trainer.max_epochs if by_epoch else trainer.estimated_stepping_batches
        if length is None or not 0 <= length < math.inf:
            raise LeafnetError("The scheduler needs the length of the run. Set --trainer.max_epochs.")
        return {"total_steps": max(int(length), 1)}

    def _continues(self, optimizer: Optimizer, parts: dict[str, Any], checkpoint: dict[str, Any], saved: Any) -> bool:
        """Whether the checkpoint's optimiser is the one that was asked for."""
        if not checkpoint.get("optimizer_states") or saved.get("layer_decay") != self.settings["layer_decay"]:
            return False
        if saved.get("optimizer", UNKNOWN) == UNKNOWN:
            groups = checkpoint["optimizer_states"][0]["param_groups"][0], optimizer.param_groups[0]
            then, now = ((group.keys() - {"initial_lr"}, group.get("initial_lr", group["lr"])) for group in groups)
            return then == now
        for name, part in parts.items():
            if part != UNKNOWN and not same_settings(saved.get(name), part and {"class_path": part["class_path"]}):
                return False  # It may have other parameters.
        return same_settings(saved, self.settings)

    def _start_anew(self, scheduler: Any, checkpoint: dict[str, Any]) -> None:
        """Keep Lightning from restoring the old settings, and bring the new schedule to the checkpoint's epoch."""
        rank_zero_warn(
            "The optimiser's settings are not the checkpoint's, so it starts anew at that point of its schedule."
        )
        checkpoint["optimizer_states"], checkpoint["lr_schedulers"] = [], []
        if scheduler is None or isinstance(scheduler, ReduceLROnPlateau):
            return
        by_epoch = self.settings["scheduler_interval"] == "epoch"
        with warnings.catch_warnings(action="ignore"):  # That no optimiser step came first.
            for _ in range(finished_epochs(checkpoint) if by_epoch else checkpoint.get("global_step", 0)):
                scheduler.step()


def _factory(argument: str, given: Any, base: type) -> Any:
    if not isinstance(given, dict | str):
        return given
    try:
        return from_plain(given, base)
    except ValueError as error:
        return Unavailable(argument, given, error)


def finished_epochs(checkpoint: dict[str, Any]) -> int:
    loop = checkpoint.get("loops", {}).get("fit_loop")
    return loop["epoch_progress"]["current"]["processed"] if loop else 0
