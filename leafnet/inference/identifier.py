"""Naming plants with a trained model."""

import itertools
import os
import warnings
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import xxhash

from leafnet.decision.evidence import Evidence
from leafnet.decision.verdicts import PRECISION
from leafnet.errors import LeafnetError, listing
from leafnet.files import content_hash
from leafnet.images import UnreadableImage, in_parallel
from leafnet.inference.answers import Answer, answer, photo_answer
from leafnet.inference.engines import open_engine
from leafnet.inference.inputs import Inputs, Picture, Pool, PoolBy, expand
from leafnet.inference.scores import ScoredPhoto, score_photos
from leafnet.preprocessing import Photo, Preprocessing
from leafnet.progress import progress
from leafnet.taxonomy import Taxonomy, clean_name

# The fields that an image keeps when it shares its pool's answer.
OWN_FIELDS = ("path", "group", "embedding", "leaves", "photo_note", "leaf", "outlines")


class Sighting(NamedTuple):
    """A photo as the model saw it. `digest` and `signature` recognise it again, and are made only on request."""

    scored: ScoredPhoto
    outlines: list[np.ndarray]
    digest: str = ""
    signature: np.ndarray | None = None


def plant_evidence(photos: Sequence[Sighting]) -> Evidence:
    """The leaves of one plant's photos. A picture that is given twice, in any form, counts once."""
    if len(photos) > 1:
        from leafnet.data.copies import first_copies

        keys = first_copies([each.digest for each in photos], np.array([each.signature for each in photos]))
        photos = [photos[row] for row in np.sort(np.unique(keys, return_index=True)[1]).tolist()]
    return Evidence.joined([each.scored.evidence for each in photos])


