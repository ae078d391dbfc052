"""Reading tables as people save them, and writing CSV that a spreadsheet shows as text."""

import csv
import io
import itertools
import re
import string
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, TextIO

from leafnet.errors import LeafnetError, listing
from leafnet.files import write_text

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
                return Table(path, header, rows)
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
                yield line, cells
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


def _sheet_rows(sheet: "CalamineSheet") -> NumberedRows:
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

    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            header, *rows = [[restore(cell) for cell in row] for row in csv.reader(file) if row] or [[]]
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
