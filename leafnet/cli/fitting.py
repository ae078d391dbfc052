"""`leafnet fit` and `leafnet demo`."""

import argparse
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import yaml
from filelock import FileLock, Timeout

from leafnet.cli.printing import print_results
from leafnet.errors import LeafnetError, some
from leafnet.runs import RunFolder, experiment_settings

if TYPE_CHECKING:
    from leafnet.cli.lightning import Command


def fit(arguments: list[str]) -> None:
    from leafnet.cli.lightning import Command

    run_fit(Command("fit", arguments))


def run_fit(command: "Command") -> RunFolder:
    from lightning.pytorch.utilities.exceptions import SIGTERMException
    from lightning.pytorch.utilities.model_helpers import is_overridden

    from leafnet.data.datamodule import LeafDataModule
    from leafnet.distributed import explained_failures
    from leafnet.training.callbacks import MetricsTable, PrototypeDrift, RunRecorder, TestCurve
    from leafnet.training.results import write_results

    started, settings, text = time.monotonic(), command.config, command.dump()
    # Only the first process writes, so the others need not agree with it on a new folder's name.
    recipe = command.configs[0].stem if command.configs else "run"
    run = RunFolder(Path(settings.run_dir).expanduser()) if settings.run_dir else RunFolder.fresh(recipe)
    check_run_folder(run, yaml.safe_load(text))

    callbacks = [RunRecorder(run, text), PrototypeDrift(), *[TestCurve()] * settings.test_curve]
    trainer = command.make_trainer(callbacks, [MetricsTable(run), *command.given("logger")])
    model, data, is_first = command.model, command.datamodule, trainer.is_global_zero
    if run.results.exists():
        if is_first:
            print(f"{run.path} has already finished.")
            print_results(run.read_results())
        return run
    if isinstance(data, LeafDataModule) and not is_overridden("prepare_data", data):
        data.setup("fit")  # Before DDP starts, so that bad data is reported once and no process times out waiting.

    lock = sole_writer(run) if is_first else nullcontext()
    with explained_failures(), lock, command.dashboards(trainer, run.path) as dashboards:
        resume = run.checkpoint if run.checkpoint.exists() else settings.ckpt_path
        if resume and is_first:
            print(f"Resuming from {resume}")
        try:
            trainer.fit(model, datamodule=data, ckpt_path=resume)
        except SIGTERMException:  # Left alone, it would exit with status 0.
            raise LeafnetError(f"Stopped by a signal. The same command with --run_dir {run.path} resumes.") from None
        results = write_results(trainer, model, data, run, started)
        if is_first:
            print_results(results)
            print(f"Saved in {run.path}. Name new images with: leafnet predict {run.path} PATH")
        for dashboard in dashboards:
            from leafnet.training.dashboard import publish

            publish(dashboard, run)
    return run


def check_run_folder(run: RunFolder, config: dict[str, Any]) -> None:
    """Refuse a folder where this config would overwrite someone's work."""
    if run.path.is_file():
        raise LeafnetError(f"{run.path} is a file. Give --run_dir a folder.")
    if not run.is_run():
        if taken := run.taken_names():
            raise LeafnetError(f"{run.path} is not a run, but holds {some(taken)}. Give --run_dir a new folder.")
    elif run.checkpoint.exists() or run.results.exists():
        then, now = experiment_settings(run.read_config()), experiment_settings(config)
        changes = [
            f"{key}: {then.get(key)} then, {now.get(key)} now" for key in then | now if then.get(key) != now.get(key)
        ]
        if changes:
            raise LeafnetError(f"{run.path} holds a run with another config ({some(changes, 3)}). Use a new --run_dir.")


@contextmanager
def sole_writer(run: RunFolder) -> Iterator[None]:
    """Keep a second `fit` out of the folder. One that fails before its first checkpoint leaves no folder behind."""
    made = [folder for folder in (run.path, *run.path.parents) if not folder.exists()]
    run.path.mkdir(parents=True, exist_ok=True)
    lock = FileLock(run.path / ".lock")
    try:
        lock.acquire(timeout=0)
    except Timeout:
        raise LeafnetError(f"Another leafnet fit is running in {run.path}. Wait, or use a new --run_dir.") from None
    try:
        yield
    finally:
        lock.release()
        if made and not run.checkpoint.exists():
            for file in (run.path / ".lock", run.config, run.split):
                file.unlink(missing_ok=True)
            for folder in made:
                with suppress(OSError):  # Something else is in it.
                    folder.rmdir()


def demo(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(
        "leafnet demo", description="Fit quick.yaml and write a report. Other options are passed on to `fit`."
    )
    parser.add_argument("folder", nargs="?", help="your own photos; by default, synthetic leaves are drawn")
    has_folder = bool(arguments) and not arguments[0].startswith("-")
    if {"-h", "--help"} & set(arguments):
        parser.parse_args(["--help"])

    from leafnet.cli.lightning import Command
    from leafnet.data.synthetic import demo_folder
    from leafnet.report.page import write_report

    root = arguments[0] if has_folder else demo_folder()
    if not has_folder:
        print("Fitting synthetic leaves that leafnet drew itself. The score says nothing about real plants.")
    run = run_fit(Command("fit", ["--config", "quick.yaml", f"--data.root={root}", *arguments[has_folder:]]))
    print(f"Report: {write_report(run)}")
