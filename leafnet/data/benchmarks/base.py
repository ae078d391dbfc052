"""What every benchmark shares: finding it, fetching it, and checking it against the published counts."""

import inspect
import sys
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from leafnet.data.archives import is_archive, unpacked
from leafnet.data.datamodule import LeafDataModule
from leafnet.data.downloads import Download, fetch
from leafnet.data.index import Index
from leafnet.errors import LeafnetError


class Benchmark(LeafDataModule):
    """A published data set. A subclass gives `find`, and the facts below.

    Args:
        download: Fetch the data into `root` if it is not there.

    Example:
        Trainer(max_epochs=120).fit(LeafClassifier(criterion=PELLoss()), Cotton80("data", download=True))
    """

    title: ClassVar[str]
    how_to_get: ClassVar[str]
    where_to_put: ClassVar[str]
    # The name of this benchmark and part in the table of published figures.
    variant: str
    # Published counts of any of: a rank, `train`, `val`, `test`, `images`.
    published: dict[str, int]
    downloads: tuple[Download, ...] = ()

    def __init__(self, *args: Any, download: bool = False, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.download = download
        self.differences: list[str] = []

    def find(self, root: Path) -> Index | None:
        """The data in or below `root`, or None if it is not there."""
        raise NotImplementedError

    def read_index(self) -> Index:
        index = self.find(unpacked(self.root))
        is_partial = index is None or (len(self.downloads) > 1 and self._differences(index))
        if self.download and self.downloads and is_partial and not is_archive(self.root):
            for download in self.downloads:
                source = "its publisher" if download.official else "an UNOFFICIAL mirror"
                print(f"Fetching {self.title} from {source}: {download.url}", file=sys.stderr)
                fetch(download, self.root)
            index = self.find(self.root)
        if index is None:
            raise LeafnetError(self._not_found())
        self.differences = self._differences(index)
        if self.differences:
            index.warnings.append(
                f"This is not the whole {self.title} ({'; '.join(self.differences)}). Check the download: the score "
                "cannot be compared with published ones."
            )
        return index

    @property
    def is_as_published(self) -> bool:
        """Whether every published count was found, and every official training image is trained on."""
        return len(self.index) > 0 and not self.differences and not (self.val_share or self.more_roots)

    def summary(self) -> dict[str, Any]:
        return super().summary() | {"benchmark": self.variant, "as_published": self.is_as_published}

    def as_other_data(self, split: str) -> LeafDataModule:
        """Another copy of this benchmark is read as one, and anything else as the user's own folders or table."""
        if self.find(unpacked(self.root)) is not None:
            return super().as_other_data(split)
        general = inspect.signature(LeafDataModule).parameters
        return LeafDataModule(**{name: self.hparams[name] for name in general}).as_other_data(split)

    def _differences(self, index: Index) -> list[str]:
        found = {rank: len(index.taxonomy.names(rank)) for rank in index.taxonomy.ranks} | {"images": len(index)}
        found |= dict(zip(*np.unique(index.splits, return_counts=True), strict=True))
        return [
            f"{name}: {found.get(name, 0):,} found, {count:,} published"
            for name, count in self.published.items()
            if found.get(name, 0) != count
        ]

    def _not_found(self) -> str:
        mirror = "" if all(download.official for download in self.downloads) else " from an unofficial mirror"
        fetching = f"--data.download true fetches it{mirror}." if self.downloads else "It has no direct link to fetch."
        return (
            f"{self.title} was not found in {self.root}.\n  Get it: {self.how_to_get}. {fetching}\n"
            f"  Put it: in {self.root / self.where_to_put}, or give --data.root its folder or its archive."
        )
