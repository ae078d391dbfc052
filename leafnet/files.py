"""Writing files so that a crash never leaves half of one, and finding the cache folder."""

import glob
import hashlib
import json
import os
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from leafnet.errors import LeafnetError


def _draft_name(path: Path) -> str:
    return f".{path.name}.{uuid.uuid4().hex[:8]}.draft"


@contextmanager
def atomic_file(path: Path) -> Iterator[IO[bytes]]:
    """Yield a binary file that takes the place of `path` only once it is whole and on the disk."""
    draft = path.with_name(_draft_name(path))
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        for abandoned in path.parent.glob(f".{glob.escape(path.name)}.*.draft"):
            abandoned.unlink(missing_ok=True)
        try:
            with draft.open("wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise LeafnetError(
            f"{path} could not be written: {error.strerror or error}. Any earlier version of it is intact. "
            "Free some space, or choose a place that you can write to, and run the command again."
        ) from error


def check_overwrite(
    path: Path, *marks: bytes, is_earlier_output: Callable[[Path], bool] | None = None, option: str = "--output"
) -> None:
    """Refuse, before any work is done, an output that cannot be written or that would replace someone's file.

    A file may be replaced if it is an earlier output of this kind: one of `marks` is near its start, or
    `is_earlier_output` says so.
    """
    try:
        if path.exists():
            if not marks and is_earlier_output is None:
                raise LeafnetError(f"{path} exists. Give another {option}, or move it.")
            if not _is_replaceable(path, marks, is_earlier_output):
                raise LeafnetError(
                    f"{path} exists, and holds something else or has been added to. Give another {option}, or move it."
                )
            path.open("ab").close()  # Fails if it is read-only, or on Windows if Excel has it open.
        # Permission bits do not show a read-only disk or a name that is too long, so a file is really made.
        probe = next(folder for folder in path.absolute().parents if folder.exists()) / _draft_name(path)
        probe.touch()
        probe.unlink(missing_ok=True)
    except OSError as error:
        raise LeafnetError(
            f"{path} cannot be written: {error.strerror or error}. Give another {option}, or check its permissions "
            "and close any program that has it open."
        ) from error


def _is_replaceable(path: Path, marks: tuple[bytes, ...], is_earlier_output: Callable[[Path], bool] | None) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        start = file.read(4096)
    if not start or any(mark in start for mark in marks):
        return True
    return is_earlier_output is not None and is_earlier_output(path)


def as_written(text: str) -> str:
    """A file name that is not UTF-8 holds lone surrogates. Their escapes are valid in JSON, and legible elsewhere."""
    return text.encode(errors="backslashreplace").decode()


def write_text(path: Path, text: str) -> None:
    with atomic_file(path) as file:
        file.write(as_written(text).encode())


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=2, ensure_ascii=False) + "\n")


def content_hash(path: Path) -> str:
    """What an image is known by in split.csv and in a model's card."""
    import xxhash

    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_64).hexdigest()  # type: ignore[arg-type]


def cache_folder() -> Path:
    """Where everything that can be made again is kept: `LEAFNET_CACHE`, or the system's cache folder."""
    import platformdirs

    return Path(os.environ.get("LEAFNET_CACHE") or platformdirs.user_cache_path("leafnet", appauthor=False))
