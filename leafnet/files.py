"""Writing files and folders so that a crash never leaves half of one, and finding the cache folder."""

import hashlib
import json
import mmap
import os
import shutil
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from leafnet.errors import LeafnetError, listing

FOLDER_LOCK = ".leafnet.lock"


def draft_name(name: str) -> str:
    """A hidden name that no other writer has."""
    return f".{name}.{uuid.uuid4().hex[:8]}.draft"


def remove_drafts(folder: Path, pattern: str = "*", older_than: float | None = None) -> None:
    """Delete what killed writers left of the names that match `pattern`.

    A live writer's draft looks the same, so hold a lock that keeps writers out, or give an age in seconds.
    """
    for draft in folder.glob(f".{pattern}.{'[0-9a-f]' * 8}.draft"):
        with suppress(OSError):
            if older_than is None or time.time() - draft.stat().st_mtime > older_than:
                remove(draft)


def remove(path: Path) -> None:
    """Delete a file, or a folder with all that is in it."""
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


@contextmanager
def atomic_file(path: Path) -> Iterator[IO[bytes]]:
    """Yield a binary file that takes the place of `path` only once it is whole and on the disk."""
    draft = path.with_name(draft_name(path.name))
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with draft.open("w+b") as file:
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


@contextmanager
def atomic_folder(folder: Path) -> Iterator[Path]:
    """Yield a hidden folder, whose contents move into `folder` once they are all written. Nothing there is replaced.

    After a kill or a full disk, `folder` therefore holds nothing that stops the same command from running again.
    """
    from filelock import FileLock, Timeout

    folder.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(folder / FOLDER_LOCK).acquire(timeout=0)
    except Timeout:
        raise LeafnetError(f"Another leafnet command is writing {folder}. Wait, or give another --output.") from None
    draft = folder / draft_name("leafnet")
    try:
        with lock:
            remove_drafts(folder, "leafnet")
            draft.mkdir()
            yield draft
            names = sorted(entry.name for entry in draft.iterdir())
            if taken := [name for name in names if (folder / name).exists()]:
                raise LeafnetError(f"{folder} already holds {listing(taken)}. Give another --output.")
            for name in names:
                (draft / name).rename(folder / name)
    finally:
        shutil.rmtree(draft, ignore_errors=True)
        with suppress(OSError):
            (folder / FOLDER_LOCK).unlink()


def unmap_pages(array: Any) -> None:
    """Take the pages of a `np.memmap`, or of a view of one, out of this process's memory. The file keeps their values.

    Otherwise every page that was touched counts as the process's own, and a cluster may kill it for that.
    """
    while hasattr(getattr(array, "base", None), "base"):
        array = array.base
    # A copy-on-write mapping would lose its changes.
    if getattr(array, "mode", "c") != "c" and hasattr(mmap, "MADV_DONTNEED"):
        array.base.madvise(mmap.MADV_DONTNEED)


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
