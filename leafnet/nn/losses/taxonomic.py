"""The taxonomic loss (Wu et al., "Deep Learning with Taxonomic Loss for Plant Identification", 2019)."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from leafnet.errors import LeafnetError
from leafnet.nn.losses.criterion import Loss, call_criterion, full_precision, loss_terms, set_up_criterion
from leafnet.taxonomy import Taxonomy


class TaxonomicLoss(nn.Module):
    """A cross-entropy at each rank, all from one softmax `p` over the classes.

        loss = -sum over ranks r of  weight[r] * log(sum of p[c] over the classes c in the true taxon of rank r)

    averaged over the batch.

    Args:
        taxonomy: The tree. `LeafClassifier` supplies it from the data.
        ranks: The ranks that count, such as `[family, species]`. By default, all.
        weights: A weight for any of those ranks, such as `{family: 0.5}`. By default, 1.
        base: A criterion that takes the place of the finest rank's cross-entropy, such as `PELLoss`. If it returns
            named terms, so does this loss.

    >>> tree = Taxonomy(["genus", "species"], [("Acer", "Acer rubrum"), ("Acer", "Acer mono")])
    >>> TaxonomicLoss(tree)(torch.zeros(1, 2), torch.tensor([0]))  # The genus is certain; the species is a toss.
    tensor(0.6931)
    """

    def __init__(
        self,
        taxonomy: Taxonomy | None = None,
        ranks: list[str] | None = None,
        weights: dict[str, float] | None = None,
        base: nn.Module | None = None,
    ) -> None:
        super().__init__()
        self.ranks, self.weights = ranks, weights or {}
        self.base = nn.CrossEntropyLoss() if base is None else base
        self.taxonomy = taxonomy
        if taxonomy is not None:
            self._read_tree(taxonomy)

    def setup(self, taxonomy: Taxonomy, width: int) -> None:
        self._read_tree(taxonomy)
        set_up_criterion(self.base, taxonomy, width)

    def _read_tree(self, taxonomy: Taxonomy) -> None:
        if len(taxonomy.ranks) == 1:
            raise LeafnetError(
                f"The taxonomic loss needs ranks above '{taxonomy.ranks[0]}', and the data has none. Add genus and "
                "family columns, name nested folders with --data.levels, or join a table with --data.taxonomy."
            )
        weights = {rank: self.weights.get(rank, 1.0) for rank in self.ranks or taxonomy.ranks}
        if not self.weights.keys() <= weights.keys() or min(weights.values()) < 0:
            raise LeafnetError(f"Rank weights must be 0 or more, and for {', '.join(weights)}; not {self.weights}.")
        self.taxonomy = taxonomy
        self.finest_weight = weights.pop(taxonomy.ranks[-1], 0.0)
        ancestors = np.array([taxonomy.ancestors(rank) for rank in weights], np.int64).reshape(-1, len(taxonomy))
        self.ancestors = torch.from_numpy(ancestors)  # Not a buffer: weight averaging would round it to other taxa.
        self.coarse_weights = list(weights.values())

    def forward(self, logits: Tensor, labels: Tensor, **extras: Any) -> Loss:
        """`logits` is `[batch, classes]` and `labels` `[batch]`. `features` and `bank` are passed on to `base`."""
        if self.taxonomy is None:
            raise LeafnetError("Outside LeafClassifier, give the tree yourself: TaxonomicLoss(taxonomy).")
        logits, self.ancestors = full_precision(logits), self.ancestors.to(logits.device)
        # [ranks, batch, classes]. Summing in log space stays finite where the probabilities underflow.
        outside_true_taxon = self.ancestors[:, None, :] != self.ancestors[:, labels, None]
        log_probabilities = logits.log_softmax(dim=1).masked_fill(outside_true_taxon, -torch.inf).logsumexp(dim=2)
        coarse = -sum(
            weight * term for weight, term in zip(self.coarse_weights, log_probabilities.mean(dim=1), strict=True)
        )
        terms = loss_terms(call_criterion(self.base, logits, labels, **extras), self.base)
        terms["loss"] = coarse + self.finest_weight * terms["loss"]
        return terms if len(terms) > 1 else terms["loss"]
