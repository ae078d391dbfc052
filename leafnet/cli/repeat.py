"""`leafnet repeat`."""

import argparse
import itertools
import os
import subprocess
import sys
from pathlib import Path

from leafnet.cli.reports import compare
from leafnet.errors import LeafnetError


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


def repeat(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(
        "leafnet repeat",
        description="Run `fit` for each seed and split, then compare. Other options are passed on to `fit`. "
        "The same command again skips the finished runs and resumes the rest.",
        allow_abbrev=False,
    )
    parser.add_argument("--run_dir", type=Path, required=True, help="the folder that holds the runs")
    parser.add_argument("--seeds", type=numbers, help="values of --seed_everything, such as 0-2")
    parser.add_argument("--splits", type=numbers, help="values of --data.split_seed, such as 0-9")
    options, passed_on = parser.parse_known_args(arguments)
    if not (options.seeds or options.splits):
        raise LeafnetError("Say what to repeat over: --seeds 0-2, --splits 0-9, or both.")

    # W&B reads this where its logger is given no group.
    environment = {"WANDB_RUN_GROUP": options.run_dir.resolve().name} | dict(os.environ)
    runs = []
    for split, seed in itertools.product(options.splits or [None], options.seeds or [None]):
        varied = {"split": ("--data.split_seed", split), "seed": ("--seed_everything", seed)}
        varied = {name: (flag, value) for name, (flag, value) in varied.items() if value is not None}
        run = options.run_dir / "-".join(f"{name}{value}" for name, (_, value) in varied.items())
        flags = [f"{flag}={value}" for flag, value in varied.values()]
        # A process each: DDP launches its own command line again, and no run inherits another's state.
        command = [sys.executable, "-m", "leafnet", "fit", *passed_on, *flags, f"--run_dir={run}"]
        if subprocess.run(command, env=environment).returncode:
            raise LeafnetError(f"{run} failed, as said above. The same command goes on from there.")
        runs.append(str(run))
    print()
    compare(runs)
