"""Writing answers and embeddings, and telling an earlier file of them from someone's own work."""

import csv
import json
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from leafnet.errors import LeafnetError
from leafnet.files import atomic_file, check_overwrite, write_json
from leafnet.inference.answers import Answer
from leafnet.tables import write_csv

LAST_COLUMNS = ("group", "error")


def check_answers_file(path: Path) -> None:
    recognisers = {".csv": _is_answers_csv, ".json": _is_answers_json}
    if path.suffix.lower() not in recognisers:
        raise LeafnetError(f"--output {path} should end in .csv or .json.")
    check_overwrite(path, is_earlier_output=recognisers[path.suffix.lower()])


def write_answers(path: Path, answers: Sequence[Answer]) -> None:
    if path.suffix.lower() == ".json":
        write_json(path, [each.to_dict() for each in answers])
        return
    rows = [each.to_row() for each in answers]
    # An error row has fewer columns, and must not decide their order by coming first.
    found = dict.fromkeys(name for row in rows for name in row)
    columns = [name for name in found if name not in LAST_COLUMNS] + [name for name in LAST_COLUMNS if name in found]
    write_csv(path, [{name: row.get(name) for name in columns} for row in rows])


def _is_answers_csv(path: Path) -> bool:
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            rows = csv.reader(file)
            header = next(rows, [])
            if any(len(row) > len(header) for row in rows):
                return False
    except (UnicodeError, csv.Error):
        return False
    required = set(Answer().to_row())
    if not required <= set(header) or len(set(header)) < len(header):
        return False
    ranks = [name for name in header if f"{name}_confidence" in header]
    own = {*required, *ranks, *(f"{rank}_confidence" for rank in ranks)}
    if header[-2:] == list(LAST_COLUMNS):  # Anywhere else, a `group` column is the user's.
        own.add("group")
    return all(name in own or re.fullmatch(r"(label|confidence)_\d+", name) for name in header)


def _is_answers_json(path: Path) -> bool:
    try:
        rows = json.loads(path.read_bytes())
    except ValueError:
        return False
    fields = Answer().to_dict().keys()
    return isinstance(rows, list) and all(isinstance(row, dict) and row.keys() == fields for row in rows)


def check_embeddings_file(path: Path) -> None:
    if path.suffix != ".npy":
        raise LeafnetError(f"--embeddings {path} should end in .npy.")
    check_overwrite(path, is_earlier_output=_is_embeddings, option="--embeddings")


def write_embeddings(path: Path, answers: Sequence[Answer]) -> None:
    """A row for each answer, of NaN where the image could not be read."""
    width = max((len(each.embedding) for each in answers if each.embedding is not None), default=0)
    missing = np.full(width, np.nan, "float32")
    with atomic_file(path) as file:
        np.save(file, [missing if each.embedding is None else each.embedding for each in answers])


def _is_embeddings(path: Path) -> bool:
    """The format has no room for a mark, so they are known by their float32 rows of unit length."""
    try:
        with path.open("rb") as file:
            rows = np.lib.format.read_array(file)
    except ValueError:
        return False
    if rows.dtype != np.float32 or rows.ndim != 2:
        return False
    readable = rows[~np.isnan(rows).all(axis=1)]
    return np.allclose(np.linalg.norm(readable, axis=1), 1, atol=1e-3)
