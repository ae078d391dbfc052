"""`leafnet fit`, `demo`, `validate` and `test`."""

import argparse
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

from leafnet.cli.printing import print_results
from leafnet.errors import LeafnetError
from leafnet.runs import RunFolder

# Stands in for `data.root` while the options are parsed. If it is still there afterwards, no other data was named.
OWN_IMAGES = "(the run's own images)"
FIT_HELP = """\
usage: leafnet fit DIR [DIR...] [options]

Make a model from your photos. DIR has a folder for each class, or a labels.csv;
it may also be a table or an archive. Several DIRs, such as seasons, are joined.

  --run_dir RUN           where to save the model (default: a new one in runs/)
  --config RECIPE         how to fit: quick.yaml (the default with DIR),
                          best.yaml, or any that `leafnet recipes` lists
  --data.levels A,B       the nested folders or columns, such as genus,species
  --data.group_by NAME    the column or folder level that names the plant
  --data.sitting_by NAME  the column that names the day or camera
  --data.test_share 0.2   keep this share of the photos back for a test
  --data.path_column NAME the table's column of file names
  --data.encoding cp1252  the table's text encoding
  --print_config          show every setting, and stop
  --help_all              list every option, with those of Lightning

example:
  leafnet fit photos --run_dir vines
"""
SCORE_HELP = """\
usage: leafnet {name} RUN [DIR] [options]

Score a model on photos whose classes are known: those in DIR or, without it,
the run's own {split} images. Photos that it was trained on are left out.

  --output FOLDER         a new folder for the answers and `leafnet report`
  --data.levels A,B       the nested folders or columns, such as genus,species
  --data.path_column NAME the table's column of file names
  --data.encoding cp1252  the table's text encoding
  --help_all              list every option, with those of Lightning

example:
  leafnet {name} vines next-season --output scored
"""
HELP_FLAGS = {"-h", "--help"}
WITHOUT_VALUE = {"--help_all", "--print_config"}


def fit(arguments: list[str]) -> None:
    if not arguments or HELP_FLAGS & set(arguments):
        print(FIT_HELP, end="")
    else:
        _fit(arguments)


def _fit(arguments: list[str]) -> RunFolder | None:
    """The finished run, in the first process."""
    from leafnet.cli.lightning import Command
    from leafnet.training.fitting import fit_run

    folders, flags = split_paths(arguments, most=len(arguments))
    command = Command("fit", _with_data(folders, flags), default_recipe="quick.yaml" if folders else None)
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
    is_experiment = _is_experiment(config, results)
    print_results(results, is_experiment)
    if is_experiment:
        print(f"Saved in {run.path}. For its curves and mistakes: leafnet report {run.path}")
    else:
        print(f"Saved in {run.path}. Name new images with: leafnet predict {run.path} PATH")
    return run


def _is_experiment(config: dict[str, Any], results: Mapping[str, Any]) -> bool:
    """Whether a run is read by a researcher: it is of a benchmark, or of a paper's recipe on data with no sittings."""
    # The recipes for one's own photos all take their classifier from prototypes, and the papers' do not.
    is_paper_recipe = not (config["model"].get("frozen") or config["model"].get("head_init"))
    return "benchmark" in results["data"] or (is_paper_recipe and not results["data"].get("sittings"))


def demo(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(
        "leafnet demo", description="Fit quick.yaml and write a report. Other options are passed on to `fit`."
    )
    parser.add_argument("folder", nargs="?", help="your own photos; by default, synthetic leaves are drawn")
    if HELP_FLAGS & set(arguments):
        parser.parse_args(["--help"])

    from leafnet.data.synthetic import demo_folder
    from leafnet.report.run_report import write_report

    folders, flags = split_paths(arguments, most=1)
    if not folders:
        print("Fitting synthetic leaves that leafnet drew itself. The score says nothing about real plants.")
    if run := _fit(["--config", "quick.yaml", f"--data.root={folders[0] if folders else demo_folder()}", *flags]):
        print(f"Report: {write_report(run)}")


def validate(arguments: list[str]) -> None:
    _score("validate", "val", arguments)


def test(arguments: list[str]) -> None:
    _score("test", "test", arguments)


def _score(name: str, split: Literal["val", "test"], arguments: list[str]) -> None:
    if HELP_FLAGS & set(arguments):
        print(SCORE_HELP.format(name=name, split=split), end="")
        return

    from leafnet.cli.lightning import Command
    from leafnet.results import describe_hardware
    from leafnet.training.scoring import score_run, stored_data_settings

    paths, flags = split_paths(arguments, most=2)
    model, flags = next(iter(paths), None), _with_data(paths[1:], flags)
    is_run = model is not None and RunFolder(Path(model)).is_run()
    if not is_run:
        model = Command(name, flags).config.ckpt_path or model
    if not model:
        raise LeafnetError(f"Name the model to score: leafnet {name} RUN [DIR].")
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
    elif names_other_data and options.get("data.init_args.more_roots"):
        options["data.init_args.more_roots"] = None
    classifier, data, trainer = command.instantiate()
    if results := score_run(model, data, split, options.output, trainer, classifier.rank_rule, not names_other_data):
        print(
            f"Data: {results['data'].get('root', type(data).__name__)}",
            describe_hardware(results["hardware"]),
            sep="\n",
        )
        print_results(results, is_run and not names_other_data and _is_experiment(stored, results))


def split_paths(arguments: list[str], most: int) -> tuple[list[str], list[str]]:
    """The arguments that belong to no option, wherever they stand, and the options with their values.

    >>> split_paths(["--run_dir", "vines", "photos", "--trainer.devices=2"], most=1)
    (['photos'], ['--run_dir', 'vines', '--trainer.devices=2'])
    """
    paths, flags, is_value = [], [], False
    for argument in arguments:
        is_option = argument.startswith("--") or (argument.startswith("-") and not is_value)
        if is_option or is_value:
            flags.append(argument)
        else:
            paths.append(argument)
        is_value = is_option and "=" not in argument and argument not in WITHOUT_VALUE
    if len(paths) > most:
        raise LeafnetError(f"'{paths[most]}' is one path too many. Put quotes around a path that has spaces.")
    return paths, flags


def _with_data(folders: list[str], flags: list[str]) -> list[str]:
    """The flags, with a bare folder as `--data.root`. It is made absolute, or `2024` would be read as a number."""
    if not folders:
        return flags
    if any(flag.partition("=")[0] in ("--data.root", "--data.init_args.root") for flag in flags):
        raise LeafnetError(f"Name the photos once: as {folders[0]}, or with --data.root.")
    first, *others = (str(Path(folder).expanduser().absolute()) for folder in folders)
    more = [f"--data.more_roots={json.dumps(others, ensure_ascii=False)}"] if others else []
    return [*flags, f"--data.root={first}", *more]
