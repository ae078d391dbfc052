"""Class folders, with or without train, val and test above them."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from leafnet.data.index import SPLIT_NAMES, Index, Record
from leafnet.errors import LeafnetError, listing
from leafnet.images import SUFFIXES
from leafnet.taxonomy import clean_name, natural_order

SYSTEM_FILES = frozenset({"__macosx", "thumbs.db", "desktop.ini", "@eadir", "$recycle.bin", "__pycache__"})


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


def find_images(folder: Path) -> tuple[list[str], list[str]]:
    """The images below a folder, and a warning if other files were passed over."""
    files = list(walk(folder))
    others = [path for path in files if not is_image(path)]
    warnings = [f"Files that are not named as images were left out: {listing(others)}."] if others else []
    return [path for path in files if is_image(path)], warnings


def read_folders(root: Path, levels: Sequence[str] | None = None, group_by: str | None = None) -> Index:
    """Read `root/[split/]level/.../image`. `levels` names the folders; one of them may be the group."""
    paths, warnings = find_images(root)
    names = list(levels or ["label"])
    group_level = group_by or "group"
    if group_by and group_by not in names:
        raise LeafnetError(f"{root} has no folder level '{group_by}' to group by. Name it in --data.levels too.")
    ranks = [name for name in names if name != group_level]
    is_split = _has_split_folders(root, paths)

    def record(path: str) -> Record:
        *folders, _ = map(clean_name, path.split("/"))
        split = SPLIT_NAMES[folders.pop(0).casefold()] if is_split and folders else ""
        if len(folders) != len(names):
            raise LeafnetError(_wrong_depth(root / path, len(folders), levels))
        lineage = tuple(folder for name, folder in zip(names, folders, strict=True) if name != group_level)
        # "plant 1" of one cultivar is not "plant 1" of another.
        group = "/".join(folders[: names.index(group_level) + 1]) if group_level in names else ""
        return Record(path, lineage, split, group)

    layout = "folders " + "/".join(["split"] * is_split + names)
    index = Index.from_records(root, ranks, map(record, paths), layout)
    index.warnings += warnings
    return index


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
        return f"{file} is not inside a class folder. Put each class's images in a folder, or list them in labels.csv."
    if levels:
        return f"{file} lies {depth} folders deep, but --data.levels names {len(levels)}: {','.join(levels)}."
    return (
        f"{file} lies in nested folders. Name the {depth} levels with --data.levels, for example "
        "--data.levels family,genus,species or --data.levels cultivar,group; or point at the folder of class folders."
    )
