"""Accuracy at every rank, from counts that add up exactly across processes."""

from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor
from torchmetrics import Metric

from leafnet.taxonomy import Taxonomy

RankRule = Literal["ancestor", "sum"]


class RankAccuracy(Metric):
    """Top-1, top-5 and class-averaged accuracy at each rank of a taxonomy, and the severity of the mistakes.

    The taxonomic distance of an answer is the number of ranks at which it is wrong: with family, genus and species, 1
    for another species of the right genus and 3 for another family (Bertinetto et al., "Making Better Mistakes", 2020).

    Args:
        taxonomy: The classes and the ranks above them.
        rule: How a coarser taxon is scored. `ancestor`: by its best class, so the answer is the top class's ancestor.
            `sum`: by the summed probabilities of its classes.

    >>> tree = Taxonomy(["genus", "species"], [("Acer", "Acer rubrum"), ("Acer", "Acer mono"), ("Ilex", "Ilex mitis")])
    >>> metric = RankAccuracy(tree)
    >>> metric.update(torch.tensor([[2.0, 1.0, 0.0]]), torch.tensor([1]))
    >>> {rank: scores["accuracy"] for rank, scores in metric.compute().items()}
    {'genus': 1.0, 'species': 0.0}
    """

    full_state_update = False
    higher_is_better = True
    seen: Tensor
    hits: Tensor

    def __init__(self, taxonomy: Taxonomy, rule: RankRule = "ancestor", sync_on_compute: bool = True) -> None:
        super().__init__(sync_on_compute=sync_on_compute)
        self.taxonomy, self.rule = taxonomy, rule
        ancestors = np.stack([taxonomy.ancestors(rank) for rank in taxonomy.ranks])
        self.ancestors = torch.from_numpy(ancestors)  # Not a buffer: weight averaging would round it to other taxa.
        self.add_state("seen", torch.zeros(len(taxonomy), dtype=torch.int32), "sum")
        # [top-1, top-5 or the top class's ancestor; ranks; true class]
        self.add_state("hits", torch.zeros(3, *ancestors.shape, dtype=torch.int32), "sum")

    def update(self, logits: Tensor, labels: Tensor) -> None:
        """`logits` is `[batch, classes]` and `labels` `[batch]`. All ranks are scored at once, with no host sync."""
        self.ancestors = self.ancestors.to(logits.device)
        scores = logits.detach().float()
        scores = scores.softmax(dim=1) if self.rule == "sum" else scores
        # [ranks, batch, taxa], padded with -inf past each rank's last taxon.
        taxon = self.ancestors[:, None, :].expand(-1, len(labels), -1)
        by_taxon = scores.new_full(taxon.shape, -torch.inf).scatter_reduce_(
            2, taxon, scores.expand_as(taxon), "sum" if self.rule == "sum" else "amax", include_self=False
        )
        best, truth = by_taxon.topk(min(5, len(self.taxonomy)), dim=2).indices, self.ancestors[:, labels]
        found = best == truth[:, :, None]
        shares_ancestor = self.ancestors[:, best[-1, :, 0]] == truth
        self.hits.index_add_(2, labels, torch.stack([found[..., 0], found.any(dim=2), shares_ancestor]).int())
        self.seen.index_add_(0, labels, torch.ones_like(labels, dtype=torch.int32))

    def compute(self) -> dict[str, dict[str, Any]]:
        """For each rank: `count`, `accuracy`, `top5`, and `class_averaged` over the taxa that had an image.

        With several ranks, the finest also has the top class's mean `taxonomic_distance` over all images, and its
        `mistake_severity`: the same mean over the mistakes alone, or 0 if there are none.
        """
        seen, (top1, top5, shared) = self.seen.cpu().numpy(), self.hits.cpu().numpy()
        count = int(seen.sum())
        scores = {}
        for depth, rank in enumerate(self.taxonomy.ranks):
            sizes = np.bincount(self.taxonomy.ancestors(rank), seen)
            right = np.bincount(self.taxonomy.ancestors(rank), top1[depth])
            scores[rank] = {
                "count": count,
                "accuracy": int(top1[depth].sum()) / max(count, 1),
                "top5": int(top5[depth].sum()) / max(count, 1),
                "class_averaged": float(np.mean(right[sizes > 0] / sizes[sizes > 0])) if count else 0.0,
            }
        if len(scores) > 1:
            mistakes, distance = count - int(top1[-1].sum()), count * len(scores) - int(shared.sum())
            scores[self.taxonomy.ranks[-1]] |= {
                "taxonomic_distance": distance / max(count, 1),
                "mistake_severity": distance / max(mistakes, 1),
            }
        return scores


def loggable(stage: str, by_rank: dict[str, dict[str, Any]]) -> dict[str, float]:
    """`stage/accuracy` and its kin for the finest rank, then `stage/genus/accuracy` and so on if there are several."""
    named = {stage: by_rank[next(reversed(by_rank))]}
    if len(by_rank) > 1:
        named |= {f"{stage}/{rank}": scores for rank, scores in by_rank.items()}
    return {f"{name}/{key}": value for name, scores in named.items() for key, value in scores.items() if key != "count"}
