"""Faster training steps that give the same weights: CUDA graphs, `torch.compile` and fused SGD."""

import warnings
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch import Tensor, nn

from leafnet.training.callbacks.fit import ModelCallback
from leafnet.training.cuda_graphs import GraphedPass, TrainingPass

LONG_RUN_STEPS = 30_000


def pays_to_compile(device: str, processes: int, steps: float) -> bool:
    """Compiling takes minutes, and has saved a CPU nothing.

    With several processes, synchronised BatchNorm would cut the graph at every layer. `steps` are those of the whole
    run, so that a resumed run does the same arithmetic.
    """
    return device == "cuda" and processes == 1 and steps >= LONG_RUN_STEPS


class FastTraining(ModelCallback):
    """Gives the model a faster `training_pass` while it trains. That holds no weights, so checkpoints are the same."""

    def __init__(self, compile: bool | None, cuda_graphs: bool) -> None:
        self.compile, self.cuda_graphs = compile, cuda_graphs

    def on_train_start(self, trainer: Trainer, pl_module: Any) -> None:
        device, compiles = pl_module.device.type, self.compile
        if device in ("cpu", "cuda"):
            fuse_sgd(trainer.optimizers[0])
        if compiles is None:
            steps = trainer.estimated_stepping_batches * trainer.accumulate_grad_batches
            compiles = pays_to_compile(device, trainer.world_size, steps)
        if compiles:
            pl_module.print("Compiling the network, which can take a few minutes. --model.compile false skips it.")
            pl_module.training_pass = CompiledPass(pl_module.network)
        if self.cuda_graphs and device == "cuda" and trainer.world_size == 1 and not torch.is_anomaly_enabled():
            pl_module.training_pass = GraphedPass(pl_module.network, pl_module.training_pass, trainer)

    def on_train_end(self, trainer: Trainer, pl_module: Any) -> None:
        pl_module.training_pass = None

    def on_exception(self, trainer: Trainer, pl_module: Any, exception: BaseException) -> None:
        pl_module.training_pass = None


def fuse_sgd(optimizer: torch.optim.Optimizer) -> None:
    """Have SGD pass over the weights once instead of four times, unless the user chose a kernel."""
    if type(optimizer) is not torch.optim.SGD:
        return
    for group in optimizer.param_groups:
        if group["fused"] is None and group["foreach"] is None and not group["dampening"]:
            group["fused"] = True
        if group["fused"] and group["momentum"] and not group["dampening"]:
            # The fused kernel fails on a weight whose first gradient comes late, as after unfreezing. It also needs
            # the weight's own memory layout, which a checkpoint from another device may not have.
            for weight in group["params"]:
                momentum = torch.zeros_like(weight)
                if (saved := optimizer.state[weight].get("momentum_buffer")) is not None:
                    momentum.copy_(saved)
                optimizer.state[weight]["momentum_buffer"] = momentum


class CompiledPass:
    """Calls a network compiled, or as it is if that fails."""

    def __init__(self, network: nn.Module) -> None:
        self.network = network
        self.run: TrainingPass = self._first_run

    def __call__(self, images: Tensor) -> tuple[Tensor, Tensor]:
        return self.run(images)

    def _first_run(self, images: Tensor) -> tuple[Tensor, Tensor]:
        try:
            self.run = torch.compile(self.network, dynamic=False)
            return self.run(images)
        except Exception as error:  # A missing compiler, Triton or header each raise their own type.
            outputs = self.network(images)  # A fault of the network itself is raised here, in its own words.
            self.run = self.network
            warnings.warn(f"Training goes on uncompiled, and slower: {str(error).splitlines()[0]}", stacklevel=1)
            return outputs
