"""Testing whether a plant is what its tag says."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from difflib import get_close_matches
from typing import Any, Literal, get_args

from leafnet.inference.answers import Answer
from leafnet.inference.claims import ClassFinder
from leafnet.inference.identifier import Identifier
from leafnet.inference.inputs import Picture, Pool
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


def check_tags(identifier: Identifier, pictures: Sequence[Picture], claims: Sequence[str]) -> list[TagCheck]:
    """A check for each plant, the worst first. Pictures of one pool and one tag are a plant; any other is its own."""
    finder, classes = ClassFinder(identifier.taxonomy), identifier.taxonomy.classes
    plants: dict[object, list[int]] = defaultdict(list)
    for row, (picture, claim) in enumerate(zip(pictures, claims, strict=True)):
        plants[(picture.pool.key, loose_name(claim)) if picture.pool else row].append(row)
    ordered = [
        pictures[row]._replace(pool=Pool((str(number),), ""))
        for number, rows in enumerate(plants.values())
        for row in rows
    ]
    answers = iter(identifier.stream(ordered, top_k=len(classes)))
    checks = []
    for rows in plants.values():
        photos = [(pictures[row], next(answers)) for row in rows]
        claim = claims[rows[0]]
        label = finder.find(claim)
        check = TagCheck(claim, "error", "No photo could be read.", photos=photos)
        if good := [a for _, a in photos if not a.error]:
            check.label, check.confidence = good[0].label, good[0].confidence
            if label is None:
                check.outcome, check.reason = "not in model", _why_not_in_model(claim, classes)
            else:
                check.claimed_class = classes[label]
                p = check.claim_probability = dict(good[0].top[identifier.taxonomy.ranks[-1]])[classes[label]]
                check.outcome = "agrees" if p > 0.5 else "contradicts" if p < 0.01 else "cannot tell"
                check.reason = "The leaves are much more like something else than this."
        checks.append(check)
    return sorted(checks, key=lambda check: (OUTCOMES.index(check.outcome), check.claim_probability or 0))


def _why_not_in_model(claim: str, classes: Sequence[str]) -> str:
    if not claim:
        return "This plant has no tag."
    close = get_close_matches(claim, classes, n=1, cutoff=0.8)
    return f"The model has no class '{claim}'." + (f" Did you mean '{close[0]}'?" if close else "")


def count_outcomes(checks: Iterable[TagCheck]) -> dict[str, int]:
    """How many checks had each outcome that occurred, the worst first."""
    counts = Counter(check.outcome for check in checks)
    return {outcome: counts[outcome] for outcome in OUTCOMES if counts[outcome]}
