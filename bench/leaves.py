"""The leaf finder's figures in docs/leaves.md: counts, areas, boxes, notes, time and memory.

    python bench/leaves.py DATA

DATA holds sheets, leafsnap15, grapevine60-sheets with grapevine60_boxes.csv, flowers102 and the cut-out sets.
Times are of one core, as CPU time.
"""

import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import cv2
import numpy as np
from common import fresh, leafnet, measure, parser_for, show
from PIL import Image

from leafnet.data.synthetic import draw_leaf
from leafnet.images import Picture
from leafnet.leaves.finder import LEAST_SIDE, find_leaves
from leafnet.leaves.measures import crop_box, measure_leaf
from leafnet.tables import read_csv

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from sheets import CLUTTER, as_jpeg, draw_sheet, overlap, random_sheet

ONE_LEAF = ("leafsnap15", "leaves100", "passiflora-a", "coca16", "grapevine60", "trees103")
A4, PAGES = (1240, 1754), {"a white page": (255, 255, 255), "brown card": (150, 110, 70)}
TRACED_SIDE = 2048  # Of the photos that grapevine60's boxes were drawn on.


def files(data, name):
    return [data / name / row["path"] for row in read_csv(data / name / "labels.csv")]


def share(count, total):
    return f"{count:,} of {total:,} ({count / total:.1%})"


def sheets(data):
    exact, errors, truth = 0, [], read_csv(data / "sheets/truth.csv")
    for row in truth:
        sheet = find_leaves(data / "sheets" / row["path"])
        exact += len(sheet.leaves) == int(row["leaves"])
        if row["areas_cm2"]:
            areas = sorted(measure_leaf(sheet, leaf, float(row["px_per_cm"]))["area_cm2"] for leaf in sheet.leaves)
            known = sorted(map(float, row["areas_cm2"].split()))
            errors += [abs(area / true - 1) for area, true in zip(areas, known, strict=True)]
    boxes = {}
    for row in read_csv(data / "grapevine60_boxes.csv"):
        boxes.setdefault(row["photo"], []).append([float(row[edge]) for edge in ("x0", "y0", "x1", "y1")])
    by_crop, by_outline = [], []
    for file in files(data, "grapevine60-sheets"):
        sheet = find_leaves(file)
        for box in boxes[file.stem]:
            scaled = np.array(box) * max(sheet.size) / TRACED_SIDE
            by_crop.append(any(overlap(scaled, crop_box(sheet, leaf)) >= 0.7 for leaf in sheet.leaves))
            by_outline.append(any(overlap(scaled, leaf.box) >= 0.7 for leaf in sheet.leaves))
    show(
        [
            {"check": "sheets: the exact count", "result": share(exact, len(truth))},
            {"check": f"sheets: the worst of {len(errors)} areas against ImageJ's", "result": f"{max(errors):.2%}"},
            {"check": "grapevine60-sheets: overlap 0.7 with a crop's box", "result": share(sum(by_crop), len(by_crop))},
            {"check": "the same, with an outline's tight box", "result": share(sum(by_outline), len(by_outline))},
        ]
    )


def outcomes(name, sources):
    counts, started = Counter(), time.process_time()
    for source in sources:
        sheet = find_leaves(source)
        counts[min(len(sheet.leaves), 2) if sheet.is_plain else "whole"] += 1
        counts["noted"] += bool(sheet.problems)
    milliseconds = 1000 * (time.process_time() - started) / len(sources)
    columns = {"one leaf": 1, "several": 2, "used whole": "whole", "empty page": 0, "with a note": "noted"}
    shares = {heading: f"{counts[key] / len(sources):.1%}" for heading, key in columns.items()}
    return {"photos": name, "number": len(sources), **shares, "ms, with decoding": round(milliseconds)}


