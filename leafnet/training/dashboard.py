"""What goes to Weights & Biases beyond the logged scalars."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import wandb
from lightning.pytorch.loggers import WandbLogger

from leafnet.files import write_text
from leafnet.report.numbers import RunNumbers
from leafnet.report.pictures import thumbnail
from leafnet.runs import RunFolder, flatten
from leafnet.training.internals import wandb_options

PATIENCE_SECONDS = {"init_timeout": 30, "finish_timeout": 300}
MOST_MISTAKES = 100


@contextmanager
def opened(logger: WandbLogger, folder: Path, config: dict[str, Any], resumable: bool) -> Iterator[wandb.Run]:
    """Open the W&B run without ever waiting for a login, and close it, which Lightning does not.

    A `resumable` run keeps its id in `folder`, and goes on under that id the next time.
    """
    options = wandb_options(logger)
    options["name"] = options.get("name") or folder.resolve().name
    options["dir"] = str(folder.resolve()) if options.get("dir") in (None, ".") else options["dir"]
    if resumable and RunFolder(folder).wandb_id.exists() and not options.get("id"):
        options.update(id=RunFolder(folder).wandb_id.read_text(encoding="utf-8").strip(), resume="allow")
    patience: dict[str, Any] = {
        name: seconds for name, seconds in PATIENCE_SECONDS.items() if f"WANDB_{name.upper()}" not in os.environ
    }
    options.setdefault("settings", wandb.Settings(**patience))
    try:
        is_online = (options.get("mode") or wandb.setup().settings.mode) in ("online", "shared")
        if is_online and not wandb.login(prompt=False, verify=False):
            raise wandb.errors.UsageError("there is no login")
        experiment = logger.experiment
    except wandb.errors.Error as error:
        cause = str(error).splitlines()[0]
        print(f"W&B logs offline ({cause}). Upload later with `wandb login` and `wandb sync`.", file=sys.stderr)
        options["mode"] = "offline"
        experiment = logger.experiment
    if resumable:
        write_text(RunFolder(folder).wandb_id, experiment.id)
    experiment.config.update(flatten(config), allow_val_change=True)
    status = 1
    try:
        yield experiment
        status = 0
    finally:
        experiment.finish(status)


def publish(experiment: wandb.Run, run: RunFolder) -> None:
    """Log the report's own numbers, and the model."""
    numbers = RunNumbers(run)
    for part in ("test", "cross_validation"):
        scores = numbers.results.get(part, {})
        for rank in scores.get("ranks", []):
            experiment.summary.update(
                {f"{part}/accuracy": scores["accuracy"], f"{part}/{rank}/accuracy": scores[rank]["accuracy"]}
            )
    mistakes = wandb.Table(["image", "path", "truth", "label", "confidence"])
    for row in numbers.mistakes[:MOST_MISTAKES]:
        pixels = thumbnail(numbers.file(row["path"]))
        image = None if pixels is None else wandb.Image(pixels)
        mistakes.add_data(image, row["path"], row["truth"], row["label"], float(row["confidence"]))
    places = zip(numbers.card.taxonomy.classes, numbers.class_map().tolist(), strict=True)
    classes = wandb.Table(["class", "x", "y"], [[name, x, y] for name, (x, y) in places])
    experiment.log(
        {"mistakes": mistakes, "class_similarity": wandb.plot.scatter(classes, "x", "y", "Class similarity")}
    )
    model = wandb.Artifact(f"model-{experiment.id}", type="model")
    model.add_file(str(run.model), policy="immutable")  # A finished run's files never change, so no copy is needed.
    experiment.log_artifact(model)
