"""Looking for faults in a data set before it is trained on."""

import json
import math
from collections import Counter
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from leafnet.audit import doubts
from leafnet.data.cache import UnreadableFiles, open_store
from leafnet.data.checks import alike_names, copies, leaf_warnings, setup_warnings, split_warnings
from leafnet.data.copies import MOST_COMPARED
from leafnet.data.index import SPLITS, Index, TaxonomyConflict
from leafnet.data.loader import LeafDataset
from leafnet.data.readers.collection import read_collection
from leafnet.data.store import ImageStore
from leafnet.errors import LeafnetError
from leafnet.fewshot.extraction import round_to_bf16
from leafnet.fewshot.features import extract_features
from leafnet.fewshot.network import PrototypeNetwork
from leafnet.leaves.traits import GROUND_COLOUR, IS_LEAF
from leafnet.nn.devices import find_device
from leafnet.overwrite import write_output
from leafnet.preprocessing import Preprocessing
from leafnet.progress import progress
from leafnet.report.page import write_page
from leafnet.report.pictures import thumbnail
from leafnet.statistics import wilson_interval

# The same as quick.yaml's, so that the two share one cache.
PREPROCESSING = Preprocessing(224, "pad", find_leaves=True)
IMAGES_IN_MEMORY = 512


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
    label_sensitivity: float | None = None
    background: dict[str, float] | None = None
    training_classes: int = 0

    @property
    def can_be_fitted(self) -> bool:
        return not (self.unreadable or self.conflicts) and self.training_classes > 1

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
        if self.label_sensitivity is not None:
            lines.append(f"The label check would find about {self.label_sensitivity:.0%} of wrong labels here.")
        return lines

    def problems(self) -> dict[str, list[str]]:
        warnings = list(self.warnings)
        if self.background and self.background["least"] > self.background["chance"] + 0.01:
            warnings.append(
                "The background hints at the class. A model may learn the light or the paper, and fail later. "
                "Photograph the classes in mixed order, on more than one day."
            )
        if self.label_sensitivity is not None and self.label_sensitivity < 0.5:
            warnings.append("The classes are too close to judge labels by. Most wrong ones would not be listed.")
        if self.training_classes < 2:
            warnings.append("Fewer than two classes have a training image, so there is nothing to fit.")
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
                made_with="leafnet inspect",
                found=self,
                picture=lambda path: thumbnail(Path(self.root, path)),
            )
        write_output(output, json.dumps(asdict(self), indent=2, ensure_ascii=False) + "\n")
        return output


def inspect_data(root: Path, backbone: str | None, weights: str | None = None, **reading: Any) -> Inspection:
    """Inspect what `read_collection(root, **reading)` finds. Without a backbone, labels are not questioned."""
    try:
        index, conflicts = read_collection(root, **reading), []
    except TaxonomyConflict as error:
        index, conflicts = error.flat, error.conflicts
    found = Inspection(str(index.root.resolve()), index.layout, index.taxonomy.summary(), _class_counts(index))
    found.conflicts, found.alike_names, found.warnings = conflicts, alike_names(index.taxonomy), list(index.warnings)
    store = None
    while store is None and len(index):
        try:
            store = open_store(index.root, index.paths, PREPROCESSING)
        except UnreadableFiles as error:
            found.unreadable |= error.causes
            index = index.subset([row for row, path in enumerate(index.paths) if path not in error.causes])
    # Test images are left alone: correcting those that a model doubts would flatter that model.
    training_rows = np.flatnonzero(np.isin(index.splits, ["", "train"]))
    found.training_classes = len(np.unique(index.labels[training_rows]))
    if store is None:
        return found
    if index.is_split:
        found.warnings += split_warnings(index, store.pictures, index.splits)
    training_rows = training_rows[~store.is_empty[training_rows]]
    found.warnings += leaf_warnings(index, store.findings) + setup_warnings(index, store, training_rows)
    duplicates = [_duplicate(index, store, *pair) for pair in copies(store.pictures)]
    found.duplicates = sorted(duplicates, key=lambda pair: not pair["serious"])

    if len(index) > MOST_COMPARED:
        found.warnings.append(
            f"Pixels are compared only in sets of up to {MOST_COMPARED:,} images. Inspect it in parts."
        )
    elif len(index) > 1:
        colours = _backgrounds(store)
        accuracy, chance = doubts.background_accuracy(colours, index.labels, index.groups, store.pictures)
        found.background = {"accuracy": accuracy, "least": wilson_interval(accuracy, len(index))[0], "chance": chance}
        if backbone and len(np.unique(index.labels[training_rows])) > 1:
            try:
                blocks = stage_features(index, store, training_rows, backbone, weights)
                found.suspects, found.label_sensitivity = _suspects(index.subset(training_rows.tolist()), blocks)
            except LeafnetError as error:  # Everything else that was found still stands.
                found.warnings.append(f"Labels were not checked. {error}")
    return found


