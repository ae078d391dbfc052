"""The folder that `leafnet leaves` writes: a crop of each leaf, their measurements, and a page of outlines."""

import json
import math
import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np

from leafnet.data.readers.crops import COCO, OWN_COLUMNS, PAGE, TABLE
from leafnet.data.readers.folders import is_clutter
from leafnet.data.readers.naming import PLANT_HEADERS
from leafnet.data.readers.photo_table import find_table
from leafnet.errors import LeafnetError
from leafnet.files import as_written, atomic_file, atomic_folder, write_text
from leafnet.images import UnreadableImage, in_parallel, usable_cores
from leafnet.inference.inputs import Inputs, Picture, expand
from leafnet.inference.outputs import carried_names
from leafnet.inference.references import to_jpeg
from leafnet.leaves import coco
from leafnet.leaves.finder import FINDER_VERSION, Leaf, Sheet, find_leaves
from leafnet.leaves.measures import crop_box, crop_leaf, measure_leaf
from leafnet.overwrite import check_overwrite
from leafnet.progress import progress
from leafnet.report.page import render
from leafnet.tables import column_key, write_csv

LOSSY_SUFFIXES = (".jpg", ".jpeg", ".jfif", ".heic", ".heif", ".avif")
MOST_WORKERS = 4  # Each may hold a scan of a gigabyte.
KEPT_WHOLE = "no leaf stands out from the rest of the photo, so it was kept whole"
OUTLINE_COLOURS = ((255, 0, 200), (0, 140, 255), (255, 90, 0))
LEFT_OUT_COLOUR = (255, 0, 0)


@dataclass
class CroppedSheet:
    """What became of one photo.

    Attributes:
        source: Its path.
        rows: Its rows of leaves.csv.
        leaves: How many leaves were found. A photo that was kept whole has none, and one row.
        notes: What is wrong with it, in plain words.
        error: Why it could not be read.
        preview: A JPEG of it with the outlines drawn.
        size: Its width and height, upright.
        annotations: Its leaves' outlines, as COCO has them.
    """

    source: str
    rows: list[dict[str, Any]] = field(default_factory=list)
    leaves: int = 0
    notes: list[str] = field(default_factory=list)
    error: str = ""
    preview: bytes | None = field(default=None, repr=False)
    size: tuple[int, int] = (0, 0)
    annotations: list[dict[str, Any]] = field(default_factory=list, repr=False)


@dataclass
class LeafFolder:
    """The result of `crop_leaves`. `warnings` name the files that were passed over."""

    path: Path
    sheets: list[CroppedSheet]
    warnings: list[str]

    @property
    def rows(self) -> list[dict[str, Any]]:
        """The rows of leaves.csv."""
        return [row for sheet in self.sheets for row in sheet.rows]

    def summary(self) -> list[str]:
        measured = [row for row in self.rows if row["leaf"]]
        photos = sum(sheet.leaves > 0 for sheet in self.sheets)
        lines = [f"Leaves found: {len(measured):,}, in {photos:,} of {len(self.sheets):,} photos."]
        if scales := sorted({f"{row['px_per_cm']:.4g}" for row in measured if "px_per_cm" in row}, key=float):
            lines.append(f"Pixels per cm: {scales[0]}{f' to {scales[-1]}' if len(scales) > 1 else ''}.")
        if unscaled := sum("px_per_cm" not in row for row in measured):
            lines.append(f"Measured in pixels only: {unscaled:,}. For centimetres, give --px_per_cm.")
        return lines


class _Job(NamedTuple):
    """A photo, its crops' path without the leaf's number, and the scale that was given for it."""

    picture: Picture
    stem: str
    px_per_cm: float | None


