"""Images decoded once, in parallel, into a uint8 file that is rebuilt when any of them changes.

An entry is `<family>-<state>.json` (each file's stamp and hash), `<family>-<state>.npy` (their signatures) and,
where the images fit, `<family>-<state>.u8`.
The family stands for the folder and the framing; the state for every file's path, size and times.
"""

import hashlib
import itertools
import json
import os
import shutil
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
import xxhash
from filelock import FileLock

from leafnet.data.copies import MOST_COMPARED, SIGNATURE_WIDTH, first_copies, signature
from leafnet.errors import LeafnetError
from leafnet.files import atomic_file, cache_folder, write_text
from leafnet.images import Preprocessing, UnreadableImage, in_parallel
from leafnet.progress import progress

DECODER_VERSION = 2
MOST_LISTED = 50


class UnreadableFiles(LeafnetError):
    """`causes` holds every unreadable file, by its path in the index."""

    def __init__(self, root: Path, causes: dict[str, str]) -> None:
        lines = [f"{root / path}: {cause}" for path, cause in itertools.islice(causes.items(), MOST_LISTED)]
        if len(causes) > MOST_LISTED:
            lines.append(f"and {len(causes) - MOST_LISTED:,} more, which `leafnet inspect --output FILE.json` lists")
        super().__init__(
            "\n  ".join([f"These images cannot be read ({len(causes):,}). Replace or remove them:", *lines])
        )
        self.causes = causes


@dataclass
class ImageStore:
    """A data set's images at their stored size: `pixels` if they are cached, else read from the files on demand.

    `signatures` recognise a picture that was saved again. They are None past `MOST_COMPARED` images.
    """

    root: Path
    paths: Sequence[str]
    preprocessing: Preprocessing
    hashes: list[str]
    pixels: np.ndarray | None
    signatures: np.ndarray | None

    @cached_property
    def pictures(self) -> list[str]:
        """A key for each image that it shares with every copy of the same picture: the hash of the first."""
        if self.signatures is None:
            return self.hashes
        # Identical files are compared once, and match even where they are too plain to have a signature.
        row_of = {digest: row for row, digest in enumerate(self.hashes)}
        distinct = list(row_of)
        first = dict(zip(distinct, first_copies(self.signatures[list(row_of.values())]).tolist(), strict=True))
        return [distinct[first[digest]] for digest in self.hashes]

    def remapped(self) -> "ImageStore":
        """The same store. What is read through it leaves this process's memory when it is dropped."""
        if not isinstance(mapping := getattr(self.pixels, "base", None), np.memmap):
            return self
        return replace(
            self, pixels=np.memmap(str(mapping.filename), np.uint8, "r", shape=mapping.shape).view(np.ndarray)
        )

    def read(self, rows: Sequence[int] | np.ndarray) -> np.ndarray:
        """`[len(rows), stored_size, stored_size, 3]` uint8."""
        if self.pixels is not None:
            return self.pixels[np.asarray(rows)]
        return np.stack([self._decode(self.root / self.paths[row]) for row in rows])

    def _decode(self, file: Path) -> np.ndarray:
        try:
            return self.preprocessing.load_stored(file)
        except UnreadableImage as error:
            raise LeafnetError(f"{file} can no longer be read: {error}. Restore it and run again.") from error


class Decoded(NamedTuple):
    digest: str
    pixels: np.ndarray | None
    signature: np.ndarray | None


def hash_and_decode(file: Path, preprocessing: Preprocessing) -> Decoded | UnreadableImage:
    try:
        pixels, thumbnail, source_side = preprocessing.load_with_thumbnail(file)
    except UnreadableImage as error:
        return error.with_traceback(None)
    with file.open("rb") as contents:
        digest = hashlib.file_digest(contents, xxhash.xxh3_64).hexdigest()  # type: ignore[arg-type]
    return Decoded(digest, pixels, signature(thumbnail, source_side))


def open_store(
    root: Path, paths: Sequence[str], preprocessing: Preprocessing, limit_gb: float = 20, workers: int | None = None
) -> ImageStore:
    """Check, hash and cache every image, or find that this was done. Unreadable files are refused, all in one list.

    Any number of processes may call this together: the first builds the entry while the others wait.
    """
    side = preprocessing.stored_size
    stamps = [_stamp(root, path) for path in paths]
    missing = [path for path, stamp in zip(paths, stamps, strict=True) if stamp == path]
    if len(missing) > MOST_LISTED:  # The wrong folder, most likely. Decoding the rest would only delay saying so.
        raise UnreadableFiles(root, dict.fromkeys(missing, "No such file or directory"))
    family = _digest([str(DECODER_VERSION), str(root.resolve()), str(side), preprocessing.framing])
    folder = cache_folder() / "images"
    entry = _Entry(folder / f"{family}-{_digest(stamps)}", side)
    size, limit = len(paths) * side * side * 3, limit_gb * 1e9
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(folder / f"{family}.lock"):
            rows, pixels, signatures = entry.load()
            if not rows or (pixels is None and size <= limit):
                keep_pixels = size <= limit and _make_room(folder, family, size, limit)
                if not rows or keep_pixels:
                    _build(entry, root, paths, stamps, preprocessing, keep_pixels, workers)
                    rows, pixels, signatures = entry.load()
            entry.manifest.touch()
    except OSError as error:
        raise LeafnetError(f"The image cache {folder} is unusable ({error}). Set LEAFNET_CACHE to another.") from error
    hashes = [digest for _, digest in rows]
    return ImageStore(root, paths, preprocessing, hashes, pixels if size <= limit else None, signatures)


