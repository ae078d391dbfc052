"""A linear classifier from class means, so that fine-tuning starts from a head that already works.

A random head sends large, meaningless gradients into the pretrained layers (Kumar et al., "Fine-Tuning can Distort
Pretrained Features and Underperform Out-of-Distribution", 2022).
"""

import torch
from torch import Tensor, nn

from leafnet.distributed import sum_across_processes

PROTOTYPE_LOGIT = 10.0


class Discriminant:
    """Collects features, and fits shrunken linear discriminant analysis to them.

    With `m_c` a class's mean less the mean `m` of all class means, and `S` the within-class covariance:

        v_c = (S + mean(diag(S)) I)^-1 m_c,    logit_c(x) = a * v_c . (x - m) / sqrt(v_c . m_c)

    That ranks the classes by the cosine to their whitened prototypes. `a` gives a class's own mean a logit of 10, on
    average. Under `torch.distributed`, every process must call `write_to`, and all get the same head.

    >>> discriminant, head = Discriminant(classes=2, width=2, device=torch.device("cpu")), nn.Linear(2, 2)
    >>> discriminant.add(torch.eye(2), torch.tensor([0, 1]))
    >>> discriminant.write_to(head)
    >>> head(torch.tensor([1.0, 0.0])).detach().round()
    tensor([ 10., -10.])
    """

    def __init__(self, classes: int, width: int, device: torch.device) -> None:
        self.counts = torch.zeros(classes, device=device)
        self.sums = torch.zeros(classes, width, device=device)
        self.products = torch.zeros(width, width, device=device)

    def add(self, features: Tensor, labels: Tensor) -> None:
        """`features` is `[batch, width]` and `labels` `[batch]`."""
        features = features.detach().float()
        self.counts.index_add_(0, labels, features.new_ones(len(labels)))
        self.sums.index_add_(0, labels, features)
        self.products.addmm_(features.T, features)

    @torch.no_grad()
    def write_to(self, head: nn.Linear) -> None:
        """Set the head's weights and biases. A class without images gets zeros."""
        counts, sums, products = (
            sum_across_processes(part.clone()).cpu().double() for part in (self.counts, self.sums, self.products)
        )
        is_present = counts > 0
        means = sums / counts.clamp(min=1)[:, None]
        centre = means[is_present].mean(dim=0)
        offsets = (means - centre) * is_present[:, None]
        covariance = (products - sums.T @ means) / counts.sum()
        # With one image a class, the covariance is rounding error alone. The second term then outweighs it.
        shrinkage = covariance.diagonal().mean().abs() + 1e-3 * products.diagonal().mean() / counts.sum()
        if not (shrinkage > 0 and offsets.any()):  # The features tell no class from another.
            return
        directions = torch.linalg.solve(covariance + shrinkage * torch.eye(len(covariance)), offsets.T).T
        lengths = (directions * offsets).sum(dim=1, keepdim=True).clamp(min=1e-12).sqrt()
        weight = directions / lengths * PROTOTYPE_LOGIT / lengths[is_present].mean()
        head.weight.copy_(weight)
        head.bias.copy_(-weight @ centre)
