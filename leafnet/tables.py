"""Reading tables as people save them, and writing tables whose text a spreadsheet shows as text."""

import codecs
import csv
import io
import itertools
import re
import shutil
import string
import tempfile
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import date, datetime, time
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, TextIO

from leafnet.errors import LeafnetError, listing
from leafnet.files import as_written, atomic_file

if TYPE_CHECKING:
    from python_calamine import CalamineSheet

WORKBOOKS = (".xlsx", ".xlsm", ".xls")
SUFFIXES = (".csv", ".tsv", *WORKBOOKS)
DELIMITERS = ",;\t|"
TITLE_ROWS = 30
PATH_HEADERS = (
    *("file", "filename", "file_name", "filepath", "file_path"),
    *("image", "image_name", "image_file", "image_path", "image_id", "img", "photo", "picture"),
)
# The column's letters in a worksheet's cell or merged range. A cell may leave them out.
CELL_COLUMN = re.compile(rb'(<(?:\w+:)?(?:c|mergeCell)\b(?:[^>]*? r(?:ef)?=")?)([A-Z]*)')
FORMULA = re.compile(r"'*[=+\-@\t\r]")
NEGATIVE_NUMBER = re.compile(r"-[0-9]*[.,]?[0-9]+([eE][+-]?[0-9]+)?")
# A leading zero, a positive number's last decimal zero and a positive exponent occur in names: 007, 1.10, 1E5.
NUMBER = re.compile(r"-(0|[1-9][0-9]*)(\.[0-9]+)?|(0|[1-9][0-9]*)(\.[0-9]*[1-9])?|-?[1-9](\.[0-9]+)?[eE]-[0-9]{1,2}")
EXCEL_DIGITS, EXCEL_FIRST_YEAR = 15, 1900
WORKBOOK_ROWS = 1_048_576

Row = Mapping[str, Any]
NumberedRows = Iterator[tuple[int, list[str]]]


def column_key(name: str) -> str:
    """Headers match whatever their case and spacing.

    >>> column_key(" Plant  ID ")
    'plant_id'
    """
    return "_".join(name.casefold().split())


@dataclass
class Table:
    """A table's header, and its rows as text with their line numbers. The rows can be read once.

    `header` holds each column's `column_key`, and `titles` its heading as typed.
    """

    path: Path
    header: list[str]
    rows: NumberedRows
    titles: list[str]

    def __contains__(self, name: str) -> bool:
        return column_key(name) in self.header

    def select(self, names: Sequence[str]) -> NumberedRows:
        """The named columns of every row that is not empty."""
        places = self.places(names)
        for line, cells in self.whole_rows():
            yield line, [cells[place].strip() for place in places]

    def places(self, names: Sequence[str]) -> list[int]:
        """The position of each named column."""
        for name in names:
            if name not in self:
                raise LeafnetError(f"{self.path} has no column '{name}'. Its columns are: {listing(self.header, 20)}.")
            if self.header.count(column_key(name)) > 1:
                raise LeafnetError(f"{self.path} has two columns called '{name}'. Rename or remove one.")
        return [self.header.index(column_key(name)) for name in names]

    def whole_rows(self) -> NumberedRows:
        """Every row that is not empty, with a cell for each heading."""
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
                yield line, cells


def open_table(path: Path, any_of: Collection[str], encoding: str = "utf-8-sig") -> Table:
    """Open a CSV, TSV or workbook at its header: the first row with a cell that reads as one of `any_of`.

    Where `path` is wanted and absent, the one column with a name in `PATH_HEADERS` is given that name.
    """
    if not path.is_file():
        raise LeafnetError(f"{path} is not a file. Check the path.")
    wanted = {column_key(name) for name in any_of}
    passed: list[list[str]] = []
    if table := _find_header(path, wanted, encoding, passed):
        return table
    option = "name it with --data.path_column (--path_column in predict and enroll)"
    if "path" in wanted and (table := _find_header(path, set(PATH_HEADERS), encoding, passed)):
        if len(found := [name for name in table.header if name in PATH_HEADERS]) > 1:
            raise LeafnetError(
                f"{path}: the images' column could be {' or '.join(found)}. Rename it 'path', or {option}."
            )
        table.header[table.header.index(found[0])] = "path"
        return table
    widest = max(passed, key=len, default=[])
    hint = (
        "Hidden sheets are not read" if _is_workbook(path) else "Cells may be separated by commas, semicolons or tabs"
    )
    raise LeafnetError(
        f"{path} has no column called {' or '.join(any_of)} in its first {TITLE_ROWS} rows; it has "
        f"{listing(widest, 20) or 'none'}. Add a header row, or rename the column"
        f"{f', or {option}' if 'path' in wanted else ''}. {hint}."
    )


def _is_workbook(path: Path) -> bool:
    return path.suffix.lower() in WORKBOOKS


