"""The cache folder as a whole: checking what is read from it, keeping it within its limit, and emptying it.

`LEAFNET_CACHE` may name a folder that holds other things, so only names of the forms below are ever deleted.
"""

import atexit
import glob
import os
import re
import stat
import uuid
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import xxhash
from filelock import BaseFileLock, FileLock

from leafnet.files import atomic_file, cache_folder, remove

KEY = "[0-9a-f]{16}"
# For each part: its folder, and the names of its files and their drafts. The first group names the entry, and the
# last the lock that is held while it is written.
PARTS = {
    "images": ("images", rf"\.?(({KEY})-{KEY})\.(?:json|npz|u8)(?:\..*\.draft)?"),
    "archives": ("archives", rf"\.?([^.]*-{KEY})(?:\.json|.*\.draft)?"),
    "annotations": ("xml", rf"\.?({KEY})\.json(?:\..*\.draft)?"),
    "features": ("", r"(features)\.sqlite(?:-journal)?"),
    "demo": ("", r"(synthetic-leaves-[0-9]+)"),
}
# The features have a limit of their own, and the demo's leaves are the data of its runs.
LIMITED_PARTS = ("images", "archives", "annotations")
CHECKSUM_BYTES = 8


def seal(contents: bytes, key: bytes = b"") -> bytes:
    """`contents` behind a checksum of them and of the key that they are stored under."""
    return xxhash.xxh3_64_digest(key + contents) + contents


def unseal(sealed: bytes, key: bytes = b"") -> bytes | None:
    """What `seal` was given, or None if any byte has changed.

    >>> unseal(seal(b"leaf")), unseal(seal(b"leaf")[:-1] + b"k")
    (b'leaf', None)
    """
    contents = sealed[CHECKSUM_BYTES:]
    return contents if seal(contents, key) == sealed else None


def read_sealed(file: Path) -> bytes | None:
    """None for a file that is missing or damaged."""
    try:
        return unseal(file.read_bytes())
    except FileNotFoundError:
        return None


def write_sealed(file: Path, contents: bytes) -> None:
    with atomic_file(file) as opened:
        opened.write(seal(contents))


def entry_lock(folder: Path, name: str) -> BaseFileLock:
    """Hold it while an entry is checked or written. The thread that holds it may take it again."""
    return FileLock((folder / f"{name}.lock").absolute(), is_singleton=True)


@cache
def hold(entry: Path) -> BaseFileLock:
    """Keep every process from deleting an entry until this one ends. Any number may hold it together."""
    lease = FileLock(entry.with_name(f"{entry.name}.{uuid.uuid4().hex[:8]}.lock"), thread_local=False)
    lease.acquire()
    atexit.register(_give_up, lease)
    return lease


def _give_up(lease: BaseFileLock) -> None:
    lease.release()
    with suppress(OSError):
        Path(lease.lock_file).unlink()


@dataclass
class Entry:
    """Files and folders that are used, and deleted, together."""

    part: str
    name: str
    lock_name: str
    paths: list[Path]

    def size(self) -> int:
        inside = [Path(place, name) for path in self.paths for place, _, names in os.walk(path) for name in names]
        return sum(_status(file)[0] for file in self.paths + inside)

    def last_used(self) -> float:
        return max(_status(path)[1] for path in self.paths)

    def delete(self) -> bool:
        """False if it is in use."""
        folder = self.paths[0].parent
        try:
            with entry_lock(folder, self.lock_name).acquire(timeout=0):
                leases = list(folder.glob(f"{glob.escape(self.name)}.*.lock"))
                for lease in leases:
                    FileLock(lease).acquire(timeout=0).lock.release()
                for path in self.paths + leases:
                    remove(path)
        except OSError:  # A lock's timeout is one. Windows also refuses to delete a file that a run has open.
            return False
        return True


def _status(path: Path) -> tuple[int, float]:
    """A file's size and time. A folder has no size of its own, nor has a file that another run has just deleted."""
    try:
        status = path.stat()
    except FileNotFoundError:
        return 0, 0
    return 0 if stat.S_ISDIR(status.st_mode) else status.st_size, status.st_mtime


def entries(parts: tuple[str, ...] = tuple(PARTS)) -> list[Entry]:
    """The least recently used first."""
    found = defaultdict(list)
    for part in parts:
        folder, pattern = PARTS[part]
        for path in (cache_folder() / folder).glob("*"):
            if match := re.fullmatch(pattern, path.name):
                found[part, match[1], match.groups()[-1]].append(path)
    return sorted((Entry(*names, paths) for names, paths in found.items()), key=Entry.last_used)


def make_room(size: float, limit: float, keep: str) -> bool:
    """Delete the least recently used entries, except `keep`, until `size` more bytes fit. Says whether they do."""
    sized = [(entry, entry.size()) for entry in entries(LIMITED_PARTS)]
    total = size + sum(taken for _, taken in sized)
    for entry, taken in sized:
        if total > limit and entry.name != keep and entry.delete():
            total -= taken
    return total <= limit
