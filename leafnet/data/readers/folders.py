"""Class folders, with or without train, val and test above them."""

import os
import re
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

from leafnet.data.index import SPLIT_NAMES, Index, Record
from leafnet.data.readers.crops import COCO, PAGE, TABLE, Crops
from leafnet.data.readers.naming import PLANT_HEADERS, build_index, ranks_among
from leafnet.errors import LeafnetError, listing
from leafnet.images import FORMATS, SUFFIXES, holds_image
from leafnet.tables import column_key
from leafnet.taxonomy import clean_name, natural_order

SYSTEM_FILES = frozenset({"__macosx", "thumbs.db", "desktop.ini", "@eadir", "$recycle.bin", "__pycache__"})
# A data set may have one of these beside every image. They are not opened, to keep large trees fast.
SIDECARS = (".xml", ".xmp", ".json", ".txt", ".thm")


def is_clutter(name: str) -> bool:
    return name.startswith(".") or name.casefold() in SYSTEM_FILES


def is_image(name: str) -> bool:
    return name[name.rfind(".") :].lower() in SUFFIXES


def subfolders(folder: Path) -> list[Path]:
    if not folder.is_dir():
        return []
    with os.scandir(folder) as entries:
        return sorted(Path(entry) for entry in entries if entry.is_dir() and not is_clutter(entry.name))


def walk(folder: Path, prefix: str = "", above: tuple[Path, ...] = ()) -> Iterator[str]:
    """Every file below a folder, as `a/b/c.jpg`, in one order on every system. Links are followed, loops are not."""
    real = folder.resolve()
    if real in above:
        return
    try:
        with os.scandir(folder) as entries:
            found = [(entry.name, entry.is_dir()) for entry in entries if not is_clutter(entry.name)]
    except OSError as error:
        raise LeafnetError(f"{folder} cannot be listed: {error.strerror}. Check its path and permissions.") from error
    for name, is_folder in sorted(found, key=lambda entry: natural_order(clean_name(entry[0]))):
        if is_folder:
            yield from walk(folder / name, f"{prefix}{name}/", (*above, real))
        else:
            yield prefix + name


def find_images(folder: Path, expected: Collection[str] = ()) -> tuple[list[str], list[str]]:
    """The images below a folder, and a warning if files other than the `expected` were passed over.

    A file that is named as an image counts unopened, so that a damaged one is reported. Others count by their header.
    """
    images, others = [], []
    for path in walk(folder):
        if is_image(path) or (not path.lower().endswith(SIDECARS) and holds_image(folder / path)):
            images.append(path)
        elif path not in expected:
            others.append(path)
    if not others:
        return images, []
    return images, [
        f"Files that are not single images in a known format ({', '.join(FORMATS)}) were left out: "
        f"{listing(others)}. Convert any that you need."
    ]


def read_folders(
    root: Path,
    levels: Sequence[str] | None = None,
    group_by: str | None = None,
    label_pattern: str | None = None,
    sitting_by: str | None = None,
) -> Index:
    """Read `root/[split/]level/.../image`. `levels` names the folders, of which the plant and the sitting may be two.

    With `label_pattern`, the levels are that regular expression's groups, searched for in each file's name.
    """
    crops = Crops(root)
    paths, warnings = find_images(root, (TABLE, COCO, PAGE) if crops else ())
    pattern = _compile(label_pattern, levels) if label_pattern else None
    names = list((pattern and pattern.groupindex) or levels or ["label"])
    keys = [column_key(name) for name in names]
    if pattern and not group_by and len(names) > 1:
        group_by = next((key for key in ("group", *PLANT_HEADERS) if key in keys), None)
    group_key, sitting_key = column_key(group_by or "group"), column_key(sitting_by or "")
    for named in (group_by, sitting_by):
        if named and column_key(named) not in keys:
            raise LeafnetError(f"{root} has no folder level '{named}' to group by. Name it in --data.levels too.")
    ranks = ranks_among(names, group_by, sitting_by)
    is_split = _has_split_folders(root, paths)

    def record(path: str) -> Record:
        *values, file_name = map(clean_name, path.split("/"))
        split = SPLIT_NAMES[values.pop(0).casefold()] if is_split and values else ""
        if pattern:
            match = pattern.search(file_name)
            values = [clean_name(value or "") for value in match.groups()] if match else [""]
            if "" in values:
                raise LeafnetError(
                    f"The name of {root / path} does not fit --data.label_pattern {pattern.pattern}. "
                    "Rename the file, or change the pattern."
                )
        if len(values) != len(names):
            raise LeafnetError(_wrong_depth(root / path, len(values), levels))
        if is_split and not split:
            raise LeafnetError(f"{root / path} lies outside the split folders. Move it into one.")
        lineage = tuple(value for name, value in zip(names, values, strict=True) if name in ranks)
        named, group = dict(zip(keys, values, strict=True)), crops.sheet_of(path)
        if group_key in keys:  # "plant 1" of one cultivar is not "plant 1" of another, but is the same on another day.
            above = [named[key] for key in keys[: keys.index(group_key)] if key != sitting_key]
            group = "/".join([*above, named[group_key]])
        return Record(path, lineage, split, group, named.get(sitting_key, ""))

    layout = ("file names " if pattern else "folders ") + "/".join(["split"] * is_split + names)
    if crops and group_key not in keys:
        layout += ", grouped by sheet"
    index = build_index(root, ranks, [record(path) for path in paths], layout)
    index.warnings += warnings
    return index


def _compile(label_pattern: str, levels: Sequence[str] | None) -> re.Pattern[str]:
    example = "For Gamay_3_1.jpg, use '([^_]+)_' or '(?P<cultivar>[^_]+)_(?P<plant>[^_]+)_'."
    try:
        pattern = re.compile(clean_name(label_pattern))
    except re.error as error:
        raise LeafnetError(f"--data.label_pattern is not a regular expression ({error}). {example}") from error
    if pattern.groups != len(pattern.groupindex or levels or ["label"]):
        raise LeafnetError(f"--data.label_pattern needs one pair of parentheses for each level. {example}")
    if "split" in pattern.groupindex:
        raise LeafnetError("--data.label_pattern cannot give the split. Use train and test folders, or a table.")
    return pattern


def _has_split_folders(root: Path, paths: list[str]) -> bool:
    tops = {path.split("/")[0] for path in paths if "/" in path}
    others = sorted(top for top in tops if clean_name(top).casefold() not in SPLIT_NAMES)
    if others and len(others) < len(tops):
        raise LeafnetError(
            f"{root} mixes split folders ({listing(sorted(tops - set(others)))}) with others ({listing(others)}). "
            "Move the others into a split, or out of the data folder."
        )
    return bool(tops) and not others


def _wrong_depth(file: Path, depth: int, levels: Sequence[str] | None) -> str:
    if depth == 0:
        return (
            f"{file} is not inside a class folder. Put each class's images in a folder, list them in labels.csv, or "
            "take the labels from their names with --data.label_pattern."
        )
    if levels:
        return f"{file} lies {depth} folders deep, but --data.levels names {len(levels)}: {','.join(levels)}."
    return (
        f"{file} lies in nested folders. Name the {depth} levels with --data.levels, for example "
        "--data.levels family,genus,species or --data.levels cultivar,group; or point at the folder of class folders."
    )
