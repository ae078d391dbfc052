"""Testing whether a plant is what its tag says."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from difflib import get_close_matches
from typing import Any, Literal, get_args

import numpy as np

from leafnet.calibration import MIN_IMAGES
from leafnet.card import ModelCard
from leafnet.errors import LeafnetError
from leafnet.images import UnreadableImage
from leafnet.inference.answers import SHIFT_NOVELTY, Answer, photo_note, probabilities
from leafnet.inference.claims import ClassFinder
from leafnet.inference.evidence import SHIFT_PER_CUE, Evidence
from leafnet.inference.identifier import Identifier, Seen
from leafnet.inference.inputs import Picture
from leafnet.inference.outputs import carried_cells, carried_names
from leafnet.taxonomy import loose_name

# The worst first.
Outcome = Literal["contradicts", "cannot tell", "not in model", "error", "agrees"]
OUTCOMES: tuple[Outcome, ...] = get_args(Outcome)
SEPARATOR = " | "
ERROR_RATE = 0.03
AGREE_ODDS = 1.5
WRONG_TAG_RISK = 1 / 8
NEW_SETUP_FACTOR = 0.3  # The calibration is of the training set-up, so another needs stronger evidence.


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
        """The user's own cells. Where the plant's rows differ, their values are joined."""
        values = defaultdict(list)
        for picture, _ in self.photos:
            for heading, text in picture.cells:
                values[heading].append(text)
        return {heading: _joined(texts) for heading, texts in values.items()}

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


def _joined(texts: Iterable[str]) -> str:
    return SEPARATOR.join(dict.fromkeys(text for text in texts if text))


def check_tags(
    identifier: Identifier,
    pictures: Sequence[Picture],
    claims: Sequence[str],
    error_rate: float = ERROR_RATE,
    held_out: Mapping[int, Evidence | None] | None = None,
) -> list[TagCheck]:
    """A check for each plant, the worst first. Pictures of one pool and one tag are a plant; any other is its own.

    `held_out` holds, by position, evidence to use in place of the model's own for photos that it was trained on.
    """
    if not 0 < error_rate <= 0.2:
        raise LeafnetError(f"error_rate is {error_rate}; it must be above 0 and at most 0.2, such as 0.01.")
    card, finder = identifier.card, ClassFinder(identifier.taxonomy)
    plants: dict[object, list[int]] = defaultdict(list)
    for row, (picture, claim) in enumerate(zip(pictures, claims, strict=True)):
        plants[(picture.pool.key, loose_name(claim)) if picture.pool else row].append(row)
    seen = identifier.look([pictures[row] for rows in plants.values() for row in rows])
    checks = []
    for rows in plants.values():
        photos, leaves = [], []
        for row in rows:
            answer, evidence = read_photo(card, pictures[row].name, next(seen))
            photos.append((pictures[row], answer))
            if evidence is not None:
                leaves.append((held_out or {}).get(row) or evidence)
        claim = claims[rows[0]]
        label = finder.find(claim)
        if leaves:
            check = judge(card, Evidence.joined(leaves).pooled(), claim, label, error_rate)
        elif all(answer.error for _, answer in photos):
            check = TagCheck(claim, "error", "No photo could be read.")
        elif label is None:
            check = TagCheck(claim, "not in model", _why_not_in_model(claim, card.taxonomy.classes))
        else:
            check = TagCheck(claim, "cannot tell", "No leaf was found. Take the photo again on a plain sheet.")
        checks.append(replace(check, photos=photos))
    return sorted(checks, key=lambda check: (OUTCOMES.index(check.outcome), check.claim_probability or 0))


def read_photo(card: ModelCard, name: str, seen: Seen | UnreadableImage) -> tuple[Answer, Evidence | None]:
    """What there is to say of a photo itself, and its leaves' evidence if it has any."""
    if isinstance(seen, UnreadableImage):
        return Answer(path=name, error=str(seen)), None
    finding, evidence = seen.photo.finding, seen.evidence
    note = photo_note(card, evidence, finding.leaves, finding.problems)
    if card.setup and not finding.leaves:  # The model learnt cut-out leaves, and this photo was used whole.
        evidence = evidence._replace(unlike=np.ones_like(evidence.unlike))
    answer = Answer(path=name, leaves=finding.leaves, photo_note=note, outlines=seen.photo.outlines)
    return answer, None if finding.is_empty else evidence