def crop_leaves(
    inputs: Inputs,
    output: str | os.PathLike[str],
    px_per_cm: float | None = None,
    path_column: str = "path",
    encoding: str = "utf-8-sig",
) -> LeafFolder:
    """Find, crop and measure the leaves in photos, and write a folder that `leafnet fit` can read.

    Args:
        inputs: Images, folders or tables. Class folders and a table's columns carry over.
        output: A new or empty folder, for the crops, leaves.csv, leaves.json and leaves.html.
        px_per_cm: The scale. By default it is a table's column of that name, or else a scanner's own resolution.
        path_column: A table's column of image paths.
        encoding: A table's text encoding.

    A photo that cannot be read is passed over, and its `CroppedSheet` holds the `error`.

    Example:
        for row in crop_leaves("scans", "crops").rows:
            print(row["source"], row["leaf"], row["area_cm2"])
    """
    folder = Path(output).expanduser()
    if folder.exists() and not (folder.is_dir() and all(is_clutter(entry.name) for entry in folder.iterdir())):
        raise LeafnetError(f"{folder} exists, and is not an empty folder. Give another --output, or move it.")
    check_overwrite(folder / TABLE)
    if px_per_cm is not None:
        px_per_cm = _scale(px_per_cm, "--px_per_cm")
    jobs, warnings = _plan(inputs, px_per_cm, path_column, encoding)
    # Smaller previews keep the page of a large collection light enough to open.
    side = round(min(900, max(240, 9000 / math.sqrt(len(jobs)))))
    with atomic_folder(folder) as draft:
        done = in_parallel(lambda job: _crop_sheet(job, draft, side), jobs, min(usable_cores(), MOST_WORKERS))
        result = LeafFolder(folder, list(progress(done, "Finding leaves", len(jobs))), warnings)
        _write_tables(result, jobs, draft)
        photos = [(sheet.source, sheet.size, sheet.annotations) for sheet in result.sheets if not sheet.error]
        write_text(draft / COCO, json.dumps(coco.document(photos)))
        write_text(draft / PAGE, render("leaves.html", "Leaves", f"leaf finder {FINDER_VERSION}", folder=result))
    return result


def _scale(value: str | float, name: str) -> float:
    if re.fullmatch(r"[1-9][0-9]{0,2},[0-9]{3}", text := str(value).strip()):
        raise LeafnetError(
            f"{name} is {text}, which could mean {text.replace(',', '')} or {text.replace(',', '.')}. "
            "Write it as one of those."
        )
    try:
        scale = float(text.replace(",", "."))
    except ValueError:
        scale = math.nan
    if not 0.01 <= scale <= 1e6:
        raise LeafnetError(
            f"{name} is {value}. Give the number of pixels in one centimetre, such as 118.1 for 300 dpi."
        )
    return scale


def _plan(inputs: Inputs, px_per_cm: float | None, path_column: str, encoding: str) -> tuple[list[_Job], list[str]]:
    """A job for each photo. Its crops keep the photo's path below the folder or table that named it."""
    given = [inputs] if isinstance(inputs, str | os.PathLike) else inputs
    items = list(given) if isinstance(given, list | tuple) else [given]
    jobs: list[_Job] = []
    warnings: list[str] = []
    taken: set[str] = set()
    for item in items:
        base = None
        if isinstance(item, str | os.PathLike):
            base = Path(item).expanduser()
            item = (base.is_dir() and find_table(base)) or item
            base = base if base.is_dir() else base.parent
        pictures, notes = expand(item, path_column=path_column, encoding=encoding)
        warnings += notes
        for picture in pictures:
            if isinstance(picture.source, str | os.PathLike):
                file = Path(picture.source)
                is_below = base is not None and file.is_relative_to(base) and ".." not in file.relative_to(base).parts
                relative = file.relative_to(base) if base and is_below else Path(file.name)
                stem, name = as_written(relative.as_posix()).removesuffix(file.suffix), str(file)
            else:
                stem, name = f"image{len(jobs)}", f"<image {len(jobs)}>"
            stem = _unused(stem, taken)
            scale = px_per_cm
            for heading, cell in picture.cells:
                if scale is None and cell and column_key(heading) == "px_per_cm":
                    scale = _scale(cell, f"px_per_cm of {name}")
            jobs.append(_Job(picture._replace(name=name), stem, scale))
    if not jobs:
        raise LeafnetError("No image was given. Give images, folders or tables.")
    return jobs, warnings


def _unused(stem: str, taken: set[str]) -> str:
    """A stem that no other photo has, even on a disk that ignores case, and that tables keep as it is."""
    # A leading dot would hide a file, and a table escapes a path that starts as a formula does.
    stem = re.sub(r"^[=+\-@'.]", r"_\g<0>", stem.replace("\\", "_").strip()) or "_"
    chosen, copy = stem, 1
    while chosen.casefold() in taken:
        chosen = f"{stem}-{(copy := copy + 1)}"
    taken.add(chosen.casefold())
    return chosen


