"""Ending a run: the one pass over the test split, and the files that hold the result."""

import time
from importlib.metadata import version
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.utilities.model_helpers import is_overridden

from leafnet.data.benchmarks import Benchmark
from leafnet.data.datamodule import LeafDataModule
from leafnet.report.statistics import wilson_interval
from leafnet.runs import RunFolder
from leafnet.tables import read_csv, write_csv
from leafnet.training.module import LeafClassifier


def with_intervals(scores: dict[str, Any]) -> dict[str, Any]:
    """Add the 95% sampling interval to a summary, and to each of its ranks."""
    ranks = {rank: with_intervals(scores[rank]) for rank in scores.get("ranks", [])}
    return scores | {"interval": wilson_interval(scores["accuracy"], scores["count"])} | ranks


def write_results(trainer: Trainer, model: LeafClassifier, data: Any, run: RunFolder, started: float) -> dict[str, Any]:
    """Call in every process after `fit`. The first writes the files, results.json last."""
    assert model.card is not None
    is_ours = isinstance(data, LeafDataModule)
    results: dict[str, Any] = {}
    tables = {}
    if "test" in data.splits if is_ours else is_overridden("test_dataloader", data):
        trainer.test(model, datamodule=data, verbose=False)
        assert model.evaluation is not None
        results["test"], tables[run.predictions] = with_intervals(model.evaluation.results), model.evaluation.rows()
        results["test"]["left_out"] = data.left_out if is_ours else 0
    if model.cross_validation:
        results["cross_validation"] = with_intervals(model.cross_validation.results)
        tables[run.cross_validation] = model.cross_validation.rows
    if not trainer.is_global_zero:
        return results

    if not run.metrics.exists():
        write_csv(run.metrics, [{"epoch": 0, "step": 0}])
    history = read_csv(run.metrics)
    if validated := [row for row in history if row.get("val/accuracy")]:
        results["val"] = {"accuracy": float(validated[-1]["val/accuracy"])}
    if curve := [row for row in history if row.get("test_curve/accuracy")]:
        best = max(curve, key=lambda row: float(row["test_curve/accuracy"]))
        results["best_test_epoch"] = {"accuracy": float(best["test_curve/accuracy"]), "epoch": int(best["epoch"])}
    results |= {
        "warnings": list(data.warnings) if is_ours else [],
        "calibration": {"calibrated": model.card.calibration is not None, "notes": model.card.trust_notes()},
        "data": {"root": str(data.index.root.resolve()), "images": len(data.index)} if is_ours else {},
        "seconds": round(time.monotonic() - started, 1),
        "versions": {name: version(name) for name in ("leafnet", "torch", "lightning", "timm")},
    }
    if isinstance(data, Benchmark):
        results["data"] |= {"benchmark": data.variant, "as_published": data.is_as_published}
    for file, rows in tables.items():
        write_csv(file, rows)
    run.write_results(results)
    return results
