"""Looking for faults in a data set before it is trained on."""

from collections import Counter
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch

from leafnet.audit import doubts
from leafnet.data.cache import ImageStore, UnreadableFiles, open_store
from leafnet.data.checks import alike_names, identical_files, split_warnings
from leafnet.data.index import SPLITS, Index, TaxonomyConflict
from leafnet.data.loader import LeafDataset, LeafLoader, evaluation_loader
from leafnet.data.readers.collection import read_collection
from leafnet.errors import LeafnetError
from leafnet.fewshot.network import PrototypeNetwork
from leafnet.files import check_overwrite, write_json
from leafnet.images import Preprocessing
from leafnet.nn.devices import exact_float32, find_device
from leafnet.progress import progress
from leafnet.report.page import write_page
from leafnet.report.pictures import thumbnail
from leafnet.statistics import wilson_interval

# The same as quick.yaml's, so that the two share one cache.
PREPROCESSING = Preprocessing(224, "pad")
MOST_COMPARED = 50_000


@dataclass
class Inspection:
    """`suspects` holds every training image, the most doubtful first. A doubt above 0 is worth a look."""

    root: str
    layout: str
    taxa: str
    classes: list[dict[str, Any]] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    conflicts: list[str] = field(default_factory=list)
    alike_names: list[str] = field(default_factory=list)
    unreadable: dict[str, str] = field(default_factory=dict)
    duplicates: list[dict[str, Any]] = field(default_factory=list)
    suspects: list[dict[str, Any]] = field(default_factory=list)
    background: dict[str, float] | None = None

    def summary(self) -> list[str]:
        sizes = [row["images"] for row in self.classes]
        splits = ", ".join(f"{sum(row[s] for row in self.classes):,} {s}" for s in SPLITS if s in self.classes[0])
        lines = [
            f"{self.root} ({self.layout})",
            f"{sum(sizes):,} images ({splits or 'no split given'}); {self.taxa}",
            f"Images a class: {min(sizes)} to {max(sizes)}, median {np.median(sizes):g}",
        ]
        if self.background:
            lines.append(
                "The background alone names {accuracy:.0%} of the images; chance is {chance:.0%}.".format(
                    **self.background
                )
            )
        return lines

    def problems(self) -> dict[str, list[str]]:
        warnings = list(self.warnings)
        if self.background and self.background["least"] > self.background["chance"] + 0.01:
            warnings.append(
                "The background hints at the class. A model may learn the light or the paper, and fail later. "
                "Photograph the classes in mixed order, on more than one day."
            )
        doubtful = [row for row in self.suspects if row["doubt"] > 0]
        found = {
            "Unreadable files": [f"{path}: {cause}" for path, cause in self.unreadable.items()],
            "Taxonomy conflicts": self.conflicts,
            "Names that differ only in case or spacing": self.alike_names,
            "Duplicates": ["{first} and {second}: {remark}".format(**pair) for pair in self.duplicates],
            "Labels to check": [
                "{path} is labelled {label}, but resembles {resembles}".format(**row) for row in doubtful
            ],
            "Warnings": warnings,
        }
        return {heading: lines for heading, lines in found.items() if lines}

    def write(self, output: Path) -> Path:
        if output.suffix.lower() != ".json":
            return write_page(
                "inspection.html",
                output,
                title=Path(self.root).name,
                found=self,
                picture=lambda path: thumbnail(Path(self.root, path)),
            )
        check_overwrite(output, b'{\n  "root":')
        write_json(output, asdict(self))
        return output


