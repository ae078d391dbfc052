"""Pl@ntNet-300K, releases 1.1 and 2."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from leafnet.data.index import SPLITS
from leafnet.data.readers.folders import is_image, subfolders, walk
from leafnet.data.readers.lookup import genus_of
from leafnet.data.readers.plantclef import Observed
from leafnet.errors import LeafnetError
from leafnet.tables import open_table


def _images(images: Path, root: Path) -> Iterator[tuple[str, str, str, str]]:
    """Each image's path, split, species id without padding, and own id."""
    for split in SPLITS:
        for folder in subfolders(images / split):
            prefix = folder.relative_to(root).as_posix()
            for name in filter(is_image, walk(folder)):
                yield f"{prefix}/{name}", split, folder.name.lstrip("0") or "0", name.rpartition(".")[0]


def _load_json(file: Path) -> Any:
    try:
        return json.loads(file.read_bytes())
    except ValueError as error:
        raise LeafnetError(f"{file} is not readable JSON ({error}). Download it again.") from error


def _unlisted(key: str, file: Path) -> LeafnetError:
    return LeafnetError(f"{file} does not list the species id {key}. Use the metadata of the same release.")


def read_v1(names_file: Path, metadata: Path | None, images: Path, root: Path) -> Iterator[Observed]:
    names = _load_json(names_file)
    details = _load_json(metadata) if metadata else {}
    for path, split, key, image in _images(images, root):
        if key not in names:
            raise _unlisted(key, names_file)
        facts = details.get(image, {})
        lineage = genus_of(names[key]), names[key]
        yield Observed(path, key, lineage, facts.get("organ", ""), str(facts.get("obs_id", "")), split)


def read_v2(species_file: Path, metadata: Path | None, images: Path, root: Path) -> Iterator[Observed]:
    rows = open_table(species_file, ["species_id"]).select(["species_id", "family", "genus", "full_species"])
    lineages = {key: tuple(lineage) for _, (key, *lineage) in rows}
    rows = open_table(metadata, ["PN_hash"]).select(["PN_hash", "organ", "PN_observation_id"]) if metadata else iter([])
    details = {image: (organ, observation) for _, (image, organ, observation) in rows}
    for path, split, key, image in _images(images, root):
        if key not in lineages:
            raise _unlisted(key, species_file)
        yield Observed(path, key, lineages[key], *details.get(image, ("", "")), split)
