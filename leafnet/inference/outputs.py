"""Writing answers and embeddings, and telling an earlier file of them from someone's own work."""

import csv
import hashlib
import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from leafnet.errors import LeafnetError
from leafnet.files import as_written, atomic_file, cache_folder, check_overwrite, write_text
from leafnet.inference.answers import Answer
from leafnet.inference.inputs import Picture
from leafnet.tables import Row, column_key, typed_cell, write_csv, write_workbook
from leafnet.taxonomy import Taxonomy

LAST_COLUMNS = ("group", "error")
TABLE_SUFFIXES = (".csv", ".xlsx", ".json")
# Every release has written these.
FIRST_COLUMNS = ("path", "label", "confidence", "verdict", "novelty", "summary", "safe_rank", "shortlist")


def with_pictures(pictures: Sequence[Picture], answers: Iterable[Answer]) -> Iterator[tuple[Picture, Answer]]:
    """Each answer with the picture that it is of. A picture's second leaf follows its first."""
    position = -1
    for answer in answers:
        position += answer.leaf in (None, 1)
        yield pictures[position], answer


def answer_columns(taxonomy: Taxonomy, top_k: int, is_pooled: bool, per_leaf: bool) -> list[str]:
    """The columns that answers will have, which a table needs before its first row."""
    example = Answer(
        lineage=dict.fromkeys(taxonomy.ranks, ("", 0.0)),
        top={"": [("", 0.0)] * min(top_k, len(taxonomy))},
        group="" if is_pooled else None,
        leaf=1 if per_leaf else None,
    )
    return list(example.to_row())


def carried_names(headings: Iterable[str], own: Iterable[str]) -> dict[str, str]:
    """The name in the output of each of a user's columns. One that clashes with leafnet's `own` gets a prefix.

    >>> carried_names(["Row", "Label"], own=["path", "label"])
    {'Row': 'Row', 'Label': 'your_Label'}
    """
    names = {heading: heading for heading in headings}
    reserved = set(map(column_key, own))
    for heading in names:
        if column_key(heading) in reserved:
            while names[heading] in (*names, *(name for other, name in names.items() if other != heading)):
                names[heading] = f"your_{names[heading]}"
    return names


def carried_cells(cells: Iterable[tuple[str, str]], names: Mapping[str, str]) -> Row:
    return {names[heading]: typed_cell(text) for heading, text in cells}


def write_answers(
    path: Path, pictures: Sequence[Picture], answers: Iterable[tuple[Picture, Answer]], columns: Sequence[str]
) -> None:
    """Write each answer as it comes, followed by the rest of its row in the user's table."""
    if path.suffix.lower() == ".json":
        rows = (answer.to_dict() | ({"columns": dict(each.cells)} if each.cells else {}) for each, answer in answers)
        write_table(path, rows, columns)
        return
    names = carried_names((heading for each in pictures for heading, _ in each.cells), columns)
    rows = ({**answer.to_row(), **carried_cells(each.cells, names)} for each, answer in answers)
    write_table(path, rows, [*columns, *names.values()])


def check_table_file(path: Path, holds_answers: bool = False, option: str = "--output") -> None:
    """Refuse, before any work, a file that `write_table` cannot write or must not replace."""
    if path.suffix.lower() not in TABLE_SUFFIXES:
        raise LeafnetError(f"{option} {path} should end in .csv, .xlsx or .json.")
    recognise = {".csv": _is_answers_csv, ".json": _is_answers_json}.get(path.suffix.lower())

    def is_earlier_output(file: Path) -> bool:
        return _is_as_written(file) or bool(holds_answers and recognise and recognise(file))

    check_overwrite(path, is_earlier_output=is_earlier_output, option=option)


def write_table(path: Path, rows: Iterable[Row], columns: Sequence[str]) -> None:
    """Write CSV, xlsx or JSON, by the file's ending, without holding the rows in memory."""
    if path.suffix.lower() == ".csv":
        write_csv(path, rows, columns)
    else:
        with atomic_file(path) as file:
            if path.suffix.lower() == ".xlsx":
                write_workbook(file, rows, columns)
            else:
                file.writelines(as_written(part).encode() for part in _json_parts(rows))
    with suppress(LeafnetError):  # Without the record, the file is only taken for someone's own.
        write_text(_record_of(path), _digest(path))


def _json_parts(rows: Iterable[Row]) -> Iterator[str]:
    yield "["
    for number, row in enumerate(rows):
        yield (",\n" if number else "\n") + json.dumps(row, ensure_ascii=False, default=str)
    yield "\n]\n"


def _record_of(path: Path) -> Path:
    """Where the digest of an output is kept. With a user's columns in it, the file alone cannot show an edit."""
    return cache_folder() / "outputs" / hashlib.sha256(os.fsencode(path.resolve())).hexdigest()[:32]


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _is_as_written(path: Path) -> bool:
    return _record_of(path).is_file() and _record_of(path).read_bytes() == _digest(path).encode()


def _is_answers_csv(path: Path) -> bool:
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            rows = csv.reader(file)
            header = next(rows, [])
            if any(len(row) > len(header) for row in rows):
                return False
    except (UnicodeError, csv.Error):
        return False
    if not set(FIRST_COLUMNS) <= set(header) or len(set(header)) < len(header):
        return False
    ranks = [name for name in header if f"{name}_confidence" in header]
    own = {*Answer().to_row(), "leaf", *ranks, *(f"{rank}_confidence" for rank in ranks)}
    if header[-2:] == list(LAST_COLUMNS):  # Anywhere else, a `group` column is the user's.
        own.add("group")
    return all(name in own or re.fullmatch(r"(label|confidence)_\d+", name) for name in header)


def _is_answers_json(path: Path) -> bool:
    try:
        rows = json.loads(path.read_bytes())
    except ValueError:
        return False
    least, most = set(FIRST_COLUMNS), set(Answer().to_dict())
    return isinstance(rows, list) and all(isinstance(row, dict) and least <= set(row) <= most for row in rows)


def check_embeddings_file(path: Path) -> None:
    if path.suffix != ".npy":
        raise LeafnetError(f"--embeddings {path} should end in .npy.")
    check_overwrite(path, is_earlier_output=_is_embeddings, option="--embeddings")


def write_embeddings(path: Path, embeddings: Sequence[np.ndarray | None]) -> None:
    """A row for each answer, of NaN where the image could not be read."""
    width = max((len(row) for row in embeddings if row is not None), default=0)
    missing = np.full(width, np.nan, "float32")
    with atomic_file(path) as file:
        np.save(file, [missing if row is None else row for row in embeddings])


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
