"""The species benchmarks: those of the taxonomic paper, and those in use today."""

from collections.abc import Iterable, Sequence
from itertools import compress
from pathlib import Path
from typing import Any, Literal

import numpy as np

from leafnet.data.benchmarks.base import Benchmark
from leafnet.data.downloads import Download
from leafnet.data.index import SPLITS, Index, Record
from leafnet.data.readers.folders import is_image, subfolders, walk
from leafnet.data.readers.locate import locate, nearby
from leafnet.data.readers.plantclef import Observed, read_2024, read_xml_tree
from leafnet.data.readers.plantnet import read_v1, read_v2
from leafnet.errors import LeafnetError, listing
from leafnet.taxonomy import Lineage

RANKS = ("family", "genus", "species")
CLEF_2015 = "https://lab.plantnet.org/LifeCLEF/PlantCLEF2015"
INATURALIST = "https://ml-inat-competition-datasets.s3.amazonaws.com/2021"
INATURALIST_MD5 = {
    "train": "e0526d53c7f7b2e3167b2b43bb2690ed",
    "train_mini": "db6ed8330e634445efc8fec83ae81442",
    "val": "f6f6e0e242e3d4c9569ba56400938afc",
}


def distinct_lineages(lineages: dict[str, Lineage]) -> dict[str, Lineage]:
    """Keep apart the taxa that a published set gives one name: classes by their id, coarser taxa by their parent.

    >>> distinct_lineages({"7": ("Acer", "Acer mono"), "9": ("Acer", "Acer mono")})
    {'7': ('Acer', 'Acer mono'), '9': ('Acer', 'Acer mono (9)')}
    """
    owners: dict[tuple[int, str], str] = {}
    distinct = {}
    for key, lineage in sorted(lineages.items()):
        names: list[str] = []
        for depth, name in enumerate(lineage):
            owner = key if depth == len(lineage) - 1 else names[-1] if names else ""
            names.append(name if owners.setdefault((depth, name), owner) == owner else f"{name} ({owner})")
        distinct[key] = tuple(names)
    return distinct


