"""What the readers need to know of a folder that `leafnet leaves` wrote."""

import posixpath
from collections import Counter
from pathlib import Path

from leafnet import tables
from leafnet.errors import LeafnetError

TABLE, COCO, PAGE = "leaves.csv", "leaves.json", "leaves.html"
OWN_COLUMNS = ("path", "source", "leaf", "left", "top", "right", "bottom")


class Crops:
    """The sheet that each crop in a folder came from. It is empty for any other folder."""

    def __init__(self, folder: Path) -> None:
        self._by_path: dict[str, str] = {}
        try:
            table = tables.open_table(folder / TABLE, ["path"])
        except LeafnetError:  # No such file, or a table of the user's own by that name.
            pass
        else:
            if all(name in table for name in OWN_COLUMNS):
                self._by_path = {path: source for _, (path, source) in table.select(["path", "source"])}
        counts = Counter(map(posixpath.basename, self._by_path))
        names = {posixpath.basename(path): source for path, source in self._by_path.items()}
        self._by_name = {name: source for name, source in names.items() if counts[name] == 1}

    def __bool__(self) -> bool:
        return bool(self._by_path)

    def sheet_of(self, path: str) -> str:
        """The source of the crop at `path`, even if it was moved to another class's folder; or else ""."""
        return self._by_path.get(path) or self._by_name.get(posixpath.basename(path), "")
