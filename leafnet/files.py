"""Writing files so that a crash never leaves half of one, and finding the cache folder."""

import glob
import json
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from leafnet.errors import LeafnetError


@contextmanager
def atomic_file(path: Path) -> Iterator[IO[bytes]]:
    """Yield a binary file that takes the place of `path` only once it is whole and on the disk."""
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.draft")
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


def check_overwrite(path: Path, *marks: bytes) -> None:
    """Refuse to replace `path`, unless one of `marks` near its start shows it to be an earlier output of this kind."""
    if not path.exists():
        return
    if path.is_file() and marks:
        with path.open("rb") as file:
            start = file.read(4096)
        if not start or any(mark in start for mark in marks):
            return
    cause = "exists, and holds something else" if marks else "exists"
    raise LeafnetError(f"{path} {cause}. Give another --output, or move it.")


def write_text(path: Path, text: str) -> None:
    with atomic_file(path) as file:
        file.write(text.encode())


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=2, ensure_ascii=False) + "\n")


def cache_folder() -> Path:
    """Where everything that can be made again is kept: `LEAFNET_CACHE`, or the system's cache folder."""
    import platformdirs

    return Path(os.environ.get("LEAFNET_CACHE") or platformdirs.user_cache_path("leafnet", appauthor=False))
