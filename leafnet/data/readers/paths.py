"""Matching a table's paths with the files on the disk."""

import os
import posixpath
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

from leafnet.data.readers.folders import find_images
from leafnet.errors import LeafnetError, listing


def _path_key(path: str) -> str:
    return unicodedata.normalize("NFC", posixpath.normpath(path)).casefold()


class ImageFinder:
    """Finds the files that a table names, from its folder. The folder is listed at most once, and only on need.

    Example:
        ImageFinder(Path("photos")).find("IMG_7")  # 'Gamay/IMG_7.JPG'
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.warnings: list[str] = []

    def find(self, cell: str) -> str:
        """The path as typed if it is a file, or else the one image that it fits but for folder, extension or case.

        A name that fits nothing is returned, to be reported with the other missing files.
        """
        path = path_on_disk(self.folder, cell)
        if os.path.isfile(os.path.join(self.folder, path)):  # noqa: PTH113, PTH118 - pathlib triples the time.
            return path
        fits = self._by_ending.get(_path_key(path), [])
        if len(fits) > 1:
            raise LeafnetError(
                f"'{cell}' fits several images in {self.folder}: {listing(fits, 3)}. "
                "Write its folder and extension in the table."
            )
        return fits[0] if fits else path

    def as_in_folder(self, paths: Sequence[str]) -> list[str]:
        """Each path as the folder lists its image. One that names no image in the folder stays as it is."""
        # Most paths are spelled so already. Only the others are worth resolving.
        if not (others := set(paths).difference(self._images)):
            return list(paths)
        images = {self._identity(image): image for image in sorted(set(self._images).difference(paths))}
        return [images.get(self._identity(path), path) if path in others else path for path in paths]

    def unlisted(self, paths: Sequence[str]) -> list[str]:
        """The images in the folder that are none of `paths`."""
        listed = set(self.as_in_folder(paths))
        return [image for image in self._images if image not in listed]

    def _identity(self, path: str) -> str:
        return _path_key(os.path.realpath(self.folder / path.replace("\0", "")))

    @cached_property
    def _images(self) -> list[str]:
        try:
            return find_images(self.folder)[0]
        except LeafnetError as error:  # A folder that cannot be listed does not stop a table whose paths are right.
            self.warnings.append(f"The table could not be compared with its folder: {error}")
            return []

    @cached_property
    def _by_ending(self) -> dict[str, list[str]]:
        """The images by each ending of their paths: `a/1.jpg` is under `a/1.jpg`, `a/1`, `1.jpg` and `1`."""
        found = defaultdict(list)
        for image in self._images:
            key = _path_key(image)
            for ending in {key, posixpath.splitext(key)[0]}:
                while ending:
                    found[ending].append(image)
                    ending = ending.partition("/")[2]
        return found


def path_on_disk(folder: Path, cell: str) -> str:
    """A table's path as the disk spells it: tables travel between systems that differ in slashes and accents."""
    path = cell.replace("\\", "/")
    if path.isascii():
        return path
    spellings = [path, unicodedata.normalize("NFC", path), unicodedata.normalize("NFD", path)]
    return next((spelling for spelling in spellings if (folder / spelling).exists()), path)
