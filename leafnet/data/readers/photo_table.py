"""A user's table with a row for each image. Every command reads one through this class."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path

from leafnet import tables
from leafnet.data.readers.paths import ImageFinder
from leafnet.errors import LeafnetError, listing
from leafnet.taxonomy import clean_name

# A formula's error, in Excel's commoner languages or LibreOffice; or a ditto mark.
NOT_A_NAME = re.compile(r"#(N/A|N/D|NV|[^\s#]+[!?])|Err:\d+|\"|''|\N{DITTO MARK}|[Dd]itto")
WHOLE_NUMBER = re.compile(r"(-?\d+)(?:[.,]0+)?")


def find_table(root: Path) -> Path | None:
    """The table that `root` is, or holds as `labels.csv`, `.tsv` or `.xlsx`."""
    if root.is_file():
        return root
    found = sorted(file for file in root.glob("[lL][aA][bB][eE][lL][sS].*") if file.suffix.lower() in tables.SUFFIXES)
    if len(found) > 1:
        raise LeafnetError(f"{root} holds {listing(file.name for file in found)}. Give the path of the one to use.")
    return found[0] if found else None


class PhotoTable:
    """All of a table's cells. Columns are named whatever their case and spacing, and paths start from its folder."""

    def __init__(self, file: Path, path_column: str = "path", encoding: str = "utf-8-sig") -> None:
        self.file, self.path_column, self.finder = file, path_column, ImageFinder(file.parent)
        self._table = tables.open_table(file, [path_column], encoding)
        self.header, self._rows = self._table.header, list(self._table.whole_rows())

    def __len__(self) -> int:
        return len(self._rows)

    def __contains__(self, column: str) -> bool:
        return column in self._table

    def line(self, row: int) -> int:
        return self._rows[row][0]

    def error(self, row: int, message: str) -> LeafnetError:
        return LeafnetError(f"{self.file}, line {self.line(row)}: {message}")

    def cells(self, column: str) -> list[str]:
        (place,) = self._table.places([column])
        return [cells[place].strip() for _, cells in self._rows]

    def drop(self, is_unwanted: Callable[[str], bool]) -> list[str]:
        """Remove the rows whose path, as typed, is unwanted, and return those paths."""
        marked = [(path, is_unwanted(path)) for path in self.cells(self.path_column)]
        self._rows = [row for row, (_, unwanted) in zip(self._rows, marked, strict=True) if not unwanted]
        return [path for path, unwanted in marked if unwanted]

    @cached_property
    def paths(self) -> list[str]:
        """Each image, as the disk spells it."""
        return [cell and self.finder.find(cell) for cell in self.cells(self.path_column)]

    def own_cells(self) -> list[tuple[tuple[str, str], ...]]:
        """Each row's cells under headings of their own, to be carried into an output that has a `path` already."""
        titles, places = self._table.titles, dict[str, int]()
        for place, title in enumerate(titles):
            if not (tables.column_key(title) == tables.column_key(self.path_column) == "path"):
                places[title if title and title not in places else f"{title or 'column'} {place + 1}"] = place
        return [
            tuple((title, cells[place]) for title, place in places.items() if titles[place] or cells[place])
            for _, cells in self._rows
        ]

    def filled(self, column: str, values: list[str]) -> list[str]:
        if "" in values:
            raise self.error(values.index(""), f"'{column}' is empty. Fill it in, or remove the row.")
        return values

    def names(self, column: str) -> list[str]:
        """A column of taxa, plants or sittings. What a spreadsheet put there in place of a name is refused."""
        cells = self.cells(column)
        cleaned = {cell: clean_name(cell) for cell in dict.fromkeys(cells)}
        numbers: dict[str, str] = {}
        for cell, name in cleaned.items():
            if NOT_A_NAME.fullmatch(name):
                raise self.error(cells.index(cell), f"'{column}' holds {name}. Write the name, or remove the row.")
            if (number := WHOLE_NUMBER.fullmatch(name)) and (other := numbers.setdefault(number[1], name)) != name:
                raise self.error(
                    cells.index(cell),
                    f"'{column}' holds both '{other}' and '{name}'. Write them alike, or give one another name.",
                )
        return [cleaned[cell] for cell in cells]

    def check_groups(self, column: str, classes: Sequence[str]) -> None:
        """Refuse a column of plants or sittings that gives each only on its first row."""
        groups = self.names(column)
        if max(Counter(pair for pair in zip(classes, groups, strict=True) if pair[1]).values(), default=0) > 1:
            return
        for row in range(1, len(groups)):
            if groups[row - 1] and not groups[row] and classes[row - 1] == classes[row]:
                raise self.error(
                    row,
                    f"'{column}' is empty below '{groups[row - 1]}', and each {column} is typed only once. Fill it in "
                    f"on every row, so that the images of one {column} stay together.",
                )

    def unlisted_warnings(self) -> list[str]:
        """A table called `labels` should list its whole folder. Any other may be meant to list only a part."""
        unlisted = self.finder.unlisted(self.paths) if self.file.stem.lower() == "labels" else []
        warning = (
            f"{self.file.name} does not list {len(unlisted):,} of the images in its folder, so they were left out: "
            f"{listing(unlisted)}. Add a row for each that you need."
        )
        return ([warning] if unlisted else []) + self.finder.warnings
