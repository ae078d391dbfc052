"""Reading tables as people save them, and writing CSV that a spreadsheet shows as text."""

import csv
import io
import itertools
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TextIO

from leafnet.errors import LeafnetError, listing
from leafnet.files import write_text

WORKBOOKS = (".xlsx", ".xlsm", ".xls")
SUFFIXES = (".csv", ".tsv", *WORKBOOKS)
TITLE_ROWS = 30
FORMULA = re.compile(r"'*[=+\-@\t\r]")

NumberedRows = Iterator[tuple[int, list[str]]]


def column_key(name: str) -> str:
    """Headers match whatever their case and spacing.

    >>> column_key(" Plant  ID ")
    'plant_id'
    """
    return "_".join(name.casefold().split())


@dataclass
class Table:
    """A table's header, and its rows as text with their line numbers. The rows can be read once."""

    path: Path
    header: list[str]
    rows: NumberedRows

    def __contains__(self, name: str) -> bool:
        return column_key(name) in self.header

    def select(self, names: Sequence[str]) -> NumberedRows:
        """The named columns of every row that is not empty."""
        for name in names:
            if name not in self:
                raise LeafnetError(f"{self.path} has no column '{name}'. Its columns are: {listing(self.header, 20)}.")
            if self.header.count(column_key(name)) > 1:
                raise LeafnetError(f"{self.path} has two columns called '{name}'. Rename or remove one.")
        places = [self.header.index(column_key(name)) for name in names]
        width = len(self.header)
        for line, cells in self.rows:
            if len(cells) < width:
                cells += [""] * (width - len(cells))
            elif len(cells) > width and any(map(str.strip, cells[width:])):
                raise LeafnetError(
                    f"{self.path}, line {line}, has {len(cells)} cells under {width} headings. "
                    "Put quotes around text that holds the separator."
                )
            if any(map(str.strip, cells)):
                yield line, [cells[place].strip() for place in places]


def open_table(path: Path, any_of: Collection[str], encoding: str = "utf-8-sig") -> Table:
    """Open a CSV, TSV or xlsx file at its header: the first row with a cell that reads as one of `any_of`."""
    if not path.is_file():
        raise LeafnetError(f"{path} is not a file. Check the path.")
    wanted = {column_key(name) for name in any_of}
    readings = _sheets(path) if path.suffix.lower() in WORKBOOKS else (_rows(path, mark, encoding) for mark in ",;\t|")
    complaints = []
    for rows in readings:
        try:
            for _, cells in itertools.islice(rows, TITLE_ROWS):
                header = [column_key(cell) for cell in cells]
                if wanted.intersection(header):
                    return Table(path, header, rows)
        except _BrokenQuotes as error:  # Expected under a separator that is not the file's.
            complaints.append(error)
    if len(complaints) == 4:
        raise complaints[0]
    raise LeafnetError(
        f"{path} has no column called {' or '.join(any_of)} in its first {TITLE_ROWS} rows. Add a header row, or "
        "rename the column. Cells may be separated by commas, semicolons or tabs."
    )


class _BrokenQuotes(LeafnetError):
    pass


@contextmanager
def open_text(path: Path, encoding: str) -> Iterator[TextIO]:
    try:
        with path.open(encoding=encoding, newline="") as file:
            yield file
    except (UnicodeError, LookupError) as error:
        raise LeafnetError(
            f"{path} cannot be read as {encoding.removesuffix('-sig')} text ({error}). Save it as 'CSV UTF-8', or "
            "name its encoding with the `encoding` option (Excel on Windows writes cp1252, or utf-16 for Unicode text)."
        ) from error


def _rows(path: Path, delimiter: str, encoding: str) -> NumberedRows:
    line = 0
    with open_text(path, encoding) as file:
        reader = csv.reader(file, delimiter=delimiter, skipinitialspace=True, strict=True)
        try:
            for cells in reader:
                line = reader.line_num
                yield line, cells
        except csv.Error as error:
            raise _BrokenQuotes(f"{path}, line {line + 1}: {error}. Check the quotation marks there.") from error


def _sheets(path: Path) -> Iterator[NumberedRows]:
    from python_calamine import CalamineError, CalamineWorkbook

    def text(cell: object) -> str:
        return str(int(cell) if isinstance(cell, float) and cell.is_integer() else cell)

    try:
        with CalamineWorkbook.from_path(path) as book:
            sheets = [book.get_sheet_by_name(name, load_merged_cells=True) for name in book.sheet_names]
    except CalamineError as error:
        raise LeafnetError(f"{path} is not a readable workbook ({error}). Save it again, or as CSV.") from error
    for sheet in sheets:
        rows: list[Any] = sheet.to_python(skip_empty_area=False)
        # A plant's name merged down its rows belongs to each of them.
        for (top, column), (bottom, _) in sheet.merged_cell_ranges:
            for row in rows[top + 1 : bottom + 1]:
                row[column : column + 1] = rows[top][column : column + 1]
        yield enumerate(([text(cell) for cell in row] for row in rows), start=1)


def csv_text(rows: Sequence[Mapping[str, Any]]) -> str:
    """Rows as CSV. Text that a spreadsheet would run as a formula gets an apostrophe, which `read_csv` takes off."""
    names = list(dict.fromkeys(name for row in rows for name in row))
    text = io.StringIO()
    writer = csv.writer(text)
    for cells in itertools.chain[Sequence[Any]]([names], ([row.get(name) for name in names] for row in rows)):
        writer.writerow(f"'{cell}" if isinstance(cell, str) and FORMULA.match(cell) else cell for cell in cells)
    return text.getvalue()


def write_csv(path: Path, rows: Sequence[Mapping[str, Any]]) -> None:
    text = csv_text(rows)
    # Excel needs the byte order mark to show accents; other readers are spared it where it changes nothing.
    write_text(path, text if text.isascii() else "\ufeff" + text)


def read_csv(path: Path) -> list[dict[str, str]]:
    """Read back what `write_csv` wrote."""

    def restore(cell: str) -> str:
        return cell[1:] if cell.startswith("'") and FORMULA.match(cell) else cell

    with path.open(encoding="utf-8-sig", newline="") as file:
        return [{restore(name): restore(cell) for name, cell in row.items()} for row in csv.DictReader(file)]
