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
from leafnet.files import unmap_pages
from leafnet.leaves.traits import GROUND_COLOUR, IS_LEAF, mostly_leaves
from leafnet.nn.devices import find_device
from leafnet.overwrite import write_output
from leafnet.preprocessing import Preprocessing
from leafnet.report.page import write_page
from leafnet.report.pictures import thumbnail
from leafnet.statistics import wilson_interval

# The same as quick.yaml's, so that the two share one cache.
PREPROCESSING = Preprocessing(224, "pad", find_leaves=True)
IMAGES_IN_MEMORY = 512

UNREADABLE, CONFLICTS, TOO_FEW_CLASSES = "Unreadable files", "Taxonomy conflicts", "Nothing to fit"
NAMES, DUPLICATES, LABELS = "Names that differ only in case or spacing", "Duplicates", "Labels to check"
PHOTOS, SPLIT, BACKGROUND, NOTES = "Poor photos", "The split", "The background", "Other notes"
STOP_A_FIT = (UNREADABLE, CONFLICTS, TOO_FEW_CLASSES)
# What to do about each kind of finding, the most pressing first.
REMEDIES = {
    UNREADABLE: "Copy each again from the camera, or remove it and any row that names it.",
    CONFLICTS: "Give each name the same parent in every row or folder.",
    TOO_FEW_CLASSES: "Add training images of at least two classes, in a folder for each or with a column of names.",
    NAMES: "If they are one class, spell them alike. Otherwise they are learnt as two.",
    DUPLICATES: "Keep one file of each pair. Under two labels, keep the right one; across splits, the training one.",
    LABELS: "Look at each, and correct or remove it only if it is wrong. Some right labels are doubted too.",
    PHOTOS: "See their outlines with leafnet leaves. Take again, or remove, any that shows no whole, sharp leaf.",
    SPLIT: "Keep each plant's photos on one side of the split, and give every class images on both sides.",
    BACKGROUND: "Photograph the classes in mixed order, on more than one day, with the same paper and light for all.",
    NOTES: "Check that your data was read as you meant. None of these stops a fit.",
}


@dataclass
class Inspection:
    """What was found.

    Attributes:
        warnings: Sentences, under the headings of `REMEDIES`.
        suspects: Every training image whose label could be checked, the most doubtful first. Above 0 is in doubt.
    """

    root: str
    layout: str
    taxa: str
    classes: list[dict[str, Any]] = field(default_factory=list)
    warnings: dict[str, list[str]] = field(default_factory=lambda: {heading: [] for heading in REMEDIES})
    conflicts: list[str] = field(default_factory=list)
    alike_names: list[str] = field(default_factory=list)
    unreadable: dict[str, str] = field(default_factory=dict)
    duplicates: list[dict[str, Any]] = field(default_factory=list)
    suspects: list[dict[str, Any]] = field(default_factory=list)
    label_sensitivity: float | None = None
    background: dict[str, float] | None = None
    training_classes: int = 0
    backbone: str | None = None

    @property
    def can_be_fitted(self) -> bool:
        return self.problems().keys().isdisjoint(STOP_A_FIT)

    @property
    def doubtful(self) -> list[dict[str, Any]]:
        return [row for row in self.suspects if row["doubt"] > 0]

    def verdict(self) -> str:
        """Whether `fit` would refuse the data."""
        if stopping := [heading.lower() for heading in self.problems() if heading in STOP_A_FIT]:
            return f"leafnet fit would refuse this data. First put right: {', '.join(stopping)}."
        advice = "None of the findings stops it." if self.problems() else "No faults were found."
        return f"leafnet fit would accept this data. {advice}"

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
            lines.append(
                f"Labels in doubt: {len(self.doubtful):,} of {len(self.suspects):,}. The check would find about "
                f"{self.label_sensitivity:.0%} of wrong labels here."
            )
        return lines

    def problems(self) -> dict[str, list[str]]:
        """The findings, under their headings in `REMEDIES`."""
        found = self.warnings | {
            UNREADABLE: [f"{path}: {cause}" for path, cause in self.unreadable.items()],
            CONFLICTS: self.conflicts,
            TOO_FEW_CLASSES: ["Fewer than two classes have a training image."] if self.training_classes < 2 else [],
            NAMES: self.alike_names,
            DUPLICATES: ["{first} and {second}: {remark}".format(**pair) for pair in self.duplicates],
            LABELS: ["{path} is labelled {label}, but resembles {resembles}".format(**row) for row in self.doubtful],
        }
        return {heading: lines for heading, lines in found.items() if lines}

    def write(self, output: Path) -> Path:
        if output.suffix.lower() != ".json":
            return write_page(
                "inspection.html",
                output,
                title=Path(self.root).name,
                made_with=f"the network {self.backbone}" if self.backbone else "no network",
                remedies=REMEDIES,
                stop_a_fit=STOP_A_FIT,
                found=self,
                picture=lambda path: thumbnail(Path(self.root, path) if path else None),
            )
        warnings = [text for texts in self.warnings.values() for text in texts]
        everything = asdict(self) | {"warnings": warnings, "can_be_fitted": self.can_be_fitted}
        write_output(output, json.dumps(everything, indent=2, ensure_ascii=False) + "\n")
        return output


