"""A linear classifier from class means, so that fine-tuning starts from a head that already works.

A random head sends large, meaningless gradients into the pretrained layers (Kumar et al., "Fine-Tuning can Distort
Pretrained Features and Underperform Out-of-Distribution", 2022).
"""

import torch
from torch import nn

from leafnet.distributed import sum_across_processes
from leafnet.nn.whitening import ClassSums, whitening_matrix

PROTOTYPE_LOGIT = 10.0


@torch.no_grad()
def start_head(head: nn.Linear, sums: ClassSums) -> None:
    """Set a head to shrunken linear discriminant analysis of the features in `sums`. An empty class gets zeros.

    With `m_c` a class's mean less the mean `m` of all class means, and `S` the within-class covariance:

        v_c = (S + mean(diag(S)) I)^-1 m_c,    logit_c(x) = a * v_c . (x - m) / sqrt(v_c . m_c)

    That ranks the classes by the cosine to their whitened prototypes. `a` gives a class's own mean a logit of 10, on
    average. Under `torch.distributed`, every process must call this with its own sums, and all get the same head.

    >>> sums, head = ClassSums.zeros(classes=2, width=2), nn.Linear(2, 2)
    >>> sums.add(torch.eye(2)[:, None], torch.tensor([0, 1]))
    >>> start_head(head, sums)
    >>> head(torch.tensor([1.0, 0.0])).detach().round()
    tensor([ 10., -10.])
    """
    sums = ClassSums(*(sum_across_processes(part.clone()) for part in (sums.counts, sums.sums, sums.products)))
    is_present, means, within = sums.counts > 0, sums.means.double(), sums.within
    centre = means[is_present].mean(dim=0)
    # With one image a class, the covariance is rounding error alone. The second term then outweighs it.
    ridge = float(within.diagonal().mean().abs() + 1e-3 * sums.products.diagonal().mean() / sums.counts.sum())
    if not (ridge > 0 and (offsets := (means - centre) * is_present[:, None]).any()):
        return  # The features tell no class from another.
    matrix = whitening_matrix(within, ridge)
    prototypes = offsets @ matrix
    scale = PROTOTYPE_LOGIT / prototypes[is_present].norm(dim=1).mean()
    weight = scale * nn.functional.normalize(prototypes) @ matrix.T
    head.weight.copy_(weight)
    head.bias.copy_(-weight @ centre)
