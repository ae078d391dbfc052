"""The rule for a file that the user names as an output: it is replaced only while it is exactly as leafnet wrote it."""

import glob
import hashlib
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from leafnet.errors import LeafnetError
from leafnet.files import as_written, atomic_file, cache_folder, draft_name, remove_drafts, write_text

DAY_SECONDS = 24 * 3600


def check_overwrite(path: Path, option: str = "--output") -> None:
    """Refuse, before any work is done, an output that cannot be written or that would replace someone's work."""
    try:
        if not may_replace(path):
            raise LeafnetError(
                f"{path} exists, and may hold work of yours: leafnet replaces only its own tables, pages and "
                f"embeddings, while they are exactly as it wrote them. Give another {option}, or move it."
            )
        if path.exists():
            path.open("ab").close()  # Fails if it is read-only, or on Windows if Excel has it open.
        # Permission bits do not show a read-only disk or a name that is too long, so a file is really made.
        probe = next(folder for folder in path.absolute().parents if folder.exists()) / draft_name(path.name)
        probe.touch()
        probe.unlink(missing_ok=True)
    except OSError as error:
        raise LeafnetError(
            f"{path} cannot be written: {error.strerror or error}. Give another {option}, or check its permissions "
            "and close any program that has it open."
        ) from error


def may_replace(path: Path) -> bool:
    """Whether `path` is absent, empty, or as `output_file` left it."""
    if not path.is_file():
        return not path.exists()
    record = _record_of(path)
    return path.stat().st_size == 0 or (record.is_file() and record.read_bytes() == _digest(path).encode())


@contextmanager
def output_file(path: Path, option: str = "--output") -> Iterator[IO[bytes]]:
    """`atomic_file` for an output that a later command may replace."""
    # There is no lock here, so a younger draft may be another writer's.
    remove_drafts(path.parent, glob.escape(path.name), older_than=DAY_SECONDS)
    with atomic_file(path) as file:
        yield file
        check_overwrite(path, option)  # Someone may have typed in it while the work was done.
    with suppress(LeafnetError):  # Without the record, the file is only taken for someone's own.
        write_text(_record_of(path), _digest(path))


def write_output(path: Path, text: str) -> None:
    with output_file(path) as file:
        file.write(as_written(text).encode())


def _record_of(path: Path) -> Path:
    return cache_folder() / "outputs" / hashlib.sha256(os.fsencode(path.resolve())).hexdigest()[:32]


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
