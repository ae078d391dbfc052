"""From scores to names and verdicts. Checkpoints, exported models and test runs all answer through this code."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from leafnet.calibration import PRECISION, Calibration, log_softmax
from leafnet.card import ModelCard
from leafnet.inference.evidence import Evidence
from leafnet.preprocessing import Finding
from leafnet.setups import CUES

Verdict = Literal["identified", "uncertain", "unknown", "error"]
SHORTLIST_OF_ONE = 0.8  # Below this confidence, a short list also holds the runner-up.
# In quite another set-up the temperature and the novelty limit are raised by these.
SHIFT_TEMPERATURE, SHIFT_NOVELTY = 0.8, 0.15
EMPTY_NOVELTY = 1.0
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
        confidence = "" if self.confidence is None else f"{self.confidence:.1%}"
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


def probabilities(card: ModelCard, evidence: Evidence) -> np.ndarray:
    """`[rows, classes]` calibrated log probabilities. More leaves make them firmer, and another set-up softer."""
    logits = evidence.logits.astype(np.float64)
    if calibration := card.calibration:
        temperature = calibration.temperature * (1 + SHIFT_TEMPERATURE * evidence.shift)
        logits = logits * (calibration.firmness(evidence.leaves) / temperature)[:, None]
    return log_softmax(logits)


def answer(
    card: ModelCard, evidence: Evidence, top_k: int = 5, allowed: np.ndarray | None = None, precision: float = PRECISION
) -> list[Answer]:
    """An answer for each row. `allowed` marks the classes that may be named, and `precision` is that of `identified`.

    Probabilities are over all the classes. Rescaled to a list, they would make a poor match look certain.
    """
    allowed = np.ones(len(card.taxonomy), bool) if allowed is None else allowed
    answers = []
    for row, novelty, shift in zip(probabilities(card, evidence), evidence.novelty, evidence.shift, strict=True):
        found = _names(card, row, top_k, allowed)
        found.novelty = round(float(novelty), 6)
        # A known plant in another set-up is far from every prototype too, which says nothing against the plant.
        _judge(card, found, row, float(novelty - SHIFT_NOVELTY * shift), allowed, precision)
        answers.append(found)
    return answers


def empty_answer() -> Answer:
    return Answer(confidence=0.0, verdict="unknown", novelty=EMPTY_NOVELTY, summary="no leaf was found")


def photo_note(card: ModelCard, leaves: Evidence, found: int, problems: Sequence[str]) -> str:
    """The note on one photo, from its squares' evidence, the number of leaves `found` and the finder's problems."""
    notes = list(problems)
    notes += [cue.note for cue, share in zip(CUES, leaves.unlike.mean(axis=0), strict=True) if share >= 0.5]
    if card.setup and not found and not problems:
        notes.append("no leaf was found on a plain background, so the whole photo was used, unlike the training photos")
    dissenting = int(np.sum(leaves.logits.argmax(axis=1) != leaves.logits.mean(axis=0).argmax()))
    if dissenting:
        notes.append(f"the leaves disagree: {dissenting} of {len(leaves.logits)} look more like another class")
    return "; ".join(notes)


def _best(scores: np.ndarray, allowed: np.ndarray, count: int) -> list[int]:
    """The indices of the highest scores among the allowed ones, best first."""
    candidates = np.flatnonzero(allowed)
    count = min(count, len(candidates))
    indices = candidates[np.sort(np.argpartition(-scores[candidates], count - 1)[:count])]
    return indices[np.argsort(-scores[indices], kind="stable")].tolist()


def _names(card: ModelCard, log_probabilities: np.ndarray, top_k: int, allowed: np.ndarray) -> Answer:
    taxonomy, probabilities = card.taxonomy, np.exp(log_probabilities)
    best = _best(log_probabilities, allowed, top_k)[0]
    found = Answer(label=taxonomy.classes[best], verdict="uncertain")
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


def _is_identified(calibration: Calibration, confidence: float, listed: int, precision: float) -> bool:
    if calibration.precisions:
        return confidence >= calibration.confidence_for(precision)
    # Formats 1 and 2 did not measure it, and ask for a short list of one.
    return listed == 1 and confidence >= (SHORTLIST_OF_ONE if precision <= PRECISION else precision)


def _judge(
    card: ModelCard, found: Answer, log_probabilities: np.ndarray, novelty: float, allowed: np.ndarray, precision: float
) -> None:
    """Fill in the verdict, the short list and the summary."""
    taxonomy, calibration, best = card.taxonomy, card.calibration, _best(log_probabilities, allowed, 1)[0]
    is_off_list, confidence = log_probabilities[best] < log_probabilities.max(), found.confidence or 0.0
    if calibration is None:
        found.summary = OFF_LIST if is_off_list else f"perhaps {found.label}"
        return

    plausible = np.exp(log_probabilities) >= calibration.shortlist_floor
    length = int(np.count_nonzero(plausible & allowed))
    listed = _best(log_probabilities, allowed, max(length, 1 if confidence >= SHORTLIST_OF_ONE else 2))
    found.shortlist = [taxonomy.classes[label] for label in listed]
    if novelty > calibration.novelty_limit or (is_off_list and not plausible[best]):
        found.verdict, found.summary = "unknown", OFF_LIST if is_off_list else "unlike the known classes"
        return
    is_usual = calibration.usual_novelty is None or novelty <= calibration.usual_novelty
    if is_usual and _is_identified(calibration, confidence, len(listed), precision):
        found.verdict, found.summary, found.safe_rank = "identified", taxonomy.classes[best], taxonomy.ranks[-1]
        return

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


def labelled_rows(
    card: ModelCard, leaves: Evidence, findings: Sequence[Finding], sizes: np.ndarray, labels: np.ndarray
) -> list[dict[str, Any]]:
    """Table rows for photos whose classes are known. Each photo has `sizes` of the `leaves`."""
    rows, ends = [], np.cumsum(sizes)
    for photo, found in enumerate(answer(card, leaves.pooled(sizes))):
        finding, own = findings[photo], leaves.take(slice(ends[photo] - sizes[photo], ends[photo]))
        found = empty_answer() if finding.is_empty else found
        found.leaves, found.photo_note = finding.leaves, photo_note(card, own, finding.leaves, finding.problems)
        rows.append({"path": "", "truth": card.taxonomy.classes[labels[photo]]} | found.to_row())
    return rows