def inspect_data(root: Path, backbone: str | None, weights: str | None = None, **reading: Any) -> Inspection:
    """Inspect what `read_collection(root, **reading)` finds. Without a backbone, labels are not questioned."""
    try:
        index, conflicts = read_collection(root, **reading), []
    except TaxonomyConflict as error:
        index, conflicts = error.flat, error.conflicts
    found = Inspection(str(index.root.resolve()), index.layout, index.taxonomy.summary(), _class_counts(index))
    found.conflicts, found.alike_names, found.warnings = conflicts, alike_names(index.taxonomy), list(index.warnings)
    try:
        store = open_store(index.root, index.paths, PREPROCESSING)
    except UnreadableFiles as error:
        found.unreadable = error.causes
        index = index.subset([row for row, path in enumerate(index.paths) if path not in error.causes])
        if not len(index):
            return found
        store = open_store(index.root, index.paths, PREPROCESSING)
    if index.is_split:
        found.warnings += split_warnings(index, store.hashes, index.splits)

    pairs = dict.fromkeys(identical_files(store.hashes), "identical files")
    if len(index) > MOST_COMPARED:
        found.warnings.append(
            f"Pixels are compared only in sets of up to {MOST_COMPARED:,} images. Inspect it in parts."
        )
    elif len(index) > 1:
        batches = progress(_loader(index, store, np.arange(len(index)), torch.device("cpu")), "Comparing", unit="batch")
        summaries = [(doubts.sketches(images), doubts.border_colours(images)) for images, _ in batches]
        sketches, colours = (torch.cat(part) for part in zip(*summaries, strict=True))
        near = (pair for pair in doubts.near_duplicates(sketches) if store.hashes[pair[0]] != store.hashes[pair[1]])
        pairs |= dict.fromkeys(near, "nearly the same picture")
        accuracy, chance = doubts.background_accuracy(colours, index.labels, index.groups, store.hashes)
        found.background = {"accuracy": accuracy, "least": wilson_interval(accuracy, len(index))[0], "chance": chance}
        try:
            found.suspects = _suspects(index, store, backbone, weights) if backbone else []
        except LeafnetError as error:  # Everything else that was found still stands.
            found.warnings.append(f"Labels were not checked. {error}")
    found.duplicates = sorted(
        (_duplicate(index, *pair, kind) for pair, kind in pairs.items()), key=lambda d: not d["serious"]
    )
    return found


def _class_counts(index: Index) -> list[dict[str, Any]]:
    counts, sizes = Counter(zip(index.labels.tolist(), index.splits.tolist(), strict=True)), np.bincount(index.labels)
    splits = [split for split in SPLITS if split in index.splits]
    return [
        {"class": name, "images": int(sizes[label])} | {split: counts[label, split] for split in splits}
        for label, name in enumerate(index.taxonomy.classes)
    ]


def _duplicate(index: Index, first: int, second: int, kind: str) -> dict[str, Any]:
    faults = ["under two labels"] if index.labels[first] != index.labels[second] else []
    if index.splits[first] != index.splits[second]:
        faults.append(f"across {index.splits[first]} and {index.splits[second]}")
    remark = ", ".join([kind, *faults])
    return {"first": index.paths[first], "second": index.paths[second], "remark": remark, "serious": bool(faults)}


def _loader(index: Index, store: ImageStore, rows: np.ndarray, device: torch.device) -> LeafLoader:
    return evaluation_loader(LeafDataset(index, store, rows, device), 8)


@torch.no_grad()
def stage_features(
    index: Index, store: ImageStore, rows: np.ndarray, backbone: str, weights: str | None = None
) -> list[torch.Tensor]:
    """The pooled stages of a frozen backbone, a `[len(rows), width]` block each."""
    device = find_device()
    network = PrototypeNetwork(1, [(backbone, store.preprocessing.image_size)])
    network.backbones[0].load_weights(weights)
    network.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    batches = progress(_loader(index, store, rows, device), "Extracting features", unit="batch")
    with exact_float32(device):
        features = torch.cat([network.pooled(images)[:, 0].cpu() for images, _ in batches])
    return list(features.split(network.widths, dim=1))


def _suspects(index: Index, store: ImageStore, backbone: str, weights: str | None) -> list[dict[str, Any]]:
    # Test images are left alone: correcting those that a model doubts would flatter that model.
    rows = np.flatnonzero(np.isin(index.splits, ["", "train"]))
    labels, names = index.labels[rows], index.taxonomy.classes
    if len(set(labels)) < 2:
        return []
    doubt, nearest = doubts.label_doubts(stage_features(index, store, rows, backbone, weights), labels)
    return [
        {
            "path": index.paths[rows[place]],
            "label": names[labels[place]],
            "resembles": names[labels[nearest[place]]],
            "nearest": index.paths[rows[nearest[place]]],
            "doubt": round(float(doubt[place]), 4),
        }
        for place in np.argsort(-doubt, kind="stable")
    ]
