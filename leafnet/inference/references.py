"""A few small pictures of each class, which a page sets beside an answer so that a person can judge it.

They lie in a model's folder as `references.zip`, apart from the checkpoint, and go into an export only on request.
"""

import base64
import io
import math
import zipfile
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from urllib.parse import quote, unquote

import numpy as np
from PIL import Image

from leafnet.files import atomic_file
from leafnet.images import UnreadableImage, load_square
from leafnet.inference.engines import Engine, OnnxEngine, model_file
from leafnet.runs import RunFolder
from leafnet.tables import read_csv

FILE_NAME = "references.zip"
REFERENCES_PROPERTY = "references"
SIDE = 176
PER_CLASS = 3
MANY_CLASSES = 1000  # Beyond this, one picture a class keeps the file small.
WHOLE_PHOTOS = ""  # The name under which a few uncut training photos are kept. No class has it.


def to_jpeg(pixels: np.ndarray) -> bytes:
    contents = io.BytesIO()
    Image.fromarray(pixels).save(contents, "JPEG", quality=80)
    return contents.getvalue()


def model_folder(model: str | Path) -> RunFolder:
    """The folder that holds a model. A checkpoint that was taken out of its folder stands alone."""
    file = model_file(model)
    return RunFolder(file.absolute().parent.parent if file.absolute().parent.name == "checkpoints" else file)


class References:
    """JPEG thumbnails by class name.

    Example:
        references = References.open("runs/vines")
        Path("gamay.jpg").write_bytes(references.of("Gamay")[0])
    """

    def __init__(self) -> None:
        self._pictures: dict[str, list[bytes | Path]] = defaultdict(list)

    @classmethod
    def open(cls, model: str | Path, engine: Engine | None = None) -> References:
        """Those of a model, which may be none. An export's are read through its open `engine`."""
        references, folder = cls(), model_folder(model)
        if isinstance(engine, OnnxEngine):
            packed = engine.session.get_modelmeta().custom_metadata_map.get(REFERENCES_PROPERTY, "")
            references._unpack(base64.b64decode(packed))
        elif (folder.path / FILE_NAME).is_file():
            references._unpack((folder.path / FILE_NAME).read_bytes())
        elif folder.split.exists() and folder.results.exists():
            # An earlier leafnet stored none, so the run's training images stand in while they are still there.
            root = folder.read_results()["data"]["root"]
            for row in read_csv(folder.split):
                if row["split"] == "train" and len(references._pictures[row["label"]]) < PER_CLASS:
                    references._pictures[row["label"]].append(Path(root, row["path"]))
        return references

    def of(self, name: str) -> list[bytes]:
        found = []
        for picture in self._pictures.get(name, []):
            with suppress(UnreadableImage):
                found.append(picture if isinstance(picture, bytes) else to_jpeg(load_square(picture, SIDE, "pad")))
        return found

    def first(self, name: str) -> bytes | None:
        return next(iter(self.of(name)), None)

    def add(self, names: Sequence[str], groups: Sequence[str], load: Callable[[int], np.ndarray]) -> References:
        """Fill each class's free places from labelled images, from different plants where it has several.

        Args:
            names: Each image's class.
            groups: Each image's plant, or "".
            load: Gives the `[height, width, 3]` uint8 pixels of the image at a position. Few are asked for.
        """
        places = PER_CLASS if len({*names, *self._pictures}) <= MANY_CLASSES else 1
        seen: dict[tuple[str, str], int] = defaultdict(int)
        turns = []
        for row, plant in enumerate(zip(names, groups, strict=True)):
            turns.append((seen[plant], row))
            seen[plant] += 1
        for _, row in sorted(turns):
            if len(self._pictures[names[row]]) < places:
                self._pictures[names[row]].append(to_jpeg(load_square(load(row), SIDE, "pad")))
        return self

    def add_whole_photos(self, files: Sequence[Path]) -> References:
        """Keep a few of the training photos uncut, from all through the list, to show how they were taken."""
        self._pictures[WHOLE_PHOTOS] = list(files[:: math.ceil(len(files) / PER_CLASS)])
        return self

    def save(self, folder: Path) -> None:
        with atomic_file(folder / FILE_NAME) as file:
            file.write(self._pack(self._pictures))

    def to_property(self) -> str:
        """The text that an export holds under `REFERENCES_PROPERTY`. Whole photos may show people and places."""
        return base64.b64encode(self._pack(name for name in self._pictures if name != WHOLE_PHOTOS)).decode()

    def _pack(self, names: Iterable[str]) -> bytes:
        packed = io.BytesIO()
        with zipfile.ZipFile(packed, "w") as archive:
            for name in names:
                for number, picture in enumerate(self.of(name), start=1):
                    member = f"{quote(name, safe=' ', errors='surrogateescape')}-{number}.jpg"
                    archive.writestr(zipfile.ZipInfo(member), picture)
        return packed.getvalue()

    def _unpack(self, packed: bytes) -> None:
        # A model answers just as well without its pictures, so an empty or damaged archive stops nothing.
        with suppress(zipfile.BadZipFile), zipfile.ZipFile(io.BytesIO(packed)) as archive:
            for member in archive.namelist():
                name = unquote(member.rpartition("-")[0], errors="surrogateescape")
                self._pictures[name].append(archive.read(member))
