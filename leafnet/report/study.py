"""The runs of a study: finding them, grouping repeats into settings, and choosing among settings on validation."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from leafnet.data.readers.folders import subfolders
from leafnet.errors import LeafnetError, listing
from leafnet.report.outcomes import Outcomes, read_outcomes
from leafnet.report.published import method_name
from leafnet.runs import RunFolder, changed_settings, experiment_settings
from leafnet.statistics import accuracy_by_frequency
from leafnet.tables import read_csv

SEEDS = ("seed_everything", "data.split_seed")


@dataclass(frozen=True)
class DataSet:
    """A column of the table. `contents` tells apart data of one name, such as a benchmark and half of it."""

    name: str
    scored_on: str
    contents: int


@dataclass
class ScoredRun:
    """`options` are the config's flat settings, and each of the user's classes with the digest of its code."""

    folder: RunFolder
    options: dict[str, Any]
    seeds: tuple[Any, ...]
    results: dict[str, Any]
    scores: dict[str, Any]
    data: DataSet
    outcomes: dict[str, Outcomes]
    by_frequency: dict[str, dict[str, Any]]

    @classmethod
    def load(cls, folder: RunFolder) -> ScoredRun:
        results = folder.read_results()
        part = "test" if "test" in results else "cross_validation"
        if part not in results:
            raise LeafnetError(f"{folder.path} scored no test image, and has no score to compare.")
        scores = results[part]
        options = experiment_settings(folder.read_config())
        seeds = tuple(options.pop(key, None) for key in SEEDS)
        options.pop("test_curve", None)  # It changes what is logged, and not the model.
        options |= {f"code of {name}": digest for name, digest in folder.read_code().items()}
        split = _read(folder.split, "path", "label", "split", "hash") if folder.split.exists() else []
        answers = _read(folder.predictions if part == "test" else folder.cross_validation, "path", "label", "truth")
        scored_on = part.replace("_", "-")
        scored_on += " (optimistic)" * bool(scores.get("optimistic")) + " (partial)" * ("part_of" in scores)
        name = results["data"].get("benchmark") or _data_name(options)
        data = DataSet(name, scored_on, hash(frozenset((row["hash"], row["label"]) for row in split)))
        outcomes = read_outcomes(folder, split, answers, scores)
        return cls(folder, options, seeds, results, scores, data, outcomes, accuracy_by_frequency(split, answers))


def _read(file: Path, *columns: str) -> list[dict[str, str]]:
    rows = read_csv(file)
    if not rows or not rows[0].keys() >= set(columns):
        raise LeafnetError(
            f"{file} should have rows with {listing(columns)}, as leafnet wrote it. Undo any edit to it."
        )
    return rows


def _data_name(options: dict[str, Any]) -> str:
    if not options.get("data.root"):
        return str(options["data"]).rpartition(".")[2]
    roots = map(Path, [options["data.root"], *(options.get("data.more_roots") or [])])
    return " + ".join(root.parent.name if root.stem == "labels" else root.stem for root in roots)


@dataclass
class Setting:
    """Runs that differ only in their seed or their split."""

    runs: list[ScoredRun]

    @property
    def options(self) -> dict[str, Any]:
        return self.runs[0].options

    @property
    def data(self) -> DataSet:
        return self.runs[0].data

    @property
    def method(self) -> str:
        return method_name(self.options)

    @property
    def validation(self) -> float | None:
        """The runs' mean accuracy on validation images, if each had some."""
        if all("val" in run.results for run in self.runs):
            return float(np.mean([run.results["val"]["accuracy"] for run in self.runs]))
        return None

    def outcomes(self, measure: str) -> list[Outcomes]:
        """Each run's, or none if a run lacks this measure."""
        found = [run.outcomes[measure] for run in self.runs if measure in run.outcomes]
        return found if len(found) == len(self.runs) else []


def find_runs(paths: Iterable[str | Path]) -> list[RunFolder]:
    """Each path is a run, or a folder with runs at any depth."""
    found = []
    for path in (Path(path).expanduser() for path in paths):
        found += _runs_in(path, set()) or [RunFolder.existing(path)]
    return list({run.path.resolve(): run for run in found}.values())


def _runs_in(folder: Path, seen: set[Path]) -> list[RunFolder]:
    if RunFolder(folder).is_run():
        return [RunFolder(folder)]
    if folder.resolve() in seen:  # A link leads back here.
        return []
    seen.add(folder.resolve())
    return [run for inside in subfolders(folder) for run in _runs_in(inside, seen)]


def settings_of(runs: Iterable[ScoredRun]) -> list[Setting]:
    return [Setting(group) for group in _grouped(runs)]


def _grouped[T: (ScoredRun, Setting)](items: Iterable[T], ignored: Sequence[str] = ()) -> list[list[T]]:
    """Those on one data set whose options are equal, but for the `ignored` ones and their arguments."""
    below = tuple(f"{name}." for name in ignored)
    groups: list[list[T]] = []
    for item in items:
        for group in groups:
            changed = changed_settings(group[0].options, item.options)
            if group[0].data == item.data and all(f"{key}.".startswith(below) for key in changed):
                group.append(item)
                break
        else:
            groups.append([item])
    return groups


def differences(first: Setting, second: Setting) -> list[str]:
    """The options in which two settings differ. Where the class differs, its arguments are not listed too."""
    changed = changed_settings(first.options, second.options)
    return [key for key in changed if not any(key.startswith(f"{other}.") for other in changed)]


def varied_options(settings: Sequence[Setting]) -> dict[str, list[str]]:
    """For each method, the options that it takes several values of on one data set."""
    varied: dict[str, dict[str, None]] = defaultdict(dict)
    for first, second in itertools.combinations(settings, 2):
        if (first.method, first.data) == (second.method, second.data):
            varied[first.method] |= dict.fromkeys(differences(first, second))
    return {setting.method: list(varied[setting.method]) for setting in settings}


def best_on_validation(settings: Sequence[Setting], tuned: Sequence[str]) -> list[tuple[Setting, list[Setting]]]:
    """Of each set of settings that differ only in the `tuned` options, the best on validation images, and the set."""
    known = {key for setting in settings for key in setting.options}
    if unknown := [name for name in tuned if name not in known]:
        raise LeafnetError(f"No run has the option {listing(unknown)}. Name it as for `fit`: model.optimizer.lr.")
    chosen = []
    for rivals in _grouped(settings, tuned):
        if len(rivals) > 1 and (lacking := [each for each in rivals if each.validation is None]):
            raise LeafnetError(
                f"{lacking[0].runs[0].folder.path} has no validation score to choose by, and test images never choose. "
                "Fit with --data.val_share, or give the data a val split."
            )
        chosen.append((max(rivals, key=lambda each: each.validation or 0), rivals))
    return chosen
