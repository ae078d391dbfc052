"""The frozen method as an estimator in scikit-learn's manner: arrays of features in, scores out."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, fields
from functools import reduce
from operator import add
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, normalize, pad

from leafnet.data.splits import make_folds
from leafnet.decision.evidence import Evidence
from leafnet.fewshot.head import PrototypeHead
from leafnet.files import unmap_pages
from leafnet.nn.whitening import ClassSums
from leafnet.progress import progress

SHRINKAGES = [0.1, 0.01, 1.0]
USUAL_SCALE = 25.0
SHARE_EXPONENT = 0.3  # It was chosen on the development sets.
CHUNK = 512
MOST_SEARCHED, MOST_SEARCHED_SCORES = 4000, 6_000_000  # The settings are chosen on a sample of this many.
MOST_HELD_OUT_SCORES = 50_000_000


@dataclass(eq=False)
class PrototypeClassifier:
    """Classifies by whitened class means, with settings that cross-validation chooses. It takes no gradient step.

    Features are `[leaves, width]` or `[leaves, views, width]`. They are read a part at a time, so they may be a
    `np.memmap`. Each fold is scored by a model that is refitted whole (standardisation, whitening, block weights and
    prototypes) without it.

    Args:
        widths: The widths of the blocks that a feature joins. By default it is one block.
        views: How many views an answer averages. By default that is chosen. The others are further examples.
        weight_prior: How many leaves' worth of belief there is that the blocks matter alike.
        distance_blocks: As for `PrototypeHead`.

    Attributes:
        classes_: The class of each column of the scores.
        head_: The fitted `PrototypeHead`.
        views_, shrinkage_: The settings that were chosen.
        held_out_rows_: The leaves that were scored by a model that had not seen them. After `fit`, these are all whose
            class also has one in another fold, up to 50 million scores. After `partial_fit`, they are the new ones.
        held_out_: Their `Evidence`, or None if there are none.

    >>> features = np.array([[0.0, 1], [0.1, 1], [1, 0], [1, 0.1]])
    >>> model = PrototypeClassifier().fit(features, ["ash", "ash", "oak", "oak"])
    >>> model.partial_fit(np.array([[-1.0, -1]]), ["yew"]).predict(np.array([[0.9, 0], [-1, -0.9]])).tolist()
    ['oak', 'yew']
    """

    widths: Sequence[int] | None = None
    views: int | None = None
    weight_prior: float = 8.0
    distance_blocks: Sequence[int] | None = None

    @classmethod
    def from_head(cls, head: PrototypeHead, classes: Sequence[Any], views: int) -> Self:
        """A model that was fitted earlier. `partial_fit` changes `head` in place."""
        model = cls(head.widths, views, distance_blocks=head.distance_blocks)
        model.head_, model.classes_, model.views_ = head, np.array(classes), views
        return model

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        return {each.name: getattr(self, each.name) for each in fields(self)}

    def set_params(self, **params: Any) -> Self:
        vars(self).update(params)
        return self

    @torch.no_grad()
    def fit(
        self,
        features: np.ndarray,
        labels: Sequence[Any] | np.ndarray,
        folds: np.ndarray | None = None,
        classes: Sequence[Any] = (),
        noise: tuple[np.ndarray, np.ndarray] | None = None,
        trust: np.ndarray | None = None,
    ) -> Self:
        """Choose the settings, score every leaf held out, and fit on all.

        Args:
            folds: Each leaf's fold. The leaves of one plant should share one. By default they are dealt one by one.
            classes: The first columns of the scores. Any other labels follow, sorted.
            noise: Some rows, and `[rows, width]` changes in their features that say nothing of their classes.
            trust: `[leaves, blocks]`, as for `PrototypeHead.score`. A block's weight shrinks with the share of the
                leaves for which it does not count, since its prototypes are made from those too.
        """
        self.classes_ = np.array(classes)
        features, targets, folds = self._checked(features, labels, folds)
        shares = _outside_shares(targets, folds, np.zeros(len(self.classes_)))
        scorable = np.random.default_rng(0).permutation(np.flatnonzero(shares))
        sample = np.sort(scorable[: min(MOST_SEARCHED, max(MOST_SEARCHED_SCORES // len(self.classes_), 200))])
        trusted = torch.ones(len(targets), 1) if trust is None else torch.from_numpy(trust)
        worth = trusted.mean(dim=0)
        sums, cosines, weights = self._search(features, targets, folds, sample, noise, trusted[sample.tolist()] * worth)
        self.head_ = self._head([reduce(add, by_fold) for by_fold in sums], weights * worth)

        def fold_head(fold: int) -> PrototypeHead:
            # Weights from the other folds, so that the scores do not flatter them, at the final model's scale.
            others = folds[sample] != fold
            own = fit_weights(cosines[others], torch.from_numpy(targets[sample][others]), self.weight_prior)
            own *= worth * (weights * worth).sum() / (own * worth).sum()
            return self._head([_without(by_fold, fold) for by_fold in sums], own)

        rows = np.sort(scorable[: MOST_HELD_OUT_SCORES // len(self.classes_)])
        self._score_held_out(features, rows, folds, shares, map(fold_head, np.unique(folds[rows])), trust)
        return self

    @torch.no_grad()
    def partial_fit(
        self,
        features: np.ndarray,
        labels: Sequence[Any] | np.ndarray,
        folds: np.ndarray | None = None,
        trust: np.ndarray | None = None,
    ) -> Self:
        """Take more leaves, of known or new classes, into the class means. The whitening and the settings stay."""
        if not hasattr(self, "head_"):
            return self.fit(features, labels, folds, trust=trust)
        features, targets, folds = self._checked(features, labels, folds)
        head, new_classes = self.head_, len(self.classes_) - len(self.head_.class_counts)
        old_counts = pad(head.class_counts.cpu(), (0, new_classes))
        old_sums = pad(head.class_means.cpu(), (0, 0, 0, new_classes)) * old_counts[:, None]

        def head_with(rows: np.ndarray) -> PrototypeHead:
            sums = old_sums.clone()
            counts = old_counts + torch.bincount(torch.from_numpy(targets[rows]), minlength=len(old_counts))
            for part in _chunks(rows):
                sums.index_add_(0, torch.from_numpy(targets[part]), _read(features, part).mean(dim=1))
            head.set_classes(sums / counts.clamp(min=1)[:, None], counts)
            return head

        rows, shares = np.arange(len(targets)), _outside_shares(targets, folds, old_counts.numpy())
        heads = (head_with(rows[folds != fold]) for fold in np.unique(folds))
        self._score_held_out(features, rows, folds, np.where(shares > 0, shares, 1), heads, trust)
        head_with(rows)
        return self

    def decision_function(self, features: np.ndarray) -> np.ndarray:
        """`[leaves, classes]` logits."""
        return self.evidence(features).logits

    def predict(self, features: np.ndarray) -> np.ndarray:
        return self.classes_[self.decision_function(features).argmax(axis=1)]

    def score(self, features: np.ndarray, labels: Sequence[Any] | np.ndarray) -> float:
        """The share that is named rightly."""
        return float(np.mean(self.predict(features) == np.asarray(labels)))

    def evidence(self, features: np.ndarray, trust: np.ndarray | None = None) -> Evidence:
        """All that `leafnet.decision` needs of these leaves."""
        return self._evidence(self.head_, _with_views(features), np.arange(len(features)), trust)

    def _checked(self, features: np.ndarray, labels: Any, folds: np.ndarray | None) -> tuple[np.ndarray, ...]:
        """The features with an axis of views, the labels as columns, and the folds. New labels get new columns."""
        if len(features) != len(labels):
            raise ValueError(f"There are {len(features)} rows of features, but {len(labels)} labels.")
        names, known = np.asarray(labels).tolist(), self.classes_.tolist()
        self.classes_ = np.array([*known, *sorted(set(names) - set(known))])
        columns = {name: column for column, name in enumerate(self.classes_.tolist())}
        targets = np.array([columns[name] for name in names])
        return _with_views(features), targets, make_folds(targets) if folds is None else np.asarray(folds)

    def _search(
        self,
        features: np.ndarray,
        targets: np.ndarray,
        folds: np.ndarray,
        sample: np.ndarray,
        noise: Any,
        trust: Tensor,
    ) -> tuple[list[list[ClassSums]], Tensor, Tensor]:
        """Set `views_` and `shrinkage_`. Returns their sums, the sample's held-out cosines and the block weights."""
        options = [views for views in (8, 4, 2, 1) if features.shape[1] % views == 0]
        truth, least_losses = torch.from_numpy(targets[sample]), None
        # The defaults (every view, shrinkage 0.1) come first, and give way to a gain of half a standard error.
        for views in progress([min(self.views, options[0])] if self.views else options, "Cross-validating", unit="try"):
            sums = self._class_sums(features, targets, folds, views, noise)
            sampled = _read(features, sample, views).mean(dim=1)
            for shrinkage, cosines in zip(SHRINKAGES, _held_out_cosines(sums, sampled, folds[sample]), strict=True):
                cosines.mul_(trust[:, None])
                weights = fit_weights(cosines, truth, self.weight_prior)
                losses = cross_entropy(cosines @ weights, truth, reduction="none")
                if least_losses is None or _is_clearly_lower(losses, least_losses):
                    self.views_, self.shrinkage_ = views, shrinkage
                    least_losses, chosen = losses, (sums, cosines, weights)
        return chosen

    def _class_sums(
        self, features: np.ndarray, targets: np.ndarray, folds: np.ndarray, views: int, noise: Any
    ) -> list[list[ClassSums]]:
        """Sums for each block and each fold."""
        widths = list(self.widths or features.shape[-1:])
        sums = [[ClassSums.zeros(len(self.classes_), width) for _ in range(folds.max() + 1)] for width in widths]
        for fold in np.unique(folds):
            for rows in _chunks(np.flatnonzero(folds == fold)):
                # The views that an answer does not average are further examples, which teach the whitening about pose.
                examples = _read(features, rows).unflatten(1, (-1, views)).mean(dim=2)
                for by_fold, block in zip(sums, examples.split(widths, dim=2), strict=True):
                    by_fold[fold].add(block, torch.from_numpy(targets[rows]))
            if noise:
                changes = torch.as_tensor(noise[1][folds[noise[0]] == fold], dtype=torch.float32)
                for by_fold, block in zip(sums, changes.split(widths, dim=1), strict=True):
                    by_fold[fold].add_noise(block)
        return sums

    def _head(self, sums: list[ClassSums], weights: Tensor) -> PrototypeHead:
        head = PrototypeHead(len(self.classes_), [len(each.products) for each in sums], self.distance_blocks)
        head.whitenings = torch.nn.ModuleList(each.whitenings([self.shrinkage_])[0] for each in sums)
        head.block_weights = weights
        head.set_classes(torch.cat([each.means for each in sums], dim=1), sums[0].counts)
        return head

    @torch.no_grad()
    def _evidence(self, head: PrototypeHead, features: np.ndarray, rows: np.ndarray, trust: Any) -> Evidence:
        parts, device = [], head.class_means.device
        for part in _chunks(rows):
            trusted = None if trust is None else torch.from_numpy(trust[part]).to(device)
            scores = head.score(_read(features, part, self.views_).mean(dim=1).to(device), trusted)
            parts.append(Evidence.of(*(scores[name].cpu().numpy() for name in ("logits", "similarity", "distance"))))
        return Evidence.joined(parts)

    def _score_held_out(
        self, features: np.ndarray, rows: np.ndarray, folds: np.ndarray, shares: np.ndarray, heads: Any, trust: Any
    ) -> None:
        """Score `rows` with `heads`, which holds the model that lacks each of their folds."""
        self.held_out_rows_, self.held_out_ = rows, None
        by_fold = [rows[folds[rows] == fold] for fold in np.unique(folds[rows])]
        if parts := [self._evidence(next(heads), features, own, trust) for own in by_fold]:
            found = Evidence.joined(parts).take(np.argsort(np.concatenate(by_fold)))
            # A prototype from the share s of its class is noisier, so its scores are worth less: as much as sqrt(s) if
            # noise is all of it. Once they are scaled for that, one temperature serves the folds and the final model.
            worth = shares[rows, None].astype(np.float32) ** SHARE_EXPONENT
            self.held_out_ = found._replace(logits=found.logits * worth)


