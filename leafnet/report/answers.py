"""Answers and tag checks for the eye: each photo with its outlines, beside reference leaves of the candidates."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
from PIL import Image

from leafnet import images
from leafnet.errors import LeafnetError
from leafnet.inference.answers import MIXED, Answer
from leafnet.inference.inputs import Picture
from leafnet.inference.outputs import TABLE_SUFFIXES, check_table_file
from leafnet.inference.references import SIDE, WHOLE_PHOTOS, References, to_jpeg
from leafnet.inference.verify import TagCheck
from leafnet.leaves.problems import SPOILING
from leafnet.overwrite import check_overwrite

PHOTO_SIDE = 480
MOST_PHOTOS, MOST_LEAVES, MOST_CANDIDATES = 6, 3, 3
OUTLINE_POINTS = 200
NEW_SETUP = "unlike the training photos"  # Every note on a change of set-up has these words.


@dataclass
class ShownPhoto:
    """`picture` and `leaves` are JPEGs. `outlines` are lists of x, y, as fractions of the picture.

    `fault` says why the photo had no part in the answer.
    """

    name: str
    picture: bytes | None = None
    outlines: list[list[list[float]]] = field(default_factory=list)
    leaves: list[bytes] = field(default_factory=list)
    fault: str = ""


@dataclass
class Candidate:
    name: str
    probability: float | None
    references: list[bytes]
    role: str = ""


@dataclass
class Card:
    """All that a page shows of one plant or photo. `status` is its verdict, or its outcome.

    `trust` is the one message on how far to trust the headline, and `advice` the one thing to do, if there is any.
    `training_photos` are shown where that is to take the photo as they were taken.
    """

    name: str
    status: str
    headline: str
    trust: str
    advice: str
    photos: list[ShownPhoto]
    candidates: list[Candidate]
    training_photos: list[bytes]

    @property
    def leaves(self) -> list[bytes]:
        """Close views of a few leaves, from different photos where there are several."""
        by_turn = sorted((turn, place) for place, each in enumerate(self.photos) for turn in range(len(each.leaves)))
        return [self.photos[place].leaves[turn] for turn, place in by_turn[:MOST_LEAVES]]


def is_page(output: Path) -> bool:
    return output.suffix.lower() in (".html", ".htm")


def check_output(output: Path, inputs: Iterable[str | os.PathLike[str]]) -> None:
    """Refuse, before any work, a table or page that cannot be written or that would replace someone's file."""
    if any(Path(path).expanduser().resolve() == output.resolve() for path in inputs):
        raise LeafnetError(f"{output} is an input. Give another --output.")
    if is_page(output):
        check_overwrite(output)
    elif output.suffix.lower() in TABLE_SUFFIXES:
        check_table_file(output)
    else:
        raise LeafnetError(f"--output {output} should end in .csv, .xlsx, .html or .json.")


def show_photo(name: str, source: images.ImageSource, outlines: Sequence[np.ndarray]) -> ShownPhoto:
    """A small copy of a photo, and close views of its first leaves. An unreadable photo has no picture."""
    try:
        picture = images.MultiscaleImage(source, PHOTO_SIDE)
        small = Image.fromarray(picture.pixels(PHOTO_SIDE / max(picture.size)))
        small.thumbnail((PHOTO_SIDE, PHOTO_SIDE))
        leaves = [_close_view(picture, outline) for outline in outlines[:MOST_LEAVES]]
    except images.UnreadableImage:
        return ShownPhoto(name)
    return ShownPhoto(name, to_jpeg(np.asarray(small)), thinned(outlines), leaves)


