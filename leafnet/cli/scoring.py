"""`leafnet validate` and `leafnet test`."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

from leafnet.cli.lightning import Command
from leafnet.cli.printing import print_results
from leafnet.data.datamodule import LeafDataModule
from leafnet.distributed import explained_failures
from leafnet.errors import LeafnetError, some
from leafnet.inference.engines import model_file
from leafnet.nn.checkpoint import card_of, read_checkpoint
from leafnet.runs import RunFolder
from leafnet.tables import read_csv, write_csv
from leafnet.training.results import with_intervals


def validate(arguments: list[str]) -> None:
    score("validate", "val", arguments)


def test(arguments: list[str]) -> None:
    score("test", "test", arguments)


def score(name: str, split: str, arguments: list[str]) -> None:
    """Score `RUN`, a checkpoint or `--ckpt_path`. The run folder is only read."""
    has_model = bool(arguments) and not arguments[0].startswith("-")
    folder = RunFolder(Path(arguments[0])) if has_model else None
    run = folder if folder and folder.is_run() else None
    flags = [f"--ckpt_path={model_file(arguments[0])}", *arguments[1:]] if has_model else arguments
    command = Command(name, flags, _settings_of(run) if run else None)
    if not command.config.ckpt_path:
        raise LeafnetError(f"Name the model to score: leafnet {name} RUN [--data.root OTHER].")
    file = Path(command.config.ckpt_path)
    state = read_checkpoint(file)["state_dict"]
    if run is None and isinstance(command.datamodule, LeafDataModule):
        start = {"data": {"init_args": asdict(card_of(state).preprocessing)}}
        command = Command(name, flags, start)
    model, data = command.model, command.datamodule
    model.load_state_dict(state)

    if isinstance(data, LeafDataModule):
        stored = _settings_of(run)["data"] if run else {}
        is_typed = any(flag.partition("=")[0] in ("--data.root", "--data.init_args.root") for flag in flags)
        if is_typed or (run and str(data.root) != stored["init_args"].get("root")):
            data.is_other_data = True
            data.group_by = data.group_by if data.levels else None  # Nothing is split, and the column may be absent.
        elif run:
            data.replay(read_csv(run.split), split)
    output = RunFolder(Path(command.config.output)) if command.config.output else None
    if output and (taken := output.taken_names()):
        raise LeafnetError(f"{output.path} already holds {some(taken)}. Give --output a new folder.")

    trainer = command.make_trainer([], command.given("logger"))
    with explained_failures(), command.dashboards(trainer, output.path if output else Path()):
        getattr(trainer, name)(model, datamodule=data, verbose=False)
    if not trainer.is_global_zero:
        return
    results: dict[str, Any] = {split: with_intervals(model.evaluation.results), "warnings": []}
    if isinstance(data, LeafDataModule):
        print(f"Data: {data.index.root} ({data.index.layout})")
        results[split]["left_out"] = data.left_out
        results["warnings"] = list(data.index.warnings)
    if run and not getattr(data, "is_other_data", False):
        finished = run.results.exists()
        results["warnings"] = run.read_results()["warnings"] if finished else ["The run has not finished."]
    print_results(results)
    if output:
        write_csv(output.predictions, model.evaluation.rows())
        output.write_results(results)


def _settings_of(run: RunFolder) -> dict[str, Any]:
    """What scoring needs of a run's config. The model comes from the checkpoint, so its criterion is not imported."""
    config = run.read_config()
    return {
        "seed_everything": config["seed_everything"],
        "data": config["data"],
        "model": {"rank_rule": config["model"]["rank_rule"]},
    }
