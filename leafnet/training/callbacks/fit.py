"""What a LeafClassifier adds to every fit. None of these holds state that a checkpoint would need."""

import inspect
import itertools
import math
from collections.abc import Iterator
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from lightning.pytorch import Callback, LightningDataModule, Trainer
from lightning.pytorch.callbacks import BaseFinetuning, ModelPruning
from lightning.pytorch.utilities import rank_zero_warn
from lightning.pytorch.utilities.seed import isolate_rng
from timm.layers import convert_sync_batchnorm
from torch import Tensor
from torch.optim.swa_utils import update_bn

from leafnet.data.selection import Shard
from leafnet.errors import LeafnetError
from leafnet.nn.devices import evaluation_mode, exact_float32
from leafnet.nn.discriminant import start_head
from leafnet.nn.whitening import ClassSums
from leafnet.progress import progress
from leafnet.runs import flatten
from leafnet.settings import class_path, to_plain
from leafnet.training.internals import given_data, take_over_sync_batchnorm
from leafnet.training.optimization import finished_epochs
from leafnet.training.support import accumulation_warnings, callbacks_of, refuse_unsupported

if TYPE_CHECKING:
    from leafnet.training.module import LeafClassifier


NORM_BATCHES = 10


class ModelCallback(Callback):
    """One that a LeafClassifier brings, and takes away again so that the Trainer can go on to another model."""


def detach(trainer: Any) -> None:
    trainer.callbacks = [callback for callback in trainer.callbacks if not isinstance(callback, ModelCallback)]


def attach_builder(trainer: Any) -> None:
    """Lightning puts a module's callbacks last, but averaging and fine-tuning ones need the network in `setup`."""
    trainer.callbacks = [BuildNetwork(), *trainer.callbacks]


def for_training() -> list[Callback]:
    return [LogSettings(), StartTraining(), Seeding(), NaNGuard(), FinalCalibration()]


class BuildNetwork(ModelCallback):
    """Runs first, so that every other callback finds the pretrained network, prepared for its device."""

    def setup(self, trainer: Trainer, pl_module: Any, stage: str) -> None:
        refuse_unsupported(trainer, is_frozen=bool(pl_module.frozen))
        pl_module.build(pl_module.data_source())
        device = trainer.strategy.root_device
        prunes = callbacks_of(trainer, ModelPruning)  # It needs flat weights.
        for backbone in pl_module.network.backbones:
            backbone.to(memory_format=torch.contiguous_format if prunes else backbone.memory_format(device))
        # Lightning's own conversion would drop the activations that timm fuses into its BatchNorm layers.
        was_asked = take_over_sync_batchnorm(trainer)
        if trainer.world_size > 1 and device.type == "cuda":
            convert_sync_batchnorm(pl_module)  # A method or a criterion may have a head with BatchNorm too.
        elif trainer.world_size > 1 and was_asked:
            raise LeafnetError("sync_batchnorm works only between CUDA devices. Leave it out.")

    def on_fit_start(self, trainer: Trainer, pl_module: Any) -> None:
        pl_module.note_training_data(pl_module.data_source())
        if pl_module.lr is not None:  # A LearningRateFinder has just set it.
            pl_module.hparams.update(pl_module.optimization.with_rate(pl_module.lr))


class StartTraining(ModelCallback):
    """Starts the bank, and sees to what the Trainer's own settings leave undone or unsaid."""

    def on_fit_start(self, trainer: Trainer, pl_module: Any) -> None:
        start_bank(pl_module)

    def on_train_start(self, trainer: Trainer, pl_module: Any) -> None:
        for text in accumulation_warnings(trainer):
            rank_zero_warn(text)
        if callbacks_of(trainer, BaseFinetuning):
            # On resuming, Lightning puts unfrozen layers back into the optimiser, but leaves them frozen.
            for group in trainer.optimizers[0].param_groups:
                for weight in group["params"]:
                    weight.requires_grad_()


def start_bank(model: LeafClassifier) -> None:
    """Start an empty bank from the network's class means over the training images, and the head if it is asked for."""
    if model.bank.prototypes.any():
        return
    network: Any = model.network
    starts_head = model.hparams["head_init"] == "prototypes"
    sums = ClassSums.zeros(len(model.taxonomy), network.width) if starts_head else None
    with exact_float32(model.device):
        if starts_head or network.stages:
            _measure_batch_norms(model)
        with evaluation_mode(network):
            model.bank.initialise(_features(model, model.data_source().prototype_dataloader(), sums))
    if sums:
        start_head(network.classifier, sums)


