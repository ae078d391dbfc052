"""The figures that the two papers publish. They are quoted, not measured."""

from pathlib import Path
from typing import Any

from leafnet.tables import read_csv

PEL_PROTOCOL = "Zhang et al. 2023; their code reports the best test epoch, and lets test labels update the bank"
TAXONOMIC_PROTOCOL = "Wu et al. 2019; batch size and weight decay not given"
SHORT_NAMES = {"CrossEntropyLoss": "CE", "PELLoss": "PEL", "TaxonomicLoss": "TAX"}
SPLIT_PROTOCOLS = {
    "cherry": "; mean of ten unpublished splits",
    "soycultivar200": "; unpublished split",
    "plantclef2017": "; unpublished split",
}


def published_rows() -> list[dict[str, str]]:
    return read_csv(Path(__file__).with_name("published.csv"))


def method_name(settings: dict[str, Any]) -> str:
    """What a table calls a run's method, such as `PEL + CutMix`."""
    if "model.frozen.views" in settings:
        return "frozen prototypes"
    criterion = settings.get("model.criterion") or ""
    name = _short(criterion)
    if name in SHORT_NAMES and not criterion.startswith(("leafnet.", "torch.")):
        name = criterion  # A researcher's edited copy is not the paper's method.
    if name == "CrossEntropyLoss" and settings.get("model.criterion.label_smoothing"):
        name = "label smoothing"
    return " + ".join(filter(None, [SHORT_NAMES.get(name, name), _short(settings.get("model.method"))]))


def _short(class_path: str | None) -> str:
    return (class_path or "").rpartition(".")[2]


def method_of(settings: dict[str, Any], ranks: list[str]) -> str:
    """`method_name` with the arguments by which published.csv tells its rows apart."""
    name, plus, rest = method_name(settings).partition(" + ")
    if name == "PEL":
        name += f" beta {settings['model.criterion.beta']:g}"
    elif name == "TAX":
        chosen, base = settings.get("model.criterion.ranks") or ranks, _short(settings.get("model.criterion.base"))
        name += " " + "+".join(rank for rank in ranks if rank in chosen) + (base and f" over {base}")
    return name + plus + rest


def published_figure(settings: dict[str, Any], results: dict[str, Any]) -> tuple[float | None, str]:
    """The published top-1 for this benchmark, backbone and method, with its protocol; or why there is none."""
    data, scores = results["data"], results.get("test")
    if "benchmark" not in data or scores is None:
        return None, ""
    is_partial = "part_of" in scores or settings.get("trainer.limit_test_batches") is not None
    if not data["as_published"] or is_partial:
        return None, "withheld: not the published images"
    wanted = data["benchmark"], settings["model.backbone"], method_of(settings, scores["ranks"])
    for row in published_rows():
        if (row["benchmark"], row["backbone"], row["method"]) == wanted:
            paper = PEL_PROTOCOL if row["method"].startswith("PEL") else TAXONOMIC_PROTOCOL
            return float(row["accuracy"]), paper + SPLIT_PROTOCOLS.get(row["benchmark"].split()[0], "")
    return None, ""
