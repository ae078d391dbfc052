"""Images decoded once, in parallel, into a uint8 file that is rebuilt when any of them changes.

An entry is `<family>-<state>.json` (each file's stamp, hash and leaves, and the hashes of the other two),
`<family>-<state>.npz` (signatures and traits) and, where the images fit, `<family>-<state>.u8`.
The family stands for the folder and the framing; the state for every file's path, size and times.
"""

import itertools
import json
import os
import shutil
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import xxhash

from leafnet.cache import entry_lock, make_room, read_sealed, write_sealed
from leafnet.data.copies import MOST_COMPARED, SIGNATURE_WIDTH, signature
from leafnet.data.store import ImageStore
from leafnet.errors import LeafnetError
from leafnet.files import atomic_file, cache_folder, content_hash, remove_drafts
from leafnet.images import UnreadableImage, in_parallel
from leafnet.leaves.finder import FINDER_VERSION
from leafnet.preprocessing import Finding, Preprocessing
from leafnet.progress import progress

DECODER_VERSION = 9
MOST_LISTED = 50
FEATURE_SHARE = 0.05  # Of the limit. A feature is a tenth the size of its square.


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


class Decoded(NamedTuple):
    digest: str
    finding: Finding
    squares: np.ndarray | None
    traits: np.ndarray
    signature: np.ndarray | None


def hash_and_decode(file: Path, preprocessing: Preprocessing) -> Decoded | UnreadableImage:
    try:
        photo, thumbnail, source_side = preprocessing.prepare_with_thumbnail(file)
    except UnreadableImage as error:
        return error.with_traceback(None)
    return Decoded(content_hash(file), photo.finding, photo.squares, photo.traits, signature(thumbnail, source_side))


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
    framing = [str(side), preprocessing.framing]
    if preprocessing.find_leaves:
        framing += [str(preprocessing.image_size), str(FINDER_VERSION), str(preprocessing.blades)]
    family = _digest([str(DECODER_VERSION), str(root.resolve()), *framing])
    folder = cache_folder() / "images"
    entry, limit = _Entry(folder / f"{family}-{_digest(stamps)}"), limit_gb * 1e9 * (1 - FEATURE_SHARE)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with entry_lock(folder, family):
            store = entry.load(root, preprocessing)
            # The number of leaves is known only once the images have been read.
            size = (len(store.traits) if store else len(paths)) * side * side * 3
            if store is None or (store.pixels is None and size <= limit):
                keep_pixels = size <= limit and make_room(size, limit, keep=entry.manifest.stem)
                keep_pixels = keep_pixels and size < 0.9 * shutil.disk_usage(folder).free
                if store is None or keep_pixels:
                    _build(entry, root, paths, stamps, preprocessing, limit if keep_pixels else 0, workers)
                    store = entry.load(root, preprocessing)
                    if limit:
                        make_room(0, limit, keep=entry.manifest.stem)
            entry.manifest.touch()
    except OSError as error:
        raise LeafnetError(f"The image cache {folder} is unusable ({error}). Set LEAFNET_CACHE to another.") from error
    assert store is not None
    fits = store.pixels is not None and store.pixels.nbytes <= limit
    return replace(
        store, paths=paths, pixels=store.pixels if fits else None, feature_bytes=limit_gb * 1e9 * FEATURE_SHARE
    )


def _digest(texts: Sequence[str]) -> str:
    return xxhash.xxh3_64_hexdigest("\0".join(texts).encode(errors="surrogateescape"))


def _stamp(root: Path, path: str) -> str:
    try:
        status = os.stat(os.path.join(root, path))  # noqa: PTH116, PTH118 - pathlib triples the time on a million files.
    except OSError, ValueError:
        return path
    # The change time shows an edit even where the copy kept the old size and modification time.
    return f"{path}\0{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


