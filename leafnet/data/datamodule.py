"""The LightningDataModule for class folders and tables, and the base of every benchmark."""

import os
import warnings
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
import xxhash
from lightning.pytorch import LightningDataModule
from torch import Tensor

from leafnet.data.cache import ImageStore, open_store
from leafnet.data.checks import label_warnings, split_warnings
from leafnet.data.index import SPLITS, Index
from leafnet.data.loader import BatchLoader, resident_pixels
from leafnet.data.readers.collection import read_collection
from leafnet.data.readers.lookup import join_taxonomy
from leafnet.data.splits import make_splits, share_of
from leafnet.errors import LeafnetError, some
from leafnet.images import Framing, Preprocessing
from leafnet.nn.augment import Augmentation
from leafnet.taxonomy import Taxonomy


def global_seed() -> int:
    """The seed given to Lightning's `seed_everything`, or 0."""
    return int(os.environ.get("PL_GLOBAL_SEED", "0"))


class LeafDataModule(LightningDataModule):
    """Images from class folders or a table. For another layout, override `read_index`.

    Args:
        root: Class folders, a folder with labels.csv, a table, or an archive of one of them.
        image_size: The side of the network's input.
        framing: How a picture becomes a square: `stretch`, `crop` or `pad`.
        crop_share: The share of that square's side that the network sees. 448 of 512 is 0.875.
        batch_size: The batch joined over all processes.
        augmentation: The ranges of the random transforms in training.
        levels: The nested folders or rank columns, coarsest first, such as `family,genus,species`.
        group_by: The column or folder level whose images stay on one side of a split. By default, `group`.
        taxonomy: A table of coarser ranks, joined on species or genus.
        path_column: The table's column of image paths.
        split_column: The table's column of train, val and test. By default, `split`.
        encoding: The text encoding of the tables.
        test_share: The share of each class held out for testing, where the data gives no split.
        val_share: The share of the training images held out for validation, where the data gives no val split.
        split_seed: The seed of those two draws. It is apart from the run's seed, so that runs share a test set.
        train_on_all: Train on every image, whatever its split: for the final model, once a recipe has been scored.
        cache_gb: The most that the image cache may hold. Larger data streams from its files.
        num_workers: Threads that decode images. By default, one for each core, up to 16.
    """

    def __init__(
        self,
        root: str | Path = "data",
        image_size: int = 448,
        framing: Framing = "stretch",
        crop_share: float = 0.875,
        batch_size: int = 8,
        augmentation: Augmentation = Augmentation(),  # noqa: B008 - the command line reads its defaults from here.
        levels: str | list[str] | None = None,
        group_by: str | None = None,
        taxonomy: str | Path | None = None,
        path_column: str = "path",
        split_column: str | None = None,
        encoding: str = "utf-8-sig",
        test_share: float = 0.2,
        val_share: float = 0.0,
        split_seed: int = 0,
        train_on_all: bool = False,
        cache_gb: float = 20.0,
        num_workers: int | None = None,
    ) -> None:
        super().__init__()
        if batch_size < 1 or split_seed < 0:
            raise LeafnetError(f"batch_size ({batch_size}) must be 1 or more, and split_seed ({split_seed}) 0 or more.")
        if not (0 <= test_share < 1 and 0 <= val_share < 1):
            raise LeafnetError(f"test_share ({test_share}) and val_share ({val_share}) must be from 0 to below 1.")
        self.root = Path(root).expanduser()
        self.preprocessing = Preprocessing(image_size, framing, crop_share)
        self.batch_size, self.augmentation = batch_size, augmentation
        self.levels, self.group_by, self.taxonomy_file = levels, group_by, taxonomy
        self.path_column, self.split_column, self.encoding = path_column, split_column, encoding
        self.test_share, self.val_share, self.split_seed = test_share, val_share, split_seed
        self.train_on_all = train_on_all
        self.cache_gb, self.num_workers = cache_gb, num_workers
        self.is_other_data = False
        self.left_out = 0
        self._replayed_training: set[str] | None = None
        self._resident: dict[torch.device, Tensor | None] = {}

    def read_index(self) -> Index:
        return read_collection(
            self.root, self.levels, self.group_by, self.path_column, self.split_column, self.encoding
        )

    def test_quota(self, labels: np.ndarray) -> np.ndarray:
        """How many images of each class to hold out, where the data gives no split."""
        return share_of(labels, self.test_share)

    @cached_property
    def index(self) -> Index:
        index = self.read_index()
        return join_taxonomy(index, Path(self.taxonomy_file), self.encoding) if self.taxonomy_file else index

    @property
    def taxonomy(self) -> Taxonomy:
        return self.index.taxonomy

    @cached_property
    def store(self) -> ImageStore:
        return open_store(self.index.root, self.index.paths, self.preprocessing, self.cache_gb, self.num_workers)

    @cached_property
    def splits(self) -> np.ndarray:
        """`train`, `val` or `test` for each image of the index."""
        if self.train_on_all:
            return np.full(len(self.index), "train")
        quota = self.test_quota(self.index.labels)
        return make_splits(self.index, self.store.hashes, quota, self.val_share, self.split_seed)

    def rows(self, split: str) -> np.ndarray:
        return np.flatnonzero(self.splits == split)

    @cached_property
    def fingerprint(self) -> str:
        """Equal for two DataModules only if they hold the same images, names and split, in the same order."""
        digest = xxhash.xxh3_64("".join([*self.store.hashes, *self.taxonomy.classes]).encode())
        digest.update(self.index.labels.tobytes() + self.splits.tobytes())
        return digest.hexdigest()

    @cached_property
    def warnings(self) -> list[str]:
        """What should stand beside any score on this data."""
        index, hashes = self.index, self.store.hashes
        found = index.warnings + label_warnings(index, hashes) + split_warnings(index, hashes, self.splits)
        wants_test = not (index.is_split or self.train_on_all) and self.test_quota(index.labels).any()
        if wants_test and "test" not in self.splits:
            found.append("No class has two separate images or groups, so nothing could be held out for a test.")
        return found

    def describe(self) -> str:
        counts = ", ".join(f"{len(self.rows(split)):,} {split}" for split in SPLITS if split in self.splits)
        origin = "as given" if self.index.is_split else f"no split given, split seed {self.split_seed}"
        origin = "every image" if self.train_on_all else origin
        side = self.preprocessing.stored_size
        storage = "streamed from the files" if self.store.pixels is None else f"cached at {side} px"
        return (
            f"Data: {self.index.root} ({self.index.layout})\n"
            f"  {len(self.index):,} images, {storage}; {self.taxonomy.summary()}\n  {counts} ({origin})"
        )

    def split_table(self) -> list[dict[str, Any]]:
        index = self.index
        return [
            {"path": path, "label": index.taxonomy.classes[label], "split": split, "group": group, "hash": digest}
            for path, label, split, group, digest in zip(
                index.paths, index.labels.tolist(), self.splits.tolist(), index.groups, self.store.hashes, strict=True
            )
        ]

    def replay(self, table: list[dict[str, str]], split: str) -> None:
        """Hold exactly one split of an earlier `split_table`, whatever has been added to the data since."""
        if not (stored := [row for row in table if row["split"] == split]):
            raise LeafnetError(f"The run has no {split} images. Score other data with --data.root.")
        places = {path: row for row, path in enumerate(self.index.paths)}
        changed = [row["path"] for row in stored if row["path"] not in places]
        if not changed:
            self.index = self.index.subset([places[row["path"]] for row in stored])
            self.splits = np.array([row["split"] for row in stored])
            changed = [row["path"] for row, now in zip(stored, self.store.hashes, strict=True) if row["hash"] != now]
        if changed:
            raise LeafnetError(
                f"Images in {self.index.root} have changed or gone since the run: {some(changed)}. Restore them, or "
                "give --data.root to score the data as it is now."
            )
        self._replayed_training = {row["hash"] for row in table if row["split"] == "train"}

    def setup(self, stage: str) -> None:
        if stage == "fit" and len(np.unique(self.index.labels[self.rows("train")])) < 2:
            raise LeafnetError(
                f"{self.index.root} ({self.index.layout}) needs training images of at least two classes."
            )

    def scored_rows(self, split: str) -> np.ndarray:
        """The images to score, less those that the attached model was trained on, which are counted in `left_out`.

        On the model's own data that is the split as it stands, with any overlap that `warnings` reports. On other
        data it is the given split, or everything.
        """
        card = getattr(self.trainer.lightning_module, "card", None) if self.trainer else None
        if card is None:
            return self.rows(split)
        hashes, trained = self.store.hashes, set(card.trained_hashes)
        if self._replayed_training is not None:
            rows, trained = self.rows(split), trained - self._replayed_training
        elif card.data_fingerprint == self.fingerprint and not self.is_other_data:
            rows, trained = self.rows(split), trained - {hashes[row] for row in self.rows("train")}
        else:
            rows = self.rows(split) if self.index.is_split else np.arange(len(self.index))
        unseen = np.array([row for row in rows if hashes[row] not in trained], dtype=int)
        self.left_out = len(rows) - len(unseen)
        return unseen

    def loader(self, rows: np.ndarray, training: bool = False) -> BatchLoader:
        device = self.trainer.strategy.root_device if self.trainer else torch.device("cpu")
        if device not in self._resident:
            self._resident[device] = resident_pixels(self.store, device)
        return BatchLoader(
            self.store,
            rows,
            self.index.labels,
            self.batch_size,
            device,
            self.augmentation if training else None,
            global_seed(),
            self.num_workers,
            self._resident[device],
        )

    def train_dataloader(self) -> BatchLoader:
        return self.loader(self.rows("train"), training=True)

    def prototype_dataloader(self) -> BatchLoader:
        """The training images under the evaluation transform, which the bank starts from."""
        return self.loader(self.rows("train"))

    def val_dataloader(self) -> BatchLoader | list[BatchLoader]:
        if self.trainer and self.trainer.state.fn == "fit" and "val" not in self.splits:
            warnings.filterwarnings("ignore", "Total length of `list` across ranks is zero")
            return []
        return self._scoring_loader("val")

    def test_dataloader(self) -> BatchLoader:
        return self._scoring_loader("test")

    def _scoring_loader(self, split: str) -> BatchLoader:
        rows = self.scored_rows(split)
        if not len(rows):
            cause = f"the model was trained on all {self.left_out}" if self.left_out else f"it has no {split} split"
            raise LeafnetError(f"{self.index.root} has no images to score: {cause}. Give other data with --data.root.")
        return self.loader(rows)