class ObservationBenchmark(Benchmark):
    """A set whose images each show one organ.

    Args:
        organs: Keep only these, such as `Leaf,LeafScan`. The counts are checked before the filter.
    """

    def __init__(self, *args: Any, organs: str | list[str] | None = None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.organs = [
            name.strip().casefold() for name in (organs.split(",") if isinstance(organs, str) else organs or [])
        ]
        self._organ_of_image: list[str] = []

    def index_of(self, root: Path, ranks: Sequence[str], images: Iterable[Observed], grouped: bool = True) -> Index:
        found = list(images)
        lineages = distinct_lineages({image.key: image.lineage for image in reversed(found)})
        self._organ_of_image = [image.organ.casefold() for image in found] if self.organs else []
        records = (Record(i.path, lineages[i.key], i.split, i.observation if grouped else "") for i in found)
        return Index.from_records(root, ranks, records, self.title)

    def read_index(self) -> Index:
        whole = super().read_index()
        if not self.organs:
            return whole
        if unknown := set(self.organs) - (known := set(self._organ_of_image)):
            choices = listing(sorted(known - {""}), 20) or "none, since its metadata is missing"
            raise LeafnetError(f"{self.title} has no organ {listing(sorted(unknown))}. It has: {choices}.")
        records = compress(whole.records(), (organ in self.organs for organ in self._organ_of_image))
        index = Index.from_records(whole.root, whole.taxonomy.ranks, records, f"{self.title}, {listing(self.organs)}")
        index.warnings = whole.warnings
        return index

    @property
    def is_as_published(self) -> bool:
        return super().is_as_published and not self.organs


def _holds_xml(folder: Path, pattern: str = "*.xml") -> bool:
    return any(folder.glob(pattern))


class PlantCLEF2015(ObservationBenchmark):
    """1,000 species of western Europe, with the contest's test set."""

    title, variant, where_to_put = "PlantCLEF 2015", "plantclef2015", "PlantCLEF2015TrainingData"
    how_to_get = f"the training package and the test package with annotations, under {CLEF_2015}/"
    published = {"family": 124, "genus": 516, "species": 1000, "train": 91_758, "test": 21_446}
    downloads = (
        Download(f"{CLEF_2015}/TrainingPackage/PlantCLEF2015TrainingData.tar.gz", "PlantCLEF2015TrainingData.tar.gz"),
        Download(
            f"{CLEF_2015}/TestPackage/PlantCLEF2015TestDataWithAnnotations.tar.gz",
            "PlantCLEF2015TestDataWithAnnotations.tar.gz",
        ),
    )

    def find(self, root: Path) -> Index | None:
        # The test package lies beside the training one.
        root = root.parent if root.name == self.where_to_put else root
        train = locate(root, [self.where_to_put, "train"], _holds_xml)
        if train is None:
            return None
        test = locate(root, ["PlantCLEF2015TestDataWithAnnotations"], lambda f: f != train and _holds_xml(f))
        images = read_xml_tree(train, root, "train") + (read_xml_tree(test, root, "test") if test else [])
        return self.index_of(root, RANKS, images)


class PlantCLEF2017(ObservationBenchmark):
    """The trusted set: 10,000 species. As in the taxonomic paper, a random tenth of each species is the test set."""

    title, variant, where_to_put = "PlantCLEF 2017", "plantclef2017", "PlantCLEF2017Train1EOL"
    how_to_get = "the trusted (EOL) training set, from https://www.imageclef.org/lifeclef/2017/plant"
    published = {"family": 341, "genus": 2991, "species": 10_000, "images": 256_287}

    def find(self, root: Path) -> Index | None:
        folder = locate(root, [self.where_to_put, "data"], lambda folder: _holds_xml(folder, "[0-9]*/*.xml"))
        # The paper draws single images, so observations are not kept together.
        return self.index_of(folder, RANKS, read_xml_tree(folder, folder), grouped=False) if folder else None

    def test_quota(self, labels: np.ndarray) -> np.ndarray:
        return -(-np.bincount(labels) // 10)


def _holds_species_ids(folder: Path) -> bool:
    return any(below.name.isdecimal() for split in ("", *SPLITS) for below in subfolders(folder / split))


def _nearby_file(root: Path, name: str) -> Path | None:
    return next((folder / name for folder in nearby(root, depth=2) if (folder / name).is_file()), None)


class PlantCLEF2024(ObservationBenchmark):
    """7,806 species of south-western Europe: the single-plant training data, split by its `learn_tag`."""

    title, variant, where_to_put = "PlantCLEF 2024", "plantclef2024", "PlantCLEF2024"
    how_to_get = "the single-plant images and their csv, from https://www.imageclef.org/PlantCLEF2024"
    published = {"species": 7806, "images": 1_408_033}

    def find(self, root: Path) -> Index | None:
        name = "PlantCLEF2024singleplanttrainingdata.csv"
        table = _nearby_file(root, name) or (root.parent / name if (root.parent / name).is_file() else None)
        images = locate(root, ["PlantCLEF2024", "images_max_side_800"], _holds_species_ids)
        return self.index_of(images, RANKS, read_2024(table, images, images)) if table and images else None


class PlantNet300K(ObservationBenchmark):
    """Pl@ntNet-300K.

    Args:
        release: 1 (v1.1: 1,081 species, no families) or 2 (1,000 species). By default, the one that is there.
    """

    title, where_to_put = "Pl@ntNet-300K", "plantnet_300K"
    how_to_get = "https://zenodo.org/records/5645731 (v1.1) or https://zenodo.org/records/10419064 (v2)"
    V1_DOWNLOADS = (
        Download(
            "https://zenodo.org/records/5645731/files/plantnet_300K.zip",
            "plantnet_300K.zip",
            md5="db27d149f2a6c304b887353c07021687",
        ),
    )

    def __init__(self, *args: Any, release: Literal[1, 2] | None = None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.release = release
        self.downloads = () if release == 2 else self.V1_DOWNLOADS

    def find(self, root: Path) -> Index | None:
        lists = {1: "plantnet300K_species_id_2_name.json", 2: "species_metadata.csv"}
        found = {
            r: file for r, name in lists.items() if self.release in (None, r) and (file := _nearby_file(root, name))
        }
        if len(found) > 1:
            raise LeafnetError(f"{root} holds both releases of {self.title}. Choose with --data.release 1 or 2.")
        if not found:
            return None
        ((release, species),) = found.items()
        home = species.parent
        images = locate(home, ["images"], lambda folder: (folder / "train").is_dir())
        if images is None:
            return None
        self.variant = f"plantnet300k v{release}"
        if release == 1:
            self.published = {"species": 1081, "train": 243_916, "val": 31_118, "test": 31_112}
            metadata = _nearby_file(home, "plantnet300K_metadata.json")
            return self.index_of(images, RANKS[1:], read_v1(species, metadata, images, images))
        self.published = {"species": 1000, "images": 306_087}
        metadata = _nearby_file(home, "plantnet300K_metadata.csv")
        return self.index_of(images, RANKS, read_v2(species, metadata, images, images))


class INat2021Plants(Benchmark):
    """The 4,271 plants of iNaturalist 2021. Its test set has no labels, so `val` is scored as the test.

    Args:
        mini: Train on `train_mini`, 50 images a species, instead of `train`.
    """

    title, where_to_put = "iNaturalist 2021", "train_mini"
    how_to_get = f"train_mini.tar.gz (or train.tar.gz) and val.tar.gz, under {INATURALIST}/ (non-commercial terms)"

    def __init__(self, *args: Any, mini: bool = True, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.folders = {"train": "train_mini" if mini else "train", "test": "val"}
        self.variant = "inat2021 mini" if mini else "inat2021"
        self.published = {"species": 4271, "train": 213_550 if mini else 1_148_702, "test": 42_710}
        self.downloads = tuple(
            Download(f"{INATURALIST}/{n}.tar.gz", f"{n}.tar.gz", md5=INATURALIST_MD5[n]) for n in self.folders.values()
        )

    def find(self, root: Path) -> Index | None:
        root = root.parent if root.name == self.folders["train"] else root
        lineages, images = {}, []
        for split, name in self.folders.items():
            top = locate(root, [name], lambda folder: folder != root and any(folder.glob("*_Plantae_*")))
            if top is None and split == "train":
                return None
            for folder in subfolders(top) if top else []:
                # id, kingdom, phylum, class, order, family, genus, epithet
                parts = folder.name.split("_", 7)
                if len(parts) == 8 and parts[1] == "Plantae":
                    lineages[parts[0]] = (*parts[2:7], f"{parts[6]} {parts[7]}")
                    prefix = folder.relative_to(root).as_posix()
                    images += [(f"{prefix}/{file}", parts[0], split) for file in walk(folder) if is_image(file)]
        lineages = distinct_lineages(lineages)
        records = (Record(path, lineages[key], split) for path, key, split in images)
        return Index.from_records(root, ("phylum", "class", "order", *RANKS), records, self.variant)