def thinned(outlines: Sequence[np.ndarray]) -> list[list[list[float]]]:
    return [outline[:: 1 + len(outline) // OUTLINE_POINTS].astype(float).round(4).tolist() for outline in outlines]


def _close_view(picture: images.MultiscaleImage, outline: np.ndarray) -> bytes:
    low, high = outline.min(axis=0) * picture.size, outline.max(axis=0) * picture.size
    side = max(float((high - low).max()), 1.0)
    left, top, right, bottom = np.concatenate([low - 0.06 * side, high + 0.06 * side]).tolist()
    return to_jpeg(images.load_square(picture.pixels(SIDE / side, (left, top, right, bottom)), SIDE, "pad"))


def _photos(answered: Sequence[tuple[Picture, Answer]], most: int) -> list[ShownPhoto]:
    """The first photos, and every one that had no part in the answer."""
    shown = []
    for place, (picture, answer) in enumerate(answered):
        if answer.error:
            shown.append(ShownPhoto(picture.name, fault=f"could not be read: {answer.error}"))
        elif place < most or _is_empty(answer):
            photo = show_photo(picture.name, picture.source, answer.outlines)
            shown.append(replace(photo, fault=answer.summary if _is_empty(answer) else ""))
    return shown


def _is_empty(answer: Answer) -> bool:
    return answer.verdict == "unknown" and answer.label is None


def _remedy(answers: Sequence[Answer], training_photos: list[bytes]) -> tuple[str, str, list[bytes]] | None:
    """What in the photos may be the cause of a doubt, what to do about it, and any training photos to go by."""
    notes = [note for each in answers if not _is_empty(each) for note in each.photo_note.split("; ")]
    if faults := [note for note in notes if note in SPOILING]:
        return f"{faults[0].capitalize()}.", "Take that photo again.", []
    # She cannot follow this advice without seeing them.
    if training_photos and (changes := [note for note in notes if NEW_SETUP in note]):
        return f"{changes[0].capitalize()}.", "Take another photo like the training photos below.", training_photos
    return None


def answer_card(
    name: str, answered: Sequence[tuple[Picture, Answer]], references: References, most_photos: int = MOST_PHOTOS
) -> Card:
    """The card of one photo, or of the photos that were pooled into one answer."""
    answers = [answer for _, answer in answered]
    answer = min(answers, key=lambda each: (each.label is None, each.verdict == "error"))
    best = next(reversed(answer.top.values()), [])[:MOST_CANDIDATES]
    candidates = [
        # A probability holds only for a plant of the known classes.
        Candidate(name, None if answer.verdict == "unknown" else probability, references.of(name))
        for name, probability in best
        if name == answer.label or name in answer.shortlist or answer.verdict != "identified"
    ]
    headline, trust, advice = in_words(answer)
    training_photos: list[bytes] = []
    # The confidence already allows for the set-up, so an answer that is identified needs no word of it.
    is_in_doubt = answer.verdict == "uncertain" and answer.summary != MIXED and bool(answer.shortlist)
    if is_in_doubt and (remedy := _remedy(answers, references.of(WHOLE_PHOTOS))):
        trust, advice, training_photos = remedy
    photos = _photos(answered, most_photos)
    return Card(name, answer.verdict, headline, trust, advice, photos, candidates, training_photos)


def in_words(answer: Answer) -> tuple[str, str, str]:
    """An answer as a headline, a sentence on how far to trust it, and one on what to do."""
    if answer.verdict == "error":
        return "No photo could be read.", "", "Choose a photo, such as a JPEG or PNG file."
    if answer.label is None:
        return "No leaf was found.", "", "Take a photo of the leaves lying apart on a plain sheet."
    if answer.verdict == "identified":
        return f"This is {answer.label}.", "Such answers are meant to be right at least 95 times in 100.", ""
    if answer.verdict == "unknown":
        headline = "This is not like any plant that the model knows."
        return headline, "The names below are only the nearest.", "Keep a sample for someone who knows the plants."
    if answer.summary == MIXED:
        headline = "These leaves seem to be of different plants."
        return headline, "No one name fits them all.", "Leave out the leaves that are not of this plant."
    if not (names := answer.shortlist):
        trust = "This model learnt from too few photos to know when it is right."
        return f"Not sure. It may be {answer.label}.", trust, "Compare the leaves below."
    guess = " or ".join(names) if len(names) <= MOST_CANDIDATES else f"{names[0]}, but {len(names) - 1} others also fit"
    trust = "The leaves do not settle it." if len(names) > 1 else "No other name fits, but the match is not close."
    return f"Not sure. It may be {guess}.", trust, "Photograph more leaves of this plant."


def check_card(check: TagCheck, references: References, most_photos: int = MOST_PHOTOS) -> Card:
    """The card of a tag check: the plant, then the class on its tag, then the better match."""
    headline = {
        "agrees": f"The leaves agree with the tag {check.claim}.",
        "contradicts": f"The leaves contradict the tag {check.claim}.",
        "cannot tell": f"The leaves cannot tell whether the tag {check.claim} is right.",
        "not in model": "This tag cannot be checked.",
        "error": f"The tag {check.claim} could not be checked.",
    }[check.outcome]
    candidates = []
    if claimed := check.claimed_class:
        candidates.append(Candidate(claimed, check.claim_probability, references.of(claimed), "On the tag"))
    if check.label and check.label != claimed:
        candidates.append(Candidate(check.label, check.confidence, references.of(check.label), "Best match"))
    # The reasons of the other outcomes end with what to do.
    advice = "Look at the plant before you change its tag." if check.outcome == "contradicts" else ""
    training_photos = references.of(WHOLE_PHOTOS) if NEW_SETUP in check.reason else []
    photos = _photos(check.photos, most_photos)
    return Card(check.name, check.outcome, headline, check.reason, advice, photos, candidates, training_photos)