class Identifier:
    """A model, ready to answer. It needs no data and no hub, and an exported one needs no torch.

    Args:
        model: A run folder, a checkpoint, or a file from `leafnet export`.
        device: The torch device for a checkpoint. By default, a GPU if there is one.

    Example:
        for answer in Identifier("runs/vines").predict(["leaf.jpg", "new-photos"]):
            print(answer.path, answer.label, answer.confidence, answer.verdict)
    """

    def __init__(self, model: str | Path, device: str | None = None) -> None:
        self.engine = open_engine(model, device)
        self.card = self.engine.card

    @property
    def taxonomy(self) -> Taxonomy:
        return self.card.taxonomy

    @property
    def notes(self) -> list[str]:
        """Any reason to doubt this model's confidences."""
        return self.card.trust_notes()

    def predict(
        self,
        inputs: Inputs,
        top_k: int = 5,
        only: Iterable[str] | None = None,
        pool_by: PoolBy = None,
        path_column: str = "path",
        encoding: str = "utf-8-sig",
        embeddings: bool = False,
        on_note: Callable[[str], object] = warnings.warn,
        per_leaf: bool = False,
        precision: float = PRECISION,
    ) -> list[Answer]:
        """An answer for each image, in order. One that cannot be read gets the verdict `error`.

        Args:
            inputs: A path (image, folder or table), a PIL image, a uint8 RGB array, or any number of them.
            top_k: How many names to give at each rank.
            only: Answer only with these taxa, of any rank, and those below them. Confidences are not rescaled.
            pool_by: Give the leaves of one plant one answer: by `folder`, by a table's columns, such as
                `cultivar,plant`, or `all` together. A pool whose rows claim different classes is refused.
            path_column: A table's column of image paths.
            encoding: A table's text encoding.
            embeddings: Keep each image's feature in its answer.
            on_note: Takes each note on the inputs, such as the files that were left out. By default they are warnings.
            per_leaf: Give each leaf of a photo its own answer, in place of one for the photo.
            precision: How often an answer that is `identified` must be right.
        """
        options = top_k, only, pool_by, path_column, encoding, embeddings, on_note, per_leaf, precision
        return list(self.stream(inputs, *options))

    __call__ = predict

    def stream(
        self,
        inputs: Inputs,
        top_k: int = 5,
        only: Iterable[str] | None = None,
        pool_by: PoolBy = None,
        path_column: str = "path",
        encoding: str = "utf-8-sig",
        embeddings: bool = False,
        on_note: Callable[[str], object] = warnings.warn,
        per_leaf: bool = False,
        precision: float = PRECISION,
    ) -> Iterator[Answer]:
        """The answers of `predict`, each as soon as it is known, so that memory does not grow with their number."""
        if not 0.5 <= precision < 1:
            raise LeafnetError(f"precision is {precision}; it must be from 0.5 to below 1, such as 0.99.")
        if top_k < 1:
            raise LeafnetError(f"top_k is {top_k}; it must be 1 or more.")
        allowed = None if only is None else self._allowed([only] if isinstance(only, str) else list(only))
        pictures, notes = expand(inputs, pool_by, path_column, encoding, self.taxonomy.ranks[-1:])
        for note in notes:
            on_note(note)
        if per_leaf and any(picture.pool for picture in pictures):
            raise LeafnetError("An answer for each leaf cannot also be pooled. Leave out --per_leaf or --pool_by.")
        return self._answers(pictures, top_k, allowed, embeddings, per_leaf, precision)

    def _answers(
        self,
        pictures: Sequence[Picture],
        top_k: int,
        allowed: np.ndarray | None,
        embeddings: bool,
        per_leaf: bool,
        precision: float,
    ) -> Iterator[Answer]:
        last_rows = {picture.pool: row for row, picture in enumerate(pictures)}
        pools: dict[Pool, list[tuple[Answer, Sighting]]] = defaultdict(list)
        waiting: deque[tuple[Answer, int]] = deque()  # With the row at which each is complete.

        def name(members: list[tuple[Answer, Sighting]]) -> None:
            found = answer(self.card, plant_evidence([photo for _, photo in members]), top_k, allowed, precision)
            for each, _ in members:
                vars(each).update({key: value for key, value in vars(found).items() if key not in OWN_FIELDS})

        sightings = self.look(pictures, with_fingerprints=any(last_rows))
        for row, (picture, sighting) in enumerate(zip(pictures, sightings, strict=True)):
            pool = picture.pool
            for found, photo in self.describe(picture, sighting, per_leaf, embeddings):
                if photo and pool:
                    pools[pool].append((found, photo))
                elif photo:
                    name([(found, photo)])
                waiting.append((found, last_rows[pool] if pool else row))
            if pool and row == last_rows[pool] and pool in pools:
                name(pools.pop(pool))
            while waiting and waiting[0][1] <= row:
                yield waiting.popleft()[0]

    def describe(
        self, picture: Picture, sighting: Sighting | UnreadableImage, per_leaf: bool = False, embeddings: bool = False
    ) -> Iterator[tuple[Answer, Sighting | None]]:
        """A photo's answers with only their `OWN_FIELDS` filled in, each with the leaves that are to name it."""
        group = picture.pool.name if picture.pool else None
        if isinstance(sighting, UnreadableImage):
            yield Answer(picture.name, group=group, error=str(sighting)), None
            return
        parts: dict[int | None, Sighting] = {None: sighting}
        if per_leaf and sighting.outlines:
            parts = {row + 1: Sighting(sighting.scored.leaf(row), [each]) for row, each in enumerate(sighting.outlines)}
        for leaf, part in parts.items():
            found = photo_answer(self.card, part.scored)
            found.path, found.group, found.leaf, found.outlines = picture.name, group, leaf, part.outlines
            if embeddings:
                mean = part.scored.embeddings.mean(axis=0)
                found.embedding = mean / max(np.linalg.norm(mean), 1e-12)
            yield found, None if part.scored.finding.is_empty else part

    def embed(self, inputs: Inputs) -> np.ndarray:
        """`[images, width]` unit-length features."""
        answers = self.predict(inputs, top_k=1, embeddings=True)
        if failed := [f"{each.path} ({each.error})" for each in answers if each.error]:
            raise LeafnetError(f"These images cannot be read: {listing(failed)}.")
        return np.array([each.embedding for each in answers])

    def _allowed(self, taxa: list[str]) -> np.ndarray:
        allowed = self.taxonomy.members(taxa)
        if not allowed.any():
            raise LeafnetError(
                f"The model knows none of {listing(taxa)}. Its classes are {listing(self.taxonomy.classes)}."
            )
        return allowed

    def unknown_names(self, taxa: Iterable[str]) -> list[str]:
        """Those of `taxa` that the model has at no rank. A regional list has many; a typing mistake is one too."""
        known = set(itertools.chain.from_iterable(self.taxonomy.lineages))
        return [name for name in taxa if clean_name(name) not in known]

    def look(self, pictures: Sequence[Picture], with_fingerprints: bool) -> Iterator[Sighting | UnreadableImage]:
        """What the model makes of each picture's leaves. Images are decoded while the network runs."""
        preprocessing = self.card.preprocessing

        def prepare(picture: Picture) -> tuple[Photo, str, np.ndarray | None] | UnreadableImage:
            try:
                if with_fingerprints:
                    return _prepare_with_fingerprint(preprocessing, picture.source)
                return preprocessing.prepare(picture.source), "", None
            except UnreadableImage as error:
                return error.with_traceback(None)

        prepared = iter(progress(in_parallel(prepare, pictures), "Identifying", len(pictures)))
        while batch := list(itertools.islice(prepared, self.engine.batch_size)):
            if photos := [each[0] for each in batch if isinstance(each, tuple)]:
                traits = np.concatenate([photo.traits for photo in photos])
                outputs = self.engine(preprocessing.centre(np.concatenate([photo.squares for photo in photos])), traits)
                scored = iter(score_photos(self.card, outputs, traits, [photo.finding for photo in photos]))
            for each in batch:
                yield Sighting(next(scored), each[0].outlines, *each[1:]) if isinstance(each, tuple) else each


def _prepare_with_fingerprint(preprocessing: Preprocessing, source: Any) -> tuple[Photo, str, np.ndarray]:
    from leafnet.data.copies import signature  # It brings in scipy, which other answers need not wait for.

    photo, thumbnail, shorter_side = preprocessing.prepare_with_thumbnail(source)
    is_file = isinstance(source, str | os.PathLike)
    digest = content_hash(Path(source)) if is_file else xxhash.xxh3_64_hexdigest(photo.squares.tobytes())
    return photo, digest, signature(thumbnail, shorter_side)