def _find_header(path: Path, wanted: set[str], encoding: str, passed: list[list[str]]) -> Table | None:
    """The table whose header has a wanted name. The rows that were not that header are added to `passed`."""

    def search(rows: NumberedRows) -> Table | None:
        for _, cells in itertools.islice(rows, TITLE_ROWS):
            header = [column_key(cell) for cell in cells]
            if wanted.intersection(header):
                return Table(path, header, rows, [cell.strip() for cell in cells])
            passed.append([name for name in header if name])
        return None

    if _is_workbook(path):
        found = {name: table for name, rows in _visible_sheets(path).items() if (table := search(rows))}
        if len(found) > 1:
            raise LeafnetError(
                f"{path} has a table on each of the sheets {listing(found)}. Put their rows on one sheet, or hide "
                "the sheets that should not be read."
            )
        return next(iter(found.values()), None)
    complaints = []
    for delimiter in DELIMITERS:
        try:
            if table := search(_rows(path, delimiter, encoding)):
                return table
        except _BrokenQuotes as error:  # Expected under a separator that is not the file's.
            complaints.append(error)
    if len(complaints) == len(DELIMITERS):
        raise complaints[0]
    return None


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
                yield line, list(map(_unescaped, cells)) if "'" in "".join(cells) else cells
        except csv.Error as error:
            raise _BrokenQuotes(f"{path}, line {line + 1}: {error}. Check the quotation marks there.") from error


def _visible_sheets(path: Path) -> dict[str, NumberedRows]:
    from python_calamine import CalamineError, CalamineWorkbook, SheetTypeEnum, SheetVisibleEnum

    try:
        with CalamineWorkbook.from_filelike(_without_empty_columns(path)) as book:
            return {
                sheet.name: _sheet_rows(book.get_sheet_by_name(sheet.name, load_merged_cells=True))
                for sheet in book.sheets_metadata
                if sheet.visible == SheetVisibleEnum.Visible and sheet.typ == SheetTypeEnum.WorkSheet
            }
    except (CalamineError, zipfile.BadZipFile, zlib.error) as error:
        raise LeafnetError(f"{path} is not a readable workbook ({error}). Save it again, or as CSV.") from error


def _without_empty_columns(path: Path) -> io.BytesIO:
    """A workbook with its columns closed up. Calamine fills the rectangle out to the farthest cell, however stray."""
    if path.suffix.lower() == ".xls" or not zipfile.is_zipfile(path):
        return io.BytesIO(path.read_bytes())
    packed = io.BytesIO()
    with zipfile.ZipFile(path) as book, zipfile.ZipFile(packed, "w") as copy:
        for name in book.namelist():
            if name.endswith((".xml", ".rels")):
                copy.writestr(name, _close_up(book.read(name)) if "worksheets/" in name else book.read(name))
    packed.seek(0)
    return packed


def _close_up(sheet: bytes) -> bytes:
    used = {match[2] for match in CELL_COLUMN.finditer(sheet)}
    if b"" in used:  # A cell without an address follows its neighbour, so no column is known to be empty.
        return sheet
    names = (
        bytes(name) for size in (1, 2, 3) for name in itertools.product(string.ascii_uppercase.encode(), repeat=size)
    )
    moved = dict(zip(sorted(used, key=lambda name: (len(name), name)), names, strict=False))
    return CELL_COLUMN.sub(lambda match: match[1] + moved[match[2]], sheet)


def _sheet_rows(sheet: CalamineSheet) -> NumberedRows:
    from python_calamine import CellError

    def text(cell: object) -> str:
        if isinstance(cell, CellError):
            return cell.value
        return str(int(cell) if isinstance(cell, float) and cell.is_integer() else cell)

    if sheet.start is None:
        return
    # A plant's name merged down its rows belongs to each of them.
    merged = defaultdict(list)
    for (top, column), (bottom, _) in sheet.merged_cell_ranges:
        for row in range(top + 1, bottom + 1):
            merged[row].append(column)
    above: list[str] = []
    rows: Iterator[Sequence[object]] = sheet.iter_rows(preserve_errors=True)
    for row, values in enumerate(rows):
        cells = [""] * sheet.start[1] + [text(value) for value in values]
        for column in merged.get(row, []):
            cells[column : column + 1] = above[column : column + 1]
        above = cells
        yield row + 1, cells


class UserCell(str):
    """The text of a cell in a user's table. A workbook holds it as the number, date or boolean that it spells."""

    def value(self) -> str | float | bool | date | time:
        """The same text where a conversion could change its meaning.

        >>> [UserCell(text).value() for text in ("12", "1e-05", "TRUE", "2024-05-01", "007", "1.10", "1887-06-01")]
        [12.0, 1e-05, True, datetime.date(2024, 5, 1), '007', '1.10', '1887-06-01']
        """
        if self in ("True", "TRUE", "False", "FALSE"):
            return self.lower() == "true"
        if NUMBER.fullmatch(self) and (len(self) <= EXCEL_DIGITS or repr(float(self)) == self):
            return float(self)
        for kind in (date, datetime, time):
            with suppress(ValueError):
                moment = kind.fromisoformat(self)
                fits = getattr(moment, "year", EXCEL_FIRST_YEAR) >= EXCEL_FIRST_YEAR
                if str(moment) == self and fits and getattr(moment, "tzinfo", None) is None:
                    return moment
        return str(self)


