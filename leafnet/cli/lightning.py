"""LightningCLI with leafnet's defaults, recipes by bare name, and flags that win wherever they stand."""

import json
import logging
import warnings
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

import yaml
from jsonargparse import Namespace
from lightning.pytorch import LightningDataModule
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI

import leafnet.data.benchmarks
import leafnet.nn.losses.pel
import leafnet.nn.losses.taxonomic
import leafnet.nn.methods.cutmix
import leafnet.nn.methods.second_view  # noqa: F401 - imported classes can be named without their module.
from leafnet.cli.imports import import_own, search_in, take_option
from leafnet.errors import LeafnetError
from leafnet.nn.architectures import module_named_by
from leafnet.recipes import find_config
from leafnet.training.module import LeafClassifier
from leafnet.training.optimization import DEFAULT_OPTIMIZER, DEFAULT_SCHEDULER
from leafnet.training.trainer import TRAINER_DEFAULTS

PATH_SETTINGS = ("data.init_args.root", "data.init_args.taxonomy", "model.weights")
LOG_LEVELS = {
    "lightning.pytorch": logging.WARNING,
    "lightning.fabric": logging.WARNING,
    "lightning.fabric.strategies.launchers": logging.INFO,  # It says which process died.
    "huggingface_hub": logging.ERROR,
}
NOISE = (
    ".*smaller than the logging interval.*",
    ".*in eval mode at the start of training.*",
    ".*does not have many workers.*",
    r".*LeafSpec.* is deprecated.*",
    ".*it is recommended to use `Trainer.devices=1.*",
    ".*that ended before the epoch ended.*",
)


class Parser(LightningArgumentParser):
    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        raise LeafnetError(f"{message}\nSee `{self.prog} --help` for the options.") from ex


def as_config(factory: partial[Any]) -> dict[str, Any]:
    return {"class_path": f"{factory.func.__module__}.{factory.func.__name__}", "init_args": factory.keywords}


def config_text(file: Path) -> str:
    """Read here because jsonargparse would use the system's encoding, and would not name the file of a syntax error."""
    try:
        with file.open(encoding="utf-8-sig") as stream:
            settings = yaml.safe_load(stream)
    except (UnicodeError, yaml.YAMLError) as error:
        raise LeafnetError(f"{file} is not YAML saved as UTF-8: {error}") from error
    return file.read_text(encoding="utf-8-sig") if settings else ""


class Command(LightningCLI):
    """Parses one command line, and makes its objects when asked.

    Args:
        name: The subcommand.
        arguments: What followed it.
        start: Settings that come before all others.
        default_recipe: The config to use if the arguments name none.
    """

    def __init__(
        self, name: str, arguments: list[str], start: dict[str, Any] | None = None, default_recipe: str | None = None
    ) -> None:
        self.name, self.start = name, start
        configs, self.flags = take_option(arguments, "--config", "-c")
        self.configs = [find_config(config) for config in configs]
        if default_recipe and not self.configs:
            self.configs = [find_config(default_recipe)]
        self.flags = ["--help" if flag == "--help_all" else flag for flag in self.flags]
        # A researcher's own classes lie in her working folder, or beside her config.
        search_in(Path.cwd(), *(config.resolve().parent for config in self.configs))
        for logger, level in LOG_LEVELS.items():
            logging.getLogger(logger).setLevel(level)
        for message in NOISE:
            warnings.filterwarnings("ignore", message)
        super().__init__(
            LeafClassifier,
            run=False,
            seed_everything_default=0,
            trainer_defaults=TRAINER_DEFAULTS,
            parser_class=Parser,
            parser_kwargs={"prog": f"leafnet {name}"},
            save_config_callback=None,
            auto_configure_optimizers=False,
            load_from_checkpoint_support=False,
        )

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.add_argument("--ckpt_path", type=str | None, help="A checkpoint to start from, or to score.")
        # A run's config.yaml holds these three, so the scoring commands accept and ignore them.
        parser.add_argument(
            "--run_dir", type=str | None, help="For fit: the run folder. By default, a new one in runs/."
        )
        parser.add_argument("--parent", type=str | None, help="For fit: how config.yaml records --ckpt_path.")
        parser.add_argument("--test_curve", type=bool, default=False, help="For fit: log test accuracy every epoch.")
        if self.name != "fit":
            parser.add_argument("--output", type=str | None, help="A new folder for results.json and predictions.csv.")
        parser.set_defaults(
            {
                "data": {"class_path": "leafnet.LeafDataModule"},
                "model.criterion": {"class_path": "torch.nn.CrossEntropyLoss"},
                "model.optimizer": as_config(DEFAULT_OPTIMIZER),
                "model.scheduler": as_config(DEFAULT_SCHEDULER),
            }
        )

    def parse_arguments(self, parser: LightningArgumentParser, args: Any) -> None:
        texts = [json.dumps(self.start)] if self.start else []
        texts += filter(None, map(config_text, self.configs))
        try:
            self.config = parser.parse_args([*(f"--config={text}" for text in texts), *self.flags])
        except LeafnetError as error:
            raise LeafnetError(f"In the options{''.join(f' or {file}' for file in self.configs)}: {error}") from error

    def instantiate_classes(self) -> None:
        """Put off until `instantiate`, so that the caller can look at the options first."""

    def instantiate(self) -> tuple[LeafClassifier, LightningDataModule, dict[str, Any]]:
        """The model, the DataModule, and the Trainer's arguments."""
        backbones = [self.config["model.backbone"], *(self.config.get("model.frozen.extra_backbones") or [])]
        for name in backbones:
            if isinstance(name, str) and (module := module_named_by(name.partition("@")[0])):
                import_own(module)
        try:
            made = self.parser.instantiate(self.config)
        except ValueError as error:
            raise LeafnetError(f"{error}\nSee `leafnet {self.name} --help` for the options.") from error
        return made.model, made.data, dict(vars(made.trainer))

    def recorded_config(self) -> dict[str, Any]:
        """The resolved config, less what belongs to this one call, with paths that work from any folder."""
        for key in PATH_SETTINGS:
            if isinstance(value := self.config.get(key), str | Path):
                path = Path(value).expanduser()
                # The hub's cache links each file to a blob, which has no ending and no config beside it.
                is_weights_file = key == "model.weights" and path.is_file()
                self.config[key] = str(path.parent.resolve() / path.name if is_weights_file else path.resolve())
        config = self.config.clone()
        config.update(Namespace(ckpt_path=None, run_dir=None))
        return yaml.safe_load(self.parser.dump(config, skip_unset=False, format="yaml"))
