"""One plant's photos, to the card and the row that the page shows. Many browsers share one model."""

import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from leafnet.files import content_hash
from leafnet.images import UnreadableImage, decoded_pixels
from leafnet.inference.engines import Engine, Outputs, model_file
from leafnet.inference.identifier import Identifier, Sighting
from leafnet.inference.inputs import Picture, Pool
from leafnet.inference.references import References
from leafnet.inference.verify import SEPARATOR, check_tags
from leafnet.report.answers import Card, answer_card, check_card, thinned
from leafnet.report.page import templates
from leafnet.report.pictures import data_url

LARGE_PIXELS, LARGE_BYTES = 16_000_000, 40_000_000
MOST_AT_ONCE = 4


class Upload(NamedTuple):
    """A photo that waits in a temporary file. `left_out` numbers leaves from 0, in the finder's order."""

    name: str
    file: IO[bytes]
    left_out: frozenset[int] = frozenset()

    def read(self) -> bytes:
        self.file.seek(0)
        return self.file.read()


class Lanes:
    """Large uploads are decoded one at a time, which bounds the memory. The others pass them in a lane of their own."""

    def __init__(self) -> None:
        self._large, self._usual = threading.Semaphore(1), threading.Semaphore(MOST_AT_ONCE)

    def of(self, uploads: Sequence[Upload]) -> threading.Semaphore:
        is_heavy = sum(each.file.seek(0, 2) for each in uploads) > LARGE_BYTES
        is_large = is_heavy or any(decoded_pixels(each.read()) > LARGE_PIXELS for each in uploads)
        return self._large if is_large else self._usual


class TakingTurns:
    """An engine that gives each waiting caller one batch in turn, so that a sheet of many leaves holds up nobody."""

    def __init__(self, engine: Engine) -> None:
        self.card, self.held_out, self.batch_size = engine.card, engine.held_out, engine.batch_size
        self._engine, self._queue = engine, ThreadPoolExecutor(1)

    def __call__(self, pixels: np.ndarray, traits: np.ndarray) -> Outputs:
        batches = [slice(start, start + self.batch_size) for start in range(0, len(pixels), self.batch_size)]
        done = [self._queue.submit(self._engine, pixels[rows], traits[rows]).result() for rows in batches]
        fields: Any = [None if parts[0] is None else np.concatenate(parts) for parts in zip(*done, strict=True)]
        return Outputs(*fields)


class PlantIdentifier(Identifier):
    """A shared model's view of one plant, without the leaves that were left out of each named picture."""

    def __init__(self, shared: Identifier, left_out: dict[str, frozenset[int]]) -> None:
        vars(self).update(vars(shared))
        self.left_out = left_out
        self.outlines: dict[str, list[np.ndarray]] = {}  # Of all the leaves, so that one can be taken back in.

    def look(self, pictures: Sequence[Picture], with_fingerprints: bool) -> Iterator[Sighting | UnreadableImage]:
        for picture in pictures:  # One at a time, so that one is decoded at a time.
            (seen,) = super().look([picture], with_fingerprints)
            if isinstance(seen, Sighting):
                self.outlines[picture.name] = seen.outlines
                seen = _without(seen, self.left_out[picture.name])
            yield seen


def _without(seen: Sighting, left_out: frozenset[int]) -> Sighting:
    kept = [leaf for leaf in range(len(seen.outlines)) if leaf not in left_out]
    if len(kept) == len(seen.outlines):
        return seen
    scored, finding = seen.scored, seen.scored.finding._replace(leaves=len(kept))
    if kept:
        scored = scored.take(np.array(kept))
    else:
        finding = finding._replace(is_empty=True, problems=("every leaf was left out",))
    return seen._replace(scored=scored._replace(finding=finding), outlines=[seen.outlines[leaf] for leaf in kept])


class ServedModel:
    """A model that answers plants from several threads. `digest` tells it from any other model."""

    def __init__(self, model: str | Path, device: str | None = None) -> None:
        self.identifier = Identifier(model, device)
        self.references = References.open(model, self.identifier.engine)
        self.identifier.engine = TakingTurns(self.identifier.engine)
        self.name, self.digest = Path(model).resolve().name.removesuffix(".onnx"), content_hash(model_file(model))

    def answer(self, uploads: Sequence[Upload], tag: str) -> dict[str, Any]:
        """The plant's `row` of the table, the `message` and `comparison` of its card as HTML, and its `photos`."""
        # A phone calls every photo image.jpg.
        pool = Pool(("plant",), "plant")
        pictures = [Picture(f"photo {number}", each.read(), pool) for number, each in enumerate(uploads, start=1)]
        left_out = {picture.name: each.left_out for picture, each in zip(pictures, uploads, strict=True)}
        identifier = PlantIdentifier(self.identifier, left_out)
        if tag:
            (check,) = check_tags(identifier, pictures, [tag] * len(pictures))
            card, answers = check_card(check, self.references, len(pictures)), [each for _, each in check.photos]
            row = {"label": check.label, "confidence": check.confidence, "tag_probability": check.claim_probability}
        else:
            answers = list(identifier.stream(pictures))
            card = answer_card("", list(zip(pictures, answers, strict=True)), self.references, len(pictures))
            row = next((each for each in answers if each.label), answers[0]).to_row()
            row = {name: cell for name, cell in row.items() if name not in ("path", "group", "summary")}
        row |= {
            "verdict": card.status,
            "answer": " ".join(filter(None, [card.headline, card.trust, card.advice])),
            "leaves": sum(each.leaves for each in answers),
            "photo_note": SEPARATOR.join(f"{each.path}: {each.photo_note}" for each in answers if each.photo_note),
            "error": SEPARATOR.join(f"{each.path}: {each.error}" for each in answers if each.error),
            "model": self.name,
        }
        return {"model": self.digest, "row": row} | _for_page(card, identifier.outlines)


def _for_page(card: Card, outlines: dict[str, list[np.ndarray]]) -> dict[str, Any]:
    macros: Any = templates().get_template("card.html").module
    photos = [
        {
            "picture": photo.picture and data_url(photo.picture),
            "outlines": thinned(outlines.get(photo.name, [])),
            "fault": photo.fault,
        }
        for photo in card.photos
    ]
    return {
        "names": [each.name for each in card.candidates],
        "message": macros.message(card),
        "comparison": macros.comparison(card),
        "photos": photos,
    }
