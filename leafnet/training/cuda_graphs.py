"""Training through CUDA graphs."""

import itertools
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch import Tensor, nn

TrainingPass = Callable[[Tensor], tuple[Tensor, Tensor]]


class GraphedPass:
    """Records a network's forward and backward kernels as two CUDA graphs, and replays them.

    At the papers' batch of 8, launching the kernels one by one takes longer than running them. A graph repeats what
    it recorded, so it is recorded again at the start of an epoch if a layer has been frozen, replaced or switched to
    another mode. A step that a graph cannot serve runs the usual way.
    """

    def __init__(self, network: nn.Module, run: TrainingPass | None, trainer: Trainer) -> None:
        self.network, self.run, self.trainer = network, run or network, trainer
        self.layers = list(network.modules())
        self.recorded: list[Any] | None = None
        self.graph: Recording | None = None
        self.epoch = -1

    def __call__(self, images: Tensor) -> tuple[Tensor, Tensor]:
        # A replay overwrites the last one's gradients, so they cannot be accumulated. Nor does it call hooks.
        if self.trainer.accumulate_grad_batches > 1 or any(map(has_hooks, self.layers)):
            return self.run(images)
        state = [images.shape, images.dtype, *itertools.chain.from_iterable(map(layer_state, self.layers))]
        if state != self.recorded and self.epoch != self.trainer.current_epoch:
            self.graph = None  # Frees its memory for the next.
            self.graph, self.recorded = Recording.of(self.network, self.run, images), state
        self.epoch = self.trainer.current_epoch
        if state != self.recorded or self.graph is None:
            return self.run(images)
        return Replay.apply(self.graph, images, self.graph.anchor)


def has_hooks(layer: nn.Module) -> bool:
    return bool(layer._forward_hooks or layer._forward_pre_hooks or layer._backward_hooks or layer._backward_pre_hooks)


def layer_state(layer: nn.Module) -> list[Any]:
    """All that a recording takes for granted about one layer. `parameters()` would take a millisecond a step."""
    state: list[Any] = [layer.training, getattr(layer, "momentum", None) if layer._buffers else None]
    for tensor in (*layer._parameters.values(), *layer._buffers.values()):
        if tensor is not None:
            state += tensor.data_ptr(), tensor.requires_grad
    return state


@contextmanager
def waiting_forbidden() -> Iterator[None]:
    earlier = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # That the mode is a prototype.
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(earlier)


class Recording:
    """The two graphs, and the tensors that they read and write.

    `torch.cuda.make_graphed_callables` does the same, but passes every weight through autograd at each step.
    """

    def __init__(self, weights: list[Tensor], run: TrainingPass, images: Tensor) -> None:
        self.weights, self.images = weights, images.clone()
        self.anchor = torch.zeros((), device=images.device, requires_grad=True)  # Makes autograd call `backward`.
        self.forward, self.backward = torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()
        stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            self._differentiate(run(self.images))  # Compiling and cuDNN's search cannot be recorded.
            with waiting_forbidden():  # Nor can waiting for the device, and a failed recording is hard to undo.
                self._differentiate(run(self.images))
        with torch.cuda.graph(self.forward, stream=stream):
            outputs = run(self.images)
        self.output_gradients = [torch.zeros_like(output) for output in outputs]
        with torch.cuda.graph(self.backward, pool=self.forward.pool(), stream=stream):
            self.gradients = self._differentiate(outputs, self.output_gradients)
        self.outputs = [output.detach() for output in outputs]

    def _differentiate(self, outputs: tuple[Tensor, Tensor], seeds: list[Tensor] | None = None) -> list[Tensor | None]:
        pairs = zip(outputs, seeds or map(torch.zeros_like, outputs), strict=True)
        wanted, seeds = map(list, zip(*((output, seed) for output, seed in pairs if output.requires_grad), strict=True))
        with torch.autocast("cuda", enabled=False):
            gradients = torch.autograd.grad(wanted, self.weights, seeds, allow_unused=True)
        # Fused optimisers need each gradient laid out as its weight is.
        return [
            gradient
            if gradient is None or gradient.stride() == weight.stride()
            else torch.empty_like(weight).copy_(gradient)
            for gradient, weight in zip(gradients, self.weights, strict=True)
        ]

    @classmethod
    def of(cls, network: nn.Module, run: TrainingPass, images: Tensor) -> Recording | None:
        """Record without a trace: BatchNorm's statistics and the random state are put back."""
        weights: list[Tensor] = [weight for weight in network.parameters() if weight.requires_grad]
        if not weights:
            return None
        buffers = [(buffer, buffer.clone()) for buffer in network.buffers()]
        dtype, is_mixed = torch.get_autocast_dtype("cuda"), torch.is_autocast_enabled("cuda")
        try:
            with torch.random.fork_rng([images.device]), torch.autocast("cuda", dtype, is_mixed, cache_enabled=False):
                return cls(weights, run, images)
        except RuntimeError as error:  # A network that reads values back from the device cannot be recorded.
            warnings.warn(f"Training goes on without CUDA graphs: {str(error).splitlines()[0]}", stacklevel=1)
            return None
        finally:
            torch.cuda.synchronize()  # A failed trial may still be running on its own stream.
            for buffer, earlier in buffers:
                buffer.copy_(earlier)


class Replay(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, recording: Recording, images: Tensor, anchor: Tensor) -> tuple[Tensor, ...]:
        context.recording = recording
        recording.images.copy_(images)
        recording.forward.replay()
        return tuple(output.clone() for output in recording.outputs)

    @staticmethod
    def backward(context: Any, *output_gradients: Tensor) -> tuple[None, None, None]:
        recording = context.recording
        for target, gradient in zip(recording.output_gradients, output_gradients, strict=True):
            target.copy_(gradient)
        recording.backward.replay()
        for weight, gradient in zip(recording.weights, recording.gradients, strict=True):
            if weight.grad is None or weight.grad is gradient:
                weight.grad = gradient
            elif gradient is not None:
                weight.grad += gradient
        return None, None, None
