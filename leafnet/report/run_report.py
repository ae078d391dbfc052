"""The report of a run, of a test of it, or of an enrolled model."""

import itertools
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

from leafnet.images import UnreadableImage
from leafnet.inference.synonyms import CAUTION, SCALE, find_synonyms
from leafnet.overwrite import may_replace
from leafnet.report import charts
from leafnet.report.answers import ShownPhoto, show_photo
from leafnet.report.evidence import heat_map
from leafnet.report.numbers import RunNumbers
from leafnet.report.page import name_of, write_page
from leafnet.report.pictures import thumbnail
from leafnet.report.published import method_of
from leafnet.results import PARTS, accuracy_rows, cautions, score_notes
from leafnet.runs import RunFolder, flatten
from leafnet.tables import read_csv


def write_report(folder: RunFolder, output: Path | None = None) -> Path:
    """Write `report.html` in the folder, or `output`. Its size is bounded but for the class table."""
    numbers = RunNumbers(folder)
    results, taxonomy = numbers.results, numbers.card.taxonomy
    kinds = [row[0] if len(row) > 1 else "" for row in (lineage[-3:] for lineage in taxonomy.lineages)]
    bins, calibration_error = numbers.reliability() if numbers.predictions else ([], None)
    facts = [Path(results["data"].get("root", "")).name, taxonomy.summary()]
    if numbers.origin.is_run():
        settings = flatten(numbers.origin.read_config())
        facts.append(f"{method_of(settings, list(taxonomy.ranks))}, {settings['model.backbone']}")
    return write_page(
        "report.html",
        output or _own_report(folder),
        title=folder.path.resolve().name,
        made_with=name_of(numbers.model),
        facts=[fact for fact in facts if fact],
        numbers=numbers,
        cautions=list(dict.fromkeys([*cautions(results), *numbers.card.trust_notes()])),
        accuracy={
            title: (accuracy_rows(results[part]), score_notes(results, part))
            for part, title in PARTS.items()
            if results.get(part, {}).get("ranks")
        },
        synonyms=find_synonyms(numbers.card, numbers.held_out) if numbers.held_out and "model" not in results else None,
        synonyms_text={"scale": SCALE, "caution": CAUTION},
        sheets=_sheets(numbers),
        picture=lambda path: thumbnail(numbers.file(path), numbers.card.preprocessing),
        curves=_curves(numbers),
        heat_maps=_heat_maps(numbers),
        reliability=_reliability_chart(bins) if bins else None,
        calibration_error=calibration_error,
        class_map=charts.scatter(numbers.class_map(), taxonomy.classes, kinds),
        class_tree=charts.tree(numbers.class_tree()),
    )


def _own_report(folder: RunFolder) -> Path:
    """The folder's report.html. One that came with the folder from another place, or was edited, is moved aside."""
    page = folder.path / "report.html"
    if not may_replace(page):
        names = (page.with_stem(f"report-earlier-{number}") for number in itertools.count(1))
        earlier = page.rename(next(name for name in names if not name.exists()))
        print(f"The earlier {page.name} was kept as {earlier}.", file=sys.stderr)
    return page


def _sheets(numbers: RunNumbers) -> list[ShownPhoto]:
    """Photos from across the data, with the outlines of the leaves that are found in them."""
    if not numbers.card.preprocessing.find_leaves:
        return []
    rows = read_csv(numbers.run.split) if numbers.run.split.exists() else numbers.predictions
    photos = []
    for row in _spaced(rows, 12):
        if file := numbers.file(row["path"]):
            with suppress(UnreadableImage):  # A report is still useful without its data.
                photos.append(show_photo(row["path"], file, numbers.card.preprocessing.prepare(file).outlines))
    return photos


def _spaced(rows: list[dict[str, str]], count: int) -> list[dict[str, str]]:
    return [rows[place] for place in sorted({step * len(rows) // count for step in range(count) if rows})]


def _curves(numbers: RunNumbers) -> list[dict[str, Any]]:
    curves = numbers.curves()
    stages = {"train": "training", "val": "validation", "test_curve": "test (selects nothing)"}
    found = []
    for name, top in (("loss", None), ("accuracy", 1)):
        if series := {
            label: curves[f"{stage}/{name}"] for stage, label in stages.items() if f"{stage}/{name}" in curves
        }:
            found.append(charts.line_chart(name.capitalize(), "epoch", series, top))
    return found


def _reliability_chart(bins: list[dict[str, float]]) -> dict[str, Any]:
    series = {"this model": [(row["confidence"], row["accuracy"]) for row in bins], "perfect": [(0.0, 0.0), (1.0, 1.0)]}
    return charts.line_chart("How often an answer is right", "confidence", series, 1)


def _heat_maps(numbers: RunNumbers) -> list[dict[str, Any]]:
    """Right answers from across the classes, then the worst mistakes."""
    right = [row for row in numbers.predictions if row["label"] == row["truth"]]
    found = []
    for row in [*_spaced(right, 7), *numbers.mistakes[:3]]:
        (label,) = numbers.card.taxonomy.positions([row["label"]])
        pixels = heat_map(numbers.network, numbers.card.preprocessing, numbers.file(row["path"]), label)
        if pixels is not None:
            found.append(row | {"pixels": pixels})
    return found