def _measure_batch_norms(model: LeafClassifier) -> None:
    """Training normalises by the statistics of these images, so the prototypes must be measured with them too."""
    data = given_data(model.trainer)
    loader = data.train_dataloader() if isinstance(data, LightningDataModule) else data
    batches = itertools.islice(loader, NORM_BATCHES)
    update_bn((model.trainer.strategy.batch_to_device(batch)[0] for batch in batches), model.network)


def _features(model: LeafClassifier, loader: Any, sums: ClassSums | None) -> Iterator[tuple[Tensor, Tensor]]:
    shard = Shard(loader)
    for step, batch in enumerate(progress(loader, "Starting the prototypes", unit="batch")):
        images, labels = model.trainer.strategy.batch_to_device(batch)[:2]
        if step == 0 and images.is_floating_point() and not -0.01 <= images.min() <= images.max() <= 1.01:
            raise LeafnetError("Images must be uint8, or floats from 0 to 1. The network normalises them itself.")
        # A shuffled loader that is not distributed gives each process its own order, so each takes all of it.
        rows = shard.take(batch)[0] if shard.is_distributed else slice(None)
        features = model.network(images)[1][rows]
        if sums:
            sums.add(features[:, None].float().cpu(), labels[rows].cpu())
        yield features, labels[rows]


class Seeding(ModelCallback):
    """Makes dropout, and a foreign loader's shuffling, depend on the caller's seed, the epoch and the process alone.

    A resumed run then equals an unbroken one. The caller's random state is put back afterwards.
    """

    def __init__(self) -> None:
        self.first_epoch, self.exits = 0, ExitStack()

    def on_load_checkpoint(self, trainer: Trainer, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        self.first_epoch = finished_epochs(checkpoint)

    def on_fit_start(self, trainer: Trainer, pl_module: Any) -> None:
        self.seed = torch.initial_seed()
        pl_module.seed = trainer.strategy.broadcast(self.seed)  # Unseeded processes differ, and a method's must agree.
        self.exits.enter_context(isolate_rng(include_cuda=pl_module.device.type == "cuda"))
        self._seed_epoch(trainer, max(self.first_epoch, trainer.current_epoch))

    def on_train_epoch_end(self, trainer: Trainer, pl_module: Any) -> None:
        self._seed_epoch(trainer, trainer.current_epoch + 1)

    def _seed_epoch(self, trainer: Trainer, epoch: int) -> None:
        torch.manual_seed(int(np.random.SeedSequence([self.seed, epoch, trainer.global_rank]).generate_state(1)[0]))

    def on_fit_end(self, trainer: Trainer, pl_module: Any) -> None:
        self.exits.close()

    def on_exception(self, trainer: Trainer, pl_module: Any, exception: BaseException) -> None:
        self.exits.close()


class NaNGuard(ModelCallback):
    """Stops a run that has diverged, ahead of the epoch's checkpoint. A check at each step would stall the device."""

    def on_train_epoch_end(self, trainer: Trainer, pl_module: Any) -> None:
        norm = torch.nn.utils.get_total_norm([weight.detach() for weight in pl_module.parameters()])
        if not math.isfinite(pl_module.loss_means.compute().get("loss", 0) + float(norm)):
            raise LeafnetError(
                f"The loss or the weights turned NaN or infinite in epoch {trainer.current_epoch}, which was not "
                "saved. Lower the learning rate (--model.optimizer.lr), or check the criterion."
            )


class FinalCalibration(ModelCallback):
    """Validates once more if the last validation saw other weights: an earlier epoch's, or those before averaging."""

    def on_train_end(self, trainer: Trainer, pl_module: Any) -> None:
        if not trainer.enable_validation or not trainer.val_dataloaders:
            return
        if pl_module.current_evaluation() is None:
            pl_module.evaluation = pl_module.evaluator(trainer.val_dataloaders, "scores").run()
            pl_module.calibrate(pl_module.evaluation)
            final = {"epoch": trainer.current_epoch - 1, **pl_module.evaluation.loggable("val")}
            pl_module.record(final, monitorable=False)


class LogSettings(ModelCallback):
    """Gives the loggers the model's, the data's and the Trainer's settings, under the command line's names."""

    def on_fit_start(self, trainer: Trainer, pl_module: Any) -> None:
        if not trainer.enable_autolog_hparams:
            return
        options = {name: getattr(trainer, name, ()) for name in inspect.signature(Trainer).parameters}
        options = {name: value for name, value in options.items() if isinstance(value, int | float | str | None)}
        options |= {"devices": trainer.num_devices, "accelerator": pl_module.device.type}
        data = given_data(trainer)
        settings = {
            "seed_everything": torch.initial_seed(),
            "trainer": options,
            "model": dict(pl_module.hparams),
            "data": {"class_path": class_path(type(data)), "init_args": to_plain(getattr(data, "hparams", {}))},
        }
        for logger in trainer.loggers:
            logger.log_hyperparams(flatten(settings))
