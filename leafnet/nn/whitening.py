"""Whitening by the within-class covariance, from sums that can be streamed, added and subtracted."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn


@dataclass
class ClassSums:
    """For one block of features: `counts` `[classes]`, `sums` `[classes, width]` and `products` `[width, width]`.

    They live on the CPU. `products` is float64, since the covariance is a small difference of large numbers.
    """

    counts: Tensor
    sums: Tensor
    products: Tensor

    @classmethod
    def zeros(cls, classes: int, width: int) -> ClassSums:
        return cls(torch.zeros(classes), torch.zeros(classes, width), torch.zeros(width, width, dtype=torch.float64))

    def add(self, features: Tensor, labels: Tensor) -> None:
        """Take `[images, examples, width]`. An image counts once, however many examples it gives."""
        self.counts += torch.bincount(labels, minlength=len(self.counts))
        self.sums.index_add_(0, labels, features.mean(dim=1))
        precise = features.flatten(0, 1).double()
        self.products.addmm_(precise.T, precise, alpha=1 / features.shape[1])

    def add_noise(self, changes: Tensor) -> None:
        """Count `[rows, width]` changes as variation within classes. No count or mean moves."""
        precise = changes.double()
        self.products.addmm_(precise.T, precise)

    def __add__(self, other: ClassSums) -> ClassSums:
        return ClassSums(self.counts + other.counts, self.sums + other.sums, self.products + other.products)

    @property
    def means(self) -> Tensor:
        return self.sums / self.counts.clamp(min=1)[:, None]

    @property
    def within(self) -> Tensor:
        """The `[width, width]` covariance within classes."""
        means = self.means.double()
        return (self.products - means.T @ (self.counts.double()[:, None] * means)) / float(self.counts.sum())

    def whitenings(self, shrinkages: list[float]) -> list[Whitening]:
        """For each shrinkage s: standardise, then whiten by `S + s * mean eigenvalue of S * I`, S within classes."""
        counts, means, total = self.counts.double(), self.means.double(), float(self.counts.sum())
        variance = (self.products.diagonal() / total - (counts @ means / total).square()).clamp(min=0)
        # Dead channels would otherwise be blown up into noise.
        spread = variance.sqrt() + 1e-3 * variance.sqrt().mean() + 1e-8
        within = self.within / spread / spread[:, None]
        # With one image a class `within` is only rounding error, and the floor leaves plain standardisation.
        level = within.diagonal().mean().clamp(min=1e-2)
        # Every class counts alike in the centre, or a class with most of the images would sit on it.
        centre = means[counts > 0].mean(dim=0)
        found = []
        for shrinkage in shrinkages:
            whitening = Whitening(len(within))
            whitening.centre.copy_(centre)
            whitening.matrix.copy_(whitening_matrix(within, float(shrinkage * level)) / spread[:, None])
            found.append(whitening)
        return found


def whitening_matrix(covariance: Tensor, ridge: float) -> Tensor:
    """An upper triangular `[width, width]` matrix W with `W @ W.T = inverse(covariance + ridge * I)`, on the CPU."""
    # It inverts a triangle in a third of torch's time. It is imported here since answers need no scipy.
    from scipy.linalg import get_lapack_funcs

    identity = torch.eye(len(covariance), dtype=covariance.dtype)
    cholesky, invert = get_lapack_funcs(("potrf", "trtri"), [identity.numpy()])
    while True:
        factor, failed = cholesky((covariance + ridge * identity).numpy().T, overwrite_a=True)
        if not (failed and ridge < 1e6):
            return torch.from_numpy(invert(factor, overwrite_c=True)[0])
        ridge *= 10  # Rounding can outweigh the ridge in a channel that hardly varies.


class Whitening(nn.Module):
    """`(x - centre) @ matrix`."""

    centre: Tensor
    matrix: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.register_buffer("centre", torch.zeros(width))
        self.register_buffer("matrix", torch.eye(width))

    def forward(self, features: Tensor) -> Tensor:
        return (features - self.centre) @ self.matrix
