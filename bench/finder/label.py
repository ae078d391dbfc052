"""Label the plain-ground training photos with the rule-based finder of an earlier release.

    python label.py DATA MASKS

`train.py` runs this with that release on the import path. A photo is kept only if the rules found exactly one leaf.
"""

import csv
import sys
from pathlib import Path

import cv2
import numpy as np

from leafnet.leaves.finder import find_leaves

SETS = ("leafsnap15", "trees103", "grapevine60", "leaves100", "coca16")


def training_rows(folder):
    """The train split. leafsnap15 has none, so every other photo is taken."""
    with (folder / "labels.csv").open(encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    return [row for row in rows if row["split"] == "train"] if "split" in rows[0] else rows[::2]


if __name__ == "__main__":
    data, masks = map(Path, sys.argv[1:])
    for name in SETS:
        for row in training_rows(data / name):
            sheet = find_leaves(data / name / row["path"])
            if len(sheet.leaves) != 1 or any("small" not in problem for problem in sheet.problems):
                continue
            leaf, (width, height) = sheet.leaves[0], sheet.size
            # The rules cut glare out of a blade, so only the holes that have the ground's colour are kept.
            pixels, lines = sheet.pixels(1), [leaf.outline]
            for hole in leaf.holes:
                inside = cv2.fillPoly(np.zeros((height, width), np.uint8), [hole.astype(np.int32)], 1) > 0
                lightest = pixels[inside][pixels[inside].sum(axis=1).argmax()]
                if lightest.sum() > 0.75 * sum(sheet.ground) and np.ptp(lightest - np.array(sheet.ground)) < 30:
                    lines.append(hole)
            fine = np.zeros((4 * height, 4 * width), np.uint8)
            cv2.fillPoly(fine, [(4 * line).astype(np.int32) for line in lines], 255)
            file = masks / name / f"{row['path']}.png"
            file.parent.mkdir(parents=True, exist_ok=True)
            cv2.imwrite(str(file), cv2.resize(fine, sheet.size, interpolation=cv2.INTER_AREA))