def _escaped(cell: Any) -> Any:
    is_formula = isinstance(cell, str) and FORMULA.match(cell) and not NEGATIVE_NUMBER.fullmatch(cell)
    return f"'{cell}" if is_formula else cell


def _unescaped(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and FORMULA.match(cell) else cell


def columns_of(rows: Iterable[Row]) -> list[str]:
    return list(dict.fromkeys(name for row in rows for name in row))


def _csv_lines(columns: Sequence[str], rows: Iterable[Row]) -> Iterator[str]:
    line = io.StringIO()
    writer = csv.writer(line)
    for cells in itertools.chain[Sequence[Any]]([columns], ([row.get(name) for name in columns] for row in rows)):
        writer.writerow(map(_escaped, cells))
        yield line.getvalue()
        line.seek(0)
        line.truncate()


def csv_text(rows: Sequence[Row]) -> str:
    """Rows as CSV. Text that a spreadsheet would run as a formula gets an apostrophe, which reading takes off."""
    return "".join(_csv_lines(columns_of(rows), rows))


def write_csv(path: Path, rows: Iterable[Row], columns: Sequence[str] | None = None) -> None:
    with atomic_file(path) as file:
        stream_csv(file, rows, columns)


def stream_csv(file: IO[bytes], rows: Iterable[Row], columns: Sequence[str] | None = None) -> None:
    """Write `csv_text`. With `columns`, each row is written as it comes, and none is kept in memory."""
    if columns is None:
        rows = list(rows)
        columns = columns_of(rows)
    is_ascii = True
    for line in _csv_lines(columns, rows):
        # Excel needs the byte order mark to show accents; other readers are spared it where it changes nothing.
        if is_ascii and not line.isascii():
            is_ascii = False
            _prepend(file, codecs.BOM_UTF8)
        file.write(as_written(line).encode())


def _prepend(file: IO[bytes], start: bytes) -> None:
    with tempfile.SpooledTemporaryFile(1 << 20) as copy:
        file.seek(0)
        shutil.copyfileobj(file, copy)
        file.seek(0)
        file.write(start)
        copy.seek(0)
        shutil.copyfileobj(copy, file)


def write_workbook(file: IO[bytes], rows: Iterable[Row], columns: Sequence[str] | None = None) -> None:
    """Write one sheet of an xlsx file, with a fixed heading row and filters. No text becomes a formula."""
    from openpyxl import Workbook
    from openpyxl.cell import WriteOnlyCell
    from openpyxl.cell.cell import ILLEGAL_CHARACTERS_RE
    from openpyxl.styles import Font
    from openpyxl.utils import get_column_letter

    if columns is None:
        rows = list(rows)
        columns = columns_of(rows)
    book = Workbook(write_only=True)
    sheet = book.create_sheet("leafnet")

    def cell(value: Any) -> Any:
        if isinstance(value, UserCell):
            value = value.value()
        if not isinstance(value, str) or not value:
            return None if value == "" else value
        text = WriteOnlyCell(sheet, ILLEGAL_CHARACTERS_RE.sub("\N{REPLACEMENT CHARACTER}", as_written(value)))
        text.data_type = "s"
        return text

    # The widths come before any row in the file, so they are judged from the first rows.
    rest = iter(rows)
    first = list(itertools.islice(rest, 100))
    for number, name in enumerate(columns, start=1):
        longest = max([len(name) + 2, *(len(str(row.get(name) or "")) for row in first)])
        sheet.column_dimensions[get_column_letter(number)].width = min(longest, 50) + 2
    sheet.freeze_panes = "A2"
    headings = [cell(name) for name in columns]
    for heading in filter(None, headings):
        heading.font = Font(bold=True)
    sheet.append(headings)
    count = 1
    for count, row in enumerate(itertools.chain(first, rest), start=2):
        if count > WORKBOOK_ROWS:
            raise LeafnetError(f"A workbook holds at most {WORKBOOK_ROWS:,} rows. Write a .csv file instead.")
        sheet.append([cell(row.get(name)) for name in columns])
    sheet.auto_filter.ref = f"A1:{get_column_letter(max(len(columns), 1))}{count}"
    book.save(file)


def read_csv(path: Path) -> list[dict[str, str]]:
    """Read back what `write_csv` wrote."""
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            header, *rows = [list(map(_unescaped, row)) for row in csv.reader(file) if row] or [[]]
        if len(header) == 1 and set(header[0]) & set(DELIMITERS):
            raise ValueError("its cells are not separated by commas")
        if any(len(row) != len(header) for row in rows):
            raise ValueError("its rows do not match its header")
    except (ValueError, csv.Error) as error:
        raise LeafnetError(
            f"{path} is no longer as leafnet wrote it: {error}. A spreadsheet may have saved it. Restore the "
            "original, or save it as UTF-8 with commas between the cells and points in the numbers."
        ) from error
    return [dict(zip(header, row, strict=True)) for row in rows]
