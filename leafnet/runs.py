"""The run folder: where each thing lies, and reading it back."""

import json
import secrets
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from leafnet.card import FORMAT, check_format
from leafnet.errors import LeafnetError
from leafnet.files import write_json, write_text

HEADER = "# leafnet run, format "


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @classmethod
    def fresh(cls, name: str) -> "RunFolder":
        return cls(Path("runs", f"{time.strftime('%Y%m%d-%H%M%S')}-{name}-{secrets.token_hex(2)}"))

    @classmethod
    def existing(cls, path: str | Path) -> "RunFolder":
        run = cls(Path(path))
        if not run.is_run():
            raise LeafnetError(f"{path} is not a run folder. Give the folder that `leafnet fit` printed.")
        return run

    @property
    def config(self) -> Path:
        return self.path / "config.yaml"

    @property
    def checkpoint(self) -> Path:
        return self.path / "checkpoints" / "last.ckpt"

    @property
    def metrics(self) -> Path:
        return self.path / "metrics.csv"

    @property
    def split(self) -> Path:
        return self.path / "split.csv"

    @property
    def predictions(self) -> Path:
        return self.path / "predictions.csv"

    @property
    def cross_validation(self) -> Path:
        return self.path / "cross_validation.csv"

    @property
    def results(self) -> Path:
        """Written last: a run that has it is finished."""
        return self.path / "results.json"

    def taken_names(self) -> list[str]:
        files = (self.config, self.checkpoint, self.metrics, self.split, self.predictions, self.cross_validation)
        return [file.name for file in (*files, self.results) if file.exists()]

    def is_run(self) -> bool:
        return self.config.is_file() and self.config.read_bytes().startswith(HEADER.encode())

    def write_config(self, text: str) -> None:
        write_text(self.config, f"{HEADER}{FORMAT}\n{text}")

    def read_config(self) -> dict[str, Any]:
        text = self.config.read_text(encoding="utf-8")
        try:
            check_format(version := int(text.splitlines()[0].removeprefix(HEADER)), self.path)
            config = yaml.safe_load(text)
        except (ValueError, yaml.YAMLError) as error:
            raise LeafnetError(f"{self.config} is damaged ({error}). Undo any edit to it.") from error
        if version == 1 and (frozen := config["model"].get("frozen")):
            frozen.update(class_tokens=False, view_budget=None, relighting=0.0)
        return config

    def write_results(self, results: dict[str, Any]) -> None:
        write_json(self.results, {"format": FORMAT, **results})

    def read_results(self) -> dict[str, Any]:
        if not self.results.exists():
            raise LeafnetError(f"{self.path} has not finished. Run the same `leafnet fit` command to resume it.")
        try:
            results = json.loads(self.results.read_bytes())
        except ValueError as error:
            raise LeafnetError(f"{self.results} is damaged. Delete it, and run `leafnet fit` again.") from error
        check_format(results.get("format"), self.results)
        return results


def flatten(config: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """A config under the names that the command line uses.

    >>> flatten({"data": {"class_path": "leafnet.Cotton80", "init_args": {"root": "data"}}})
    {'data': 'leafnet.Cotton80', 'data.root': 'data'}
    """
    flat = {}
    for key, value in config.items():
        name = prefix if key in ("init_args", "class_path") else f"{prefix}.{key}".lstrip(".")
        flat.update(flatten(value, name) if isinstance(value, dict) else {name: value})
    return flat


# Where and how fast a run goes, as opposed to which experiment it is.
INCIDENTAL = (
    *("run_dir", "ckpt_path", "model.compile", "data.cache_gb", "data.num_workers", "data.download"),
    *("trainer.accelerator", "trainer.devices", "trainer.num_nodes", "trainer.strategy"),
    *("trainer.logger", "trainer.enable_progress_bar"),
)


def experiment_settings(config: dict[str, Any]) -> dict[str, Any]:
    """The flat settings that make one experiment differ from another."""
    below = tuple(f"{name}." for name in INCIDENTAL)
    return {name: value for name, value in flatten(config).items() if not f"{name}.".startswith(below)}
