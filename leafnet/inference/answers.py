"""From scores to names and verdicts. Checkpoints, exported models and test runs all answer through this code."""

from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from leafnet.calibration import log_softmax, novelty
from leafnet.card import ModelCard

Verdict = Literal["identified", "uncertain", "unknown", "error"]
MIN_CONFIDENCE = 0.8
OFF_LIST = "more like a class that is not on the list"


@dataclass
class Answer:
    """What the model makes of one image.

    Attributes:
        label: The best known class, whatever the verdict.
        confidence: Its probability among all the model's classes, even where only some may be named.
        novelty: Higher is less like anything known.
        summary: The most that can safely be said, such as "Quercus, species uncertain".
        safe_rank: The deepest rank on which the whole short list agrees.
        shortlist: The classes that hold the truth at the calibration's `coverage`, best first.
        lineage: The label's taxon at each rank, with that taxon's summed probability.
        top: The most probable taxa at each rank.
        embedding: The image's unit-length feature, if it was asked for.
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

    def to_dict(self) -> dict[str, Any]:
        """Everything but the embedding, as plain values."""
        return {name: value for name, value in vars(self).items() if name != "embedding"}

    def to_brief_row(self) -> dict[str, Any]:
        """One row of a table for the eye."""
        confidence = "" if self.confidence is None else f"{self.confidence:.1%}"
        remark = self.error or ("" if self.verdict == "identified" else self.summary)
        return {"path": self.path, "label": self.label, "confidence": confidence, "verdict": self.verdict, "": remark}

    def to_row(self) -> dict[str, Any]:
        """One row of a predictions table."""
        names = ("path", "label", "confidence", "verdict", "novelty", "summary", "safe_rank")
        row = {name: getattr(self, name) for name in names} | {"shortlist": " | ".join(self.shortlist)}
        for rank, (name, probability) in list(self.lineage.items())[:-1]:
            row |= {rank: name, f"{rank}_confidence": probability}
        for place, (name, probability) in enumerate(next(reversed(self.top.values()), [])[1:], start=2):
            row |= {f"label_{place}": name, f"confidence_{place}": probability}
        return row | ({} if self.group is None else {"group": self.group}) | {"error": self.error}


def answer(
    card: ModelCard, logits: np.ndarray, novelties: np.ndarray, top_k: int = 5, allowed: np.ndarray | None = None
) -> list[Answer]:
    """An answer for each row of `[images, classes]` logits. `allowed` marks the classes that may be named.

    Probabilities are over all the classes. Rescaled to a list, they would make a poor match look certain.
    """
    scaled = logits.astype(np.float64) / (card.calibration.temperature if card.calibration else 1)
    allowed = np.ones(len(card.taxonomy), bool) if allowed is None else allowed
    rows = zip(log_softmax(scaled), novelties, strict=True)
    return [_answer(card, row, float(value), top_k, allowed) for row, value in rows]


def answer_rows(
    card: ModelCard, logits: np.ndarray, similarity: np.ndarray, labels: np.ndarray
) -> list[dict[str, Any]]:
    """Table rows for images whose classes are known."""
    answers = answer(card, logits, novelty(similarity))
    classes = card.taxonomy.classes
    return [{"path": "", "truth": classes[label]} | each.to_row() for each, label in zip(answers, labels, strict=True)]


def _best(scores: np.ndarray, allowed: np.ndarray, count: int) -> list[int]:
    """The indices of the highest scores among the allowed ones, best first."""
    candidates = np.flatnonzero(allowed)
    count = min(count, len(candidates))
    indices = candidates[np.sort(np.argpartition(-scores[candidates], count - 1)[:count])]
    return indices[np.argsort(-scores[indices], kind="stable")].tolist()


def _answer(card: ModelCard, log_probabilities: np.ndarray, novelty: float, top_k: int, allowed: np.ndarray) -> Answer:
    taxonomy, calibration, probabilities = card.taxonomy, card.calibration, np.exp(log_probabilities)
    best = _best(log_probabilities, allowed, top_k)[0]
    found = Answer(label=taxonomy.classes[best], verdict="uncertain", novelty=round(novelty, 6))
    for rank in taxonomy.ranks:
        names, ancestors = taxonomy.names(rank), taxonomy.ancestors(rank)
        summed = np.bincount(ancestors, probabilities)
        # Classes are ordered by their logarithms, since all those on a list may underflow to a probability of 0.
        scores = log_probabilities if rank == taxonomy.ranks[-1] else summed
        top = _best(scores, np.bincount(ancestors, allowed) > 0, top_k)
        found.lineage[rank] = names[ancestors[best]], round(float(summed[ancestors[best]]), 6)
        found.top[rank] = [(names[taxon], round(float(summed[taxon]), 6)) for taxon in top]
    found.confidence = found.lineage[taxonomy.ranks[-1]][1]
    is_off_list = log_probabilities[best] < log_probabilities.max()
    if calibration is None:
        found.summary = OFF_LIST if is_off_list else f"perhaps {found.label}"
        return found

    plausible, is_confident = probabilities >= calibration.shortlist_floor, found.confidence >= MIN_CONFIDENCE
    length = int(np.count_nonzero(plausible & allowed))
    listed = _best(log_probabilities, allowed, max(length, 1 if is_confident else 2))
    found.shortlist = [taxonomy.classes[label] for label in listed]
    if novelty > calibration.novelty_limit or (is_off_list and not plausible[best]):
        found.verdict, found.summary = "unknown", OFF_LIST if is_off_list else "unlike the known classes"
        return found
    if is_confident and len(listed) == 1:
        found.verdict, found.summary, found.safe_rank = "identified", taxonomy.classes[best], taxonomy.ranks[-1]
        return found

    # A rank is safe only if the classes that may not be named agree on it too.
    contenders = listed + _best(log_probabilities, np.ones_like(allowed), max(int(plausible.sum()), 2))
    safe = [rank for rank in taxonomy.ranks[:-1] if np.ptp(taxonomy.ancestors(rank)[contenders]) == 0]
    found.safe_rank = safe[-1] if safe else None
    if is_off_list:
        found.summary = OFF_LIST
    elif safe:
        found.summary = f"{found.lineage[safe[-1]][0]}, {taxonomy.ranks[len(safe)]} uncertain"
    elif len(listed) == 1:
        found.summary = f"perhaps {found.label}"
    else:
        found.summary = " or ".join(found.shortlist) if len(listed) <= 3 else f"one of {len(listed)} classes"
    return found
