"""What `inspect` says of the real sets: its false alarms, and the copies and wrong labels that it finds."""

from dataclasses import replace

import numpy as np
import torch
from common import parser_for, show
from PIL import Image

from leafnet import LeafDataModule
from leafnet.audit.doubts import cross_validate, label_doubts, load_network
from leafnet.data.cache import open_store
from leafnet.data.copies import recognise
from leafnet.data.loader import LeafDataset

SETS = ("leaves100", "flowers102", "grapevine60", "leafsnap15", "trees103", "coca16", "passiflora-a")


def copies_found(data, folder):
    """Fifty images, each saved again as a JPEG of quality 60, and at half its size as a JPEG and a PNG."""
    folder.mkdir(parents=True, exist_ok=True)
    found = []
    for row in np.linspace(0, len(data.index) - 1, 50).astype(int):
        image = Image.open(data.index.root / data.index.paths[row]).convert("RGB")
        half = image.resize((image.width // 2, image.height // 2))
        names = [f"{row}.jpg", f"{row}-half.jpg", f"{row}-half.png"]
        for name, copy, quality in zip(names, (image, half, half), (60, 75, None), strict=True):
            copy.save(folder / name, quality=quality)
        store = open_store(folder, names, data.preprocessing, limit_gb=0)
        found += [bool(recognise(store.fingerprints([copy]), data.store.fingerprints([row]))) for copy in range(3)]
    return np.mean(found)


def doubted(network, data, labels):
    """Whether each training image is doubted under these labels, and the check's estimate of what it would find."""
    dataset = LeafDataset(replace(data.index, labels=labels), data.store, data.rows("train"), torch.device("cpu"))
    rows, sensitivity = label_doubts(cross_validate(network, dataset), data.taxonomy.classes)
    return np.isin(dataset.index.paths, [row["path"] for row in rows if row["doubt"] > 0]), sensitivity


def swaps_found(network, data, seed):
    """The share of a tenth of the labels, swapped at random, that is doubted."""
    random, labels, classes = np.random.default_rng(seed), data.index.labels.copy(), len(data.taxonomy)
    train = data.rows("train")
    swapped = random.choice(len(train), round(len(train) / 10), replace=False)
    labels[train[swapped]] = (labels[train[swapped]] + random.integers(1, classes, len(swapped))) % classes
    return np.mean(doubted(network, data, labels)[0][swapped])


def main():
    parser = parser_for(__doc__)
    parser.add_argument("--sets", nargs="+", default=SETS, choices=SETS)
    parser.add_argument("--seeds", type=int, default=10, help="how many times labels are swapped")
    parser.add_argument("--only", choices=["copies", "labels"])
    options, table = parser.parse_args(), []
    network = load_network("convnext_tiny.fb_in22k", None, 224)
    for name in options.sets:
        data, row = LeafDataModule(options.data / name, 224, "pad", 1, test_share=0, find_leaves=True), {"set": name}
        if options.only != "labels":
            row["other files called copies"] = len(set(data.store.hashes)) - len(set(data.store.pictures))
            row["copies found"] = f"{copies_found(data, options.work / 'copies' / name):.0%}"
        if options.only != "copies":
            clean, sensitivity = doubted(network, data, data.index.labels)
            swaps = [swaps_found(network, data, seed) for seed in range(options.seeds)]
            row["right labels doubted"], row["swapped labels doubted"] = f"{clean.mean():.1%}", f"{np.mean(swaps):.0%}"
            row["its own estimate"] = f"{sensitivity:.0%}"
        table.append(row)
    show(table)


if __name__ == "__main__":
    main()