def judge(card: ModelCard, plant: Evidence, claim: str, label: int | None, error_rate: float = ERROR_RATE) -> TagCheck:
    """Test a tag, which names the class `label`, against one row of pooled evidence.

    With calibrated probabilities `p`, the tag's mid-p-value is `sum(p[c] for p[c] < p[label]) + p[label] / 2`. For a
    true tag it is below `error_rate` about that often, however many classes there are, and the leaves then contradict
    the tag. They agree with it if its class is clearly the most probable, and the plant is not unlike every class.
    """
    classes = card.taxonomy.classes
    chances = np.exp(probabilities(card, plant)[0])
    best = int(chances.argmax())
    found = TagCheck(claim, "cannot tell", "", classes[best], round(float(chances[best]), 6))
    if label is None:
        return replace(found, outcome="not in model", reason=_why_not_in_model(claim, classes))
    found.claimed_class, found.claim_probability = classes[label], round(float(chances[label]), 6)
    found.outcome, found.reason = _decide(card, plant, chances, label, error_rate)
    return found


def _decide(
    card: ModelCard, plant: Evidence, chances: np.ndarray, label: int, error_rate: float
) -> tuple[Outcome, str]:
    classes, calibration, shift = card.taxonomy.classes, card.calibration, float(plant.shift[0])
    if calibration is None:
        return "cannot tell", f"This model is not calibrated: it had fewer than {MIN_IMAGES} held-out images."
    rival = int(np.argmax(np.where(np.arange(len(classes)) == label, -1, chances)))
    claimed, other, chance = classes[label], classes[rival], chances[label]
    is_stranger = plant.novelty[0] - SHIFT_NOVELTY * shift > calibration.novelty_limit
    is_new_setup = shift >= SHIFT_PER_CUE / 2
    # With few classes, a mistaken best match is often the very class on a wrong tag.
    is_best = chance >= AGREE_ODDS * chances[rival] and (1 - chance) / (len(classes) - 1) <= WRONG_TAG_RISK
    p_value = chances[chances <= chance].sum() - chance / 2
    if is_best and not is_stranger:
        return "agrees", f"The leaves are more like {claimed} than any other class."
    if chance < chances[rival] and p_value <= error_rate * NEW_SETUP_FACTOR**shift:
        if not is_stranger:
            return "contradicts", f"The leaves are much more like {other}."
        if not is_new_setup:
            return "contradicts", f"The leaves are unlike {claimed}, and the plant may be new to the model."
    if is_new_setup:
        return "cannot tell", "The photos are unlike the training photos. Take them again as those were taken."
    if is_stranger:
        return "cannot tell", "No class fits well. The plant may be new to the model."
    if chance < chances[rival]:
        return "cannot tell", f"The leaves are more like {other}, but do not rule out {claimed}. Photograph more."
    return "cannot tell", f"The leaves could be {claimed} or {other}. Photograph more."


def _why_not_in_model(claim: str, classes: Sequence[str]) -> str:
    if not claim:
        return "This plant has no tag."
    close = get_close_matches(claim, classes, n=1, cutoff=0.8)
    return f"The model has no class '{claim}'." + (f" Did you mean '{close[0]}'?" if close else "")


def count_outcomes(checks: Iterable[TagCheck]) -> dict[str, int]:
    """How many checks had each outcome that occurred, the worst first."""
    counts = Counter(check.outcome for check in checks)
    return {outcome: counts[outcome] for outcome in OUTCOMES if counts[outcome]}
