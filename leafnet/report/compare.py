"""A study as a table: repeats are averaged, and each method is set against a baseline on the same images."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from leafnet.errors import LeafnetError, listing
from leafnet.migrations import UNKNOWN
from leafnet.report.outcomes import DISTANCE, SEVERITY, TOP_1, accuracy_interval, paired_difference
from leafnet.report.published import published_figure
from leafnet.report.study import (
    DataSet,
    ScoredRun,
    Setting,
    best_on_validation,
    differences,
    find_runs,
    settings_of,
    varied_options,
)
from leafnet.statistics import paired_test

Row = dict[str, Any]
# These count ranks, and lower is better. Every other measure is a percentage.
IN_RANKS = (DISTANCE, SEVERITY)


def compare(
    runs: Iterable[str | Path] | str | Path,
    best_on_val: Sequence[str] | str = (),
    baseline: str | None = None,
    ranks: bool = False,
) -> list[Row]:
    """The rows of `leafnet compare --format csv`: one for each method on each data set, with plain numbers.

    Args:
        runs: Run folders, or folders with runs at any depth.
        best_on_val: Options that were tuned. Of the settings that differ only in these, the one with the best mean
            validation accuracy is kept.
        baseline: The `method` that the others are set against. By default, that of the first run.
        ranks: Test each coarser rank, the taxonomic distance and the mistakes' severity too.

    Example:
        for row in compare(["runs/study"], best_on_val="model.optimizer.lr", baseline="CE"):
            print(row["data"], row["method"], row["top-1"], row["sd"], row.get("outcome"))
    """
    paths = [runs] if isinstance(runs, str | Path) else runs
    return Comparison.of(paths, [best_on_val] if isinstance(best_on_val, str) else best_on_val, baseline, ranks).rows


def column(measure: str, name: str) -> str:
    """The key of a measure's `sd`, `difference` and so on. Those of top-1 need no prefix."""
    return name if measure == TOP_1 else f"{measure} {name}"


@dataclass
class Comparison:
    """`compare`'s rows, the `measures` that they test, and `notes` on what lies behind them."""

    rows: list[Row]
    measures: list[str]
    notes: list[str]

    @classmethod
    def of(cls, paths: Iterable[str | Path], tuned: Sequence[str], baseline: str | None, ranks: bool) -> Comparison:
        folders = find_runs(paths)
        if not folders:
            raise LeafnetError("Name a run, or a folder of runs, to compare.")
        finished = [folder for folder in folders if folder.results.exists()]
        choices = best_on_validation(settings_of(map(ScoredRun.load, finished or folders)), tuned)
        settings = [chosen for chosen, _ in choices]
        varied, data_names = varied_options(settings), _data_names(settings)
        names = [_described(setting.method, setting, varied[setting.method]) for setting in settings]
        measures = [TOP_1]
        if ranks:
            measures = list(dict.fromkeys(name for each in settings for run in each.runs for name in run.outcomes))

        rows: list[Row] = []
        notes: list[str] = []
        for (setting, rivals), name, base in zip(choices, names, _baselines(settings, names, baseline), strict=True):
            row = {"method": name, "data": data_names[setting.data], **_scores(setting)}
            remarks = [listing((run.folder.path for run in setting.runs), 3), *_choice_notes(setting, rivals, tuned)]
            if base is not None:
                row |= {"baseline": names[base], **_against(setting, settings[base], measures)}
                remarks += _fairness_notes(setting, settings[base], [*tuned, *varied[setting.method]])
            if ranks and len(setting.runs[0].scores["ranks"]) > 1 and not setting.outcomes(DISTANCE):
                remarks.append("its ranks are not tested, since a run lacks the checkpoint that holds the taxonomy")
            figure, protocol = published_figure(setting.options, setting.runs[0].results)
            if protocol:
                row |= {"published": figure, "protocol": protocol}
                remarks.append(f"published figure: {protocol}")
            rows.append(row | {key: setting.options.get(key) for key in (*tuned, *varied[setting.method])})
            notes += [f"{name} on {row['data']}: {remark}" for remark in (*remarks, *_warnings(setting))]
        for row in rows:
            best: float = max(other[TOP_1] for other in rows if other["data"] == row["data"])
            row["best"] = int(row[TOP_1] == best)
        notes += _version_notes(settings)
        if unfinished := [folder.path for folder in folders if folder not in finished]:
            notes.append(f"Left out, since they have not finished: {listing(unfinished)}.")
        return cls(rows, measures, notes)


def _described(method: str, setting: Setting, options: Iterable[str]) -> str:
    """Such as `PEL, beta 4`. Only an option's last word is given."""
    values = []
    for key in (key for key in options if key in setting.options):
        value = setting.options[key]
        word = "code" if key.startswith("code of ") else key.rpartition(".")[2]
        values.append(f"{word} {str(value).removesuffix('.0') if isinstance(value, float) else value}")
    return ", ".join(filter(None, [method, *values]))


def _data_names(settings: list[Setting]) -> dict[DataSet, str]:
    names, counts = {}, Counter[str]()
    for data in dict.fromkeys(setting.data for setting in settings):
        name = data.name if data.scored_on == "test" else f"{data.name}, {data.scored_on}"
        counts[name] += 1
        names[data] = name if counts[name] == 1 else f"{name} ({counts[name]})"
    return names


