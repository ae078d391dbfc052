"""What `inspect` says of the real sets: its false alarms, and the copies and wrong labels that it finds."""

import numpy as np
from common import parser_for, show
from PIL import Image

from leafnet import LeafDataModule
from leafnet.audit.doubts import label_doubts
from leafnet.audit.inspection import stage_features
from leafnet.data.cache import open_store
from leafnet.data.copies import recognise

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


def swaps_found(blocks, labels, seed):
    """The share of a tenth of the labels, swapped at random, that is doubted."""
    random, labels, classes = np.random.default_rng(seed), labels.copy(), labels.max() + 1
    swapped = random.choice(len(labels), round(len(labels) / 10), replace=False)
    labels[swapped] = (labels[swapped] + random.integers(1, classes, len(swapped))) % classes
    return np.mean(label_doubts(blocks, labels).doubt[swapped] > 0)


def main():
    parser = parser_for(__doc__)
    parser.add_argument("--sets", nargs="+", default=SETS, choices=SETS)
    options, table = parser.parse_args(), []
    for name in options.sets:
        data = LeafDataModule(options.data / name, 224, "pad", 1, test_share=0, find_leaves=True)
        blocks = stage_features(data.index, data.store, data.rows("train"), "convnext_tiny.fb_in22k")
        labels = data.index.labels[data.rows("train")]
        clean = label_doubts(blocks, labels)
        table.append(
            {
                "set": name,
                "other files called copies": len(set(data.store.hashes)) - len(set(data.store.pictures)),
                "copies found": f"{copies_found(data, options.work / 'copies' / name):.0%}",
                "right labels doubted": f"{np.mean(clean.doubt > 0):.1%}",
                "swapped labels doubted": f"{np.mean([swaps_found(blocks, labels, seed) for seed in range(10)]):.0%}",
                "its own estimate": f"{clean.sensitivity:.0%}",
            }
        )
    show(table)


if __name__ == "__main__":
    main()
