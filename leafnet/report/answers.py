"""Answers and tag checks for the eye: each photo with its outlines, beside reference leaves of the candidates."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from PIL import Image

from leafnet import images
from leafnet.errors import LeafnetError
from leafnet.inference.answers import MIXED, Answer
from leafnet.inference.inputs import Picture
from leafnet.inference.outputs import TABLE_SUFFIXES, check_table_file
from leafnet.inference.references import SIDE, References, to_jpeg
from leafnet.inference.verify import TagCheck
from leafnet.overwrite import check_overwrite

PHOTO_SIDE = 480
MOST_PHOTOS, MOST_LEAVES, MOST_CANDIDATES = 6, 3, 3
OUTLINE_POINTS = 200


@dataclass
class ShownPhoto:
    """`picture` and `leaves` are JPEGs. `outlines` are lists of x, y, as fractions of the picture."""

    name: str
    picture: bytes | None = None
    outlines: list[list[list[float]]] = field(default_factory=list)
    leaves: list[bytes] = field(default_factory=list)


@dataclass
class Candidate:
    name: str
    probability: float | None
    references: list[bytes]
    role: str = ""


@dataclass
class Card:
    """All that a page shows of one plant or photo. `status` is its verdict, or its outcome."""

    name: str
    status: str
    headline: str
    detail: str
    notes: list[str]
    photos: list[ShownPhoto]
    candidates: list[Candidate]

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
    thinned = [outline[:: 1 + len(outline) // OUTLINE_POINTS].astype(float).round(4).tolist() for outline in outlines]
    return ShownPhoto(name, to_jpeg(np.asarray(small)), thinned, leaves)


def _close_view(picture: images.MultiscaleImage, outline: np.ndarray) -> bytes:
    low, high = outline.min(axis=0) * picture.size, outline.max(axis=0) * picture.size
    side = max(float((high - low).max()), 1.0)
    left, top, right, bottom = np.concatenate([low - 0.06 * side, high + 0.06 * side]).tolist()
    return to_jpeg(images.load_square(picture.pixels(SIDE / side, (left, top, right, bottom)), SIDE, "pad"))


def _photos(answered: Sequence[tuple[Picture, Answer]]) -> list[ShownPhoto]:
    readable = [(picture, answer) for picture, answer in answered if not answer.error]
    return [show_photo(picture.name, picture.source, answer.outlines) for picture, answer in readable[:MOST_PHOTOS]]


def _notes(answered: Sequence[tuple[Picture, Answer]]) -> list[str]:
    notes = []
    for picture, answer in answered:
        if answer.error:
            notes.append(f"{picture.name} could not be read: {answer.error}.")
        elif answer.photo_note:
            prefix = f"{picture.name}: " if len(answered) > 1 else "About this photo: "
            notes.append(f"{prefix}{answer.photo_note.rstrip('.')}.")
    return notes


def in_words(answer: Answer) -> tuple[str, str]:
    """An answer as a headline, and a sentence on what to do next."""
    if answer.verdict == "error":
        return "This file could not be read.", "Choose a photo, such as a JPEG or PNG file."
    if answer.label is None:
        return "No leaf was found.", "Lay the leaves apart on a plain sheet, and take the photo again."
    if answer.verdict == "identified":
        return f"This is {answer.label}.", ""
    if answer.verdict == "unknown":
        return (
            "This is not like any plant that the model knows.",
            "Keep a sample, and ask someone who knows the plants.",
        )
    if answer.summary == MIXED:
        return "These leaves seem to be of different plants.", "Photograph each plant by itself."
    names = answer.shortlist or [answer.label]
    guess = " or ".join(names) if len(names) <= MOST_CANDIDATES else f"{names[0]}, but {len(names) - 1} others also fit"
    return f"Not sure. It may be {guess}.", "Compare the leaves below, or photograph more leaves of the same plant."


def answer_card(name: str, answered: Sequence[tuple[Picture, Answer]], references: References) -> Card:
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
    return Card(name, answer.verdict, *in_words(answer), _notes(answered), _photos(answered), candidates)


def check_card(check: TagCheck, references: References) -> Card:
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
    return Card(
        check.name, check.outcome, headline, check.reason, _notes(check.photos), _photos(check.photos), candidates
    )
