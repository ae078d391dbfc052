"""The leaf finder's figures in docs/leaves.md: masks, counts, areas, time and memory.

    python bench/leaves.py DATA --cases CASES

DATA holds masks, silva20, amazon5, sheets, sheets2 and the sets of docs/accuracy.md. CASES holds composed sheets,
with each leaf's place and area in truth.csv. No photo that the network learnt from is scored, though
leafsnap15 and trees103 have other photos of the same specimens among them. Times are CPU time.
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

from leafnet.images import MultiscaleImage
from leafnet.leaves.finder import find_leaves
from leafnet.leaves.measures import measure_leaf
from leafnet.leaves.outlines import outline_mask
from leafnet.preprocessing import TRACED_SIDE
from leafnet.tables import read_csv

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from sheets import CLUTTER, as_jpeg, draw_sheet, overlap, random_sheet

HELD_OUT_MASKS = {"on-plant": 130, "beech": 35, "coffee": 30}  # The last so many.
SETS = ("leafsnap15", "leaves100", "passiflora-a", "coca16", "grapevine60", "trees103", "silva20", "flowers102")
CLEARLY_LONG = 1.3  # A mask's greatest diameter over its least.


def unseen(data, name):
    rows = read_csv(data / name / "labels.csv")
    if name == "leafsnap15":
        return rows[1::2]
    return rows if name in ("passiflora-a", "silva20") else [row for row in rows if row["split"] == "test"]


def share(count, total):
    return f"{count:,} of {total:,} ({count / total:.1%})"


def read_mask(file):
    return np.asarray(Image.open(file).convert("L")) > 127


def iou(outlines, truth):
    """Of the outlines of every leaf that was found, each a list with its holes."""
    found = np.zeros_like(truth)
    for lines in outlines:
        # Drawn at four times the size, since filling a polygon takes in all the pixels that its edge touches.
        fine = outline_mask(lines, np.empty(np.multiply(truth.shape, 4), bool), (0, 0, *truth.shape[::-1]))
        found |= cv2.resize(255 * fine, truth.shape[::-1], interpolation=cv2.INTER_AREA) > 140
    return (found & truth).sum() / (found | truth).sum()


def diameters(mask):
    hull = cv2.convexHull(cv2.findNonZero(mask.view(np.uint8))).reshape(-1, 2)
    turns = np.radians(np.arange(0, 180, 0.5))
    calipers = np.ptp(hull @ np.stack([np.cos(turns), np.sin(turns)]), axis=0) + 1
    return calipers.max(), calipers.min()


def masks(data):
    for source, count in HELD_OUT_MASKS.items():
        scores = []
        for row in [row for row in read_csv(data / "masks/masks.csv") if row["source"] == source][-count:]:
            leaves = find_leaves(data / "masks" / row["path"]).leaves
            truth = read_mask(data / "masks" / row["mask"])
            scores.append(iou([[leaf.outline, *leaf.holes] for leaf in leaves], truth))
        yield f"masks, {source}: mean IoU of {count}", f"{np.mean(scores):.3f}"
    scores, errors = [], []
    for row in unseen(data, "silva20"):
        if row["blade_mask"]:
            truth = read_mask(data / "silva20" / row["blade_mask"])
            blades = [leaf.blade for leaf in find_leaves(data / "silva20" / row["path"]).leaves]
            scores.append(iou([[blade.outline] for blade in blades], truth))
            longest, shortest = diameters(truth)
            if longest > CLEARLY_LONG * shortest:
                errors.append(abs(blades[0].length / longest - 1) if len(blades) == 1 else 1)
    yield f"silva20: the blade's mean IoU of {len(scores)}", f"{np.mean(scores):.3f}"
    yield "silva20: long blades whose length is within 5%", share(sum(error <= 0.05 for error in errors), len(errors))


def exact_counts(folder, grey=False):
    missed, truth = [], {row["path"]: int(row["leaves"]) for row in read_csv(folder / "truth.csv")}
    for path, count in truth.items():
        source = (
            cv2.cvtColor(MultiscaleImage(folder / path, 10**5).pixels(1), cv2.COLOR_RGB2GRAY) if grey else folder / path
        )
        if (found := len(find_leaves(source).leaves)) != count:
            missed.append(f"; {Path(path).stem}: {found} for {count}")
    return share(len(truth) - len(missed), len(truth)) + "".join(missed)


def sheets(data):
    yield "sheets: the exact count", exact_counts(data / "sheets")
    yield "the same in grey", exact_counts(data / "sheets", grey=True)
    yield "sheets2: the exact count", exact_counts(data / "sheets2")
    errors = []
    for row in read_csv(data / "sheets/truth.csv"):
        if row["areas_cm2"]:
            sheet = find_leaves(data / "sheets" / row["path"])
            areas = sorted(measure_leaf(sheet, leaf, float(row["px_per_cm"]))["area_cm2"] for leaf in sheet.leaves)
            known = sorted(map(float, row["areas_cm2"].split()))
            errors += [abs(area / true - 1) for area, true in zip(areas[::-1], known[::-1], strict=False)]
    yield f"sheets: the worst of {len(errors)} areas against ImageJ's", f"{max(errors):.2%}"
    errors = []
    for row in read_csv(data / "sheets2/truth.csv"):
        if row["hole_share"]:
            sheet = find_leaves(data / "sheets2" / row["path"])
            sizes = [measure_leaf(sheet, leaf) for leaf in sheet.leaves]
            holes, area = (sum(each[name] for each in sizes) for name in ("hole_area_px", "area_px"))
            errors.append(100 * abs(holes / max(holes + area, 1) - float(row["hole_share"])))
    yield (
        "sheets2: hole share against LeafByte's, median and worst",
        f"{np.median(errors):.2f}, {max(errors):.2f} points",
    )
    for domain in ("ground", "plant"):
        rows = [row for row in read_csv(data / "amazon5/labels.csv") if row["domain"] == domain]
        ones = sum(len(find_leaves(data / "amazon5" / row["path"]).leaves) == 1 for row in rows)
        yield f"amazon5, {domain}: one leaf", share(ones, len(rows))


def cases(folder):
    yield "composed sheets: the exact count", exact_counts(folder)
    rows, errors = read_csv(folder / "truth.csv"), {"area_cm2": [], "length_cm": [], "width_cm": []}
    found = {path: find_leaves(folder / path) for path in {row["path"] for row in rows}}
    for row in rows:
        sheet, place = found[row["path"]], (float(row["x"]), float(row["y"]))
        leaf = max(sheet.leaves, key=lambda leaf: cv2.pointPolygonTest(leaf.outline, place, True), default=None)
        for name, listed in errors.items():
            if row[name]:
                size = measure_leaf(sheet, leaf)[name if name == "area_cm2" else f"blade_{name}"] if leaf else 0
                listed.append((abs(size / float(row[name]) - 1), Path(row["path"]).stem))
    for name, listed in errors.items():
        within = share(sum(error <= 0.03 for error, _ in listed), len(listed))
        yield f"composed sheets: {name} within 3%", "{}; the worst is {:.1%}, in {}".format(within, *max(listed))


def outcomes(name, sources):
    counts, started = Counter(), time.process_time()
    for source in sources:
        sheet = find_leaves(source, TRACED_SIDE)
        counts[min(len(sheet.leaves), 2) if sheet.leaves or sheet.is_plain else "whole"] += 1
        counts["noted"] += bool(sheet.problems)
    milliseconds = 1000 * (time.process_time() - started) / len(sources)
    columns = {"one leaf": 1, "several": 2, "used whole": "whole", "empty page": 0, "with a note": "noted"}
    shares = {heading: f"{counts[key] / len(sources):.1%}" for heading, key in columns.items()}
    return {"photos": name, "number": len(sources), **shares, "ms, with decoding": round(milliseconds)}


def drawn(count=200):
    """The tests' own drawings, which share no code with the training pictures."""
    exact, errors, empty = 0, [], 0
    for seed in range(1000, 1000 + count):
        truth, _ = random_sheet(seed)
        sheet = find_leaves(as_jpeg(truth.pixels))
        exact += len(sheet.leaves) == len(truth.boxes)
        for box, area in zip(truth.boxes, truth.areas, strict=True):
            errors += [abs(leaf.area / area - 1) for leaf in sheet.leaves if overlap(box, leaf.box) > 0.7]
    for seed in range(2000, 2000 + count // 4):
        sheet = find_leaves(as_jpeg(random_sheet(seed, most_leaves=0)[0].pixels))
        empty += sheet.is_plain and not sheet.leaves
    yield "drawn sheets: the exact count", share(exact, count)
    yield "their error of area: median, 90th percentile", "{:.1%}, {:.1%}".format(*np.percentile(errors, [50, 90]))
    yield "drawn sheets with clutter and no leaf: called empty", share(empty, count // 4)


def enlarged(count, filling=False):
    """A 12 MP JPEG."""
    drawing = draw_sheet("white", [("ovate", "green")] * count, CLUTTER[:4], 0.2, 0.2, width=2000)
    left, top, right, bottom = drawing.boxes[0]
    pixels = drawing.pixels[top - 40 : bottom + 40, left - 40 : right + 40] if filling else drawing.pixels
    return as_jpeg(cv2.resize(pixels, (4000, 3000), interpolation=cv2.INTER_CUBIC))


def median_seconds(work):
    times = []
    for _ in range(7):
        started = time.process_time()
        work()
        times.append(time.process_time() - started)
    return float(np.median(times))


def cost(source):
    decoding = median_seconds(lambda: MultiscaleImage(source, 10**5))
    beyond = median_seconds(lambda: find_leaves(source)) - decoding
    naming = median_seconds(lambda: find_leaves(source, TRACED_SIDE))
    return f"{beyond:.3f} s beyond the {decoding:.3f} s of decoding; for naming, {naming:.3f} s in all"


def write_scan(file):
    """One leaf that fills an A4 page at 1200 dpi, which is the largest crop there can be."""
    drawing = draw_sheet(width=2000)
    left, top, right, bottom = drawing.boxes[0]
    pixels = cv2.resize(drawing.pixels[top - 20 : bottom + 20, left - 20 : right + 20], (9921, 14031))
    Image.fromarray(pixels).save(file, dpi=(1200, 1200), compress_level=1)


def costs(data, work):
    work.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=work) as folder:  # First, since a child's peak starts from its parent's.
        fresh(write_scan, file := Path(folder) / "scan.jpg")
        peak = measure(leafnet("leaves", file, "--output", Path(folder) / "crops")).peak_gb
    yield "139 MP that one leaf fills, `leafnet leaves`", f"{peak:.2f} GB"
    yield "12 MP, drawn, one small leaf", cost(enlarged(1))
    yield "12 MP, drawn, one leaf that fills it", cost(enlarged(1, filling=True))
    yield "12 MP, drawn, six leaves", cost(enlarged(6))
    for name in ("16-4-314.jpg", "IMG_0282.JPG"):
        yield f"sheets: {name}", cost(data / "sheets/images" / name)


if __name__ == "__main__":
    parser = parser_for(__doc__)
    parts = ("costs", "masks", "sheets", "drawn", "sets")
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    parser.add_argument("--cases", type=Path)
    options = parser.parse_args()
    data = options.data
    checks = {"costs": costs(data, options.work), "masks": masks(data), "sheets": sheets(data), "drawn": drawn()}
    results = [result for part, found in checks.items() if part in options.only for result in found]
    if results := results + (list(cases(options.cases)) if options.cases else []):
        show([{"check": check, "result": result} for check, result in results])
    if "sets" in options.only:
        show([outcomes(name, [data / name / row["path"] for row in unseen(data, name)]) for name in SETS])
