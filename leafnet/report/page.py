"""Self-contained HTML pages."""

from pathlib import Path
from typing import Any

import jinja2

from leafnet.files import check_overwrite, write_text
from leafnet.report import charts
from leafnet.report.numbers import RunNumbers
from leafnet.report.pictures import data_url, heat_map, thumbnail
from leafnet.report.published import method_of
from leafnet.runs import RunFolder, flatten
from leafnet.statistics import accuracy_rows

MARK = '<meta name="generator" content="leafnet">'


def write_page(template: str, output: Path, **values: Any) -> Path:
    """Fill a template, with every value escaped. Only an earlier page of leafnet's is ever replaced."""
    check_overwrite(output, MARK.encode())
    pages = jinja2.Environment(
        loader=jinja2.PackageLoader("leafnet.report"),
        autoescape=True,
        trim_blocks=True,
        undefined=jinja2.StrictUndefined,
    )
    pages.filters["percent"] = lambda share: "" if share is None else f"{share:.1%}"
    pages.filters["url"] = lambda pixels: None if pixels is None else data_url(pixels)
    write_text(output, pages.get_template(template).render(values))
    return output


def write_report(run: RunFolder, output: Path | None = None) -> Path:
    """Write `report.html` in a finished run's folder, or `output`. Its size is bounded but for the class table."""
    numbers = RunNumbers(run)
    results, taxonomy, settings = numbers.results, numbers.card.taxonomy, flatten(run.read_config())
    kinds = [row[0] if len(row) > 1 else "" for row in (lineage[-3:] for lineage in taxonomy.lineages)]
    bins, calibration_error = numbers.reliability() if numbers.predictions else ([], None)
    return write_page(
        "report.html",
        output or run.path / "report.html",
        title=run.path.resolve().name,
        data_name=Path(results["data"].get("root", "")).name,
        method=f"{method_of(settings, list(taxonomy.ranks))}, {settings['model.backbone']}",
        numbers=numbers,
        accuracy={part: accuracy_rows(results[part]) for part in ("test", "cross_validation") if part in results},
        picture=lambda path: thumbnail(numbers.file(path)) if path else None,
        curves=_curves(numbers),
        heat_maps=_heat_maps(numbers),
        reliability=_reliability_chart(bins) if bins else None,
        calibration_error=calibration_error,
        class_map=charts.scatter(numbers.class_map(), taxonomy.classes, kinds),
        class_tree=charts.tree(numbers.class_tree()),
    )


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
    spaced = sorted({step * len(right) // 7 for step in range(7) if right})
    found = []
    for row in [*(right[place] for place in spaced), *numbers.mistakes[:3]]:
        (label,) = numbers.card.taxonomy.positions([row["label"]])
        pixels = heat_map(numbers.network, numbers.card.preprocessing, numbers.file(row["path"]), label)
        if pixels is not None:
            found.append(row | {"pixels": pixels})
    return found
