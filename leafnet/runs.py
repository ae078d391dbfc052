"""The run folder: where each thing lies, and reading it back."""

import json
import os
import secrets
import sys
import time
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from leafnet.errors import LeafnetError, listing
from leafnet.files import remove_drafts, write_json, write_text
from leafnet.migrations import CONFIG_HEADER, FORMAT, read_config, read_results, read_split
from leafnet.saved_card import saved_card
from leafnet.tables import read_csv, write_csv
from leafnet.taxonomy import Taxonomy


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @classmethod
    def fresh(cls, name: str, config: dict[str, Any] | None = None) -> RunFolder:
        """A new folder in runs/. Within one SLURM job a config always gets the same, so that a requeue resumes it."""
        if config and (job := os.environ.get("SLURM_JOB_ID")):
            digest = zlib.crc32(json.dumps(config, sort_keys=True).encode())
            return cls(Path("runs", f"slurm{job}-{name}-{digest:08x}"))
        return cls(Path("runs", f"{time.strftime('%Y%m%d-%H%M%S')}-{name}-{secrets.token_hex(2)}"))

    @classmethod
    def existing(cls, path: str | Path) -> RunFolder:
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
    def best_checkpoint(self) -> Path:
        return self.path / "checkpoints" / "best.ckpt"

    @property
    def model(self) -> Path:
        """The checkpoint that the results are of, and that `predict`, `test` and `export` use."""
        if self.best_checkpoint.exists() and self.results.exists() and "selected" in self.read_results():
            return self.best_checkpoint
        return self.checkpoint

    @property
    def metrics(self) -> Path:
        return self.path / "metrics.csv"

    @property
    def newer_metrics(self) -> Path:
        """Stands in for metrics.csv while that cannot be replaced, as on Windows when Excel has it open."""
        return self.path / "metrics.newer.csv"

    @property
    def wandb_id(self) -> Path:
        return self.path / "wandb-id.txt"

    @property
    def split(self) -> Path:
        return self.path / "split.csv"

    @property
    def sources(self) -> Path:
        """The hashes of the local weights that the fit started from, if there were any."""
        return self.path / "sources.json"

    @property
    def code(self) -> Path:
        """The digests of the user's own classes, if the fit used any."""
        return self.path / "code.json"

    @property
    def predictions(self) -> Path:
        return self.path / "predictions.csv"

    @property
    def cross_validation(self) -> Path:
        return self.path / "cross_validation.csv"

    @property
    def cross_validation_scores(self) -> Path:
        """Each cross-validated leaf's `logits` for every class, its label, photo and group."""
        return self.path / "cross_validation.npz"

    @property
    def results(self) -> Path:
        """Written last: a run that has it is finished."""
        return self.path / "results.json"

    def taken_names(self) -> list[str]:
        files = (self.config, self.checkpoint, self.metrics, self.split, self.predictions, self.cross_validation)
        return [file.name for file in (*files, self.sources, self.code, self.results) if file.exists()]

    def is_run(self) -> bool:
        return self.config.is_file() and self.config.read_bytes().startswith(CONFIG_HEADER.encode())

    def write_config(self, text: str) -> None:
        write_text(self.config, f"{CONFIG_HEADER}{FORMAT}\n{text}")

    def read_config(self) -> dict[str, Any]:
        return read_config(self.config)

    def read_metrics(self) -> list[dict[str, str]]:
        for file in (self.newer_metrics, self.metrics):
            if file.exists():
                return read_csv(file)
        return []

    def write_metrics(self, rows: list[dict[str, Any]]) -> None:
        try:
            write_csv(self.metrics, rows)
        except LeafnetError as error:
            if not isinstance(error.__cause__, PermissionError):
                raise
            if not self.newer_metrics.exists():
                print(f"{self.metrics} is in use. Until it is closed, see {self.newer_metrics}.", file=sys.stderr)
            write_csv(self.newer_metrics, rows)
        else:
            self.newer_metrics.unlink(missing_ok=True)

    def check_same_config(self, config: dict[str, Any]) -> None:
        """Refuse a folder where a fit by this config would overwrite someone's work."""
        if self.path.is_file():
            raise LeafnetError(f"{self.path} is a file. Give --run_dir a folder.")
        taken = self.taken_names()  # Before `is_run`, since the first process may be writing the config meanwhile.
        if not self.is_run():
            if taken:
                raise LeafnetError(
                    f"{self.path} is not a run, but holds {listing(taken)}. Give --run_dir a new folder."
                )
        elif self.checkpoint.exists() or self.results.exists():
            then = experiment_settings(self.read_config())
            now = experiment_settings(config)
            changed = changed_settings(then, now)
            if changes := listing((f"{key}: {then.get(key)} then, {now.get(key)} now" for key in changed), 3):
                raise LeafnetError(f"{self.path} holds a run with another config ({changes}). Use a new --run_dir.")

    def check_same_sources(self, hashes: Mapping[str, str]) -> None:
        """Refuse to resume or reprint a run whose starting weights have changed. They may have been deleted."""
        if not (self.checkpoint.exists() and self.sources.exists()):
            return
        stored = _read_digests(self.sources)
        if changed := [name for name, digest in hashes.items() if stored.get(name) != digest]:
            raise LeafnetError(
                f"{self.path} holds an earlier fit, and the weights that it started from have changed "
                f"({listing(changed)}). To fit from them as they are now, give the same command a new --run_dir."
            )

    def read_code(self) -> dict[str, str]:
        return _read_digests(self.code) if self.code.exists() else {}

    def check_same_code(self, digests: Mapping[str, str]) -> None:
        """Refuse to resume or reprint a run if one of the user's own classes has been edited since."""
        stored = self.read_code() if self.checkpoint.exists() or self.results.exists() else {}
        if edited := [name for name, digest in digests.items() if stored.get(name, digest) != digest]:
            raise LeafnetError(
                f"{self.path} holds an earlier fit, and the code of {listing(edited)} has changed since. Undo the "
                "edit, or give the same command a new --run_dir."
            )

    def check_same_taxonomy(self, taxonomy: Taxonomy) -> None:
        """Refuse to reprint a run if a class has since been put in another genus or family."""
        if card := saved_card(self.checkpoint):
            then = dict(zip(card.taxonomy.classes, card.taxonomy.lineages, strict=True))
            if moved := [row[-1] for row in taxonomy.lineages if then.get(row[-1], row) != row]:
                raise LeafnetError(
                    f"{self.path} holds an earlier fit, and the taxonomy has changed ({listing(moved)}). To fit the "
                    "data as it is now, give the same command a new --run_dir."
                )

    def check_same_data(self, table: list[dict[str, Any]], with_split: bool = True) -> None:
        """Refuse to resume or reprint a run whose images, labels or split are no longer those of split.csv."""
        if not (self.checkpoint.exists() and self.split.exists()):
            return
        stored = read_split(self.split, self.config)
        table = [{name: row.get(name) for name in stored[0]} for row in table] if stored else table
        if not with_split:
            stored, table = ([row | {"split": ""} for row in rows] for rows in (stored, table))
        if stored == table:
            return
        now, then = ({(row["path"], row["label"], row["hash"]) for row in rows} for rows in (table, stored))
        changed = listing(sorted({row[0] for row in now ^ then})) or "the split, the groups or the order of the rows"
        raise LeafnetError(
            f"{self.path} holds an earlier fit, and its data has changed ({changed}). To fit the data as it is now, "
            "give the same command a new --run_dir."
        )

    @contextmanager
    def locked(self, config: dict[str, Any]) -> Iterator[None]:
        """Keep a second fit out of the folder. One that fails before its first checkpoint leaves no folder behind."""
        made = [folder for folder in (self.path, *self.path.parents) if not folder.exists()]
        self.path.mkdir(parents=True, exist_ok=True)
        lock = FileLock(self.path / ".lock")
        try:
            lock.acquire(timeout=0)
        except Timeout:
            raise LeafnetError(
                f"Another leafnet fit is running in {self.path}. Wait, or use a new --run_dir."
            ) from None
        try:
            self.check_same_config(config)  # Another fit may have come and gone since the caller looked.
            for folder in (self.path, self.checkpoint.parent):
                remove_drafts(folder)
            if not self.checkpoint.exists():
                for file in (self.metrics, self.newer_metrics, self.wandb_id, self.sources, self.code):
                    file.unlink(missing_ok=True)
            yield
        finally:
            lock.release()
            if made and not self.checkpoint.exists():
                for file in (self.path / ".lock", self.config, self.split, self.metrics, self.sources, self.code):
                    file.unlink(missing_ok=True)
                for folder in (self.checkpoint.parent, *made):
                    with suppress(OSError):  # Something else is in it.
                        folder.rmdir()

    def write_results(self, results: Mapping[str, Any]) -> None:
        write_json(self.results, {"format": FORMAT, **results})

    def read_results(self) -> Any:
        if not self.results.exists():
            raise LeafnetError(f"{self.path} has not finished. Run the same `leafnet fit` command to resume it.")
        return read_results(self.results)


