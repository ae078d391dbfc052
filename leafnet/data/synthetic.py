"""Synthetic leaves with a family, genus and species tree, for the demo and for tests. No real plant is depicted."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from leafnet.files import atomic_file, cache_folder
from leafnet.tables import write_csv

FAMILIES = {"Ovalaceae": ("Ovalia", "Rotundia"), "Lobaceae": ("Lobia", "Palmia"), "Lanceaceae": ("Lancea", "Spathia")}
EPITHETS = ("serrata", "dentata", "integra")
DRAWING_VERSION = 1


def draw_leaf(family: int, genus: int, species: int, random: np.random.Generator, size: int = 224) -> Image.Image:
    """The family sets the outline, the genus the veins and the width, and the species the teeth."""
    canvas = 2 * size
    angle = np.linspace(-np.pi, np.pi, 720)
    lobes = (0, 5 + 2 * genus, 0)[family]
    radius = 1 - (0.3 * np.abs(np.sin(lobes * angle / 2)) if lobes else 0 * angle)
    teeth, depth = ((44.0, 0.06), (22.0, 0.07), (30.0, 0.01))[species]
    teeth, depth = teeth * random.uniform(0.8, 1.2), depth * random.uniform(0.4, 1.2)
    radius -= depth * (teeth * np.abs(angle) / (2 * np.pi) % 1)
    width = ((0.62, 0.8), (0.95, 1.0), (0.3, 0.4))[family][genus] * random.uniform(0.88, 1.12)
    outline = radius * (width * np.sin(angle) * (1 - 0.25 * np.cos(angle)) - 1j * np.cos(angle))
    pose = canvas * random.uniform(0.33, 0.4) * np.exp(1j * random.normal(0, 0.2))
    centre = canvas * (0.5 + 0.48j + 0.015 * (random.normal() + 1j * random.normal()))

    def placed(points: np.ndarray | list[complex]) -> list[tuple[float, float]]:
        return [(point.real, point.imag) for point in np.asarray(points) * pose + centre]

    green = np.array([70, 125, 55]) + random.normal(0, 12, 3)
    vein = tuple((green + 55).astype(int))
    image = Image.new("RGB", (canvas, canvas), tuple(random.integers(232, 248, 3)))
    pen = ImageDraw.Draw(image)
    pen.polygon(placed(outline), fill=tuple(green.astype(int)))
    pen.line(placed([1.15j, -0.9j]), fill=vein, width=max(canvas // 110, 1))
    for height in np.linspace(0.7, -0.45, 4 + 3 * genus):
        for side in (outline[:360], outline[360:]):
            tip = side[np.abs(side.imag - (height - 0.3)).argmin()]
            pen.line(placed([1j * height, 0.85 * tip + 0.15j * height]), fill=vein, width=max(canvas // 220, 1))
    return image.resize((size, size), Image.Resampling.LANCZOS)


def sample_leaves(count: int) -> list[Image.Image]:
    random = np.random.default_rng(0)
    return [draw_leaf(number % 3, number % 2, number % 3, random) for number in range(count)]


def draw_leaves(folder: str | Path, train: int = 3, test: int = 3, size: int = 224, seed: int = 0) -> Path:
    """Draw 18 synthetic species into `folder`, with a labels.csv, and return the folder."""
    folder, random, rows = Path(folder), np.random.default_rng(seed), []
    for family, (family_name, genera) in enumerate(FAMILIES.items()):
        for genus, genus_name in enumerate(genera):
            for species, epithet in enumerate(EPITHETS):
                for number, split in enumerate(["train"] * train + ["test"] * test):
                    path = f"images/{genus_name}_{epithet}/synthetic_{number}.png"
                    with atomic_file(folder / path) as file:
                        draw_leaf(family, genus, species, random, size).save(file, "PNG")
                    names = {"family": family_name, "genus": genus_name, "species": f"{genus_name} {epithet}"}
                    rows.append({"path": path, **names, "split": split})
    write_csv(folder / "labels.csv", rows)
    return folder


def demo_folder() -> Path:
    """The demo's leaves, drawn once into the cache folder."""
    folder = cache_folder() / f"synthetic-leaves-{DRAWING_VERSION}"
    return folder if (folder / "labels.csv").exists() else draw_leaves(folder)
