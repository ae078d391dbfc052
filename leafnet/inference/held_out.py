"""A run's cross-validated scores: what a model that had not seen them made of its training photos."""

import os
import zipfile
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from leafnet.card import ModelCard
from leafnet.errors import LeafnetError
from leafnet.files import as_written, content_hash
from leafnet.inference.evidence import Evidence
from leafnet.inference.inputs import Picture
from leafnet.runs import RunFolder
from leafnet.tables import read_csv


def read_scores(run: RunFolder) -> dict[str, np.ndarray]:
    """The `logits`, `similarity`, `labels`, `paths` and `groups` of cross_validation.npz, with a row for each leaf."""
    try:
        with np.load(run.cross_validation_scores) as file:
            return dict(file)
    except (ValueError, EOFError, zipfile.BadZipFile) as error:
        raise LeafnetError(f"{run.cross_validation_scores} is damaged. Copy it again, or fit a new run.") from error


def learnt_photos(card: ModelCard, run: RunFolder, pictures: Sequence[Picture]) -> dict[int, Evidence | None]:
    """The positions of the files that the model was trained on, each with its held-out evidence if the run has any.

    A model agrees with any label that it has learnt, so its own opinion of such a photo is no check.
    """
    trained, digests = set(card.trained_hashes), {}
    for row, picture in enumerate(pictures if trained else []):
        if isinstance(picture.source, str | os.PathLike):
            with suppress(OSError, ValueError):  # The decoder reports these.
                digests[row] = content_hash(Path(picture.source))
    learnt = {row: digest for row, digest in digests.items() if digest in trained}
    if not (learnt and run.cross_validation_scores.exists() and run.split.exists()):
        return dict.fromkeys(learnt)
    scores, leaves = read_scores(run), defaultdict(list)
    for leaf, path in enumerate(scores["paths"].tolist()):
        leaves[as_written(path)].append(leaf)
    by_digest = {row["hash"]: leaves[row["path"]] for row in read_csv(run.split) if row["path"] in leaves}
    evidence = Evidence.of(scores["logits"], scores["similarity"])
    return {
        row: evidence.take(np.array(by_digest[digest])) if digest in by_digest else None
        for row, digest in learnt.items()
    }
