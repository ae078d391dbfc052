"""quick.yaml's speed on the real sets, as whole processes with an empty cache. Run it on a quiet machine.

On a processor that has bf16, set ONEDNN_MAX_CPU_ISA=AVX2 for the figures without it.
"""

import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
from common import fresh, leafnet, measure, parser_for, show

from leafnet.tables import read_csv, write_csv

SETS = ("grapevine60", "coca16", "leafsnap15", "passiflora-a", "flowers102", "leaves100")


def prepare(options, name, job):
    """An empty folder and cache, with train.csv and test.csv. leafsnap15 is fitted on the lab's leaves."""
    shutil.rmtree(out := options.work / f"{job}-{name}", ignore_errors=True)
    os.environ["LEAFNET_CACHE"] = str(out / "cache")
    tables = {"train": [], "test": []}
    for row in read_csv(options.data / name / "labels.csv"):
        label = next(row[column] for column in ("label", "cultivar", "species") if column in row)
        split = row.get("split") or {"lab": "train", "field": "test"}[row["domain"]]
        tables[split].append({"path": options.data / name / row["path"], "label": label, "group": row.get("group", "")})
    for split, rows in tables.items():
        write_csv(out / f"{split}.csv", rows)
    return out


def fit(out, table="train.csv", run="run"):
    return measure(leafnet("fit", out / table, "--run_dir", out / run)).seconds


def predict(out, model="run"):
    return measure(leafnet("predict", out / model, out / "test.csv", "--output", out / f"{model}.csv"))


def probe(options):
    seconds = {}
    for name in options.sets:
        out = prepare(options, name, "probe")
        theirs = measure([sys.executable, Path(__file__).with_name("probe.py"), out / "train.csv", out / "test.csv"])
        rows = read_csv(out / "train.csv")
        write_csv(out / "corrected.csv", [rows[0] | {"label": rows[-1]["label"]}, *rows[1:]])
        seconds[name] = theirs.seconds, fit(out), predict(out).seconds, fit(out, "corrected.csv", "refit")
        print(name, np.round(seconds[name], 1), file=sys.stderr)
    seconds["sum"] = np.sum(list(seconds.values()), axis=0)
    for name, (probing, fitting, predicting, refitting) in seconds.items():
        yield {
            "set": name,
            "probe, s": f"{probing:.0f}",
            "fit": f"{fitting:.0f}",
            "predict": f"{predicting:.0f}",
            "probe over both": f"{probing / (fitting + predicting):.2f}",
            "refit after a correction": f"{refitting:.1f}",
        }


def export(options):
    """It takes up the runs of `probe`."""
    for name in options.sets:
        out = options.work / f"probe-{name}"
        (out / "model.onnx").unlink(missing_ok=True)
        exporting = measure(leafnet("export", out / "run", "--output", out / "model.onnx"))
        cost, pairs = (
            predict(out, "model.onnx"),
            zip(read_csv(out / "run.csv"), read_csv(out / "model.onnx.csv"), strict=True),
        )
        same = [(ours["label"], ours["verdict"]) == (theirs["label"], theirs["verdict"]) for ours, theirs in pairs]
        yield {
            "set": name,
            "export, s": f"{exporting.seconds:.0f}",
            "MB": f"{(out / 'model.onnx').stat().st_size / 1e6:.1f}",
            "predict from it, s": f"{cost.seconds:.0f}",
            "same label and verdict": f"{sum(same)} of {len(same)}",
        }


def one_photo_seconds(model, paths):
    from leafnet import Identifier

    identifier, times = Identifier(model), []
    for path in paths:
        started = time.perf_counter()
        identifier.predict(path)
        times.append(time.perf_counter() - started)
    return np.median(times)


def one_photo(options):
    out = options.work / f"probe-{options.sets[0]}"
    paths = [row["path"] for row in read_csv(out / "test.csv")[:15]]
    yield {"one photo with the model loaded, ms": f"{1000 * fresh(one_photo_seconds, out / 'run', paths):.0f}"}


def busy(options):
    quiet = fit(prepare(options, options.sets[0], "quiet"))
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as other:
        try:
            slowed = fit(prepare(options, options.sets[0], "busy"))
        finally:
            other.kill()
    yield {"fit, s": f"{quiet:.0f}", "with a core kept busy": f"{slowed:.0f}", "ratio": f"{slowed / quiet:.2f}"}


def main():
    parts = {part.__name__: part for part in (probe, export, one_photo, busy)}
    parser = parser_for(__doc__)
    parser.add_argument("--only", nargs="+", default=parts, choices=parts)
    parser.add_argument("--sets", nargs="+", default=SETS, choices=SETS)
    options = parser.parse_args()
    options.work = options.work.resolve()
    for name in options.only:
        show(list(parts[name](options)))


if __name__ == "__main__":
    main()