def _crop_sheet(job: _Job, folder: Path, preview_side: int) -> CroppedSheet:
    name = job.picture.name
    suffix = ".jpg" if name.lower().endswith(LOSSY_SUFFIXES) else ".png"
    try:
        sheet = find_leaves(job.picture.source)
        result = CroppedSheet(name, leaves=len(sheet.leaves), notes=sheet.problems, size=sheet.size)
        result.preview = _preview(sheet, preview_side)
        if not sheet.leaves and not sheet.is_plain:
            result.notes = [KEPT_WHOLE, *sheet.problems]
            _save(sheet.pixels(1), folder / (path := f"{job.stem}_whole{suffix}"))
            result.rows.append(dict(zip(OWN_COLUMNS, (path, name, None, 0, 0, *sheet.size), strict=True)))
        for number, leaf in enumerate(sheet.leaves, 1):
            _save(crop_leaf(sheet, leaf), folder / (path := f"{job.stem}_{number}{suffix}"))
            row = dict(zip(OWN_COLUMNS, (path, name, number, *crop_box(sheet, leaf)), strict=True))
            result.rows.append(row | measure_leaf(sheet, leaf, job.px_per_cm))
            result.annotations.append(coco.annotation(leaf) | {"crop": path})
    except UnreadableImage as error:
        return CroppedSheet(name, error=str(error))
    return result


def _save(pixels: np.ndarray, file: Path) -> None:
    """Encode RGB pixels, which are spent: Pillow would need a second copy of a large scan."""
    quality = [cv2.IMWRITE_JPEG_QUALITY, 95] if file.suffix == ".jpg" else []
    _, contents = cv2.imencode(file.suffix, cv2.cvtColor(pixels, cv2.COLOR_RGB2BGR, pixels), quality)
    with atomic_file(file) as opened:
        opened.write(contents.data)


def _preview(sheet: Sheet, side: int) -> bytes:
    scale = side / max(sheet.size)
    size = [max(1, round(length * scale)) for length in sheet.size]
    pixels = cv2.resize(sheet.pixels(scale), size, interpolation=cv2.INTER_AREA if scale < 1 else cv2.INTER_LINEAR)

    def draw(lines: list[np.ndarray], label: str, colour: tuple[int, int, int]) -> None:
        fine = [np.round((line * scale - 0.5) * 8).astype(np.int32) for line in lines]
        cv2.polylines(pixels, fine, True, colour, thickness=1 + (side > 500), lineType=cv2.LINE_AA, shift=3)
        left, top = np.rint(lines[0].min(axis=0) * scale).astype(int).tolist()
        cv2.putText(pixels, label, (left, max(14, top)), cv2.FONT_HERSHEY_SIMPLEX, 0.55, colour, 2, cv2.LINE_AA)

    for leaf, _ in sheet.left_out:
        left, top, right, bottom = leaf.box
        room = 3 / scale
        draw([Leaf.from_box((left - room, top - room, right + room, bottom + room)).outline], "?", LEFT_OUT_COLOUR)
    for number, leaf in enumerate(sheet.leaves, 1):
        lines = [leaf.outline, *leaf.holes, leaf.blade.outline]
        draw(lines, str(number), OUTLINE_COLOURS[number % len(OUTLINE_COLOURS)])
    return to_jpeg(pixels)


def _write_tables(result: LeafFolder, jobs: list[_Job], folder: Path) -> None:
    """leaves.csv; and labels.csv, with the columns of the user's table as they were, for `fit` to read."""
    headings = {column_key(heading) for job in jobs for heading, _ in job.picture.cells}
    names_plants = not headings.isdisjoint(("group", *PLANT_HEADERS))
    own = {"photo_note", *(name for row in result.rows for name in row)}
    # A measure's name in centimetres is leafnet's even where there is no scale.
    own |= {name.removesuffix("_px") + unit for name in own if name.endswith("_px") for unit in ("_cm", "_cm2")}
    names = carried_names(["group", *(heading for job in jobs for heading, _ in job.picture.cells)], own, "sheet_")
    labels = []
    for job, sheet in zip(jobs, result.sheets, strict=True):
        cells = {
            heading: cell for heading, cell in job.picture.cells if column_key(heading) not in ("path", "px_per_cm")
        }
        if not names_plants:
            cells["group"] = sheet.source
        for row in sheet.rows:
            labels.append({"path": row["path"], **cells})
            row["photo_note"] = "; ".join(sheet.notes)
            row |= {names[heading]: cell for heading, cell in cells.items()}
    if not labels:
        write_text(folder / TABLE, ",".join(OWN_COLUMNS) + "\r\n")
        return
    # The fullest row sets the order of the columns, so that it does not depend on which photo comes first.
    rows = result.rows
    fullest = max(rows, key=len)
    blank = dict.fromkeys(fullest)
    write_csv(folder / TABLE, [blank | row for row in rows])
    if headings:
        write_csv(folder / "labels.csv", labels)