def pasted(data, ground):
    """Twenty photos of each set, each shrunk to a quarter of the width of an A4 page, and put somewhere on one."""
    random, pages = np.random.default_rng(0), []
    for name in ONE_LEAF:
        for file in random.choice(files(data, name), 20, replace=False):
            with Image.open(file) as photo:
                photo.thumbnail((A4[0] // 4, A4[0] // 4))
                page = Image.new("RGB", A4, ground)
                page.paste(photo, [int(random.integers(side - A4[0] // 4)) for side in A4])
            pages.append(as_jpeg(np.asarray(page)))
    return pages


def drawn(count=200):
    """The seeds start above those that the tests use and that the rules were developed on."""
    exact, errors, empty = 0, [], Counter()
    for seed in range(1000, 1000 + count):
        truth, _ = random_sheet(seed)
        sheet = find_leaves(as_jpeg(truth.pixels))
        exact += len(sheet.leaves) == len(truth.boxes)
        for box, area in zip(truth.boxes, truth.areas, strict=True):
            errors += [
                abs(measure_leaf(sheet, leaf)["area_px"] / area - 1)
                for leaf in sheet.leaves
                if overlap(box, leaf.box) > 0.7
            ]
    for seed in range(2000, 2000 + count // 4):
        sheet = find_leaves(as_jpeg(random_sheet(seed, most_leaves=0)[0].pixels))
        empty["leaves" if sheet.leaves else "empty" if sheet.is_plain else "whole"] += 1
    show(
        [
            {"drawn sheets": "the exact count", "result": share(exact, count)},
            {
                "drawn sheets": "error of area: median, 90th percentile",
                "result": "{:.1%}, {:.1%}".format(*np.percentile(errors, [50, 90])),
            },
            {"drawn sheets": "no leaf drawn: called empty", "result": share(empty["empty"], count // 4)},
            {"drawn sheets": "no leaf drawn: a leaf found", "result": share(empty["leaves"], count // 4)},
        ]
    )


def enlarged(size, count, clutter=CLUTTER[:4]):
    return cv2.resize(draw_sheet("white", [("ovate", "green")] * count, clutter, 0.2, 0.2, width=2000).pixels, size)


def beyond_decoding(source):
    """The median CPU seconds of finding, less those of the first decoding. A finer second one counts as finding."""

    def seconds(work):
        times = []
        for _ in range(7):
            started = time.process_time()
            work()
            times.append(time.process_time() - started)
        return float(np.median(times))

    return seconds(lambda: find_leaves(source)) - seconds(lambda: Picture(source, LEAST_SIDE))


def write_scan(file):
    """One leaf that fills an A4 page at 1200 dpi, which is the largest crop there can be."""
    drawing = draw_sheet(width=2000)
    left, top, right, bottom = drawing.boxes[0]
    pixels = cv2.resize(drawing.pixels[top - 20 : bottom + 20, left - 20 : right + 20], (9921, 14031))
    Image.fromarray(pixels).save(file, dpi=(1200, 1200), compress_level=1)


def costs(data, work):
    photos = {
        "12 MP, drawn, 1 leaf": [as_jpeg(enlarged((4000, 3000), 1))],
        "12 MP, drawn, 6 leaves": [as_jpeg(enlarged((4000, 3000), 6))],
        "9 to 24 MP, the slowest of sheets": [
            file for file in sorted((data / "sheets/images").iterdir()) if np.prod(Picture(file, 8).size) > 8e6
        ],
    }
    rows = [
        {"input": name, "cost": f"{max(map(beyond_decoding, sources)):.3f} s beyond decoding"}
        for name, sources in photos.items()
    ]
    work.mkdir(parents=True, exist_ok=True)
    for suffix in ("jpg", "png", "tif"):
        with tempfile.TemporaryDirectory(dir=work) as folder:
            fresh(write_scan, file := Path(folder) / f"scan.{suffix}")
            peak = measure(leafnet("leaves", file, "--output", Path(folder) / "crops")).peak_gb
        rows.append({"input": f"139 MP {suffix}, `leafnet leaves`", "cost": f"{peak:.2f} GB"})
    show(rows)


if __name__ == "__main__":
    parser = parser_for(__doc__)
    parts = ("sheets", "sets", "drawn", "costs")
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    options = parser.parse_args()
    if "costs" in options.only:  # First, since a child's peak memory starts from its parent's.
        costs(options.data, options.work)
    if "sheets" in options.only:
        sheets(options.data)
    if "sets" in options.only:
        rows = [outcomes(name, files(options.data, name)) for name in (*ONE_LEAF, "flowers102")]
        rows += [outcomes(f"pasted on {name}", pasted(options.data, ground)) for name, ground in PAGES.items()]
        random = np.random.default_rng(0)
        small = [draw_leaf(n % 3, n // 3 % 2, n // 6 % 3, random, size) for size in (64, 96, 224) for n in range(54)]
        show([*rows, outcomes("synthetic, 64 to 224 px", small)])
    if "drawn" in options.only:
        drawn()