def _digest(texts: Sequence[str]) -> str:
    return xxhash.xxh3_64_hexdigest("\0".join(texts).encode(errors="surrogateescape"))


def _stamp(root: Path, path: str) -> str:
    try:
        status = os.stat(os.path.join(root, path))  # noqa: PTH116, PTH118 - pathlib triples the time on a million files.
    except (OSError, ValueError):
        return path
    # The change time shows an edit even where the copy kept the old size and modification time.
    return f"{path}\0{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


class _Entry:
    def __init__(self, stem: Path, side: int = 0) -> None:
        self.manifest, self.raw, self.side = stem.with_suffix(".json"), stem.with_suffix(".u8"), side
        self.signatures = stem.with_suffix(".npy")

    def load(self) -> tuple[list[tuple[str, str]], np.ndarray | None, np.ndarray | None]:
        """Each image's stamp and hash, the pixels and the signatures. What is missing or damaged is not cached."""
        try:
            rows = json.loads(self.manifest.read_bytes())
            signatures = np.load(self.signatures) if len(rows) <= MOST_COMPARED else None
        except (OSError, ValueError, EOFError):
            return [], None, None
        shape = (len(rows), self.side, self.side, 3)
        if not self.raw.exists() or self.raw.stat().st_size != np.prod(shape):
            return rows, None, signatures
        return rows, np.memmap(self.raw, np.uint8, "r", shape=shape).view(np.ndarray), signatures

    def delete(self) -> None:
        with suppress(OSError):  # Windows will not delete a file that another run has mapped.
            self.raw.unlink(missing_ok=True)
            self.manifest.unlink(missing_ok=True)
            self.signatures.unlink(missing_ok=True)


def _entries(folder: Path, pattern: str = "*") -> list[Path]:
    """Least recently used first."""
    return sorted(folder.glob(f"{pattern}.json"), key=lambda manifest: manifest.stat().st_mtime_ns)


def _make_room(folder: Path, family: str, size: int, limit: float) -> bool:
    """Delete the least recently used entries until `size` more bytes fit the limit. Says if the disk has room."""
    with suppress(FileNotFoundError):  # Another run is tidying too.
        for manifest in _entries(folder):
            if sum(file.stat().st_size for file in folder.glob("*.u8")) + size <= limit:
                break
            owner = manifest.name.split("-")[0]
            with suppress(TimeoutError), ExitStack() as held:
                if owner != family:
                    held.enter_context(FileLock(folder / f"{owner}.lock", timeout=0))
                _Entry(manifest).delete()
    return size < 0.9 * shutil.disk_usage(folder).free


def _build(
    entry: _Entry,
    root: Path,
    paths: Sequence[str],
    stamps: list[str],
    preprocessing: Preprocessing,
    keep_pixels: bool,
    workers: int | None,
) -> None:
    folder, family = entry.manifest.parent, entry.manifest.name.split("-")[0]
    for abandoned in folder.glob(f".{family}-*.draft"):  # A killed run's, for a state that may never recur.
        abandoned.unlink()
    # Files that have not changed since this folder's last entry are copied from it, not decoded again.
    relatives = _entries(folder, f"{family}-*")
    previous = _Entry(relatives[-1] if relatives else entry.manifest, entry.side)
    old_rows, old_pixels, old_signatures = previous.load()
    signatures = np.zeros((len(paths), SIGNATURE_WIDTH), np.float16) if len(paths) <= MOST_COMPARED else None
    lacks_parts = (keep_pixels and old_pixels is None) or (signatures is not None and old_signatures is None)
    reusable = {} if lacks_parts else {stamp: row for row, (stamp, _) in enumerate(old_rows)}

    def prepare(row: int) -> Decoded | UnreadableImage:
        if (old := reusable.get(stamps[row])) is None:
            return hash_and_decode(root / paths[row], preprocessing)
        return Decoded(
            old_rows[old][1], *(None if part is None else part[old] for part in (old_pixels, old_signatures))
        )

    hashes, failures = [], {}
    with ExitStack() as stack:
        raw = stack.enter_context(atomic_file(entry.raw)) if keep_pixels else None
        results = progress(in_parallel(prepare, range(len(paths)), workers), "Reading images", len(paths))
        for row, decoded in enumerate(results):
            if isinstance(decoded, UnreadableImage):
                failures[paths[row]] = str(decoded)
                continue
            hashes.append(decoded.digest)
            if signatures is not None:
                signatures[row] = decoded.signature
            if raw and decoded.pixels is not None:
                raw.write(decoded.pixels.tobytes())
        if failures:
            raise UnreadableFiles(root, failures)
    if signatures is not None:
        with atomic_file(entry.signatures) as file:
            np.save(file, signatures)
    write_text(entry.manifest, json.dumps(list(zip(stamps, hashes, strict=True))))
    if previous.manifest != entry.manifest and {stamp.split("\0")[0] for stamp, _ in old_rows} <= set(paths):
        previous.delete()
