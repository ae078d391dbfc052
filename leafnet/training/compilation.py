"""Running the training pass through `torch.compile`, where a run is long enough to repay it."""

import warnings
from collections.abc import Callable

import torch
from lightning.pytorch import Trainer
from torch import Tensor, nn

LONG_RUN_STEPS = 3000


def pays_to_compile(device: str, processes: int, steps: float) -> bool:
    """Compiling takes minutes. It saves a GPU its launches, and has saved a CPU nothing.

    With several processes, synchronised BatchNorm would cut the graph at every layer. `steps` are those of the whole
    run, so that a resumed run does the same arithmetic.
    """
    return device == "cuda" and processes == 1 and steps >= LONG_RUN_STEPS


def can_replay_graphs(trainer: Trainer) -> bool:
    """A CUDA graph overwrites its gradients on each replay, so they can be neither accumulated nor shared."""
    return trainer.strategy.root_device.type == "cuda" and trainer.world_size == trainer.accumulate_grad_batches == 1


class CompiledPass:
    """Calls a network compiled, or as it is if that fails. It holds no weights, so checkpoints are the same."""

    def __init__(self, network: nn.Module, replay_graphs: bool) -> None:
        self.network, self.replay_graphs = network, replay_graphs
        self.run: Callable[[Tensor], tuple[Tensor, Tensor]] = self._first_run

    def __call__(self, images: Tensor) -> tuple[Tensor, Tensor]:
        if self.replay_graphs:
            torch.compiler.cudagraph_mark_step_begin()
        return self.run(images)

    def _first_run(self, images: Tensor) -> tuple[Tensor, Tensor]:
        try:
            self.run = torch.compile(
                self.network, dynamic=False, mode="reduce-overhead" if self.replay_graphs else None
            )
            return self.run(images)
        except Exception as error:  # A missing compiler, Triton or header each raise their own type.
            outputs = self.network(images)  # A fault of the network itself is raised here, in its own words.
            self.run = self.network
            warnings.warn(f"Training goes on uncompiled, and slower: {str(error).splitlines()[0]}", stacklevel=1)
            return outputs
