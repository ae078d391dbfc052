"""`leafnet fit`, `demo`, `validate` and `test`."""

import argparse
from pathlib import Path
from typing import Any, Literal

from leafnet.cli.printing import print_results
from leafnet.errors import LeafnetError
from leafnet.runs import RunFolder

# Stands in for `data.root` while the options are parsed. If it is still there afterwards, no other data was named.
OWN_IMAGES = "(the run's own images)"


def fit(arguments: list[str]) -> None:
    _fit(arguments)


def _fit(arguments: list[str]) -> RunFolder | None:
    """The finished run, in the first process."""
    from leafnet.cli.lightning import Command
    from leafnet.training.fitting import fit_run

    command = Command("fit", arguments)
    options, config = command.config, command.recorded_config()
    recipe = command.configs[0].stem if command.configs else "run"
    # Only the first process writes, so the others need not agree with it on a new folder's name.
    run = RunFolder(Path(options.run_dir).expanduser()) if options.run_dir else RunFolder.fresh(recipe, config)
    seed = None if options.seed_everything is False else options.seed_everything
    model, data, trainer = command.instantiate()
    results = fit_run(
        model, data, run.path, trainer, seed, options.ckpt_path or options.parent, options.test_curve, config
    )
    if results is None:
        return None
    print_results(results)
    print(f"Saved in {run.path}. Name new images with: leafnet predict {run.path} PATH")
    return run


def demo(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(
        "leafnet demo", description="Fit quick.yaml and write a report. Other options are passed on to `fit`."
    )
    parser.add_argument("folder", nargs="?", help="your own photos; by default, synthetic leaves are drawn")
    if {"-h", "--help"} & set(arguments):
        parser.parse_args(["--help"])

    from leafnet.data.synthetic import demo_folder
    from leafnet.report.page import write_report

    folder, flags = _split_leading_path(arguments)
    if folder is None:
        print("Fitting synthetic leaves that leafnet drew itself. The score says nothing about real plants.")
    if run := _fit(["--config", "quick.yaml", f"--data.root={folder or demo_folder()}", *flags]):
        print(f"Report: {write_report(run)}")


def validate(arguments: list[str]) -> None:
    _score("validate", "val", arguments)


def test(arguments: list[str]) -> None:
    _score("test", "test", arguments)


def _score(name: str, split: Literal["val", "test"], arguments: list[str]) -> None:
    from leafnet.cli.lightning import Command
    from leafnet.results import describe_hardware
    from leafnet.training.scoring import score_run, stored_data_settings

    model, flags = _split_leading_path(arguments)
    is_run = model is not None and RunFolder(Path(model)).is_run()
    if not is_run:
        model = Command(name, flags).config.ckpt_path or model
    if not model:
        raise LeafnetError(f"Name the model to score: leafnet {name} RUN [--data.root OTHER].")
    start: dict[str, Any] = {"data": stored_data_settings(model)}
    own_root = start["data"].get("init_args", {}).get("root")
    if is_run:
        stored = RunFolder(Path(model)).read_config()
        start |= {"seed_everything": stored["seed_everything"], "model": {"rank_rule": stored["model"]["rank_rule"]}}
        if own_root:
            start["data"]["init_args"]["root"] = OWN_IMAGES
    command = Command(name, flags, start)
    options = command.config
    if is_run and options.ckpt_path:
        raise LeafnetError("Name the model once: as RUN, or with --ckpt_path.")
    names_other_data = is_run and options.get("data.init_args.root") not in (OWN_IMAGES, None)
    if is_run and own_root and not names_other_data:
        options["data.init_args.root"] = own_root
    classifier, data, trainer = command.instantiate()
    if results := score_run(model, data, split, options.output, trainer, classifier.rank_rule, not names_other_data):
        print(
            f"Data: {results['data'].get('root', type(data).__name__)}",
            describe_hardware(results["hardware"]),
            sep="\n",
        )
        print_results(results)


def _split_leading_path(arguments: list[str]) -> tuple[str | None, list[str]]:
    if arguments and not arguments[0].startswith("-"):
        return arguments[0], arguments[1:]
    return None, arguments