def _baselines(settings: list[Setting], names: list[str], wanted: str | None) -> list[int | None]:
    """The index of the setting that each is set against."""
    if wanted is not None and wanted not in names:
        raise LeafnetError(
            f"There is no method '{wanted}'. Choose the baseline from: {'; '.join(dict.fromkeys(names))}."
        )
    # With one setting on each, it is the data sets that are being compared, such as more training images and fewer.
    compares_data = len({setting.data for setting in settings}) == len(settings)
    found = []
    for index, setting in enumerate(settings):
        peers = [other for other, each in enumerate(settings) if compares_data or each.data == setting.data]
        base = next((other for other in peers if names[other] == (wanted or names[0])), peers[0])
        found.append(None if base == index else base)
    return found


def _number(measure: str, value: float) -> float:
    return round(float(value) * (1 if measure in IN_RANKS else 100), 6)


def _scores(setting: Setting) -> Row:
    runs, lead = setting.runs, setting.runs[0]
    images = max(len({image for outcomes in setting.outcomes(TOP_1) for image in outcomes}), lead.scores["count"])
    values = {TOP_1: [run.scores["accuracy"] for run in runs]}
    values |= {rank: [run.scores[rank]["accuracy"] for run in runs] for rank in lead.scores["ranks"][-2::-1]}
    values |= {name: [np.mean(list(each.values())) for each in setting.outcomes(name)] for name in IN_RANKS}
    row: Row = {"scored on": setting.data.scored_on, "runs": len(runs), "images": images}
    for measure, each in values.items():
        if each:
            row[measure] = _number(measure, np.mean(each))
            row[column(measure, "sd")] = _number(measure, np.std(each, ddof=1)) if len(runs) > 1 else None
    row["low"], row["high"] = (_number(TOP_1, end) for end in accuracy_interval(values[TOP_1], images))
    for name in ("rare", "common"):
        if all(name in run.by_frequency for run in runs):
            row[f"{name} classes"] = _number(TOP_1, np.mean([run.by_frequency[name]["accuracy"] for run in runs]))
    if setting.validation is not None:
        row["validation"] = _number(TOP_1, setting.validation)
    if all("best_test_epoch" in run.results for run in runs):
        best = np.mean([run.results["best_test_epoch"]["accuracy"] for run in runs])
        row["best test epoch (optimistic)"] = _number(TOP_1, best)
    return row


def _against(setting: Setting, baseline: Setting, measures: list[str]) -> Row:
    row: Row = {}
    for measure in measures:
        if measure in IN_RANKS and setting.runs[0].scores["ranks"] != baseline.runs[0].scores["ranks"]:
            continue  # Distances in two trees have different scales.
        informative = min(map(_mistaken_images, (setting, baseline))) if measure == SEVERITY else None
        found = paired_difference(setting.outcomes(measure), baseline.outcomes(measure), informative)
        if found is None:
            continue
        if measure not in IN_RANKS:
            found = found._replace(low=max(found.low, -1), high=min(found.high, 1))
        is_better = (found.mean < 0) == (measure in IN_RANKS)
        values = {
            "difference": _number(measure, found.mean),
            "difference low": _number(measure, found.low),
            "difference high": _number(measure, found.high),
            "outcome": "undecided" if found.low <= 0 <= found.high else "better" if is_better else "worse",
            "p": paired_test(found.by_image),
        }
        row |= {column(measure, name): value for name, value in values.items()}
        row.setdefault("paired images", len(found.by_image))
    return row or {"outcome": "no shared images"}


def _mistaken_images(setting: Setting) -> int:
    return len({image for run in setting.outcomes(TOP_1) for image, is_right in run.items() if not is_right})


def _choice_notes(chosen: Setting, rivals: list[Setting], tuned: Sequence[str]) -> Iterator[str]:
    if len(rivals) < 2:
        return
    scores = "; ".join(f"{_described('', each, tuned)}: {100 * (each.validation or 0):.2f}" for each in rivals)
    yield f"{_described('', chosen, tuned)} was chosen on validation images ({scores})"
    for key in tuned:
        tried = [each.options.get(key) for each in rivals]
        numbers = {value for value in tried if isinstance(value, int | float) and not isinstance(value, bool)}
        if len(numbers) > 1 and chosen.options.get(key) in (min(numbers), max(numbers)):
            yield f"{key} is at the edge of its grid, so a better value may lie beyond it"


def _fairness_notes(setting: Setting, baseline: Setting, shown: list[str]) -> Iterator[str]:
    """What else differs from the baseline than the table says."""
    named = ("model.criterion", "model.method", "model.frozen", "code of ") if setting.method != baseline.method else ()
    if others := [key for key in differences(setting, baseline) if key not in shown and not key.startswith(named)]:
        pairs = (f"{key} ({setting.options.get(key)}, not {baseline.options.get(key)})" for key in others)
        yield f"it also differs from the baseline in {listing(pairs)}"


def _warnings(setting: Setting) -> Iterator[str]:
    yield from dict.fromkeys(warning for run in setting.runs for warning in run.results["warnings"])
    if len({run.seeds for run in setting.runs}) < len(setting.runs):
        yield "some of its runs have the same seed and split, so their spread is too small"
    if len(setting.runs) > 1 and (unknown := [key for key, value in setting.options.items() if value == UNKNOWN]):
        yield f"its runs were averaged, but may differ in what was not recorded: {listing(unknown)}"


def _version_notes(settings: list[Setting]) -> Iterator[str]:
    """The libraries, and the user's own classes, that were not the same in every run."""
    versions = [run.results.get("versions", {}) | run.folder.read_code() for each in settings for run in each.runs]
    for name in dict.fromkeys(name for each in versions for name in each):
        if len(found := sorted({each[name] for each in versions if name in each})) > 1:
            yield f"The runs used different versions of {name}: {listing(found)}."
