"""The part of a frozen model that is fitted: from blocks of features to scores."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from leafnet.nn.prototypes import PrototypeBank
from leafnet.nn.whitening import Whitening


class PrototypeHead(nn.Module):
    """Whitened prototypes. With a whitening `W_b` and a weight `w_b` for each block `x_b` of a leaf's features,

        embedding = concat(sqrt(w_b / sum(w)) * unit(W_b(x_b))),    logits = sum(w) * cos(embedding, prototypes)

    That is `sum(w_b * cos_b)` over the blocks. A block that is not to be trusted for some leaf is left out of its sum.

    A class's prototype is the embedding of its mean `x`. The means are kept, so more leaves can be added later.

    Args:
        classes: The number of classes.
        widths: The width of each block.
        distance_blocks: The blocks that `distance` is measured in. By default, all.
    """

    block_weights: Tensor
    class_means: Tensor
    class_counts: Tensor

    def __init__(self, classes: int, widths: list[int], distance_blocks: Sequence[int] | None = None) -> None:
        super().__init__()
        self.widths, self.distance_blocks = widths, distance_blocks
        self.width = sum(widths)
        self.whitenings: Any = nn.ModuleList(Whitening(width) for width in widths)
        self.bank = PrototypeBank(classes, self.width)
        self.register_buffer("block_weights", torch.ones(len(widths)))
        self.register_buffer("class_means", torch.zeros(classes, self.width))
        self.register_buffer("class_counts", torch.zeros(classes))

    @torch.no_grad()
    def set_classes(self, means: Tensor, counts: Tensor) -> None:
        """Make the bank from `[classes, width]` class means. A class without images gets a prototype of zeros."""
        self.class_means, self.class_counts = means.to(self.class_means), counts.to(self.class_counts)
        self.bank.prototypes = self.embed(self.class_means) * (self.class_counts[:, None] > 0)

    def embed(self, features: Tensor, trust: Tensor | None = None) -> Tensor:
        """`[batch, width]` joined blocks to unit-length embeddings. `trust` is as for `score`."""
        shares = (self.block_weights / self.block_weights.sum()).sqrt()[None]
        shares = shares if trust is None else shares * trust
        blocks = zip(self.whitenings, features.split(self.widths, dim=1), strict=True)
        # A block that is at its centre but for rounding must stay near 0, and not be stretched to unit length.
        parts = [shares[:, b, None] * normalize(whiten(x), dim=1, eps=1e-2) for b, (whiten, x) in enumerate(blocks)]
        return normalize(torch.cat(parts, dim=1), dim=1)

    def score(self, features: Tensor, trust: Tensor | None = None) -> dict[str, Tensor]:
        """The fields of `inference.engines.Outputs`, from `[batch, width]` joined blocks.

        `trust` is `[batch, blocks]`: 1 where a block counts for a leaf, and 0 where it does not. By default all count.
        """
        embedding, whole = self.embed(features, trust), self.block_weights.sum()
        counted = whole if trust is None else (trust * self.block_weights).sum(dim=1, keepdim=True)
        # The prototypes have unit length over all the blocks, and only a part of that lies in those that count.
        similarity = self.bank(embedding) * (whole / counted).sqrt()
        distance = self.distance(features)
        return {"logits": counted * similarity, "similarity": similarity, "embedding": embedding, "distance": distance}

    def distance(self, features: Tensor) -> Tensor:
        """`[batch]`: the mean over the blocks of `log(1 - cosine with the nearest class mean)`.

        Nothing is centred or whitened here. Those keep what tells the classes apart, and lose what they all share,
        which is just what a foreign leaf lacks.
        """
        cosines = self._block_cosines(features, self.class_means)
        nearest = torch.stack([cosines[block].amax(dim=1) for block in self.distance_blocks or range(len(cosines))])
        return (1 + 1e-4 - nearest).log().mean(dim=0)

    def _block_cosines(self, rows: Tensor, classes: Tensor) -> list[Tensor]:
        blocks = zip(rows.split(self.widths, dim=1), classes.split(self.widths, dim=1), strict=True)
        return [normalize(own, eps=1e-4) @ normalize(known, eps=1e-4).T for own, known in blocks]
