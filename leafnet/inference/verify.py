"""Testing whether a plant is what its tag says."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from difflib import get_close_matches
from typing import Any, Literal, get_args

import numpy as np

from leafnet.card import ModelCard
from leafnet.data.copies import packed, recognise
from leafnet.decision.calibration import MIN_IMAGES
from leafnet.decision.evidence import Evidence
from leafnet.decision.verdicts import ERROR_RATE, NEW_SETUP, Decision, decide
from leafnet.errors import LeafnetError
from leafnet.inference.answers import Answer
from leafnet.inference.identifier import Identifier, Sighting, plant_evidence
from leafnet.inference.inputs import Picture
from leafnet.inference.outputs import carried_cells, carried_names
from leafnet.taxonomy import loose_name

# The worst first.
Outcome = Literal["contradicts", "cannot tell", "not in model", "error", "agrees"]
OUTCOMES: tuple[Outcome, ...] = get_args(Outcome)
SEPARATOR = " | "


@dataclass
class TagCheck:
    """What the leaves of one plant say about its tag.

    Attributes:
        claim: The tag, as it was typed.
        reason: The outcome in a sentence.
        label: The class that the leaves are most like.
        confidence: That class's probability.
        claimed_class: The model's class that the tag names, if there is one.
        claim_probability: The probability of that class from the leaves alone, before the tag is seen.
        photos: Each photo, with the answer that holds its outlines, its note or its error.
    """

    claim: str
    outcome: Outcome
    reason: str
    label: str | None = None
    confidence: float | None = None
    claimed_class: str | None = None
    claim_probability: float | None = None
    photos: list[tuple[Picture, Answer]] = field(default_factory=list, repr=False)

    @property
    def name(self) -> str:
        """The plant's name in the columns that it was pooled by, or else its photo's."""
        first = self.photos[0][0]
        return first.pool.name if first.pool else first.name

    @property
    def columns(self) -> dict[str, str]:
        return joined_columns(picture for picture, _ in self.photos)

    def to_row(self) -> dict[str, Any]:
        """One row of a table: the user's columns, and then the check."""
        answers = [answer for _, answer in self.photos]
        names = ("claim", "outcome", "label", "reason", "claim_probability", "confidence")
        row = {name: getattr(self, name) for name in names} | {
            "photos": sum(not answer.error for answer in answers),
            "leaves": sum(answer.leaves for answer in answers),
            "photo_note": _joined(answer.photo_note for answer in answers),
            "error": _joined(f"{answer.path}: {answer.error}" for answer in answers if answer.error),
            "path": _joined(answer.path for answer in answers),
        }
        columns = self.columns
        if columns.get("claim", "").strip() == self.claim:
            columns.pop("claim", None)
        return {**carried_cells(columns.items(), carried_names(columns, row)), **row}


def joined_columns(pictures: Iterable[Picture]) -> dict[str, str]:
    """The user's own cells of one plant. Where its rows differ, their values are joined."""
    values = defaultdict(list)
    for picture in pictures:
        for heading, text in picture.cells:
            values[heading].append(text)
    return {heading: _joined(texts) for heading, texts in values.items()}


def _joined(texts: Iterable[str]) -> str:
    return SEPARATOR.join(dict.fromkeys(text for text in texts if text))


def check_tags(
    identifier: Identifier,
    pictures: Sequence[Picture],
    claims: Sequence[str],
    error_rate: float = ERROR_RATE,
    on_note: Callable[[str], object] = lambda note: None,
) -> list[TagCheck]:
    """A check for each plant, the worst first. Pictures of one pool and one tag are a plant; any other is its own."""
    if not 0 < error_rate <= 0.2:
        raise LeafnetError(f"error_rate is {error_rate}; it must be above 0 and at most 0.2, such as 0.01.")
    plants: dict[object, list[int]] = defaultdict(list)
    for row, (picture, claim) in enumerate(zip(pictures, claims, strict=True)):
        plants[(picture.pool.key, loose_name(claim)) if picture.pool else row].append(row)
    ordered = [pictures[row] for rows in plants.values() for row in rows]
    answers, sightings = [], []
    for picture, seen in zip(ordered, identifier.look(ordered, with_fingerprints=True), strict=True):
        ((found, sighting),) = identifier.describe(picture, seen)
        answers.append(found)
        sightings.append(sighting and sighting._replace(scored=sighting.scored._replace(embeddings=np.zeros(0))))
    unseen = _as_if_unseen(identifier, sightings, on_note)

    card, checks, start = identifier.card, [], 0
    for rows in plants.values():
        own, claim = slice(start, start := start + len(rows)), claims[rows[0]]
        if usable := [each for each in unseen[own] if each]:
            check = check_tag(card, plant_evidence(usable), claim, error_rate)
        elif all(each.error for each in answers[own]):
            check = TagCheck(claim, "error", "No photo could be read.")
        elif card.taxonomy.find(claim) is None:
            check = TagCheck(claim, "not in model", _why_not_in_model(claim, card.taxonomy.classes))
        elif any(sightings[own]):
            check = TagCheck(claim, "cannot tell", "The model was trained on these photos. Check new ones.")
        else:
            check = TagCheck(claim, "cannot tell", "No leaf was found. Take the photo again on a plain sheet.")
        checks.append(replace(check, photos=list(zip(ordered[own], answers[own], strict=True))))
    return sorted(checks, key=lambda check: (OUTCOMES.index(check.outcome), check.claim_probability or 0))


