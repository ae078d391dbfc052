"""The prototype bank of Prototype-enhanced Learning (Zhang et al., arXiv 2305.03351)."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from leafnet.distributed import gather_rows, sum_across_processes


class PrototypeBank(nn.Module):
    """One unit-length prototype for each class, kept in the buffer `prototypes`, `[classes, width]`.

    Calling the bank reads it and never changes it. Under `torch.distributed`, every process must call `initialise`
    and `update` together, and all end with the bank that one process would get from the joined batch.

    Args:
        classes: The number of classes.
        width: The width of a feature.
        old_weight: The share of the old prototype that an update keeps. The authors' code keeps 0.9; the paper's
            equation 5, read as printed, keeps 0.1.

    >>> bank = PrototypeBank(classes=2, width=2)
    >>> bank.initialise([(torch.tensor([[3.0, 0.0], [0.0, 2.0]]), torch.tensor([0, 1]))])
    >>> bank(torch.tensor([[5.0, 0.0]]))
    tensor([[1., 0.]])
    """

    prototypes: Tensor

    def __init__(self, classes: int, width: int, old_weight: float = 0.9) -> None:
        super().__init__()
        self.old_weight = old_weight
        self.register_buffer("prototypes", torch.zeros(classes, width))

    def forward(self, features: Tensor) -> Tensor:
        """`[batch, width]` features to their `[batch, classes]` cosines with the prototypes, in full precision."""
        with torch.autocast(features.device.type, enabled=False):
            return self._unit(features) @ self.prototypes.T

    def _unit(self, features: Tensor) -> Tensor:
        return normalize(features.to(self.prototypes.dtype), dim=1)

    @torch.no_grad()
    def initialise(self, batches: Iterable[tuple[Tensor, Tensor]]) -> None:
        """Set each prototype to the direction of its class's mean unit feature, from `(features, labels)` batches."""
        sums = torch.zeros_like(self.prototypes)
        for features, labels in batches:
            sums.index_add_(0, labels, self._unit(features))
        self.prototypes.copy_(normalize(sum_across_processes(sums), dim=1))

    @torch.no_grad()
    def update(self, features: Tensor, labels: Tensor) -> None:
        """`P[c] <- unit(old_weight * P[c] + (1 - old_weight) * mean of c's unit features)`, for each c in the batch."""
        features, labels = gather_rows(self._unit(features)), gather_rows(labels)
        # Each row gets its class's mean. Unlike `unique`, this never waits for the device, whatever the class count.
        same_class = (labels[:, None] == labels).to(features.dtype)
        with torch.autocast(features.device.type, enabled=False):
            means = same_class @ features / same_class.sum(dim=1, keepdim=True)
        self.prototypes[labels] = normalize(means.lerp(self.prototypes[labels], self.old_weight), dim=1)
