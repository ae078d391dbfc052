"""The figures that the two papers publish. They are quoted, not measured."""

from pathlib import Path
from typing import Any

from leafnet.tables import read_csv

PEL_PROTOCOL = "Zhang et al. 2023; their code reports the best test epoch, and lets test labels update the bank"
TAXONOMIC_PROTOCOL = "Wu et al. 2019; batch size and weight decay not given"
SPLIT_PROTOCOLS = {
    "cherry": "; mean of ten unpublished splits",
    "soycultivar200": "; unpublished split",
    "plantclef2017": "; unpublished split",
}


def published_rows() -> list[dict[str, str]]:
    return read_csv(Path(__file__).with_name("published.csv"))


def method_of(settings: dict[str, Any], ranks: list[str]) -> str:
    """A run's method under its name in published.csv, or else its criterion's name."""
    if "model.frozen.views" in settings:
        return "frozen prototypes"
    name = str(settings.get("model.criterion")).rpartition(".")[2]
    if name == "PELLoss":
        return f"PEL beta {settings['model.criterion.beta']:g}"
    if name == "TaxonomicLoss":
        chosen = settings.get("model.criterion.ranks") or ranks
        base = str(settings.get("model.criterion.base") or "").rpartition(".")[2]
        return "TAX " + "+".join(rank for rank in ranks if rank in chosen) + (base and f" over {base}")
    if name == "CrossEntropyLoss":
        return "label smoothing" if settings.get("model.criterion.label_smoothing") else "CE"
    return name


def published_figure(settings: dict[str, Any], results: dict[str, Any]) -> tuple[str, str]:
    """The published top-1 for this benchmark, backbone and method, with its protocol; or why there is none."""
    data, scores = results["data"], results.get("test")
    if "benchmark" not in data or scores is None:
        return "", ""
    is_partial = "part_of" in scores or settings.get("trainer.limit_test_batches") is not None
    if not data["as_published"] or is_partial:
        return "", "withheld: not the published images"
    wanted = data["benchmark"], settings["model.backbone"], method_of(settings, scores["ranks"])
    for row in published_rows():
        if (row["benchmark"], row["backbone"], row["method"]) == wanted:
            paper = PEL_PROTOCOL if row["method"].startswith("PEL") else TAXONOMIC_PROTOCOL
            return row["accuracy"], paper + SPLIT_PROTOCOLS.get(row["benchmark"].split()[0], "")
    return "", ""
