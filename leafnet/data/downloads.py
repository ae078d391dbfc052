"""Fetching large files: a broken download goes on where it stopped, and a published checksum is checked."""

import hashlib
import sys
from dataclasses import dataclass
from http import HTTPStatus
from pathlib import Path

from filelock import FileLock
from tqdm import tqdm

from leafnet.data.archives import is_archive, unpack
from leafnet.errors import LeafnetError

TIMEOUT_SECONDS = 60
BLOCK_BYTES = 1 << 16


@dataclass(frozen=True)
class Download:
    url: str
    name: str
    official: bool = True
    md5: str | None = None


def fetch(download: Download, folder: Path) -> None:
    """Download a file into `folder` and, if it is an archive, unpack it beside itself. Nothing is done twice."""
    file, contents = folder / download.name, folder / download.name.split(".")[0]
    if contents.is_dir():
        return
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(folder / f".{download.name}.lock"):
            if not file.exists():
                part = folder / f"{download.name}.part"
                _download_rest(download.url, part)
                part.replace(file)
    except OSError as error:
        raise LeafnetError(
            f"{download.url} could not be downloaded ({error}). Run the command again to go on where it stopped, "
            f"or fetch it by hand into {folder}."
        ) from error
    if download.md5 and (found := _md5(file)) != download.md5:
        raise LeafnetError(
            f"{file} is damaged: its MD5 is {found}, and the published one is {download.md5}. "
            "Delete it, and run the command again."
        )
    if is_archive(file):
        unpack(file, contents)


def _download_rest(url: str, part: Path) -> None:
    import requests

    start = part.stat().st_size if part.exists() else 0
    # A range counts the bytes as they are sent, so they must not be compressed on the way.
    headers = {"Range": f"bytes={start}-", "Accept-Encoding": "identity"}
    with requests.get(url, headers=headers, stream=True, timeout=TIMEOUT_SECONDS) as response:
        if response.status_code == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE and start:
            return  # Every byte had arrived.
        response.raise_for_status()
        if response.status_code != HTTPStatus.PARTIAL_CONTENT:  # A server without ranges sends the whole file.
            start = 0
        length = response.headers.get("Content-Length")
        total = start + int(length) if length else None
        with (
            part.open("ab" if start else "wb") as file,
            tqdm(desc=part.stem, initial=start, total=total, unit="B", unit_scale=True, leave=False) as bar,
        ):
            for block in response.iter_content(BLOCK_BYTES):
                bar.update(file.write(block))
    if total and part.stat().st_size < total:
        raise ConnectionError("the connection closed early")


def _md5(file: Path) -> str:
    print(f"Checking {file.name}", file=sys.stderr)
    with file.open("rb") as contents:
        return hashlib.file_digest(contents, lambda: hashlib.md5(usedforsecurity=False)).hexdigest()