def _read_digests(file: Path) -> dict[str, str]:
    try:
        return json.loads(file.read_bytes())
    except ValueError as error:
        raise LeafnetError(f"{file} is damaged. Undo any edit to it, or use a new --run_dir.") from error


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
    *("run_dir", "ckpt_path", "model.compile", "model.cuda_graphs"),
    *("data.cache_gb", "data.num_workers", "data.download"),
    *("trainer.accelerator", "trainer.devices", "trainer.num_nodes", "trainer.strategy"),
    *("trainer.logger", "trainer.log_every_n_steps", "trainer.default_root_dir"),
    *("trainer.enable_progress_bar", "trainer.enable_model_summary"),
)
# To Lightning, 1 is one batch and 1.0 is every batch, as None is. To Python, the two numbers are equal.
BATCH_COUNTS = ("trainer.val_check_interval", *(f"trainer.limit_{part}_batches" for part in ("train", "val", "test")))


def experiment_settings(config: dict[str, Any]) -> dict[str, Any]:
    """The flat settings that make one experiment differ from another."""
    below, settings = tuple(f"{name}." for name in INCIDENTAL), {}
    for name, value in flatten(config).items():
        is_new_schedule = name.endswith(".last_epoch") and value == -1  # Only the command line records it.
        if not (f"{name}.".startswith(below) or is_new_schedule):
            settings[name] = None if name in BATCH_COUNTS and repr(value) == "1.0" else value
    return settings


def changed_settings(first: Mapping[str, Any], second: Mapping[str, Any]) -> list[str]:
    """The names of those that differ. One that a side lacks, as an earlier release may, is no change while it is off.

    That does not hold for arguments that are recorded only when they are given, since their defaults are not known.

    >>> changed_settings({"beta": 6, "lr": 0.1}, {"beta": 6.0, "lr": 0.2, "layer_decay": None})
    ['lr']
    """
    changed = []
    for name, value in {**first, **second}.items():
        if name in first and name in second:
            if first[name] != second[name]:
                changed.append(name)
        elif value or any(part in name for part in (".backbone_options.", ".dict_kwargs.")):
            changed.append(name)
    return changed
