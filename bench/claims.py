"""Write the three tables of the study of the papers' claims, with small copies of their images.

DATA must hold leaves100 and trees103. docs/accuracy.md has the commands that train on the tables.
"""

import argparse
from collections import Counter
from pathlib import Path

from PIL import Image, ImageOps

from leafnet.tables import read_csv, write_csv

SHORT_SIDE = 128
# For each table: its set, and what becomes of a class's training and test images, in their order there.
TABLES = {
    "trees103": ("trees103", {"train": ["train"] * 17 + ["val"] * 3, "test": ["test"] * 10}),
    "trees103-three": ("trees103", {"train": ["train"] * 3 + [None] * 12 + ["val"] * 5, "test": ["test"] * 10}),
    "leaves100-three": ("leaves100", {"train": ["train"] * 3, "test": ["val"] * 2 + ["test"] * 5}),
}


def shrink(source, target):
    target.parent.mkdir(parents=True, exist_ok=True)
    with Image.open(source) as image:
        ImageOps.cover(image, (SHORT_SIDE, SHORT_SIDE), Image.Resampling.LANCZOS).save(target, quality=92)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder of leaves100 and trees103")
    parser.add_argument("output", type=Path, help="a folder for the tables and the images")
    options = parser.parse_args()
    for table, (name, splits) in TABLES.items():
        seen, rows = Counter(), []
        for row in read_csv(options.data / name / "labels.csv"):
            split = splits[row["split"]][seen[row["species"], row["split"]]]
            seen[row["species"], row["split"]] += 1
            if split:
                path = f"{name}/{row['path']}"
                if not (options.output / path).exists():
                    shrink(options.data / path, options.output / path)
                rows.append(row | {"path": path, "split": split})
        write_csv(options.output / f"{table}.csv", rows)
        print(f"{table}.csv: {dict(Counter(row['split'] for row in rows))}")


if __name__ == "__main__":
    main()