def _class_counts(index: Index) -> list[dict[str, Any]]:
    counts, sizes = Counter(zip(index.labels.tolist(), index.splits.tolist(), strict=True)), np.bincount(index.labels)
    splits = [split for split in SPLITS if split in index.splits]
    return [
        {"class": name, "images": int(sizes[label])} | {split: counts[label, split] for split in splits}
        for label, name in enumerate(index.taxonomy.classes)
    ]


def _duplicate(index: Index, store: ImageStore, first: int, second: int) -> dict[str, Any]:
    kind = "identical files" if store.hashes[first] == store.hashes[second] else "nearly the same picture"
    faults = ["under two labels"] if index.labels[first] != index.labels[second] else []
    if index.splits[first] != index.splits[second]:
        faults.append(f"across {index.splits[first]} and {index.splits[second]}")
    remark = ", ".join([kind, *faults])
    return {"first": index.paths[first], "second": index.paths[second], "remark": remark, "serious": bool(faults)}


def _chunks(rows: np.ndarray) -> list[np.ndarray]:
    return np.array_split(rows, math.ceil(len(rows) / IMAGES_IN_MEMORY))


def _backgrounds(store: ImageStore) -> Tensor:
    """`[images, 12]` colours: four times that of the ground around the first leaf, or else those of the four edges."""
    traits = store.traits[store.starts]
    colours = torch.tensor(2.55 * traits[:, GROUND_COLOUR]).repeat(1, 4)  # On the scale of 8-bit values.
    if len(whole := np.flatnonzero(traits[:, IS_LEAF.start] == 0)):
        for rows in _chunks(whole):
            pixels = torch.from_numpy(store.remapped().read(store.starts[rows]))
            colours[rows] = doubts.border_colours(pixels.permute(0, 3, 1, 2))
    return colours


@torch.no_grad()
def stage_features(
    index: Index, store: ImageStore, rows: np.ndarray, backbone: str, weights: str | None = None
) -> list[Tensor]:
    """Each photo's mean over its leaves, a `[len(rows), width]` block each, in bf16 to halve the memory.

    They are quick.yaml's first view, so a fit finds them in the cache.
    """
    device = find_device()
    network = PrototypeNetwork(1, [(backbone, store.preprocessing.image_size)], leaf_pooling=True)
    network.backbones[0].load_weights(weights)
    network.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    round_to_bf16(network.backbones)
    network.centre_outlines(store.traits)
    parts = []
    for chunk in progress(_chunks(rows), "Extracting features", unit="part"):
        dataset = LeafDataset(index, store.remapped(), chunk, device)
        leaves = torch.from_numpy(extract_features(network, dataset, views=1)[:, 0]).split(store.counts[chunk].tolist())
        parts.append(torch.stack([each.mean(dim=0) for each in leaves]).bfloat16())
    return list(torch.cat(parts).split(network.widths, dim=1))


def _suspects(index: Index, blocks: list[Tensor]) -> tuple[list[dict[str, Any]], float]:
    doubt, nearest, sensitivity = doubts.label_doubts(blocks, index.labels)
    names = [index.taxonomy.classes[label] for label in index.labels]
    suspects = [
        {
            "path": index.paths[row],
            "label": names[row],
            "resembles": names[nearest[row]],
            "nearest": index.paths[nearest[row]],
            "doubt": round(float(doubt[row]), 4),
        }
        for row in np.argsort(-doubt, kind="stable")
    ]
    return suspects, sensitivity
