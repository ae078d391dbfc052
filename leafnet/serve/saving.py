"""The folder of `leafnet serve --save`: the plants that a person named, as a collection that `leafnet fit` reads."""

import io
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import date
from pathlib import Path

import cv2
import numpy as np
import xxhash
from filelock import FileLock
from PIL import Image

from leafnet.data.readers.collection import PAGE_KEY, SAVED_COLUMNS
from leafnet.data.readers.folders import is_clutter, is_image
from leafnet.data.readers.photo_table import NOT_A_NAME, PhotoTable
from leafnet.errors import LeafnetError
from leafnet.files import atomic_file
from leafnet.images import UnreadableImage, load_square
from leafnet.leaves.finder import Sheet, find_leaves
from leafnet.leaves.outlines import outline_mask
from leafnet.preprocessing import TRACED_SIDE
from leafnet.serve.plants import Upload
from leafnet.tables import column_key, columns_of, write_csv
from leafnet.taxonomy import Taxonomy, clean_name, loose_name

PHOTOS, ORIGINALS = "photos", ".originals"  # A fit passes over hidden folders.
PAINTED_SIDE, FILL_SIDE = 4000, 400
RIM = 0.01  # Of the photo's longer side. It covers the shadow of a leaf that is painted out.


class SavedPlants:
    """A folder with `labels.csv`. A plant's rows are replaced whenever it is named again, and other rows stay.

    Example:
        with open("leaf.jpg", "rb") as file:
            SavedPlants(Path("confirmed"), taxonomy).put("a1", "row 3", ["Gamay"], [Upload("leaf.jpg", file)])
    """

    def __init__(self, folder: Path, taxonomy: Taxonomy, finds_leaves: bool = True) -> None:
        self.folder, self.table, self.taxonomy = folder, folder / "labels.csv", taxonomy
        self.finds_leaves = finds_leaves
        self.columns = list(dict.fromkeys(["path", *taxonomy.ranks, "plant", "group", *SAVED_COLUMNS]))
        # A labels.csv among someone's class folders would hide them from a fit.
        is_used = folder.exists() and (folder.is_file() or not all(is_clutter(each.name) for each in folder.iterdir()))
        if is_used and not self.table.is_file():
            raise LeafnetError(f"{folder} holds other files. Give --save a new folder, or one that it made before.")
        if self.table.is_file():
            self._read()
        else:
            write_csv(self.table, [], self.columns)

    def put(self, key: str, plant: str, lineage: Sequence[str], uploads: Sequence[Upload]) -> None:
        """Save a plant's photos under its name, which is last in `lineage`. Only a new class needs coarser ranks."""
        with self._editing() as rows:
            others = [row for row in rows if row[PAGE_KEY] != key]
            ranks, plant = self._ranks(lineage, others), clean_name(plant)
            # A fit keeps a `group` together however few plants there are. It would name one from `plant` in this way.
            group = f"{ranks[self.taxonomy.ranks[-1]]}/{plant}"
            cells = {"plant": plant, "group": group} | ranks | {"named_on": date.today().isoformat(), PAGE_KEY: key}
            added = {}
            for upload in uploads:
                if path := self._store(upload):
                    added[path] = {"path": path} | cells | {"file_sent": upload.name}
            # A photo has one name: the one that it was given last.
            earlier = {row["path"]: row for row in rows}
            rows[:] = [row for row in others if row["path"] not in added]
            rows += [earlier.get(path, {}) | row for path, row in added.items()]
        if not added:  # Its earlier photos have gone all the same, since she took them out.
            raise LeafnetError("None of these photos has a leaf to learn from, so nothing was saved.")

    def remove(self, key: str) -> None:
        with self._editing() as rows:
            rows[:] = [row for row in rows if row[PAGE_KEY] != key]

    def _ranks(self, lineage: Sequence[str], rows: list[dict[str, str]]) -> dict[str, str]:
        """A name at each rank, spelled as the model or an earlier row spells it, lest a fit take it for another."""
        names = [clean_name(name) for name in lineage]
        if names and (known := self.taxonomy.find(names[-1])) is not None:
            return dict(zip(self.taxonomy.ranks, self.taxonomy.lineages[known], strict=True))
        if len(names) != len(self.taxonomy.ranks) or not all(names) or any(map(NOT_A_NAME.fullmatch, names)):
            raise LeafnetError(f"A new class needs a name for each of these: {', '.join(self.taxonomy.ranks)}.")
        ranks = {}
        for rank, name in zip(self.taxonomy.ranks, names, strict=True):
            in_use = [*self.taxonomy.names(rank), *(row[rank] for row in rows)]
            ranks[rank] = next((each for each in in_use if loose_name(each) == loose_name(name)), name)
        return ranks

    def _read(self) -> list[dict[str, str]]:
        """The rows as a fit reads them, since a spreadsheet may have saved the table in its own way."""
        table, own = PhotoTable(self.table), {column_key(name): name for name in self.columns}
        if missing := [name for name in self.columns if name not in table]:
            raise LeafnetError(
                f"{self.table} has no column '{missing[0]}', so it was not saved by a model like this one. "
                "Give --save a new folder."
            )
        return [
            {"path": path} | {own.get(column_key(title), title): cell for title, cell in cells}
            for path, cells in zip(table.cells("path"), table.own_cells(), strict=True)
        ]

    @contextmanager
    def _editing(self) -> Iterator[list[dict[str, str]]]:
        """The table's rows, to be changed in place. It is read each time, since a person may have corrected it."""
        with FileLock(self.folder / ".labels.lock"):
            rows = self._read()
            before = {row["path"] for row in rows}
            yield rows
            write_csv(self.table, rows, columns_of(rows) or self.columns)
            dropped = before - {row["path"] for row in rows}
            for file in (self.folder / PHOTOS).glob("*"):
                if f"{PHOTOS}/{file.name}" in dropped:
                    file.unlink()
                    for original in (self.folder / ORIGINALS).glob(f"{file.stem}.*"):
                        original.unlink()

    def _store(self, upload: Upload) -> str | None:
        """Write a photo under a name that its contents give. One with nothing to learn from is passed over."""
        original = contents = upload.read()
        suffix = original_suffix = Path(upload.name).suffix.lower() if is_image(upload.name) else ".jpg"
        try:
            if self.finds_leaves or upload.left_out:
                sheet = find_leaves(original, TRACED_SIDE)
                # Where no leaf stands out from a busy ground, a fit learns the whole photo.
                if (sheet.leaves or sheet.is_plain) and upload.left_out >= set(range(len(sheet.leaves))):
                    return None
                if upload.left_out:
                    contents, suffix = painted_out(sheet, upload.left_out), ".jpg"
            else:
                load_square(original, 64, "pad")
        except UnreadableImage:
            return None
        stem = xxhash.xxh3_64_hexdigest(contents)
        files = {f"{PHOTOS}/{stem}{suffix}": contents}
        if upload.left_out:
            files[f"{ORIGINALS}/{stem}{original_suffix}"] = original
        for path, written in files.items():
            with atomic_file(self.folder / path) as file:
                file.write(written)
        return f"{PHOTOS}/{stem}{suffix}"


