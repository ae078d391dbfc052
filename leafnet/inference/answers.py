"""A decision in names and words."""

from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np

from leafnet.card import ModelCard
from leafnet.decision.evidence import Evidence
from leafnet.decision.verdicts import PRECISION, Decision, decide
from leafnet.inference.scores import ScoredPhoto
from leafnet.taxonomy import Taxonomy

Verdict = Literal["identified", "uncertain", "unknown", "error"]
EMPTY_NOVELTY = 1.0
OFF_LIST = "more like a class that is not on the list"
MIXED = "the leaves seem to be of different plants"


@dataclass
class Answer:
    """What the model makes of one image.

    Attributes:
        label: The best known class, whatever the verdict.
        confidence: Its probability if the plant is of one of the model's classes, even where only some may be named.
        novelty: Higher is less like anything known.
        summary: The most that can safely be said, such as "Quercus, species uncertain".
        safe_rank: The deepest rank on which the whole short list agrees.
        shortlist: The classes that the leaves do not rule out, best first.
        lineage: The label's taxon at each rank, with that taxon's summed probability.
        top: The most probable taxa at each rank.
        embedding: The image's unit-length feature, if it was asked for.
        leaves: How many leaves were found in the photo. It is 0 where the photo was used whole, or is empty.
        photo_note: Anything that is wrong with the photo, or unlike the training photos, in plain words.
        leaf: Where there is an answer for each leaf, its number within the photo, from 1.
        outlines: Each leaf's `[points, 2]` x and y, as fractions of the upright picture.
    """

    path: str = ""
    label: str | None = None
    confidence: float | None = None
    verdict: Verdict = "error"
    novelty: float | None = None
    summary: str = ""
    safe_rank: str | None = None
    shortlist: list[str] = field(default_factory=list)
    lineage: dict[str, tuple[str, float]] = field(default_factory=dict)
    top: dict[str, list[tuple[str, float]]] = field(default_factory=dict)
    group: str | None = None
    error: str | None = None
    embedding: np.ndarray | None = field(default=None, repr=False, compare=False)
    leaves: int = 0
    photo_note: str = ""
    leaf: int | None = None
    outlines: list[np.ndarray] = field(default_factory=list, repr=False, compare=False)

    def to_dict(self) -> dict[str, Any]:
        """Everything but the embedding and the outlines, as plain values."""
        return {name: value for name, value in vars(self).items() if name not in ("embedding", "outlines")}

    def to_brief_row(self) -> dict[str, Any]:
        """One row of a table for the eye."""
        confidence = "" if self.verdict in ("unknown", "error") else f"{self.confidence:.1%}"
        remarks = [self.error or ("" if self.verdict == "identified" else self.summary), self.photo_note]
        remark = "; ".join(dict.fromkeys(filter(None, remarks)))
        return {"path": self.path, "label": self.label, "confidence": confidence, "verdict": self.verdict, "": remark}

    def to_row(self) -> dict[str, Any]:
        """One row of a predictions table."""
        names = ("path", "label", "confidence", "verdict", "novelty", "summary", "safe_rank")
        row = {name: getattr(self, name) for name in names} | {"shortlist": " | ".join(self.shortlist)}
        row |= {"leaves": self.leaves, "photo_note": self.photo_note} | ({"leaf": self.leaf} if self.leaf else {})
        for rank, (name, probability) in list(self.lineage.items())[:-1]:
            row |= {rank: name, f"{rank}_confidence": probability}
        for place, (name, probability) in enumerate(next(reversed(self.top.values()), [])[1:], start=2):
            row |= {f"label_{place}": name, f"confidence_{place}": probability}
        return row | ({} if self.group is None else {"group": self.group}) | {"error": self.error}


def answer(
    card: ModelCard, leaves: Evidence, top_k: int = 5, allowed: np.ndarray | None = None, precision: float = PRECISION
) -> Answer:
    """The answer for one plant's leaves. `allowed` marks the classes that may be named.

    Probabilities are over all the classes. Rescaled to a list, they would make a poor match look certain.
    """
    allowed = np.ones(len(card.taxonomy), bool) if allowed is None else allowed
    decision = decide(card.calibration, leaves, precision)
    found = _names(card.taxonomy, decision.log_probabilities, top_k, allowed)
    found.novelty, found.verdict = round(decision.novelty, 6), decision.verdict
    _summarise(card, found, decision, allowed)
    return found


