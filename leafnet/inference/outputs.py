"""Writing answers and embeddings."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from leafnet.errors import LeafnetError
from leafnet.files import as_written
from leafnet.inference.answers import Answer
from leafnet.inference.inputs import Picture
from leafnet.overwrite import check_overwrite, output_file
from leafnet.tables import Row, UserCell, column_key, stream_csv, write_workbook
from leafnet.taxonomy import Taxonomy

TABLE_SUFFIXES = (".csv", ".xlsx", ".json")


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


def carried_names(headings: Iterable[str], own: Iterable[str], prefix: str = "your_") -> dict[str, str]:
    """The name in the output of each of a user's columns. One that clashes with leafnet's `own` gets `prefix`.

    >>> carried_names(["Row", "Label"], own=["path", "label"])
    {'Row': 'Row', 'Label': 'your_Label'}
    """
    names = {heading: heading for heading in headings}
    reserved = set(map(column_key, own))
    for heading in names:
        if column_key(heading) in reserved:
            while names[heading] in (*names, *(name for other, name in names.items() if other != heading)):
                names[heading] = prefix + names[heading]
    return names


def carried_cells(cells: Iterable[tuple[str, str]], names: Mapping[str, str]) -> Row:
    return {names[heading]: UserCell(text) for heading, text in cells}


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


def check_table_file(path: Path, option: str = "--output") -> None:
    """Refuse, before any work, a file that `write_table` cannot write or must not replace."""
    if path.suffix.lower() not in TABLE_SUFFIXES:
        raise LeafnetError(f"{option} {path} should end in .csv, .xlsx or .json.")
    check_overwrite(path, option)


def write_table(path: Path, rows: Iterable[Row], columns: Sequence[str]) -> None:
    """Write CSV, xlsx or JSON, by the file's ending, without holding the rows in memory."""
    with output_file(path) as file:
        if path.suffix.lower() == ".csv":
            stream_csv(file, rows, columns)
        elif path.suffix.lower() == ".xlsx":
            write_workbook(file, rows, columns)
        else:
            file.writelines(as_written(part).encode() for part in _json_parts(rows))


def _json_parts(rows: Iterable[Row]) -> Iterator[str]:
    yield "["
    for number, row in enumerate(rows):
        yield (",\n" if number else "\n") + json.dumps(row, ensure_ascii=False, default=str)
    yield "\n]\n"


def check_embeddings_file(path: Path) -> None:
    if path.suffix != ".npy":
        raise LeafnetError(f"--embeddings {path} should end in .npy.")
    check_overwrite(path, "--embeddings")


def write_embeddings(path: Path, embeddings: Sequence[np.ndarray | None]) -> None:
    """A row for each answer, of NaN where the image could not be read."""
    width = max((len(row) for row in embeddings if row is not None), default=0)
    missing = np.full(width, np.nan, "float32")
    with output_file(path, "--embeddings") as file:
        np.save(file, [missing if row is None else row for row in embeddings])
