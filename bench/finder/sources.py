"""The real photos that the finder learns from, and the leaves cut out of them."""

import csv
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

RULES_RELEASE = "72d0452"  # The last release whose finder was made of rules. It labels the plain-ground photos.
TRAINING_MASKS = {"coffee": 90, "soybean": 100, "on-plant": 260}  # The first so many. The rest, and beech, test.
PHOTO_SIDE, CUTOUT_SIDE = 512, 224


class Masked(NamedTuple):
    """`[h, w, 3]` RGB and an `[h, w]` mask of the leaf, both uint8."""

    pixels: np.ndarray
    mask: np.ndarray


def table(file):
    with file.open(encoding="utf-8") as opened:
        return list(csv.DictReader(opened))


def read(file, is_mask=False):
    pixels = cv2.imread(str(file), cv2.IMREAD_GRAYSCALE if is_mask else cv2.IMREAD_COLOR)
    pixels = pixels if is_mask else cv2.cvtColor(pixels, cv2.COLOR_BGR2RGB)
    scale = PHOTO_SIDE / max(pixels.shape[:2])
    return cv2.resize(pixels, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA) if scale < 1 else pixels


def label_with_rules(data, masks):
    here = Path(__file__).parent
    with tempfile.TemporaryDirectory() as release:
        archive = Path(release) / "release.tar"
        subprocess.run(["git", "archive", "-o", archive, RULES_RELEASE, "leafnet"], cwd=here.parents[1], check=True)
        with tarfile.open(archive) as opened:
            opened.extractall(release, filter="data")
        subprocess.run([sys.executable, here / "label.py", data, masks], env={"PYTHONPATH": release}, check=True)


def masked_photos(data, masks):
    """Lists of `Masked` photos, by the name of their source."""
    if not masks.exists():
        label_with_rules(data, draft := masks.with_suffix(".draft"))
        draft.rename(masks)
    pairs = {}
    for source, count in TRAINING_MASKS.items():
        rows = [row for row in table(data / "masks/masks.csv") if row["source"] == source][:count]
        pairs[source] = [(data / "masks" / row["path"], data / "masks" / row["mask"]) for row in rows]
    for folder in sorted(masks.iterdir()):
        files = sorted(folder.rglob("*.png"))
        pairs[folder.name] = [(data / file.relative_to(masks).with_suffix(""), file) for file in files]
    return {
        source: [Masked(read(photo), read(mask, is_mask=True)) for photo, mask in files]
        for source, files in pairs.items()
    }


def flower_photos(data):
    folder = data / "flowers102"
    return [read(folder / row["path"]) for row in table(folder / "labels.csv") if row["split"] == "train"]


def cut_out(photo):
    """The leaf with its long axis level, or None if it is too small. Its colours run on beyond its edge."""
    points = cv2.findNonZero((photo.mask > 127).view(np.uint8))
    if points is None:
        return None
    centre, (width, height), degrees = cv2.minAreaRect(points)
    if height > width:
        width, height, degrees = height, width, degrees + 90
    if width < 60:
        return None
    scale = min(1, CUTOUT_SIDE / width)
    size = round(width * scale) + 6, round(height * scale) + 6
    matrix = cv2.getRotationMatrix2D(centre, degrees, scale)
    matrix[:, 2] += np.array(size) / 2 - centre
    pixels = cv2.warpAffine(cv2.GaussianBlur(photo.pixels, (3, 3), 0.35 / scale), matrix, size)
    mask = cv2.warpAffine(photo.mask, matrix, size)
    # The pixels along the edge hold some of the old ground, which would give the leaf away on a new one.
    inside = cv2.erode(mask, np.ones((3, 3), np.uint8)) > 240
    if inside.sum() < 0.3 * (mask > 127).sum():
        inside = mask > 200
    if not inside.any():
        return None
    _, nearest = cv2.distanceTransformWithLabels(
        (~inside).view(np.uint8), cv2.DIST_L2, 3, labelType=cv2.DIST_LABEL_PIXEL
    )
    return Masked(pixels[inside][nearest - 1], mask)
