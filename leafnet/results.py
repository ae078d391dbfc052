"""What results.json holds, and the words in which the terminal and the report give it."""

from collections.abc import Iterable, Mapping
from typing import Any, NotRequired, Required, TypedDict, cast

from leafnet.errors import listing
from leafnet.statistics import mistake_notes, wilson_interval

# The parts of results.json that hold scores, with their titles.
PARTS = {"cross_validation": "Cross-validated on the training images", "val": "Validation", "test": "Test"}
VERDICTS = ("identified", "uncertain", "unknown")
# What a table calls the three accuracies, for a curator and for a researcher.
PLAIN_NAMES = ("named rightly", "in the best five", "mean of the classes")
TECHNICAL_NAMES = ("top-1", "top-5", "class-averaged")


class Scores(TypedDict, total=False):
    """The finest rank's scores. Each name in `ranks` is a key too, and holds that rank's first five.

    Where `count` is 0, because the model knows none of the images' classes, every score is None.
    """

    count: Required[int]
    accuracy: Required[float]
    top5: float
    class_averaged: float
    interval: list[float]  # The 95% sampling interval of the accuracy.
    ranks: list[str]
    rank_rule: str
    left_out: int  # Images that were not scored because the model was trained on them.
    new_classes: dict[str, Any]  # The `count`, `names` and `verdicts` of images whose classes the model lacks.
    taxonomic_distance: float
    mistake_severity: float
    by_frequency: dict[str, dict[str, Any]]
    part_of: int  # Only where a limit cut the pass short: the number that should have been scored.


class Hardware(TypedDict):
    device: str
    processes: int
    precision: str


class Selection(TypedDict):
    """The checkpoint that a monitored `ModelCheckpoint` chose, which is then the run's model."""

    file: str
    monitor: str
    epoch: int


class Results(TypedDict):
    """A run's results. Scoring gives only its split, `warnings` and `hardware`."""

    warnings: list[str]
    hardware: Hardware
    test: NotRequired[Scores]
    val: NotRequired[Scores]
    cross_validation: NotRequired[Scores]
    best_test_epoch: NotRequired[dict[str, float]]
    selected: NotRequired[Selection]
    parent: NotRequired[str]
    model: NotRequired[str]  # From scoring: the checkpoint that was scored.
    verdicts: NotRequired[dict[str, dict[str, int]]]  # From `count_verdicts`, for the test images.
    calibration: NotRequired[dict[str, Any]]
    data: NotRequired[dict[str, Any]]
    seconds: NotRequired[float]
    versions: NotRequired[dict[str, str]]


def summarise(by_rank: dict[str, dict[str, Any]], **details: Any) -> Scores:
    """`RankAccuracy`'s scores with their intervals, and any other `details`. With no image, each score is None."""
    ranks = {}
    for rank, scores in by_rank.items():
        if scores["count"]:
            ranks[rank] = scores | {"interval": wilson_interval(scores["accuracy"], scores["count"])}
        else:
            ranks[rank] = dict.fromkeys([*scores, "interval"]) | {"count": 0}
    return cast(Scores, {**ranks[next(reversed(ranks))], "ranks": list(ranks), **ranks, **details})


def partial_warnings(split: str, scores: Scores) -> list[str]:
    if "part_of" not in scores:
        return []
    return [
        f"Only {scores['count']:,} of the {scores['part_of']:,} {split} images were scored, so the score is partial."
    ]


def describe_hardware(hardware: Hardware) -> str:
    processes = f", {hardware['processes']} processes" if hardware["processes"] > 1 else ""
    return f"Device: {hardware['device']}{processes}, precision {hardware['precision']}"


def count_verdicts(predictions: Iterable[Mapping[str, Any]]) -> dict[str, dict[str, int]]:
    """How many rows of a predictions table got each verdict, and how many of those have the right name.

    >>> count_verdicts([{"verdict": "uncertain", "label": "Gamay", "truth": "Gamay"}])["uncertain"]
    {'count': 1, 'right': 1}
    """
    counts = {verdict: {"count": 0, "right": 0} for verdict in VERDICTS}
    for row in predictions:
        counts[row["verdict"]]["count"] += 1
        counts[row["verdict"]]["right"] += row["label"] == row["truth"]
    return counts


def verdict_rows(verdicts: Mapping[str, Mapping[str, int]]) -> list[dict[str, str]]:
    return [
        {
            "verdict": verdict,
            "answers": f"{found['count']:,}",
            "best name right": f"{found['right'] / found['count']:.1%}" if found["count"] else "",
        }
        for verdict, found in verdicts.items()
    ]


def accuracy_rows(scores: Mapping[str, Any], names: tuple[str, str, str] = PLAIN_NAMES) -> list[dict[str, str]]:
    """One part of results.json as a table, finest rank first. A single rank needs no name."""
    rows, (top_1, top_5, class_averaged) = [], names
    for rank in reversed(scores["ranks"] if scores["count"] else []):
        row = {"rank": rank} if len(scores["ranks"]) > 1 else {}
        row[top_1] = f"{scores[rank]['accuracy']:.2%}"
        row["95% interval"] = "{:.1%} to {:.1%}".format(*scores[rank]["interval"])
        row[top_5] = f"{scores[rank]['top5']:.2%}"
        row[class_averaged] = f"{scores[rank]['class_averaged']:.2%}"
        rows.append(row)
    return rows


def score_notes(results: Mapping[str, Any], part: str) -> list[str]:
    """Sentences to go under one part's table: what it leaves out, and what it does not show."""
    scores, notes = results[part], mistake_notes(results[part])
    if scores.get("left_out"):
        notes.append(f"Left out: {scores['left_out']:,} images that the model was trained on.")
    if new := scores.get("new_classes"):
        verdicts = ", ".join(f"{new['verdicts'].get(verdict, 0):,} {verdict}" for verdict in reversed(VERDICTS))
        notes.append(
            f"Not scored: {new['count']:,} images of classes that the model lacks ({listing(new['names'])}). They were "
            f"answered as {verdicts}. To add them, use `leafnet enroll`."
        )
    if scores.get("unscorable"):
        notes.append(f"Not scored: {scores['unscorable']:,} images whose class has no other to learn from.")
    if scores.get("grouped") is False:
        notes.append("Each image was taken as a separate plant. If some share one, name it with --data.group_by.")
    return notes


def sitting_note(results: Mapping[str, Any]) -> str:
    """Whether a fit's score says anything of another day or camera. A test on other photos needs no such note."""
    if "model" in results or not results.keys() & PARTS.keys():
        return ""
    if sittings := results.get("data", {}).get("sittings"):
        return f"The photos come from {sittings:,} sittings. A cross-validated score is across those sittings."
    return (
        "Photos from one sitting cannot show how the model does with another camera, light or season, where it will "
        "do worse. If you have two sittings, name their column with --data.sitting_by to measure that."
    )


def cautions(results: Mapping[str, Any]) -> list[str]:
    """Whatever a reader must know before she relies on the scores."""
    return [
        *filter(None, [sitting_note(results)]),
        *results.get("warnings", []),
        *results.get("calibration", {}).get("notes", []),
    ]
