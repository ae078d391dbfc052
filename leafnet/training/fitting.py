"""Making a run folder: fit, score the test split once, and write the results."""

import copy
import time
from collections.abc import Mapping
from contextlib import nullcontext
from importlib.metadata import version
from pathlib import Path
from typing import Any

import yaml
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch import LightningDataModule, Trainer, seed_everything
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.utilities.exceptions import SIGTERMException
from lightning.pytorch.utilities.model_helpers import is_overridden
from lightning.pytorch.utilities.seed import isolate_rng

from leafnet.checkpoint import read_checkpoint, write_checkpoint
from leafnet.data.archives import is_archive
from leafnet.data.datamodule import LeafDataModule
from leafnet.data.source import adapt
from leafnet.distributed import explained_failures
from leafnet.errors import LeafnetError
from leafnet.files import atomic_file, write_json
from leafnet.inference.references import References
from leafnet.results import Results, Selection, count_verdicts, partial_warnings
from leafnet.runs import RunFolder
from leafnet.settings import describe, to_plain
from leafnet.statistics import accuracy_by_frequency
from leafnet.tables import write_csv
from leafnet.training.callbacks.monitoring import PrototypeDrift, TestCurve
from leafnet.training.callbacks.recording import MetricsTable, RunRecorder
from leafnet.training.digests import LIBRARIES, run_digests
from leafnet.training.hardware import hardware_of
from leafnet.training.module import LeafClassifier
from leafnet.training.optimization import finished_epochs
from leafnet.training.sources import source_hashes
from leafnet.training.support import accumulation_warnings, callbacks_of, refuse_unrecorded
from leafnet.training.trainer import dashboards, make_trainer, trainer_options


def fit_run(
    model: LeafClassifier,
    data: LightningDataModule,
    run_dir: str | Path,
    trainer: Mapping[str, Any] | None = None,
    seed: int | None = 0,
    ckpt_path: str | Path | None = None,
    test_curve: bool = False,
    config: dict[str, Any] | None = None,
) -> Results | None:
    """What `leafnet fit` does. An unfinished run is resumed, and a finished one is read back.

    Args:
        trainer: Arguments for Lightning's `Trainer`.
        seed: For `seed_everything`, or None to leave that to the caller.
        ckpt_path: Another run's checkpoint to go on from.
        test_curve: Log the test accuracy after every epoch.
        config: What config.yaml records. By default, it is read off the other arguments.

    Returns:
        The contents of results.json. Under DDP, every process but the first gets None.

    Example:
        model, data = LeafClassifier(criterion=PELLoss()), LeafDataModule("photos")
        print(fit_run(model, data, "runs/first", trainer={"max_epochs": 30})["test"]["accuracy"])
    """
    started, run = time.monotonic(), RunFolder(Path(run_dir).expanduser())
    parent = str(Path(ckpt_path).expanduser().resolve()) if ckpt_path else None
    config = (config or _config_of(model, data, trainer, seed, test_curve)) | {"parent": parent}
    config["model"] = config["model"] | {"backbone": model.hparams["backbone"]}  # With `weights`, an earlier run's.
    run.check_same_config(config)
    metrics = MetricsTable(run)
    config_text = yaml.safe_dump(config, sort_keys=False)
    callbacks = [RunRecorder(run, config_text, metrics), PrototypeDrift()]
    if test_curve:
        callbacks.append(TestCurve())
    options = dict(trainer or {})
    options["default_root_dir"] = options.get("default_root_dir") or run.path  # Away from other jobs' checkpoints.
    lightning = make_trainer(options, callbacks, [metrics], trained_data=None if model.frozen else data)
    refuse_unrecorded(lightning)
    is_first = lightning.is_global_zero
    sources = source_hashes(model.hparams, parent) if is_first else {}
    run.check_same_sources(sources)
    code = run_digests(config, model, data, *lightning.callbacks)  # type: ignore[attr-defined]
    run.check_same_code(code)
    if run.results.exists():
        return _finished(run, data) if is_first else None
    if isinstance(data, LeafDataModule) and not is_overridden("prepare_data", data):
        data.setup("fit")  # Before DDP starts, so that bad data is reported once and no process times out waiting.

    with explained_failures(), isolate_rng(include_cuda=False), run.locked(config) if is_first else nullcontext():
        for file, digests in ((run.sources, sources), (run.code, code)):
            if digests and is_first and not run.checkpoint.exists():
                run.write_config(config_text)  # Without it, DDP's other processes would take the folder for no run.
                write_json(file, digests)
        if seed is not None:
            seed_everything(seed, workers=True, verbose=False)
        start = run.checkpoint if run.checkpoint.exists() else parent
        if parent and start == parent and not model.frozen:
            _check_training_is_left(Path(parent), lightning)
        if start and is_first:
            print(f"Resuming from {start}")
        with dashboards(lightning, run.path, config, resumable=True) as experiments:
            try:
                lightning.fit(model, datamodule=data, ckpt_path=start)
            except SIGTERMException:  # Left alone, it would exit with status 0.
                raise LeafnetError(
                    f"Stopped by a signal. The same command with --run_dir {run.path} resumes."
                ) from None
            except MisconfigurationException as error:
                raise LeafnetError(f"The --trainer options do not work here: {error}") from error
            results, tables = _score(lightning, model, data, run)
            if not is_first:
                return None
            metrics.flush()
            _write_aids(run, model, data)
            _write(run, results | {"seconds": round(time.monotonic() - started, 1)}, tables, parent)
            for experiment in experiments:
                from leafnet.training.dashboard import publish

                publish(experiment, run)
    return run.read_results()


