"""`leafnet repeat`."""

import argparse
import itertools
import os
import re
import subprocess
import sys
import zlib
from pathlib import Path
from typing import Any

import yaml

from leafnet.cli.compare import compare
from leafnet.errors import LeafnetError, listing

NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?")


def numbers(text: str) -> list[int]:
    """A list of seeds.

    >>> numbers("0-2,7")
    [0, 1, 2, 7]
    """
    ranges = (part.partition("-") for part in text.split(","))
    found = [number for first, _, last in ranges for number in range(int(first), int(last or first) + 1)]
    if not found:
        raise ValueError(text)
    return list(dict.fromkeys(found))


def grid_values(text: str) -> list[str]:
    """Values between commas, as they were typed. A comma within brackets or quotes stays, and equal values are one.

    >>> grid_values("6,6.0, [30, 60],null")
    ['6', '[30, 60]', 'null']
    """
    listed = f"[{text}]"
    try:
        sequence: Any = yaml.compose(listed)
    except yaml.YAMLError as error:
        raise LeafnetError(
            f"--grid cannot read '{text}'. Put commas between values, as in 4,6 or [1,2],[3]."
        ) from error
    values: dict[float | str, str] = {}
    for node in sequence.value:
        typed = listed[node.start_mark.index : node.end_mark.index]
        value = node.value if isinstance(node, yaml.ScalarNode) else typed
        values.setdefault(float(value) if NUMBER.fullmatch(value) else value, value)
    return list(values.values())


def folder_name(option: str, value: str) -> str:
    """A name that every system allows, and that no other value gets.

    >>> folder_name("model.criterion.beta", "4"), folder_name("data.root", "../data/oaks")
    ('model.criterion.beta=4', 'data.root=data_oaks-00ec0632')
    """
    plain = "_".join(re.findall(r"[\w+-]+(?:\.[\w+-]+)*", value))[-60:]
    return f"{option}={plain}" if plain == value else f"{option}={plain}-{zlib.crc32(value.encode()):08x}"


def expand_grid(arguments: list[str], own_flags: list[str]) -> dict[Path, list[str]]:
    """The arguments of `fit` for each point of the grid, by its folder. No grid may set one of `own_flags`.

    A value stands where its `--grid` stood, since a class must come before its own options.
    """
    choices, options, rest = [], [], iter(arguments)
    for argument in rest:
        flag, equals, text = argument.partition("=")
        if flag != "--grid":
            choices.append([("", argument)])
            continue
        option, _, text = (text if equals else next(rest, "")).lstrip("-").partition("=")
        values = grid_values(text)
        if not (re.fullmatch(r"\w[\w.]*\+?", option) and values):
            raise LeafnetError("--grid takes an option of `fit` and its values, as in --grid model.criterion.beta=4,6.")
        options.append(f"--{option}")
        choices.append([(folder_name(option, value), f"--{option}={value}") for value in values])
    given = [*options, *own_flags, *(argument.partition("=")[0] for argument in arguments)]
    if twice := {option for option in options if option != "--config" and given.count(option) > 1}:
        raise LeafnetError(f"{listing(sorted(twice))} is in a --grid, and is set elsewhere too. Give it once.")
    return {Path(*(name for name, _ in point)): [flag for _, flag in point] for point in itertools.product(*choices)}


def repeat(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(
        "leafnet repeat",
        usage="leafnet repeat --run_dir FOLDER [--seeds 0-2] [--splits 0-9] [--grid OPTION=A,B ...] [options of fit]",
        description="Run `fit` for each seed, split and point of a grid, then compare. Other options are passed on to "
        "`fit`. The same command again skips the finished runs and resumes the rest.",
        epilog="--grid gives the values to try of any option of `fit`, as in --grid model.criterion.beta=4,6 or "
        "--grid config=ce.yaml,pel.yaml. Several grids are crossed.",
        allow_abbrev=False,
    )
    parser.add_argument("--run_dir", type=Path, required=True, help="the folder that holds the runs")
    parser.add_argument("--seeds", type=numbers, help="values of --seed_everything, such as 0-2")
    parser.add_argument("--splits", type=numbers, help="values of --data.split_seed, such as 0-9")
    options, passed_on = parser.parse_known_args(arguments)
    own = {"--run_dir": options.run_dir, "--seed_everything": options.seeds, "--data.split_seed": options.splits}
    grid = expand_grid(passed_on, [flag for flag, value in own.items() if value])
    if not (options.seeds or options.splits) and Path() in grid:
        raise LeafnetError("Say what to repeat over: --seeds 0-2, --splits 0-9 or --grid model.criterion.beta=4,6.")

    finished, failed = [], {}
    # Seeds are the outer loop, so a study that is stopped early has tried every setting.
    for split, seed, point in itertools.product(options.splits or [None], options.seeds or [None], grid):
        if point in failed:
            continue
        varied = {"split": ("--data.split_seed", split), "seed": ("--seed_everything", seed)}
        varied = {name: (flag, value) for name, (flag, value) in varied.items() if value is not None}
        folder = options.run_dir.expanduser() / point
        run = folder / ("-".join(f"{name}{value}" for name, (_, value) in varied.items()) or "run")
        flags = [*grid[point], *(f"{flag}={value}" for flag, value in varied.values()), f"--run_dir={run}"]
        # W&B reads this where its logger is given no group.
        group = {"WANDB_RUN_GROUP": Path(options.run_dir.resolve().name, point).as_posix()}
        # A process each: DDP launches its own command line again, and no run inherits another's state.
        if subprocess.run([sys.executable, "-m", "leafnet", "fit", *flags], env=group | dict(os.environ)).returncode:
            failed[point] = run  # A rate that diverges must not end the study.
        else:
            finished.append(str(run))
    if finished:
        print()
        compare(finished)
    if failed:
        raise LeafnetError(f"{listing(failed.values())} failed, as said above. The same command goes on from there.")