def photo_answer(card: ModelCard, photo: ScoredPhoto) -> Answer:
    """What can be said of a photo before its leaves are named. For an empty page, that is all."""
    found = Answer(leaves=photo.finding.leaves, photo_note=photo.note(card))
    if photo.finding.is_empty:
        return replace(found, confidence=0.0, verdict="unknown", novelty=EMPTY_NOVELTY, summary="no leaf was found")
    return found


def labelled_row(card: ModelCard, photo: ScoredPhoto, path: str, truth: str) -> dict[str, Any]:
    """A row of predictions.csv, for a photo whose class is known."""
    found = photo_answer(card, photo)
    if not photo.finding.is_empty:
        found = replace(answer(card, photo.evidence), leaves=found.leaves, photo_note=found.photo_note)
    return {"path": path, "truth": truth} | replace(found, path=path).to_row()


def _best(scores: np.ndarray, allowed: np.ndarray, count: int) -> list[int]:
    """The indices of the highest scores among the allowed ones, best first."""
    candidates = np.flatnonzero(allowed)
    count = min(count, len(candidates))
    indices = candidates[np.sort(np.argpartition(-scores[candidates], count - 1)[:count])]
    return indices[np.argsort(-scores[indices], kind="stable")].tolist()


def _names(taxonomy: Taxonomy, log_probabilities: np.ndarray, top_k: int, allowed: np.ndarray) -> Answer:
    probabilities = np.exp(log_probabilities)
    best = _best(log_probabilities, allowed, top_k)[0]
    found = Answer(label=taxonomy.classes[best])
    for rank in taxonomy.ranks:
        names, ancestors = taxonomy.names(rank), taxonomy.ancestors(rank)
        summed = np.bincount(ancestors, probabilities)
        # Classes are ordered by their logarithms, since all those on a list may underflow to a probability of 0.
        scores = log_probabilities if rank == taxonomy.ranks[-1] else summed
        top = _best(scores, np.bincount(ancestors, allowed) > 0, top_k)
        found.lineage[rank] = names[ancestors[best]], round(float(summed[ancestors[best]]), 6)
        found.top[rank] = [(names[taxon], round(float(summed[taxon]), 6)) for taxon in top]
    found.confidence = found.lineage[taxonomy.ranks[-1]][1]
    return found


def _summarise(card: ModelCard, found: Answer, decision: Decision, allowed: np.ndarray) -> None:
    """Fill in the short list and the summary, and lower the verdict if the best class may not be named."""
    taxonomy, scores = card.taxonomy, decision.log_probabilities
    candidates = decision.is_plausible & allowed
    listed = _best(scores, candidates, len(scores)) if candidates.any() else _best(scores, allowed, 1)
    if card.calibration.is_fitted:
        found.shortlist = [taxonomy.classes[label] for label in listed]
    if not allowed[decision.best]:
        is_possible = decision.is_plausible[listed[0]] and decision.verdict != "unknown"
        found.verdict, found.summary = "uncertain" if is_possible else "unknown", OFF_LIST
    if found.verdict == "unknown":
        found.summary = found.summary or "unlike the known classes"
        return
    if found.verdict == "identified":
        found.summary, found.safe_rank = taxonomy.classes[decision.best], taxonomy.ranks[-1]
        return

    # A rank is safe only if the runner-up, and the classes that may not be named, agree on it too.
    contenders = [*np.flatnonzero(decision.is_plausible), *_best(scores, np.ones_like(allowed), 2)]
    safe = [rank for rank in taxonomy.ranks[:-1] if np.ptp(taxonomy.ancestors(rank)[contenders]) == 0]
    found.safe_rank = safe[-1] if safe and found.shortlist else None
    if found.summary:
        return
    if decision.is_mixed:
        found.summary = MIXED
    elif found.safe_rank:
        found.summary = f"{found.lineage[found.safe_rank][0]}, {taxonomy.ranks[len(safe)]} uncertain"
    elif len(found.shortlist) <= 1:
        found.summary = f"perhaps {found.label}"
    else:
        found.summary = " or ".join(found.shortlist) if len(listed) <= 3 else f"one of {len(listed)} classes"