def _config_of(model: LeafClassifier, data: Any, trainer: Any, seed: int | None, test_curve: bool) -> dict[str, Any]:
    return {
        "seed_everything": False if seed is None else seed,
        "trainer": to_plain(trainer_options(trainer)),
        "model": copy.deepcopy(dict(model.hparams)),
        "data": describe(type(data), data.hparams or {k: v for k, v in vars(data).items() if k[0] != "_"}),
        "test_curve": test_curve,
    }


def _finished(run: RunFolder, data: LightningDataModule) -> Any:
    results = run.read_results()
    # The root in the results of an archive is its copy in the cache, which may have been dropped.
    has_images = Path(results["data"]["root"]).exists() or is_archive(Path(getattr(data, "root", "")))
    if run.split.exists() and has_images:  # A run can still be read without its images.
        # A split that leafnet drew follows from the config, which is the same, though a later release may draw another.
        run.check_same_data(
            adapt(data).split_table(), with_split=getattr(getattr(data, "index", None), "is_split", True)
        )
        run.check_same_taxonomy(adapt(data).taxonomy)
    print(f"{run.path} has already finished.")
    return results


def _check_training_is_left(parent: Path, trainer: Trainer) -> None:
    checkpoint = read_checkpoint(parent)
    done = {"max_epochs": finished_epochs(checkpoint), "max_steps": checkpoint.get("global_step", 0)}
    for name, count in done.items():
        if (limit := getattr(trainer, name)) not in (None, -1) and count >= limit:
            raise LeafnetError(
                f"Nothing would be trained: {parent} has reached {count} already, and --trainer.{name} is {limit}. "
                "Raise it; it counts from the start of the first run."
            )


def _score(trainer: Trainer, model: LeafClassifier, datamodule: Any, run: RunFolder) -> tuple[Results, dict[Path, Any]]:
    """Score the weights that the run will serve. Call it in every process."""
    data, tables = adapt(datamodule), {}
    warnings = [*data.warnings, *([] if model.frozen else accumulation_warnings(trainer))]
    results: Results = {"warnings": warnings, "hardware": hardware_of(trainer), "data": data.summary()}
    if selected := _load_selected(trainer, model, run):
        results["selected"] = selected
    if model.cross_validation:
        results["cross_validation"] = model.cross_validation.results
        tables[run.cross_validation] = model.cross_validation.rows
    if data.has_split("val") and trainer.limit_val_batches:
        validation = model.current_evaluation()
        if validation is None:
            validation = model.to(trainer.strategy.root_device).evaluator(datamodule.val_dataloader(), "nothing").run()
        results["val"] = validation.results
        warnings += partial_warnings("val", validation.results)
    if data.has_split("test") and trainer.limit_test_batches:
        trainer.test(model, datamodule=datamodule, verbose=False)
        assert model.evaluation is not None
        results["test"], tables[run.predictions] = model.evaluation.results, model.evaluation.rows
        results["verdicts"] = count_verdicts(model.evaluation.rows)
        warnings += partial_warnings("test", results["test"])
    elif data.has_split("test"):
        warnings.append("The test images were not scored, since limit_test_batches is 0.")
    for part, file in (("test", run.predictions), ("cross_validation", run.cross_validation)):
        if tables.get(file) and (by_frequency := accuracy_by_frequency(data.split_table(), tables[file])):
            results[part]["by_frequency"] = by_frequency  # type: ignore[literal-required]
    assert model.card is not None
    results["calibration"] = {"calibrated": model.card.calibration.is_fitted, "notes": model.card.trust_notes()}
    return results, tables


def _load_selected(trainer: Trainer, model: LeafClassifier, run: RunFolder) -> Selection | None:
    """If a monitored `ModelCheckpoint` has chosen an epoch, keep that as best.ckpt and load it in every process."""
    choosers = [each for each in callbacks_of(trainer, ModelCheckpoint) if each.monitor]
    if not choosers or not trainer.strategy.broadcast(choosers[0].best_model_path):
        return None
    chosen: Any = None
    if trainer.is_global_zero:  # Another node may not see the file.
        best = read_checkpoint(Path(choosers[0].best_model_path))
        write_checkpoint(best, run.best_checkpoint)
        chosen = best["state_dict"], best["epoch"]
    state, epoch = trainer.strategy.broadcast(chosen)
    model.load_state_dict(state)
    file = run.best_checkpoint.relative_to(run.path).as_posix()
    return {"file": file, "monitor": str(choosers[0].monitor), "epoch": epoch}


def _write_aids(run: RunFolder, model: LeafClassifier, data: LightningDataModule) -> None:
    """What pages and checks use later, when the training images may be gone."""
    if model.held_out:
        with atomic_file(run.cross_validation_scores) as file:
            file.write(model.held_out.to_bytes())
    if isinstance(data, LeafDataModule):
        dataset = data.dataset(data.rows("train"))
        names = [data.taxonomy.classes[label] for label in dataset.index.labels]
        references = References().add(names, dataset.index.groups, dataset.first_square)
        if dataset.preprocessing.find_leaves:
            references.add_whole_photos([dataset.index.root / path for path in dataset.index.paths])
        references.save(run.path)


def _write(run: RunFolder, results: Results, tables: dict[Path, Any], parent: str | None) -> None:
    history = run.read_metrics() or [{"epoch": "0", "step": "0"}]
    run.write_metrics(history)
    if curve := [row for row in history if row.get("test_curve/accuracy")]:
        best = max(curve, key=lambda row: float(row["test_curve/accuracy"]))
        results["best_test_epoch"] = {"accuracy": float(best["test_curve/accuracy"]), "epoch": int(best["epoch"])}
    if parent:
        results["parent"] = parent
    results["versions"] = {name: version(name) for name in LIBRARIES}
    for file, rows in tables.items():
        write_csv(file, rows)
    run.write_results(results)
