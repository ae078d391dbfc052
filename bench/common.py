"""What the benchmarks share."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import NamedTuple

from leafnet.cli.printing import markdown_table

SETS = ("grapevine60", "leaves100", "flowers102")


def parser_for(description, data=True):
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    if data:
        parser.add_argument("data", type=lambda text: Path(text).resolve(), help="the folder of " + ", ".join(SETS))
    parser.add_argument("--work", type=Path, default=Path("runs/bench"), help="for runs and files; reused if present")
    return parser


def leafnet(*arguments):
    """The command line of one leafnet call. Text is split at spaces; a path stays whole."""
    words = [word for part in arguments for word in (part.split() if isinstance(part, str) else [str(part)])]
    return [sys.executable, "-m", "leafnet", *words]


def fit(run, *arguments):
    """A run's results, fitting or resuming it first if it has not finished."""
    if not (run / "results.json").exists():
        subprocess.run(leafnet("fit", *arguments, "--run_dir", run), check=True, stdout=sys.stderr)
    return json.loads((run / "results.json").read_text(encoding="utf-8"))


class Cost(NamedTuple):
    seconds: float
    peak_gb: float


def gigabytes(usage):
    return usage.ru_maxrss / (1e9 if sys.platform == "darwin" else 1e6 / 1.024)


def measure(command):
    """The wall time and peak memory of a whole process. Linux and macOS only."""
    with tempfile.TemporaryFile() as output:
        started = time.perf_counter()
        _, status, usage = os.wait4(subprocess.Popen(command, stdout=output, stderr=output).pid, 0)
        cost = Cost(time.perf_counter() - started, gigabytes(usage))
        output.seek(0)
        assert status == 0, output.read().decode()
    return cost


def fresh(function, *arguments):
    """Call a function in a new process."""
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def show(rows):
    print(markdown_table(rows), end="\n\n", flush=True)