class _Entry:
    def __init__(self, stem: Path) -> None:
        self.manifest, self.raw = stem.with_suffix(".json"), stem.with_suffix(".u8")
        self.arrays = stem.with_suffix(".npz")

    def load(self, root: Path, preprocessing: Preprocessing) -> ImageStore | None:
        """The store, with stamps in place of its paths. What is missing or damaged is not cached."""
        if (contents := read_sealed(self.manifest)) is None:
            return None
        stamps, hashes, found, checksums = json.loads(contents)
        if checksums != self.checksums():
            return None
        with np.load(self.arrays) as arrays:
            traits, signatures = arrays["traits"], arrays.get("signatures")
        findings = [Finding(leaves, is_empty, tuple(notes)) for leaves, is_empty, notes in found]
        shape, pixels = (len(traits), preprocessing.stored_size, preprocessing.stored_size, 3), None
        if self.raw.exists() and self.raw.stat().st_size == np.prod(shape):
            pixels = np.memmap(self.raw, np.uint8, "r", shape=shape).view(np.ndarray)
        return ImageStore(
            root, stamps, preprocessing, hashes, findings or [Finding()] * len(hashes), pixels, traits, signatures
        )

    def checksums(self) -> list[str | None]:
        return [content_hash(file) if file.exists() else None for file in (self.arrays, self.raw)]

    def delete(self) -> None:
        with suppress(OSError):  # Windows will not delete a file that another run has mapped.
            self.raw.unlink(missing_ok=True)
            self.manifest.unlink(missing_ok=True)
            self.arrays.unlink(missing_ok=True)


def _build(
    entry: _Entry,
    root: Path,
    paths: Sequence[str],
    stamps: list[str],
    preprocessing: Preprocessing,
    pixel_limit: float,
    workers: int | None,
) -> None:
    folder, family = entry.manifest.parent, entry.manifest.name.split("-")[0]
    remove_drafts(folder, f"{family}-*")
    # Files that have not changed since this folder's last entry are copied from it, not decoded again.
    relatives = sorted(folder.glob(f"{family}-*.json"), key=lambda manifest: manifest.stat().st_mtime_ns)
    previous = _Entry(relatives[-1] if relatives else entry.manifest)
    old = previous.load(root, preprocessing)
    signatures = np.zeros((len(paths), SIGNATURE_WIDTH), np.float16) if len(paths) <= MOST_COMPARED else None
    reusable = {}
    if old and (old.pixels is not None or not pixel_limit) and (old.signatures is not None or signatures is None):
        reusable = {stamp: row for row, stamp in enumerate(old.paths)}

    def prepare(row: int) -> Decoded | UnreadableImage:
        if old is None or stamps[row] not in reusable:
            return hash_and_decode(root / paths[row], preprocessing)
        return _stored(old, reusable[stamps[row]])

    hashes, findings, traits, failures = [], [], bytearray(), {}
    with ExitStack() as stack:
        raw = stack.enter_context(atomic_file(entry.raw)) if pixel_limit else None
        results = progress(in_parallel(prepare, range(len(paths)), workers), "Reading images", len(paths))
        for row, decoded in enumerate(results):
            if isinstance(decoded, UnreadableImage):
                failures[paths[row]] = str(decoded)
                continue
            hashes.append(decoded.digest)
            if preprocessing.find_leaves:
                findings.append(decoded.finding)
                traits += decoded.traits.tobytes()
            if signatures is not None:
                signatures[row] = decoded.signature
            if raw and decoded.squares is not None:
                raw.write(decoded.squares.tobytes())
                if raw.tell() > pixel_limit:  # The sheets hold more leaves than fit, so they will be streamed.
                    raw.truncate(0)
                    raw = None
        if failures:
            raise UnreadableFiles(root, failures)
    squares = sum(max(finding.leaves, 1) for finding in findings) or len(paths)
    arrays: dict[str, Any] = {"traits": np.frombuffer(traits, np.float32).reshape(squares, preprocessing.trait_count)}
    if signatures is not None:
        arrays["signatures"] = signatures
    with atomic_file(entry.arrays) as file:
        np.savez(file, **arrays)
    if not pixel_limit:
        entry.raw.unlink(missing_ok=True)  # Pixels that were found damaged must not get a new checksum.
    write_sealed(entry.manifest, json.dumps([stamps, hashes, findings, entry.checksums()]).encode())
    if old and previous.manifest != entry.manifest and {stamp.split("\0")[0] for stamp in old.paths} <= set(paths):
        previous.delete()


def _stored(store: ImageStore, row: int) -> Decoded:
    squares = slice(store.starts[row], store.starts[row] + store.counts[row])
    return Decoded(
        store.hashes[row],
        store.findings[row],
        None if store.pixels is None else store.pixels[squares],
        store.traits[squares],
        None if store.signatures is None else store.signatures[row],
    )