def _as_if_unseen(
    identifier: Identifier, sightings: list[Sighting | None], on_note: Callable[[str], object]
) -> list[Sighting | None]:
    """A model agrees with any label that it has learnt. So a training photo gets its held-out scores, or is dropped."""
    fingerprints = {each.digest: packed(each.signature) for each in sightings if each and each.signature is not None}
    learnt, held_out = recognise(fingerprints, identifier.card.trained_hashes), identifier.engine.held_out
    rows_of = held_out.rows_by_hash() if held_out else {}
    unseen, replaced, dropped = list(sightings), 0, 0
    for place, each in enumerate(sightings):
        if each is None or each.digest not in learnt:
            continue
        if held_out and (rows := rows_of.get(learnt[each.digest])):
            unseen[place] = each._replace(scored=each.scored._replace(evidence=held_out.evidence.take(np.array(rows))))
            replaced += 1
        else:
            unseen[place] = None
            dropped += 1
    if replaced:
        on_note(
            f"The model was trained on {replaced:,} of these photos, so their cross-validated scores were used. "
            "New photos give a better check."
        )
    if dropped:
        on_note(
            f"The model was trained on {dropped:,} of these photos, and would agree with any label that it learnt "
            "for them, so they were not used. Check new photos."
        )
    return unseen


def check_tag(card: ModelCard, leaves: Evidence, claim: str, error_rate: float = ERROR_RATE) -> TagCheck:
    """Test a tag against one plant's leaves."""
    classes, label = card.taxonomy.classes, card.taxonomy.find(claim)
    decision = decide(card.calibration, leaves, error_rate=error_rate)
    chances = np.exp(decision.log_probabilities).round(6).tolist()
    best_match = classes[decision.best], chances[decision.best]
    if label is None:
        return TagCheck(claim, "not in model", _why_not_in_model(claim, classes), *best_match)
    reason = _reason(card, decision, label)
    return TagCheck(claim, decision.check(label), reason, *best_match, classes[label], chances[label])


def _reason(card: ModelCard, decision: Decision, label: int) -> str:
    classes, outcome = card.taxonomy.classes, decision.check(label)
    rival = next(other for other in np.argsort(-decision.log_probabilities)[:2] if other != label)
    claimed, other = classes[label], classes[rival]
    if outcome == "agrees":
        return f"The leaves are identified as {claimed}."
    if outcome == "contradicts" and decision.verdict == "unknown":
        return f"The leaves are unlike {claimed}, and the plant may be new to the model."
    if outcome == "contradicts":
        return f"The leaves are much more like {other}."
    if decision.verdict == "unknown":
        return "No class fits well. The plant may be new to the model."
    if not card.calibration.is_fitted:
        return f"This model is not calibrated: it had fewer than {MIN_IMAGES} held-out images."
    if decision.is_mixed:
        return "The leaves seem to be of different plants. Check that the photos belong together."
    if label != decision.best:
        return f"The leaves are more like {other}, but do not rule out {claimed}. Photograph more."
    if decision.shift >= NEW_SETUP:
        return f"The leaves are most like {claimed}, but the photos are unlike the training photos. Take them as those."
    return f"The leaves are most like {claimed}, but not surely enough. Photograph more."


def _why_not_in_model(claim: str, classes: Sequence[str]) -> str:
    if not claim:
        return "This plant has no tag."
    close = get_close_matches(claim, classes, n=1, cutoff=0.8)
    return f"The model has no class '{claim}'." + (f" Did you mean '{close[0]}'?" if close else "")


def count_outcomes(checks: Iterable[TagCheck]) -> dict[str, int]:
    """How many checks had each outcome that occurred, the worst first."""
    counts = Counter(check.outcome for check in checks)
    return {outcome: counts[outcome] for outcome in OUTCOMES if counts[outcome]}
