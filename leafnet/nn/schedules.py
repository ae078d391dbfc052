"""Learning rates that vary over a run and over a network's depth."""

import math
from typing import Any

from timm.optim import param_groups_layer_decay
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

LEAST_SCALE = 0.01  # A DenseNet has 60 layers, and the first of them would otherwise not learn at all.


class WarmupCosine(LRScheduler):
    """A linear rise to each group's rate, then half a cosine down to 0.

    Args:
        optimizer: The optimiser.
        warmup: The share of the run that the rise takes.
        total_steps: The length of the run. `LeafClassifier` supplies it.

    >>> import torch
    >>> WarmupCosine(torch.optim.SGD([torch.zeros(1)], lr=1.0), warmup=0.1, total_steps=40).get_last_lr()
    [0.25]
    """

    def __init__(self, optimizer: Optimizer, warmup: float = 0.1, total_steps: int | None = None) -> None:
        if not 0 <= warmup < 1 or not total_steps or total_steps < 0:
            raise ValueError(f"warmup ({warmup}) must be from 0 to below 1, and total_steps ({total_steps}) 1 or more.")
        self.warmup, self.total_steps = warmup, total_steps
        super().__init__(optimizer)

    def get_lr(self) -> list[Any]:
        step, rise = self.last_epoch, int(self.warmup * self.total_steps)
        if step < rise:
            share = (step + 1) / rise
        else:
            share = (1 + math.cos(math.pi * min((step - rise) / (self.total_steps - rise), 1))) / 2
        return [share * rate for rate in self.base_lrs]

    def state_dict(self) -> dict[str, Any]:
        """Without the length, so that a longer run from a checkpoint follows its own curve and does not stay at 0."""
        return {key: value for key, value in super().state_dict().items() if key != "total_steps"}


def layer_groups(parameters: list[nn.Parameter], body: nn.Module, decay: float) -> list[dict[str, Any]]:
    """Optimiser groups for layer-wise decay (Clark et al., 2020), with the layers that timm defines.

    Each group has an `lr_scale`: 1 for the first, which holds the parameters outside `body`, and `decay` times less for
    each layer toward the input. Biases, normalisation layers and tokens get no weight decay.
    """
    exempt: Any = getattr(body, "no_weight_decay", set)
    layered: Any = body
    if not hasattr(body, "group_matcher"):
        # timm then takes every 12 tensors as a layer, provided that it is told a name for the classifier.
        layered = nn.Sequential(body)
        layered.pretrained_cfg = {"classifier": "absent"}
    groups = param_groups_layer_decay(layered, 1.0, exempt(), layer_decay=decay, min_scale=LEAST_SCALE)
    for group in groups:
        if group["weight_decay"]:
            del group["weight_decay"]  # The optimiser's own applies.
    in_body = set(body.parameters())
    return [{"params": [weight for weight in parameters if weight not in in_body], "lr_scale": 1.0}, *groups]
