"""Choosing views, shrinkage and block weights for whitened prototypes by cross-validation, from streamed sums.

Every image goes into its fold's sums, so memory does not grow with the data. Each fold's model is refitted whole
(standardisation, whitening and prototypes) from the other folds, and scores a bounded sample of its own images.
"""

import itertools
import math
from dataclasses import dataclass
from functools import reduce
from operator import add

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, normalize

from leafnet import distributed
from leafnet.fewshot.whitening import ClassSums, Whitening
from leafnet.progress import progress

SHRINKAGES = [0.1, 0.01, 1.0]
MAX_SAMPLE, MAX_SCORES = 4000, 6_000_000
USUAL_SCALE = 25.0
# How many images' worth of belief there is in even block weights. On whole photos some blocks are useless. On cut-out
# leaves all are of use, and weights that fit a few plants closely were worse on the next.
WEAK_PRIOR, STRONG_PRIOR = 8.0, 150.0


@dataclass
class Choice:
    """The settings chosen, the model they give on all the images, and the cross-validated scores."""

    views: int
    shrinkage: float
    weights: Tensor
    whitenings: list[Whitening]
    class_means: Tensor
    class_counts: Tensor
    indices: np.ndarray
    logits: Tensor
    similarity: Tensor


class PrototypeSearch:
    """Feed it features with `add`, in any order and from any number of processes, then call `choose` in all of them.

    Args:
        classes: The number of classes.
        widths: The width of each block. Any features beyond them are left out.
        view_options: The numbers of views to try.
        labels: The class of each image that will be added.
        folds: The fold of each.
    """

    def __init__(
        self, classes: int, widths: list[int], view_options: list[int], labels: np.ndarray, folds: np.ndarray
    ) -> None:
        self.classes, self.widths, self.view_options = classes, widths, view_options
        self.labels, self.folds = torch.from_numpy(labels), torch.from_numpy(folds)
        fold_count = int(folds.max()) + 1
        # [views][block][fold]
        self.sums = [[[ClassSums.zeros(classes, w) for _ in range(fold_count)] for w in widths] for _ in view_options]
        # An image can be scored only if its class also has one in another fold.
        in_fold = np.zeros((classes, fold_count), dtype=int)
        np.add.at(in_fold, (labels, folds), 1)
        self.scorable = np.flatnonzero(in_fold[labels, folds] < in_fold.sum(axis=1)[labels])
        size = min(MAX_SAMPLE, max(MAX_SCORES // classes, 200))
        self.indices = np.sort(np.random.default_rng(0).permutation(self.scorable)[:size])
        self.slots = torch.full((len(labels),), -1)
        self.slots[self.indices] = torch.arange(len(self.indices))
        self.sample = torch.zeros(len(view_options), len(self.indices), sum(widths))
        self.waiting: list[tuple[Tensor, Tensor]] = []

    def add(self, pooled: Tensor, indices: list[int]) -> None:
        """Take `[images, views, width]` features of the images at `indices`."""
        self.waiting.append((pooled[..., : sum(self.widths)].cpu(), torch.tensor(indices, dtype=torch.long)))
        if sum(len(rows) for _, rows in self.waiting) >= 512:  # Large products are far cheaper for each image.
            self._flush()

    def add_noise(self, changes: Tensor, indices: list[int]) -> None:
        """Take `[images, width]` changes in those images' features that say nothing of their classes."""
        folds = self.folds[indices]
        for by_block in self.sums:
            for block, by_fold in zip(
                changes[:, : sum(self.widths)].cpu().split(self.widths, dim=1), by_block, strict=True
            ):
                for fold, sums in enumerate(by_fold):
                    sums.add_noise(block[folds == fold])

    def _flush(self) -> None:
        if not self.waiting:
            return
        pooled, indices = (torch.cat(parts) for parts in zip(*self.waiting, strict=True))
        self.waiting = []
        slots, labels, folds = self.slots[indices], self.labels[indices], self.folds[indices]
        for option, views in enumerate(self.view_options):
            # The views that an answer does not average are further examples, which teach the whitening about pose.
            examples = pooled.unflatten(1, (-1, views)).mean(dim=2)
            self.sample[option, slots[slots >= 0]] = examples[slots >= 0, 0]
            for block, by_fold in zip(examples.split(self.widths, dim=2), self.sums[option], strict=True):
                for fold, sums in enumerate(by_fold):
                    sums.add(block[folds == fold], labels[folds == fold])

    def choose(self, prior: float = WEAK_PRIOR) -> Choice:
        self._flush()
        distributed.sum_across_processes(self.sample)
        for sums in itertools.chain.from_iterable(itertools.chain.from_iterable(self.sums)):
            for part in (sums.counts, sums.sums, sums.products):
                distributed.sum_across_processes(part)
        labels, folds = self.labels[self.indices], self.folds[self.indices]

        # The defaults (every view, shrinkage 0.1) come first, and give way to a gain of half a standard error.
        best = None
        for option in progress(range(len(self.view_options))[::-1], "Cross-validating", unit="setting"):
            for shrinkage, cosines in zip(SHRINKAGES, self._held_out_cosines(option), strict=True):
                weights = fit_weights(cosines, labels, prior)
                losses = cross_entropy(cosines @ weights, labels, reduction="none")
                if best is None or _is_clearly_lower(losses, best[0]):
                    best = losses, option, shrinkage, weights, cosines
        assert best is not None
        _, option, shrinkage, weights, cosines = best

        # Each fold is scored with weights from the others, so that the score does not flatter the weights.
        similarity = torch.zeros(cosines.shape[:2])
        for fold in folds.unique():
            others = fit_weights(cosines[folds != fold], labels[folds != fold], prior)
            similarity[folds == fold] = cosines[folds == fold] @ others / others.sum()
        totals = [reduce(add, by_fold) for by_fold in self.sums[option]]
        return Choice(
            views=self.view_options[option],
            shrinkage=shrinkage,
            weights=weights,
            whitenings=[total.whitenings([shrinkage])[0] for total in totals],
            class_means=torch.cat([total.means for total in totals], dim=1),
            class_counts=totals[0].counts,
            indices=self.indices,
            logits=similarity * weights.sum(),
            similarity=similarity,
        )

    def _held_out_cosines(self, option: int) -> list[Tensor]:
        """For each shrinkage, `[sample, classes, blocks]`."""
        classes, folds = self.classes, self.folds[self.indices]
        cosines = [torch.zeros(len(self.indices), classes, len(self.widths)) for _ in SHRINKAGES]
        for block, features in enumerate(self.sample[option].split(self.widths, dim=1)):
            for fold in folds.unique():
                rest = reduce(add, (sums for other, sums in enumerate(self.sums[option][block]) if other != fold))
                for scores, whiten in zip(cosines, rest.whitenings(SHRINKAGES), strict=True):
                    prototypes = normalize(whiten(rest.means), dim=1) * (rest.counts[:, None] > 0)
                    scores[folds == fold, :, block] = normalize(whiten(features[folds == fold]), dim=1) @ prototypes.T
        return cosines


def _is_clearly_lower(losses: Tensor, incumbent: Tensor) -> bool:
    gain = incumbent - losses
    return len(gain) >= 20 and bool(gain.mean() > gain.std() / math.sqrt(len(gain)) / 2)


def fit_weights(cosines: Tensor, labels: Tensor, strength: float) -> Tensor:
    """Positive `[blocks]` weights of greatest likelihood for `logits = cosines @ weights`.

    A prior holds their sum near the usual, and their shares near even, so that a few images cannot pull them far. It is
    the divergence from even shares, which lets a useless block fall to nothing at a bounded cost.
    """
    blocks = cosines.shape[2]
    usual = math.log(USUAL_SCALE / blocks)
    if not len(labels):
        return torch.full((blocks,), usual).exp()
    with torch.enable_grad():
        logs = torch.full((blocks,), usual, requires_grad=True)
        optimizer = torch.optim.LBFGS([logs], max_iter=30, tolerance_change=1e-5, line_search_fn="strong_wolfe")

        def cost() -> Tensor:
            optimizer.zero_grad()
            shares = logs.log_softmax(dim=0)
            unevenness = (shares.exp() * (shares + math.log(blocks))).sum()
            scale = logs.logsumexp(dim=0) - math.log(USUAL_SCALE)
            # The last term keeps the logs finite.
            prior = strength * unevenness + scale.square() / 2 + (logs - logs.mean()).square().sum() / 50
            value = cross_entropy(cosines @ logs.exp(), labels) + prior / len(labels)
            value.backward()
            return value

        optimizer.step(cost)
    return logs.detach().exp()
