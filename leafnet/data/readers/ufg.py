"""The UFG layout: Cotton80, SoyLocal, SoyGlobal, SoyGene and SoyAgeing."""

import re
from collections.abc import Iterator
from pathlib import Path

from leafnet.data.index import Record
from leafnet.data.readers.folders import is_clutter
from leafnet.errors import LeafnetError
from leafnet.taxonomy import natural_order

# The class comes before the first underscore or hyphen: 1_5_train.png, GDC008-1-001_3_test.png, yd012_R1_1_test.png
FILE_NAME = re.compile(r"(?P<cultivar>[^_-]+)[_-].*_(?P<split>train|test)\.\w+", re.IGNORECASE)
ANNOTATION = re.compile(r"\s*(?P<name>\S.*?)\s+(?P<label>\d+)\s*")


def _named_images(folder: Path) -> Iterator[re.Match[str]]:
    for file in folder.iterdir():
        if not is_clutter(file.name) and (match := FILE_NAME.fullmatch(file.name)):
            yield match


def holds_ufg(folder: Path) -> bool:
    return (folder / "anno" / "train.txt").is_file() or any(_named_images(_image_folder(folder)))


def _image_folder(folder: Path) -> Path:
    return folder / "images" if (folder / "images").is_dir() else folder


def read_ufg(folder: Path, root: Path) -> list[Record]:
    """One subset's images that are on the disk, with paths from `root`.

    `anno/val.txt` repeats the test list, and is never read. A class is named as its files are, where they agree, so
    that copies with and without `anno/` give the same names.
    """
    images = _image_folder(folder)
    prefix = "" if images == root else f"{images.relative_to(root).as_posix()}/"
    if not (folder / "anno" / "train.txt").is_file():
        found = [Record(prefix + m[0], (m["cultivar"],), m["split"].lower()) for m in _named_images(images)]
        return sorted(found, key=lambda record: natural_order(record.path))
    listed = [(name, label, split) for split in ("train", "test") for name, label in _annotations(folder, split)]
    pairs = {(label, re.split("[_-]", name)[0]) for name, label, _ in listed}
    names = dict(pairs) if len(pairs) == len(dict(pairs)) == len({name for _, name in pairs}) else {}
    present = {file.name for file in images.iterdir()}
    found = [
        Record(prefix + name, (names.get(label, label),), split) for name, label, split in listed if name in present
    ]
    return sorted(found, key=lambda record: natural_order(record.path))


def _annotations(folder: Path, split: str) -> Iterator[tuple[str, str]]:
    file = folder / "anno" / f"{split}.txt"
    lines = file.read_text(encoding="utf-8-sig", errors="replace").splitlines() if file.exists() else []
    for number, line in enumerate(lines, start=1):
        if match := ANNOTATION.fullmatch(line):
            yield match["name"], match["label"]
        elif line.strip():
            raise LeafnetError(f"{file}, line {number}, should be a file name and a class number. Unpack it again.")
