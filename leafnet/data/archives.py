"""Unpacking archives safely."""

import os
import shutil
import sys
import tarfile
import zipfile
import zlib
from pathlib import Path, PureWindowsPath

import xxhash
from filelock import FileLock
from tqdm import tqdm

from leafnet.cache import entry_lock, hold, read_sealed, write_sealed
from leafnet.data.readers.folders import is_clutter, walk
from leafnet.errors import LeafnetError
from leafnet.files import cache_folder, remove
from leafnet.progress import progress

ARCHIVE_SUFFIXES = (".zip", ".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")
# Raise this when an archive would unpack differently, so that an earlier copy in the cache is not used.
UNPACKER_VERSION = 2


def is_archive(path: Path) -> bool:
    return path.name.lower().endswith(ARCHIVE_SUFFIXES) and path.is_file()


def unpacked(root: Path) -> Path:
    """`root` itself or, for an archive, its contents in the cache folder, without any single outer folder."""
    return without_outer_folder(unpack_to_cache(root)) if is_archive(root) else root


def unpack_to_cache(archive: Path) -> Path:
    status = archive.stat()
    stamp = UNPACKER_VERSION, archive.resolve(), status.st_size, status.st_mtime_ns
    key = xxhash.xxh3_64_hexdigest(repr(stamp).encode())
    folder = cache_folder() / "archives" / f"{archive.name.split('.')[0]}-{key}"
    record = folder.with_name(f"{folder.name}.json")
    folder.parent.mkdir(parents=True, exist_ok=True)
    with entry_lock(folder.parent, folder.name):
        hold(folder.absolute())
        # A cluster's cleaner deletes old files one by one, and the rest would pass for the whole data set.
        if folder.is_dir() and read_sealed(record) != _listing(folder):
            # Messages name files in the copy, so a user may have tried to mend the data there.
            print(
                f"The cache's copy of {archive} may have changed, so it is unpacked again. To correct the data, "
                "unpack the archive yourself and give that folder.",
                file=sys.stderr,
            )
            remove(folder)
        if not folder.is_dir():
            unpack(archive, folder)
            write_sealed(record, _listing(folder))
        record.touch()
    return folder


def _listing(folder: Path) -> bytes:
    """Changes when a file is added, deleted or written to."""
    digest = xxhash.xxh3_128()
    for path in walk(folder):
        status = (folder / path).stat()
        digest.update(os.fsencode(f"{path}\0{status.st_size} {status.st_mtime_ns}\0"))
    return digest.hexdigest().encode()


def without_outer_folder(folder: Path) -> Path:
    inside = [entry for entry in folder.iterdir() if not is_clutter(entry.name)]
    return inside[0] if len(inside) == 1 and inside[0].is_dir() else folder


def unpack(archive: Path, folder: Path) -> None:
    """Make `folder` from an archive, once. It appears only when it is whole."""
    draft = folder.with_name(f".{folder.name}.draft")
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(folder.with_name(f".{folder.name}.lock")):
        if folder.is_dir():
            return
        shutil.rmtree(draft, ignore_errors=True)
        try:
            draft.mkdir()
            (_unzip if archive.suffix.lower() == ".zip" else _untar)(archive, draft)
            draft.rename(folder)
        except (OSError, EOFError, RuntimeError, zlib.error, zipfile.BadZipFile, tarfile.TarError) as error:
            raise LeafnetError(
                f"{archive} could not be unpacked: {error}. Check that the download is whole and the disk has room."
            ) from error
        finally:
            shutil.rmtree(draft, ignore_errors=True)


def _check_name(archive: Path, name: str) -> None:
    path = PureWindowsPath(name)  # The stricter reading: both kinds of slash, and drive letters.
    if path.anchor or ".." in path.parts:
        raise LeafnetError(f"{archive} holds '{name}', which would land outside its folder. It was not unpacked.")


def _check_room(archive: Path, folder: Path, size: int) -> None:
    if size > shutil.disk_usage(folder).free:
        raise LeafnetError(f"{archive} needs {size / 1e9:.1f} GB more in {folder.parent}. Free some space there.")


def _unzip(archive: Path, folder: Path) -> None:
    try:  # zip and macOS write UTF-8 names without the flag that says so.
        contents = zipfile.ZipFile(archive, metadata_encoding="utf-8")
    except UnicodeDecodeError:  # Windows writes its DOS code page, which is the format's default.
        contents = zipfile.ZipFile(archive)
    with contents:
        members = contents.infolist()
        for member in members:
            _check_name(archive, member.filename)
            member.filename = member.filename.replace("\\", "/")  # As PowerShell writes them.
        _check_room(archive, folder, sum(member.file_size for member in members))
        for member in progress(members, f"Unpacking {archive.name}", unit="file"):
            contents.extract(member, folder)


def _untar(archive: Path, folder: Path) -> None:
    # A tar has no table of contents, so the time left comes from the bytes read.
    bar = {"total": archive.stat().st_size, "desc": f"Unpacking {archive.name}", "delay": 2, "leave": False}
    with (
        archive.open("rb") as file,
        tqdm.wrapattr(file, "read", **bar) as counted,  # type: ignore[call-overload]
        tarfile.open(fileobj=counted, mode="r:*") as contents,
    ):
        for member in contents:
            _check_name(archive, member.name)
            _check_room(archive, folder, member.size)
            if member.isdir():
                continue
            # Only contents are taken, never links or permissions.
            try:
                source = contents.extractfile(member)
            except KeyError, RecursionError:
                source = None
            if source is None:
                raise tarfile.TarError(f"'{member.name}' is a device, or a link to a folder or outside the archive")
            path = folder / member.name
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("wb") as target:
                shutil.copyfileobj(source, target)
