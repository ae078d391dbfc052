"""The LightningDataModule for class folders and tables, and the base of every benchmark."""

import copy
import re
import warnings
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
import xxhash
from lightning.pytorch import LightningDataModule
from torch import Tensor, nn

from leafnet.data.cache import open_store
from leafnet.data.checks import label_warnings, leaf_warnings, overlap_warnings, setup_warnings, split_warnings
from leafnet.data.copies import MOST_COMPARED, Fingerprints
from leafnet.data.index import SPLITS, Index
from leafnet.data.loader import LeafDataset, LeafLoader, evaluation_loader, resident_pixels, training_loader
from leafnet.data.readers.collection import EACH_COLLECTION, join_collections, read_collection, read_saved
from leafnet.data.readers.lookup import join_taxonomy
from leafnet.data.splits import hold_out, make_splits, share_of, split_units
from leafnet.data.store import ImageStore
from leafnet.decision.calibration import MIN_IMAGES
from leafnet.errors import LeafnetError, listing
from leafnet.files import as_written
from leafnet.images import Framing
from leafnet.nn.augment import Augmentation
from leafnet.preprocessing import Preprocessing
from leafnet.settings import to_plain
from leafnet.taxonomy import Taxonomy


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
            `auto` holds out a tenth of each class, rounded down, if that is enough to calibrate on.
        split_seed: The seed of those two draws. It is apart from the run's seed, so that runs share a test set.
        train_on_all: Train on every image, whatever its split: for the final model, once a recipe has been scored.
        cache_gb: The most that the image cache may hold. Larger data streams from its files.
        num_workers: Threads that decode images. By default, one for each core, up to 16.
        label_pattern: A regular expression that finds the class, or each of `levels`, in a file's name.
        find_leaves: Cut out each leaf that is found, and give a photo the pooled answer of its leaves.
            If most training photos show no leaf that stands out, a fit uses every photo whole.
        sitting_by: The column or folder level that names the day, season or camera, so that every score is on a
            sitting that the model has not seen. `collection` makes each of the roots a sitting.
        class_balance: How far training draws rare classes more often: 0 sees each image once an epoch, and 1 draws
            every class equally often.
        transform: A torchvision transform or a list of them, applied to each training image after `augmentation`. It
            gets and returns `[3, image_size, image_size]` floats from 0 to 1, which are not normalised.
        more_roots: Further collections like `root`, such as other seasons, to be joined to it.

    Example:
        data = LeafDataModule("photos", image_size=224, batch_size=16)
        for images, labels in data.train_dataloader():
            print(images.shape, [data.taxonomy.classes[label] for label in labels])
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
        val_share: float | Literal["auto"] = 0.0,
        split_seed: int = 0,
        train_on_all: bool = False,
        cache_gb: float = 20.0,
        num_workers: int | None = None,
        label_pattern: str | None = None,
        find_leaves: bool = False,
        sitting_by: str | None = None,
        class_balance: float = 0.0,
        transform: nn.Module | list[nn.Module] | str | None = None,
        more_roots: list[str | Path] | None = None,
    ) -> None:
        super().__init__()
        if batch_size < 1 or split_seed < 0:
            raise LeafnetError(f"batch_size ({batch_size}) must be 1 or more, and split_seed ({split_seed}) 0 or more.")
        if not (0 <= test_share < 1 and (val_share == "auto" or 0 <= val_share < 1)):
            raise LeafnetError(f"test_share ({test_share}) and val_share ({val_share}) must be from 0 to below 1.")
        if not 0 <= class_balance <= 1:
            raise LeafnetError(f"class_balance is {class_balance}; it must be from 0 to 1.")
        self.root = Path(root).expanduser()
        self.more_roots = [Path(other).expanduser().resolve() for other in more_roots or []]
        self.save_hyperparameters(logger=False)
        paths = {"root": self.root.resolve(), "more_roots": self.more_roots or None}
        self.hparams.update(to_plain({**self.hparams, **paths, "transform": _as_text(transform)}))
        self.class_balance, self.transform = class_balance, transform
        if isinstance(augmentation, dict):  # As a checkpoint holds it.
            augmentation = Augmentation(**augmentation)
        self.preprocessing = Preprocessing(image_size, framing, crop_share, find_leaves)
        self._may_find_leaves = find_leaves
        self.batch_size, self.augmentation = batch_size, augmentation
        self.levels, self.group_by, self.taxonomy_file = levels, group_by, taxonomy
        self.sitting_by = sitting_by
        self.path_column, self.split_column, self.encoding = path_column, split_column, encoding
        self.test_share, self.val_share, self.split_seed = test_share, val_share, split_seed
        self.train_on_all, self.label_pattern = train_on_all, label_pattern
        self.cache_gb, self.num_workers = cache_gb, num_workers
        self._seed: int | None = None
        self._resident: dict[torch.device, Tensor | None] = {}

    def read_index(self) -> Index:
        return self._read(self.root)

    def _read(self, root: Path, joins: Index | None = None) -> Index:
        columns = self.levels, self.group_by, self.path_column, self.split_column
        sitting_by = None if self.sitting_by == EACH_COLLECTION else self.sitting_by
        if joins and (saved := read_saved(root, joins.taxonomy.ranks, self.group_by, sitting_by)):
            return saved
        return read_collection(root, *columns, self.encoding, self.label_pattern, sitting_by)

    def test_quota(self, labels: np.ndarray) -> np.ndarray:
        """How many images of each class to hold out, where the data gives no split."""
        return share_of(labels, self.test_share)

    @cached_property
    def index(self) -> Index:
        index = self.read_index()
        if self.more_roots:
            more = [self._read(root, joins=index) for root in self.more_roots]
            index = join_collections([index, *more], self.sitting_by == EACH_COLLECTION)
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
        share = 0.0 if self.val_share == "auto" else self.val_share
        splits = make_splits(self.index, self.store.pictures, quota, share, self.split_seed)
        if self.val_share == "auto" and "val" not in splits:
            splits[self._spare_rows(np.flatnonzero(splits == "train"))] = "val"
        return splits

    def _spare_rows(self, train: np.ndarray) -> np.ndarray:
        """The training images that can be spared for validation, or none if they are too few to calibrate on."""
        if len(train) < MIN_IMAGES:
            return train[:0]
        # A small set gives up to a fifth, to reach 50 images. A very large one needs no more than 10,000.
        share = min(max(50 / len(train), 0.1), 0.2, 10_000 / len(train))
        labels, unit_of = self.index.labels[train], split_units(self.index, self.store.pictures)[train]
        quota = (np.bincount(labels) * share).astype(int)
        spare = train[hold_out(labels, unit_of, quota, self.split_seed)]
        # Whole groups are held out, so a class with two plants would lose half of its images.
        return spare if MIN_IMAGES <= len(spare) <= len(train) / 4 else train[:0]

    def rows(self, split: str) -> np.ndarray:
        """The images of a split. An empty page is scored, as a mistake, but nothing is learnt from it."""
        if split == "train":
            return np.flatnonzero((self.splits == split) & ~self.store.is_empty)
        return np.flatnonzero(self.splits == split)

    @cached_property
    def fingerprint(self) -> str:
        """Equal for two DataModules only if they hold the same images, names and split, in the same order."""
        digest = xxhash.xxh3_64("".join([*self.store.hashes, *self.taxonomy.classes]).encode())
        digest.update(self.index.labels.tobytes() + self.splits.tobytes())
        return digest.hexdigest()

    @cached_property
    def training_hashes(self) -> Fingerprints:
        return self.store.fingerprints(self.rows("train"))

    def has_split(self, split: str) -> bool:
        return split in self.splits

    def overlap(self, split: str) -> list[str]:
        """A sentence on the files, and one on the groups, that `split` shares with the training images."""
        return overlap_warnings(self.index, self.store.pictures, self.splits, split)

    @cached_property
    def warnings(self) -> list[str]:
        """What should stand beside any score on this data."""
        index, pictures = self.index, self.store.pictures
        found = index.warnings + label_warnings(index, pictures) + split_warnings(index, pictures, self.splits)
        found += leaf_warnings(index, self.store.findings) + setup_warnings(index, self.store, self.rows("train"))
        if self.store.signatures is None and not index.is_split:
            found.append(f"Past {MOST_COMPARED:,} images, only identical files are recognised as copies.")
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
        lines = [
            f"Data: {self.index.root} ({self.index.layout})",
            f"{len(self.index):,} images, {storage}; {self.taxonomy.summary()}",
            f"{counts} ({origin})",
        ]
        if leaves := self.summary().get("leaves"):
            lines.append("{found:,} leaves found in {photos:,} photos; {whole:,} photos used whole".format(**leaves))
        elif self._may_find_leaves:
            lines.append("Every photo is used whole, since most of the training photos show no single leaf")
        return "\n  ".join(lines)

    def summary(self) -> dict[str, Any]:
        """The `data` entry of results.json."""
        summary: dict[str, Any] = {"root": str(self.index.root.resolve()), "images": len(self.index)}
        if self.preprocessing.find_leaves:
            counts, empty = [finding.leaves for finding in self.store.findings], int(self.store.is_empty.sum())
            photos = len(counts) - counts.count(0)
            summary["leaves"] = {
                "found": sum(counts),
                "photos": photos,
                "whole": counts.count(0) - empty,
                "empty": empty,
            }
        if sittings := set(self.index.sittings) - {""}:
            summary["sittings"] = len(sittings)
        return summary

    def split_table(self) -> list[dict[str, Any]]:
        """The rows of split.csv."""
        rows, has_sittings = [], any(self.index.sittings)
        for each, split, digest in zip(self.index.records(), self.splits.tolist(), self.store.hashes, strict=True):
            row = {"path": as_written(each.path), "label": each.lineage[-1], "split": split, "group": each.group}
            rows.append(row | {"hash": digest} | ({"sitting": each.sitting} if has_sittings else {}))
        return rows

    def stored_split(self, table: list[dict[str, str]], split: str, fingerprint: str) -> LeafDataModule:
        """A copy that holds exactly one split of a run's `split_table`, whatever has been added to the data since."""
        if not (stored := [row for row in table if row["split"] == split]):
            raise LeafnetError(f"The run has no {split} images. Score other data with --data.root.")
        row_of = {as_written(path): row for row, path in enumerate(self.index.paths)}
        changed = [row["path"] for row in stored if row["path"] not in row_of]
        if not changed:
            data = self._holding(self.index.subset([row_of[row["path"]] for row in stored]), split)
            now = zip(stored, data.split_table(), strict=True)
            changed = [old["path"] for old, new in now if (old["hash"], old["label"]) != (new["hash"], new["label"])]
        if changed:
            raise LeafnetError(
                f"Images or labels in {self.index.root} have changed or gone since the run: {listing(changed)}. "
                "Restore them, or give --data.root to score the data as it is now."
            )
        data.fingerprint = fingerprint
        data.training_hashes = {row["hash"]: "" for row in table if row["split"] == "train"}
        return data

    def as_other_data(self, split: str) -> LeafDataModule:
        """A copy for a model of other data. It holds the `split` that the data gives or, without one, every image."""
        reader = copy.copy(self)
        if not self.levels:
            reader.group_by = reader.sitting_by = None  # Nothing is split, and the columns may be absent.
        index = reader.index
        if index.is_split:
            index = index.subset(np.flatnonzero(index.splits == split).tolist())
        if not len(index):
            raise LeafnetError(f"{index.root} has no images to score: it has no {split} split.")
        return self._holding(index, split)

    def _holding(self, index: Index, split: str) -> LeafDataModule:
        data = copy.copy(self)
        vars(data).pop("store", None)
        data.index, data.splits, data.warnings = index, np.full(len(index), split), list(index.warnings)
        data.fingerprint, data.training_hashes, data._resident = "", {}, {}
        return data

    @cached_property
    def _is_of_leaves(self) -> bool:
        """Whether at least half of the training photos show a leaf that stands out, as flowers do not."""
        self.use_leaves(True)
        has_leaf = np.array([finding.leaves > 0 for finding in self.store.findings])[self.splits == "train"]
        return 2 * int(has_leaf.sum()) >= len(has_leaf)

    def use_leaves(self, find_leaves: bool, blades: bool = True) -> None:
        """Cut out the leaves, or use every photo whole, as a model does. Data without `find_leaves` stays whole."""
        wanted = replace(self.preprocessing, find_leaves=find_leaves, blades=blades)
        if self._may_find_leaves and wanted != self.preprocessing:
            self.preprocessing, self._resident = wanted, {}
            vars(self).pop("store", None)

    def setup(self, stage: str) -> None:
        if stage != "fit":
            return
        self.use_leaves(self._may_find_leaves and self._is_of_leaves)
        for name in ("training_hashes", "warnings"):  # Both depend on which pages the finder calls empty.
            vars(self).pop(name, None)
        if len(np.unique(self.index.labels[self.rows("train")])) < 2:
            raise LeafnetError(
                f"{self.index.root} ({self.index.layout}) needs training images of at least two classes."
            )
        if self.trainer:  # Processes that were not seeded must still shuffle alike.
            self._seed = self.trainer.strategy.broadcast(torch.initial_seed())

    def dataset(self, rows: np.ndarray) -> LeafDataset:
        device = self.trainer.strategy.root_device if self.trainer else torch.device("cpu")
        if device not in self._resident:
            self._resident[device] = resident_pixels(self.store, device)
        return LeafDataset(self.index, self.store, rows, device, self.num_workers, self._resident[device])

    def train_dataloader(self) -> LeafLoader:
        """Shuffled and augmented by the seed of `torch.manual_seed` or `seed_everything`."""
        seed = torch.initial_seed() if self._seed is None else self._seed
        sampling = {"class_balance": self.class_balance, "user_transforms": _checked_transforms(self.transform)}
        return training_loader(self.dataset(self.rows("train")), self.batch_size, self.augmentation, seed, **sampling)

    def prototype_dataloader(self) -> LeafLoader:
        """The training images under the evaluation transform, which the bank starts from."""
        return self._split_loader("train")

    def val_dataloader(self) -> LeafLoader | list[LeafLoader]:
        if self.trainer and self.trainer.state.fn == "fit" and not self.has_split("val"):
            warnings.filterwarnings("ignore", "Total length of `list` across ranks is zero")
            return []
        return self._split_loader("val")

    def test_dataloader(self) -> LeafLoader:
        return self._split_loader("test")

    def predict_dataloader(self) -> LeafLoader:
        """Every image, in the order of `index.paths`."""
        return LeafLoader(self.dataset(np.arange(len(self.index))), batch_size=self.batch_size)

    def _split_loader(self, split: str) -> LeafLoader:
        if not self.has_split(split):
            raise LeafnetError(
                f"{self.index.root} has no {split} images. Set --data.{split}_share, or give other data with "
                "--data.root. In Python, `predict_dataloader()` holds every image."
            )
        return evaluation_loader(self.dataset(self.rows(split)), self.batch_size)


def _as_text(transform: Any) -> str | None:
    """What a checkpoint records of a transform. Scoring needs no more, and so needs none of the transform's code."""
    if transform is None or isinstance(transform, str):
        return transform
    return re.sub(r" at 0x\w+", "", " ".join(repr(transform).split()))


def _checked_transforms(given: Any) -> list[Any]:
    if given is None:
        return []
    transforms = list(given) if isinstance(given, list | tuple) else [given]
    if not all(map(callable, transforms)):
        raise LeafnetError(
            f"The transform {given} is only text. Give the transform itself from Python, or its class in a config, as "
            "in {class_path: torchvision.transforms.v2.RandomErasing}."
        )
    if "Normalize(" in repr(transforms):
        raise LeafnetError("The network normalises images itself. Leave Normalize out of the transform.")
    return transforms
