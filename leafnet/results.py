"""What results.json holds."""

from typing import Any, NotRequired, Required, TypedDict, cast

from leafnet.statistics import wilson_interval


class Scores(TypedDict, total=False):
    """The finest rank's scores. Each name in `ranks` is a key too, and holds that rank's first five."""

    count: Required[int]
    accuracy: Required[float]
    top5: float
    class_averaged: float
    interval: list[float]  # The 95% sampling interval of the accuracy.
    ranks: list[str]
    rank_rule: str
    left_out: int  # Images that were not scored because the model was trained on them.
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
    calibration: NotRequired[dict[str, Any]]
    data: NotRequired[dict[str, Any]]
    seconds: NotRequired[float]
    versions: NotRequired[dict[str, str]]


def summarise(by_rank: dict[str, dict[str, Any]], **details: Any) -> Scores:
    """`RankAccuracy`'s scores with their intervals, and any other `details`."""
    ranks = {
        rank: scores | {"interval": wilson_interval(scores["accuracy"], scores["count"])}
        for rank, scores in by_rank.items()
    }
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