def inspect_data(root: Path, backbone: str | None, weights: str | None = None, **reading: Any) -> Inspection:
    """Inspect what `read_collection(root, **reading)` finds. Without a backbone, labels are not questioned."""
    try:
        index, conflicts = read_collection(root, **reading), []
    except TaxonomyConflict as error:
        index, conflicts = error.flat, error.conflicts
    found = Inspection(str(index.root.resolve()), index.layout, index.taxonomy.summary(), _class_counts(index))
    found.conflicts, found.alike_names = conflicts, alike_names(index.taxonomy)
    found.warnings[NOTES] += index.warnings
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
        found.warnings[SPLIT] += split_warnings(index, store.pictures, index.splits)
    training_rows = training_rows[~store.is_empty[training_rows]]
    if mostly_leaves(store.traits):  # Otherwise a fit uses every photo whole, and no page is empty to it.
        found.training_classes = len(np.unique(index.labels[training_rows]))
    found.warnings[PHOTOS] += leaf_warnings(index, store.findings)
    found.warnings[BACKGROUND] += setup_warnings(index, store, training_rows)
    duplicates = [_duplicate(index, store, *pair) for pair in copies(store.pictures)]
    found.duplicates = sorted(duplicates, key=lambda pair: not pair["serious"])

    if len(index) > MOST_COMPARED:
        found.warnings[NOTES].append(
            f"Pixels are compared only in sets of up to {MOST_COMPARED:,} images. Inspect it in parts."
        )
    elif len(index) > 1:
        colours = _backgrounds(store)
        accuracy, chance = doubts.background_accuracy(colours, index.labels, index.groups, store.pictures)
        found.background = {"accuracy": accuracy, "least": wilson_interval(accuracy, len(index))[0], "chance": chance}
        if found.background["least"] > chance + 0.01:
            found.warnings[BACKGROUND].append("It hints at the class. A model may learn it, and fail on other photos.")
        if backbone and len(np.unique(index.labels[training_rows])) > 1:
            try:
                _check_labels(found, LeafDataset(index, store, training_rows, find_device()), backbone, weights)
            except LeafnetError as error:  # Everything else that was found still stands.
                found.warnings[NOTES].append(f"Labels were not checked. {error}")
    return found


def _check_labels(found: Inspection, dataset: LeafDataset, backbone: str, weights: str | None) -> None:
    held_out = doubts.cross_validate(doubts.load_network(backbone, weights, PREPROCESSING.image_size), dataset)
    if held_out is None:
        raise LeafnetError("No class has two images to compare. Add a second of each.")
    found.backbone = backbone
    found.suspects, found.label_sensitivity = doubts.label_doubts(held_out, dataset.taxonomy.classes)
    if found.label_sensitivity < 0.5:
        found.warnings[NOTES].append("The classes are too close to judge labels by. Most wrong ones would be missed.")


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


def _backgrounds(store: ImageStore) -> Tensor:
    """`[images, 12]` colours: four times that of the ground around the first leaf, or else those of the four edges."""
    traits = store.traits[store.starts]
    colours = torch.tensor(2.55 * traits[:, GROUND_COLOUR]).repeat(1, 4)  # On the scale of 8-bit values.
    if len(whole := np.flatnonzero(traits[:, IS_LEAF.start] == 0)):
        for rows in np.array_split(whole, math.ceil(len(whole) / IMAGES_IN_MEMORY)):
            pixels = torch.from_numpy(store.read(store.starts[rows]))
            unmap_pages(store.pixels)
            colours[rows.tolist()] = doubts.border_colours(pixels.permute(0, 3, 1, 2))
    return colours
