"""The loss of Prototype-enhanced Learning (Zhang et al., arXiv 2305.03351)."""

from typing import Literal

import torch
from torch import Tensor, nn

from leafnet.errors import LeafnetError
from leafnet.nn.losses.criterion import full_precision
from leafnet.nn.prototypes import PrototypeBank


class PELLoss(nn.Module):
    """The KL divergence from a target that mixes the label with the image's similarity to every prototype.

    With one-hot `y`, `w = softmax(cos(feature, prototypes) / t2)` and `p = softmax(logits / t1)`:

        released:  target = softmax((beta * y + w) / t1),   loss = t1^2 * sum(target * log(target / p))
        printed:   target = beta * y + w,                   loss = sum(target * log(target / p))

    averaged over the batch. No gradient flows through `w`.

    Args:
        beta: The weight of the label.
        t1: The temperature of the logits.
        t2: The temperature of the cosines.
        form: `released` follows the authors' code, `printed` the paper's equations.

    >>> bank = PrototypeBank(classes=2, width=2)
    >>> bank.initialise([(torch.eye(2), torch.tensor([0, 1]))])
    >>> PELLoss()(torch.zeros(1, 2), torch.tensor([0]), features=torch.tensor([[1.0, 0.0]]), bank=bank)
    tensor(0.6815)
    """

    def __init__(
        self, beta: float = 6.0, t1: float = 1.0, t2: float = 1.0, form: Literal["released", "printed"] = "released"
    ) -> None:
        super().__init__()
        if beta < 0 or min(t1, t2) <= 0 or form not in ("released", "printed"):
            raise LeafnetError("PELLoss needs beta >= 0, t1 > 0, t2 > 0, and form 'released' or 'printed'.")
        self.beta, self.t1, self.t2, self.form = beta, t1, t2, form

    @torch.no_grad()
    def target(self, labels: Tensor, features: Tensor, bank: PrototypeBank) -> Tensor:
        """The `[batch, classes]` enhanced labels."""
        similarity = (full_precision(bank(features)) / self.t2).softmax(dim=1)
        mixed = similarity.scatter_add(1, labels[:, None], similarity.new_full((len(labels), 1), self.beta))
        return (mixed / self.t1).softmax(dim=1) if self.form == "released" else mixed

    def forward(self, logits: Tensor, labels: Tensor, features: Tensor, bank: PrototypeBank) -> Tensor:
        """`logits` is `[batch, classes]`, `labels` `[batch]` and `features` `[batch, width]`."""
        log_probabilities = (full_precision(logits) / self.t1).log_softmax(dim=1)
        divergence = nn.functional.kl_div(log_probabilities, self.target(labels, features, bank), reduction="batchmean")
        return divergence * self.t1**2 if self.form == "released" else divergence
