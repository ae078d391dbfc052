"""The report of a run, of a test of it, or of an enrolled model."""

import itertools
import sys
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import Any

from leafnet.images import UnreadableImage
from leafnet.inference.synonyms import CAUTION, SCALE, Pair, find_synonyms
from leafnet.overwrite import may_replace
from leafnet.report import charts
from leafnet.report.answers import ShownPhoto, show_photo
from leafnet.report.evidence import heat_map
from leafnet.report.numbers import RunNumbers
from leafnet.report.page import name_of, write_page
from leafnet.report.pictures import thumbnail
from leafnet.report.published import method_of
from leafnet.report.summary import KINDS, summary
from leafnet.results import PARTS, PLAIN_NAMES, accuracy_rows, cautions, count_verdicts, score_notes, verdict_rows
from leafnet.runs import RunFolder, flatten
from leafnet.tables import read_csv

# Below these, a chart or a column says nothing.
LEAST_TAXA_FOR_TOP_5, LEAST_CLASSES_FOR_MAP, LEAST_ANSWERS_FOR_CHART = 11, 8, 100


def write_report(folder: RunFolder, output: Path | None = None) -> Path:
    """Write `report.html` in the folder, or `output`. Its size is bounded but for the class table."""
    numbers = RunNumbers(folder)
    results, taxonomy = numbers.results, numbers.card.taxonomy
    facts = [Path(results["data"].get("root", "")).name, taxonomy.summary()]
    if numbers.origin.is_run():
        settings = flatten(numbers.origin.read_config())
        facts.append(f"{method_of(settings, list(taxonomy.ranks))}, {settings['model.backbone']}")
    taken = Counter((row["truth"], row["label"]) for row in numbers.mistakes)
    synonyms = find_synonyms(numbers.card, numbers.held_out, taken) if numbers.held_out else None
    # A frozen model's likenesses are its separations. A map of its prototypes would be a second, different account.
    has_bank = numbers.card.network["kind"] != "prototypes" and len(taxonomy) >= LEAST_CLASSES_FOR_MAP
    kinds = [row[0] if len(row) > 1 else "" for row in (lineage[-3:] for lineage in taxonomy.lineages)]
    return write_page(
        "report.html",
        output or _own_report(folder),
        title=folder.path.resolve().name,
        made_with=name_of(numbers.model),
        facts=[fact for fact in facts if fact],
        numbers=numbers,
        kind=KINDS.get(numbers.part, ""),
        summary=summary(numbers),
        cautions=list(dict.fromkeys([*cautions(results), *numbers.card.trust_notes()])),
        pairs=_pairs(taken, synonyms.pairs if synonyms else []),
        synonyms=synonyms,
        synonyms_text={"scale": SCALE, "caution": CAUTION},
        sheets=_sheets(numbers),
        picture=lambda path: thumbnail(numbers.file(path), numbers.card.preprocessing),
        accuracy={title: _scores(numbers, part) for part, title in PARTS.items() if results.get(part, {}).get("ranks")},
        verdicts=verdict_rows(count_verdicts(numbers.predictions)),
        reliability=_reliability(numbers) if len(numbers.predictions) >= LEAST_ANSWERS_FOR_CHART else None,
        curves=_curves(numbers),
        heat_maps=_heat_maps(numbers),
        class_map=has_bank and charts.scatter(numbers.class_map(), taxonomy.classes, kinds),
        class_tree=has_bank and charts.tree(numbers.class_tree()),
    )


def _pairs(taken: Counter[tuple[str, str]], measured: list[Pair]) -> list[dict[str, Any]]:
    """The one list of look-alikes: possible synonyms, then the most often mistaken, then the least separated.

    `taken` counts the mistakes by true and given class, and `measured` is the closest first.
    """
    by_names = {frozenset((pair.first, pair.second)): pair for pair in measured}
    rows = []
    for names in dict.fromkeys([*by_names, *map(frozenset, taken)]):
        first, second = sorted(names)
        pair, counts = by_names.get(names), (taken[first, second], taken[second, first])
        if any(counts) or (pair and pair.finding != "distinct"):
            is_same = bool(pair and pair.finding == "cannot be told apart")
            rows.append({"first": first, "second": second, "counts": counts, "measured": pair, "is_same": is_same})
    return sorted(rows, key=lambda row: (not row["is_same"], -sum(row["counts"])))


def _scores(numbers: RunNumbers, part: str) -> tuple[list[dict[str, str]], list[str]]:
    rows = accuracy_rows(numbers.results[part])
    for row, rank in zip(rows, reversed(numbers.results[part]["ranks"]), strict=False):
        if len(numbers.card.taxonomy.names(rank)) < LEAST_TAXA_FOR_TOP_5:
            del row[PLAIN_NAMES[1]]
    return rows, score_notes(numbers.results, part)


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


def _reliability(numbers: RunNumbers) -> dict[str, Any]:
    bins, error = numbers.reliability()
    series = {"this model": [(row["confidence"], row["accuracy"]) for row in bins], "perfect": [(0.0, 0.0), (1.0, 1.0)]}
    return charts.line_chart("How often an answer is right", "confidence", series, 1) | {"error": error}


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
