"""The cultivar benchmarks of the PEL paper."""

import re
from pathlib import Path
from typing import Any, ClassVar, Literal

import numpy as np

from leafnet.data.benchmarks.base import Benchmark
from leafnet.data.downloads import Download
from leafnet.data.index import Index, Record
from leafnet.data.readers.folders import find_images, subfolders
from leafnet.data.readers.locate import locate
from leafnet.data.readers.ufg import holds_ufg, read_ufg

UFG_MIRROR = "https://huggingface.co/datasets/hibana2077/Ultra-FGVC/resolve/main"
STAGES = ("R1", "R3", "R4", "R5", "R6")


class UFGBenchmark(Benchmark):
    how_to_get = "https://pan.baidu.com/s/1bPJYmFGWJg2eTr5Ipfw6uA, code ICCV (see github.com/XiaohanYu-GU/Ultra-FGVC)"
    folder_names: ClassVar[tuple[str, ...]]

    def find(self, root: Path) -> Index | None:
        folder = locate(root, self.folder_names, holds_ufg)
        return Index.from_records(folder, ["cultivar"], read_ufg(folder, folder), self.title) if folder else None


class Cotton80(UFGBenchmark):
    """80 cotton cultivars, with three training and three test leaves each."""

    title, variant, where_to_put = "Cotton80", "cotton", "COTTON"
    folder_names = ("COTTON", "Cotton80")
    published = {"cultivar": 80, "train": 240, "test": 240}
    downloads = (Download(f"{UFG_MIRROR}/Cotton80/Cotton80.zip", "Cotton80.zip", official=False),)


class SoyLocal(UFGBenchmark):
    """200 soybean cultivars, with three training and three test leaves each."""

    title, variant, where_to_put = "SoyLocal", "soylocal", "soybean200"
    folder_names = ("soybean200", "soyloc", "SoyLocal")
    published = {"cultivar": 200, "train": 600, "test": 600}
    downloads = (Download(f"{UFG_MIRROR}/SoyLocal/SoyLocal.zip", "SoyLocal.zip", official=False),)


class SoyGlobal(UFGBenchmark):
    """1,938 soybean cultivars, with three training and three test leaves each."""

    title, variant, where_to_put = "SoyGlobal", "soyglobal", "soybean2000"
    folder_names = ("soybean2000", "SoyGlobal")
    published = {"cultivar": 1938, "train": 5814, "test": 5814}


class SoyGene(UFGBenchmark):
    """1,110 soybean cultivars."""

    title, variant, where_to_put = "SoyGene", "soygene", "soybean_gene"
    folder_names = ("soybean_gene", "SoyGene")
    published = {"cultivar": 1110, "train": 12_763, "test": 11_143}


class SoyAgeing(UFGBenchmark):
    """198 soybean cultivars at five stages of growth.

    Args:
        stage: One stage, as the PEL paper scores them, or `all` pooled, as others do. The two are not comparable.
    """

    title, where_to_put = "SoyAgeing", "SoyAgeing"

    def __init__(self, *args: Any, stage: Literal["R1", "R3", "R4", "R5", "R6", "all"] = "R1", **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.stages, self.variant = STAGES if stage == "all" else (stage,), f"soyageing {stage}"
        self.published = {"cultivar": 198, "train": 990 * len(self.stages), "test": 990 * len(self.stages)}

    def find(self, root: Path) -> Index | None:
        records: dict[Record, None] = {}
        for stage in self.stages:
            folder = locate(root, (stage, f"soybean_aging_{stage}"), holds_ufg) or locate(
                root, ["SoyAgeing"], holds_ufg
            )
            # File names carry the stage, so another stage's folder is never taken for this one.
            found = read_ufg(folder, root) if folder else []
            records |= dict.fromkeys(record for record in found if f"_{stage}_" in record.path.rpartition("/")[2])
        return Index.from_records(root, ["cultivar"], records, self.variant) if records else None


class SoyCultivar200(Benchmark):
    """200 soybean cultivars, with ten leaves from each of three heights. No official split exists.

    Args:
        part: The height on the plant, or `all` three together.
        swap: Train on leaves 06-10 and test on 01-05, instead of the other way round.
    """

    title, where_to_put = "SoyCultivar200", "SoyCultivar200_dataset"
    how_to_get = "https://drive.google.com/file/d/1XsWZPYYrDsCwAy5r4t3I1F_lOOrGGhgf"

    def __init__(
        self, *args: Any, part: Literal["low", "mid", "up", "all"] = "all", swap: bool = False, **kwargs: Any
    ) -> None:
        super().__init__(*args, **kwargs)
        self.letters = "LMU" if part == "all" else part[0].upper()
        self.swap, self.variant = swap, f"soycultivar200 {part}"
        self.published = {"cultivar": 200, "train": 1000 * len(self.letters), "test": 1000 * len(self.letters)}

    def find(self, root: Path) -> Index | None:
        folder = locate(root, [self.where_to_put, self.title], lambda folder: any(folder.glob("[0-9]*/*_[LMU]_*")))
        if folder is None:
            return None
        pattern = re.compile(rf"(\d+)/[^/]*_[{self.letters}]_(\d+)\.\w+")
        records = [
            Record(match[0], (match[1],), "train" if (int(match[2]) <= 5) != self.swap else "test")
            for match in map(pattern.fullmatch, find_images(folder)[0])
            if match
        ]
        return Index.from_records(folder, ["cultivar"], records, self.variant)


class SweetCherry(Benchmark):
    """88 sweet cherry cultivars. `split_seed` 0 to 9 gives the ten stratified 70/30 splits."""

    title, variant, where_to_put = "The sweet cherry set", "cherry", "cherry"
    how_to_get = "ask the MFCIS authors (github.com/WeizhenLiuBioinform/mfcis)"
    published = {"cultivar": 88, "images": 5411}
    CULTIVAR = re.compile(r"(?:yd)?(\d+)")

    def find(self, root: Path) -> Index | None:
        names = ("cherry", "sweet_cherry", "sweetcherry", "sweet cherry")
        folder = locate(root, names, lambda folder: any(self.CULTIVAR.fullmatch(f.name) for f in subfolders(folder)))
        if folder is None:
            return None
        found = ((path, self.CULTIVAR.fullmatch(path.partition("/")[0])) for path in find_images(folder)[0])
        return Index.from_records(folder, ["cultivar"], (Record(p, (m[1],)) for p, m in found if m), "sweet cherry")

    def test_quota(self, labels: np.ndarray) -> np.ndarray:
        """Three tenths of each class, rounded so that the total is the paper's 1,623."""
        whole, remainder = np.divmod(3 * np.bincount(labels), 10)
        whole[np.argsort(-remainder, kind="stable")[: 3 * len(labels) // 10 - whole.sum()]] += 1
        return whole
