"""PlantCLEF 2015 and 2017, with an xml file beside each image, and the 2024 table."""

import json
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import xxhash
from lxml import etree

from leafnet.cache import entry_lock, read_sealed, write_sealed
from leafnet.data.readers.folders import is_clutter, subfolders
from leafnet.errors import LeafnetError
from leafnet.files import cache_folder
from leafnet.progress import progress
from leafnet.tables import open_table
from leafnet.taxonomy import clean_name

MAX_XML_BYTES = 1 << 20
# Some author citations hold a bare ampersand. A recovering parser would drop it from the name.
BARE_AMPERSAND = re.compile(rb"&(?!(?:amp|lt|gt|quot|apos|#\d+|#x[0-9a-fA-F]+);)")
PARSER = etree.XMLParser(resolve_entities=False, no_network=True, load_dtd=False)


class Observed(NamedTuple):
    """One image of a Pl@ntNet-style set. `key` is the class's id, which outranks its name."""

    path: str
    key: str
    lineage: tuple[str, ...]
    organ: str
    observation: str
    split: str


def read_xml(file: str) -> list[str]:
    """ClassId, Family, Genus, Species, Content and ObservationId."""
    with open(file, "rb") as handle:  # noqa: PTH123 - a quarter of a million calls.
        text = handle.read(MAX_XML_BYTES + 1)
    if len(text) > MAX_XML_BYTES or b"<!DOCTYPE" in text:
        raise LeafnetError(f"{file} is over 1 MB or declares entities, as no PlantCLEF file does. It is refused.")
    try:
        fields = {child.tag: child.text for child in etree.fromstring(BARE_AMPERSAND.sub(b"&amp;", text), PARSER)}
    except etree.XMLSyntaxError as error:
        raise LeafnetError(f"{file} is not readable xml ({error}). Unpack it again.") from error
    tags = ("ClassId", "Family", "Genus", "Species", "Content", "ObservationId")
    values = [clean_name(fields.get(tag) or "") for tag in tags]
    if "" in values[:4]:
        raise LeafnetError(f"{file} has no {tags[values.index('')]}. Use the package with annotations.")
    return values


def read_xml_tree(folder: Path, root: Path, split: str = "") -> list[Observed]:
    """Every image in `folder`, or one level below it, that has its xml. What was read is kept until a file changes."""
    files, digest = [], xxhash.xxh3_64()
    for place in (folder, *subfolders(folder)):
        prefix = f"{place.relative_to(root).as_posix()}/".removeprefix("./")
        with os.scandir(place) as entries:
            found = {entry.name: entry for entry in entries}
        for name in sorted(found):
            if name.endswith(".xml") and (image := f"{name[:-4]}.jpg") in found and not is_clutter(name):
                status = found[name].stat()
                files.append((prefix + image, found[name].path))
                digest.update(os.fsencode(f"{prefix}{name} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"))
    cache = cache_folder() / "xml" / f"{xxhash.xxh3_64_hexdigest(os.fsencode(folder.resolve()))}.json"
    cache.parent.mkdir(parents=True, exist_ok=True)
    with entry_lock(cache.parent, cache.stem):
        stamp, rows = json.loads(read_sealed(cache) or "[null, null]")
        if stamp != digest.hexdigest():
            rows = [read_xml(file) for _, file in progress(files, "Reading xml", unit="file")]
            write_sealed(cache, json.dumps([digest.hexdigest(), rows]).encode())
        cache.touch()
    return [
        Observed(path, key, (family, genus, species), organ, observation, split)
        for (path, _), (key, family, genus, species, organ, observation) in zip(files, rows, strict=True)
    ]


def read_2024(table: Path, images: Path, root: Path) -> Iterator[Observed]:
    """The rows whose image is on the disk, as `<species_id>/<image_name>`, with or without a split folder above."""
    base = f"{images.relative_to(root).as_posix()}/".removeprefix("./")
    listings: dict[str, set[str]] = {}

    def holds(folder: str, name: str) -> bool:
        if folder not in listings:
            listings[folder] = set(os.listdir(images / folder)) if (images / folder).is_dir() else set()  # noqa: PTH208
        return name in listings[folder]

    columns = ["image_name", "species_id", "family", "genus", "species", "organ", "obs_id", "learn_tag"]
    lineages: dict[str, tuple[str, ...]] = {}
    rows = progress(open_table(table, ["image_name"]).select(columns), "Reading the table", 1_408_033, "row")
    for _, (name, key, family, genus, species, organ, observation, split) in rows:
        folder = key if holds(key, name) else f"{split}/{key}"
        if holds(folder, name):
            lineage = lineages.setdefault(key, (family, genus, species))
            yield Observed(f"{base}{folder}/{name}", key, lineage, organ, observation, sys.intern(split))
