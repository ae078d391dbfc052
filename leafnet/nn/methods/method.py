"""A training method, and the step that it is given."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cached_property

import numpy as np
import torch
from torch import Tensor, nn

from leafnet.distributed import join_batch, own_share, world_size
from leafnet.errors import LeafnetError
from leafnet.nn.devices import evaluation_mode
from leafnet.nn.losses.criterion import Loss, call_criterion, loss_terms
from leafnet.nn.network import LinearNetwork, Output
from leafnet.taxonomy import Taxonomy


class Step:
    """One training batch, with the network and the criterion to put it through.

    Args:
        images: `[batch, 3, size, size]` floats from 0 to 1, augmented and not normalised. Do not change them in place.
        labels: `[batch]`.
        network: The network, with its `backbone`, `classifier` and `bank`.
        criterion: The loss that `Step.criterion` applies.
        taxonomy: The classes.
        seed: Decides `random` and `rand`. It must be the same in every process.
        fast_pass: A compiled or recorded form of the network, which serves the first pass.

    >>> network = LinearNetwork(classes=2, backbone="resnet18", image_size=32)
    >>> step = Step(torch.rand(2, 3, 32, 32), torch.arange(2), network, nn.CrossEntropyLoss(), Taxonomy.flat("ab"))
    >>> step.run(step.images, maps=True).maps[0].shape
    torch.Size([2, 64, 8, 8])
    """

    def __init__(
        self,
        images: Tensor,
        labels: Tensor,
        network: LinearNetwork,
        criterion: nn.Module,
        taxonomy: Taxonomy,
        seed: int | Sequence[int] | None = None,
        fast_pass: Callable[[Tensor], tuple[Tensor, Tensor]] | None = None,
    ) -> None:
        self.images = images / 255 if images.dtype == torch.uint8 else images
        self.labels, self.network, self.taxonomy = labels, network, taxonomy
        self._criterion, self._seed, self._fast_pass = criterion, seed, fast_pass
        self._unaltered: Output | None = None
        self._images_version = self.images._version  # torch counts a tensor's changes in place.
        self.used_criterion = False
        self._criterion_terms: dict[str, list[Tensor]] = defaultdict(list)

    def run(self, images: Tensor, maps: bool = False) -> Output:
        """The network's `logits` and `features` for these images; with `maps`, its `maps` and `tokens` too."""
        fast_pass, self._fast_pass = self._fast_pass, None
        output = self.network.with_maps(images) if maps else Output(*(fast_pass or self.network)(images))
        if maps and not output.maps:
            raise _no_maps(self.network)
        if images is self.images:
            self._unaltered = output
        return output

    def run_views(self, *views: Tensor, maps: bool = False) -> list[Output]:
        """`run` for several views of one size, in a single pass, so that they share BatchNorm's statistics."""
        outputs = self.run(torch.cat(views), maps).split([len(view) for view in views])
        for view, output in zip(views, outputs, strict=True):
            if view is self.images:
                self._unaltered = output
        return outputs

    def criterion(self, output: Output, labels: Tensor) -> Tensor:
        """The run's criterion, as one number. Its named terms are logged as their mean over the step's calls."""
        extras = {"features": output.features, "bank": self.network.bank, "taxonomy": self.taxonomy}
        terms = loss_terms(call_criterion(self._criterion, output.logits, labels, **extras), self._criterion)
        self.used_criterion = True
        for name in terms:
            if name != "loss":
                self._criterion_terms[name].append(terms[name].detach())
        return terms["loss"]

    @cached_property
    def random(self) -> np.random.Generator:
        """For draws that hold for the whole batch. They are the same in every process, and in a resumed run."""
        return np.random.default_rng(self._seed)

    def rand(self, *shape: int) -> Tensor:
        """`[batch, *shape]` draws from 0 to 1, on the device. An image gets the same on any number of processes."""
        draws = self.random.random((len(self.labels) * world_size(), *shape), dtype=np.float32)
        return self.share(torch.from_numpy(draws)).to(self.images.device, non_blocking=True)

    def join(self, rows: Tensor) -> Tensor:
        """`[batch, ...]` rows of every process, in the order that one process would have them, with gradients."""
        return join_batch(rows)

    def share(self, joined: Tensor) -> Tensor:
        """This process's rows of a joined batch."""
        return own_share(joined)

    def criterion_terms(self) -> dict[str, Tensor]:
        return {name: torch.stack(values).mean() for name, values in self._criterion_terms.items()}

    def unaltered(self) -> Output:
        """The output for `images` themselves, which the bank and the training accuracy follow.

        If the method has not run them, they get a pass of their own that leaves no trace in the network.
        """
        if self.images._version != self._images_version:
            raise LeafnetError("The method changed step.images in place, and the bank follows them. Change a clone.")
        if self._unaltered is None:
            with evaluation_mode(self.network):
                self._unaltered = Output(*self.network(self.images))
        return self._unaltered


class Method(nn.Module):
    """Turns a `Step` into a loss. Its parameters are trained and saved with the network's, and no answer needs them.

    Attributes:
        single_pass: Set it if `forward` runs the network once, always at one shape and without `maps`. That pass may
            then be compiled, or replayed from CUDA graphs.

    Example:
        class Mirror(Method):
            def forward(self, step):
                plain, mirrored = step.run_views(step.images, step.images.flip(3))
                gap = (plain.features - mirrored.features).square().mean()
                return {"loss": step.criterion(plain, step.labels) + gap, "gap": gap}

        model = LeafClassifier(criterion=PELLoss(), method=Mirror())
    """

    single_pass = False

    def setup(self, taxonomy: Taxonomy, example: Output) -> None:
        """Make any parameters whose size depends on the network. `example` is its output for one image, with maps."""

    def forward(self, step: Step) -> Loss:
        """The loss, or a dictionary of terms with the total under `loss`. Each is logged as `train/NAME`."""
        return step.criterion(step.run(step.images), step.labels)


def set_up_method(method: nn.Module | None, taxonomy: Taxonomy, network: LinearNetwork) -> None:
    if isinstance(method, Method) and type(method).setup is not Method.setup:
        size = network.backbone.image_size
        with evaluation_mode(network):
            example = network.with_maps(torch.zeros(1, 3, size, size))
        try:
            method.setup(taxonomy, example)
        except IndexError as error:
            if example.maps:
                raise
            raise _no_maps(network) from error


def _no_maps(network: LinearNetwork) -> LeafnetError:
    return LeafnetError(f"The method reads feature maps, and timm gives none for {network.backbone.name}.")
