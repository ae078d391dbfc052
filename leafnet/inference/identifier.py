"""Naming plants with a trained model."""

import itertools
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from leafnet.calibration import novelty
from leafnet.errors import LeafnetError, listing
from leafnet.images import UnreadableImage, in_parallel
from leafnet.inference.answers import Answer, answer
from leafnet.inference.engines import Outputs, open_engine
from leafnet.inference.inputs import Inputs, Picture, Pool, PoolBy, expand
from leafnet.progress import progress
from leafnet.taxonomy import Taxonomy, clean_name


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
        """
        if top_k < 1:
            raise LeafnetError(f"top_k is {top_k}; it must be 1 or more.")
        allowed = None if only is None else self._allowed([only] if isinstance(only, str) else list(only))
        pictures, notes = expand(inputs, pool_by, path_column, encoding, self.taxonomy.ranks[-1:])
        for note in notes:
            on_note(note)
        answers: list[Answer] = []
        pools: dict[Pool, list[tuple[int, np.ndarray, np.ndarray]]] = {}
        for row, (picture, scored) in enumerate(zip(pictures, self._score(pictures), strict=True)):
            found = Answer()
            if isinstance(scored, UnreadableImage):
                found.error = str(scored)
            elif picture.pool is None:
                (found,) = answer(self.card, scored.logits, novelty(scored.similarity, allowed), top_k, allowed)
            else:
                pools.setdefault(picture.pool, []).append((row, scored.logits, novelty(scored.similarity, allowed)))
            embedding = scored.embedding[0] if embeddings and isinstance(scored, Outputs) else None
            group = picture.pool.name if picture.pool else None
            answers.append(replace(found, path=picture.name, group=group, embedding=embedding))
        for pool, members in pools.items():
            rows, logits, novelties = zip(*members, strict=True)
            # The mean, not the sum: leaves of one plant share their errors, and are not independent evidence.
            (found,) = answer(self.card, np.mean(logits, axis=0), np.mean(novelties, axis=0), top_k, allowed)
            for row in rows:
                answers[row] = replace(found, path=answers[row].path, group=pool.name, embedding=answers[row].embedding)
        return answers

    __call__ = predict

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

    def _score(self, pictures: Sequence[Picture]) -> Iterator[Outputs | UnreadableImage]:
        """Each picture's outputs, as a batch of one. Images are decoded while the network runs."""

        def load(picture: Picture) -> np.ndarray | UnreadableImage:
            try:
                return self.card.preprocessing.load(picture.source)
            except UnreadableImage as error:
                return error.with_traceback(None)

        loaded = iter(progress(in_parallel(load, pictures), "Identifying", len(pictures)))
        while batch := list(itertools.islice(loaded, self.engine.batch_size)):
            readable = [pixels for pixels in batch if isinstance(pixels, np.ndarray)]
            rows = zip(*self.engine(np.stack(readable)), strict=True) if readable else iter(())
            for pixels in batch:
                yield pixels if isinstance(pixels, UnreadableImage) else Outputs(*(part[None] for part in next(rows)))