def _read(features: np.ndarray, rows: np.ndarray, views: int | None = None) -> Tensor:
    part = np.asarray(features[rows, :views], np.float32)
    unmap_pages(features)
    return torch.from_numpy(part)


def _with_views(features: np.ndarray) -> np.ndarray:
    features = np.asarray(features)
    return features[:, None] if features.ndim == 2 else features


def _chunks(rows: np.ndarray) -> list[np.ndarray]:
    return [rows[start : start + CHUNK] for start in range(0, len(rows), CHUNK)]


def _without(by_fold: list[ClassSums], fold: int) -> ClassSums:
    return reduce(add, (sums for other, sums in enumerate(by_fold) if other != fold))


def _outside_shares(targets: np.ndarray, folds: np.ndarray, earlier_counts: np.ndarray) -> np.ndarray:
    """For each leaf, the share of its class that lies outside its fold."""
    in_fold = np.zeros((len(earlier_counts), folds.max() + 1))
    np.add.at(in_fold, (targets, folds), 1)
    return 1 - in_fold[targets, folds] / (earlier_counts + in_fold.sum(axis=1))[targets]


def _held_out_cosines(sums: list[list[ClassSums]], sample: Tensor, folds: np.ndarray) -> list[Tensor]:
    """For each shrinkage, `[sample, classes, blocks]` cosines with the prototypes of the other folds."""
    cosines = [torch.zeros(len(sample), len(sums[0][0].counts), len(sums)) for _ in SHRINKAGES]
    for block, features in enumerate(sample.split([len(by_fold[0].products) for by_fold in sums], dim=1)):
        for fold in np.unique(folds):
            rest, rows = _without(sums[block], fold), torch.from_numpy(folds == fold)
            for scores, whiten in zip(cosines, rest.whitenings(SHRINKAGES), strict=True):
                prototypes = normalize(whiten(rest.means), dim=1) * (rest.counts[:, None] > 0)
                scores[rows, :, block] = normalize(whiten(features[rows]), dim=1) @ prototypes.T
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