def painted_out(sheet: Sheet, left_out: frozenset[int]) -> bytes:
    """A JPEG in which the ground covers some leaves. A fit would otherwise find them, and learn them under the name."""
    pixels, covered = sheet.picture.region(min(1, PAINTED_SIDE / max(sheet.size)))
    outlines = dict(enumerate(leaf.outline for leaf in sheet.leaves))
    unwanted = outline_mask([outlines[leaf] for leaf in outlines if leaf in left_out], pixels, covered)
    kept = outline_mask([outlines[leaf] for leaf in outlines if leaf not in left_out], pixels, covered)
    rim = np.ones((2 * round(RIM * max(pixels.shape)) + 1,) * 2, np.uint8)

    # The ground is continued from around all the leaves, on a small copy, since it has no detail that matters.
    scale = min(1, FILL_SIDE / max(pixels.shape))
    small, hidden = (
        cv2.resize(each, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA)
        for each in (pixels, 255 * cv2.dilate(unwanted | kept, rim))
    )
    ground = cv2.resize(cv2.inpaint(small, hidden, 5, cv2.INPAINT_TELEA), pixels.shape[1::-1])
    np.copyto(pixels, ground, where=(cv2.dilate(unwanted, rim) > kept)[..., None])
    contents = io.BytesIO()
    Image.fromarray(pixels).save(contents, "JPEG", quality=95)
    return contents.getvalue()
