"""Scoring a run or a checkpoint, on its own held-out images or on other data."""

from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any, Literal

from jsonargparse import ArgumentParser
from lightning.pytorch import LightningDataModule

from leafnet.checkpoint import card_of, read_checkpoint
from leafnet.data.datamodule import LeafDataModule
from leafnet.data.source import adapt
from leafnet.distributed import explained_failures
from leafnet.errors import LeafnetError, listing
from leafnet.files import atomic_folder
from leafnet.inference.engines import model_file
from leafnet.nn.metrics import RankRule
from leafnet.results import Results, count_verdicts, partial_warnings
from leafnet.runs import RunFolder
from leafnet.settings import require_imported
from leafnet.tables import read_csv, write_csv
from leafnet.training.hardware import hardware_of
from leafnet.training.module import LeafClassifier
from leafnet.training.trainer import dashboards, make_trainer


def score_run(
    model: str | Path,
    data: str | Path | LightningDataModule | None = None,
    split: Literal["val", "test"] = "test",
    output: str | Path | None = None,
    trainer: Mapping[str, Any] | None = None,
    rank_rule: RankRule | None = None,
    stored_split: bool | None = None,
) -> Results | None:
    """What `leafnet test` and `leafnet validate` do. The run folder is only read.

    Args:
        model: A run folder or a checkpoint.
        data: Other images: their `split` is scored, or all of them if they have none, less any that the model was
            trained on. By default, the run's own `split`.
        output: A new folder for results.json and predictions.csv.
        trainer: Arguments for Lightning's `Trainer`.
        rank_rule: By default, the model's own.
        stored_split: Whether `data` is the run's own, and split.csv says what to score. By default, if none is given.

    Returns:
        The scores under the name of the split. Under DDP, every process but the first gets None.

    Example:
        print(score_run("runs/first", "next-season")["test"]["accuracy"])
    """
    run, file = RunFolder(Path(model).expanduser()), model_file(model)
    folder = RunFolder(Path(output)) if output else None
    if folder and (taken := folder.taken_names()):
        raise LeafnetError(f"{folder.path} already holds {listing(taken)}. Give --output a new folder.")
    checkpoint = read_checkpoint(file)
    card = card_of(checkpoint["state_dict"])
    stored_split = data is None if stored_split is None else stored_split
    if not isinstance(data, LightningDataModule):
        settings = stored_data_settings(model)
        if data is not None:
            settings["init_args"].pop("more_roots", None)
            settings["init_args"]["root"] = str(data)
        elif not run.is_run():
            raise LeafnetError(f"{file} is not a run folder, so it has no images of its own. Give the data to score.")
        data = _instantiate(settings)
    if isinstance(data, LeafDataModule):
        if stored_split and run.is_run():
            data = data.stored_split(read_csv(run.split), split, card.data_fingerprint)
        elif not (stored_split and data.fingerprint == card.data_fingerprint):
            data = data.as_other_data(split)

    lightning = make_trainer(trainer, [], [])
    # The network comes from the checkpoint, and its criterion's code is not needed.
    classifier = LeafClassifier(
        rank_rule=rank_rule or checkpoint.get("hyper_parameters", {}).get("rank_rule", "ancestor")
    )
    described = {"model": str(file), "data": dict(data.hparams)}
    with explained_failures(), dashboards(lightning, folder.path if folder else Path(), described, resumable=False):
        loop = lightning.test if split == "test" else lightning.validate
        loop(classifier, datamodule=data, ckpt_path=file, verbose=False)
    if classifier.evaluation is None:
        raise LeafnetError(f"Nothing was scored. Check --trainer.limit_{split}_batches, and the {split} loader.")
    if not lightning.is_global_zero:
        return None

    scores, source = classifier.evaluation.results, adapt(data)
    warnings = list(source.warnings)
    if stored_split and run.is_run():
        warnings = run.read_results()["warnings"] if run.results.exists() else ["The run has not finished."]
        warnings = [text for text in warnings if not text.endswith("the score is partial.")]
    results: Results = {"warnings": warnings + partial_warnings(split, scores), "hardware": hardware_of(lightning)}
    results[split] = scores
    known = set(card.taxonomy.classes)
    results["model"] = str(file.resolve())
    results["verdicts"] = count_verdicts(row for row in classifier.evaluation.rows if row["truth"] in known)
    results["data"] = source.summary()
    if folder:
        with atomic_folder(folder.path) as draft:
            write_csv(RunFolder(draft).predictions, classifier.evaluation.rows)
            RunFolder(draft).write_results(results)
    return results


def stored_data_settings(model: str | Path) -> dict[str, Any]:
    """The `data` part of a run's config or, for a bare checkpoint, the preprocessing that its network expects."""
    if (run := RunFolder(Path(model).expanduser())).is_run():
        return _without_foreign_code(run.read_config()["data"])
    card = card_of(read_checkpoint(model_file(model))["state_dict"])
    settings = {name: value for name, value in asdict(card.preprocessing).items() if name != "blades"}
    return {"class_path": "leafnet.LeafDataModule", "init_args": settings}


def _without_foreign_code(settings: dict[str, Any]) -> dict[str, Any]:
    """The parser would import any class that the settings name, and a run folder may come from a stranger."""
    path = str(settings.get("class_path"))
    if require_imported(path, "run's DataModule").__module__.startswith("leafnet."):
        # Only these two arguments hold classes, and only training uses them.
        arguments = settings.get("init_args", {}).items()
        kept = {name: value for name, value in arguments if not name.startswith(("augmentation", "transform"))}
        return {"class_path": path, "init_args": kept}
    _check_imported(settings)
    return settings


def _check_imported(value: Any) -> None:
    if isinstance(value, dict):
        if "class_path" in value:
            require_imported(str(value["class_path"]), "argument of the run's DataModule")
        value = list(value.values())
    for item in value if isinstance(value, list) else ():
        _check_imported(item)


def _instantiate(settings: dict[str, Any]) -> LightningDataModule:
    parser = ArgumentParser(exit_on_error=False)
    parser.add_subclass_arguments(LightningDataModule, "data")
    return parser.instantiate(parser.parse_object({"data": settings})).data
