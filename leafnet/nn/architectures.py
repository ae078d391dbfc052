"""From what a user calls a backbone to plain values that build it again, with no hub and no local folder."""

import copy
import difflib
import json
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import timm
import torch
import torchvision
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from timm.models import _hub as timm_hub
from torch import Tensor, nn

from leafnet.errors import LeafnetError, listing
from leafnet.nn import open_clip
from leafnet.nn.devices import evaluation_mode
from leafnet.nn.hub import reading_hub
from leafnet.settings import class_path, from_plain, imported_class, require_imported, to_plain

HUB, FOLDER, TORCHVISION, MODULE = "hf-hub:", "local-dir:", "torchvision/", "module:"
# Arguments of `timm.create_model` that leafnet sets itself, or that would read a file whenever a model is opened.
RESERVED_OPTIONS = {
    *("num_classes", "img_size", "features_only", "pretrained", "checkpoint_path"),
    *("pretrained_cfg", "pretrained_cfg_overlay"),
}


@dataclass(frozen=True)
class Architecture:
    """How to build a backbone, and where its published weights are. `resolve` makes one.

    Attributes:
        name: What the user called it.
        model: Its name in timm's registry, if `name` is a repository, a folder or a module.
        options: Arguments for the constructor: timm's, torchvision's or that of the user's class.
        mean: The input's normalisation, with `std`. By default, that of the published weights.
        takes_size: Whether to give timm the image size, even if its registry says that any size works.
        is_open_clip: Whether the published weights are a whole open_clip model.
        description: The class and arguments of a user's module, if they make it again.
        vit_tokens_only: Give class tokens only for timm's `VisionTransformer`, as models before format 3 expect.
        module: The user's module itself. It is not saved.

    >>> resolve("resnet18", {"drop_path_rate": 0.1}).spec()
    {'name': 'resnet18', 'options': {'drop_path_rate': 0.1}}
    """

    name: str
    model: str | None = None
    options: dict[str, Any] = field(default_factory=dict)
    mean: list[float] | None = None
    std: list[float] | None = None
    takes_size: bool = False
    is_open_clip: bool = False
    description: dict[str, Any] | None = None
    vit_tokens_only: bool = False
    module: nn.Module | None = None

    def spec(self) -> str | dict[str, Any]:
        """What a model card holds: the name alone, where that says everything."""
        values = {each.name: getattr(self, each.name) for each in fields(self) if each.name != "module"}
        stated = {key: value for key, value in values.items() if value}
        return stated if len(stated) > 1 else self.name

    def build(self, image_size: int) -> nn.Module:
        """The network without its classifier. The weights are random, except in a user's own module."""
        if self.module is not None:
            return self.module
        if self.name.startswith(MODULE) and not self.model:
            return self._described_module()
        check_backbone_name(self.model or self.name, allow_sources=False)
        _check_options(self.options)
        try:
            if self.name.startswith(TORCHVISION):
                return self._torchvision()
            return self._timm(self.model or self.name, image_size, pretrained=False)
        except (TypeError, AssertionError, ValueError, KeyError) as error:
            with_options = f" with the options {self.options}" if self.options else ""
            raise LeafnetError(
                f"{self.name} cannot take {image_size} px images{with_options} ({error}). Change the image size"
                + (" or --model.backbone_options." if self.options else ".")
            ) from error

    def normalisation(self, body: nn.Module) -> tuple[list[float], list[float]]:
        """The mean and standard deviation that `body`'s input is normalised with."""
        published = {"mean": IMAGENET_DEFAULT_MEAN, "std": IMAGENET_DEFAULT_STD} | getattr(body, "pretrained_cfg", {})
        if self.name in (f"{TORCHVISION}googlenet", f"{TORCHVISION}inception_v3"):
            # Their `transform_input`, which the state dict lacks, amounts to this.
            published = {"mean": (0.5,) * 3, "std": (0.5,) * 3}
        return list(self.mean or published["mean"]), list(self.std or published["std"])

    def check_normalisation(self, body: nn.Module, weights: Path) -> None:
        """Refuse a file of weights whose folder's config gives another normalisation, unless the user stated one."""
        if self.mean and self.std and not self.name.startswith((HUB, FOLDER)):
            return
        try:
            beside = _from_repository(f"{FOLDER}{weights.parent}")
        except LeafnetError:  # There is no config of timm's or open_clip's.
            return
        mean, std = self.normalisation(body)
        if not (np.allclose(mean, beside.mean or mean, atol=1e-3) and np.allclose(std, beside.std or std, atol=1e-3)):
            raise LeafnetError(
                f"The config beside {weights} gives the mean {beside.mean} and the std {beside.std}, but {self.name} "
                f"would use {mean} and {std}. Give --model.backbone {beside.name} instead of --model.weights, or state "
                "the right values in --model.backbone_options.mean and .std. If the config is another model's, move it."
            )

    def published_weights(self, image_size: int) -> dict[str, Tensor]:
        if self.name.startswith(TORCHVISION):
            versions = torchvision.models.get_model_weights(self.name.removeprefix(TORCHVISION))
            return versions["IMAGENET1K_V1"].get_state_dict(weights_only=True)
        with reading_hub(self.name.startswith(HUB)):
            if self.is_open_clip:
                file = _first_file(self.name, *open_clip.WEIGHT_FILES)
                return timm.models.load_state_dict(str(file), weights_only=True)
            return self._timm(self.name, image_size, pretrained=True).state_dict()

    def _timm(self, name: str, image_size: int, pretrained: bool) -> nn.Module:
        registered = timm.get_pretrained_cfg(self.model or self.name)
        takes_size = self.takes_size or (registered and registered.fixed_input_size)
        size: dict[str, Any] = {"img_size": image_size} if takes_size else {}
        return timm.create_model(name, pretrained=pretrained, num_classes=0, **size, **self.options)

    def _torchvision(self) -> nn.Module:
        name = self.name.removeprefix(TORCHVISION)
        options = {"aux_logits": False, "init_weights": True} if name in ("googlenet", "inception_v3") else {}
        body = torchvision.models.get_model(name, **options | self.options)
        linear_layers = [path for path, layer in body.named_modules() if isinstance(layer, nn.Linear)]
        if not linear_layers:
            raise LeafnetError(f"{self.name} has no linear classifier to remove. Choose another backbone.")
        body.set_submodule(linear_layers[-1], nn.Identity())
        return body

    def _described_module(self) -> nn.Module:
        path = self.name.removeprefix(MODULE)
        from_python = "From Python, use LeafClassifier.load_from_checkpoint(FILE, backbone=module)."
        if self.description is None:
            raise LeafnetError(f"The backbone is a {path!r} whose arguments were not recorded. {from_python}")
        require_imported(path, "backbone")
        try:
            return from_plain(self.description, nn.Module)(**self.options)
        except (ValueError, TypeError) as error:
            raise LeafnetError(
                f"The backbone {path} cannot be made: {error}. Its arguments go in --model.backbone_options. "
                + from_python
            ) from error


BackboneSource = str | Mapping[str, Any] | nn.Module | Architecture


def name_of(source: str | nn.Module) -> str:
    return source if isinstance(source, str) else f"{MODULE}{class_path(type(source))}"


def module_named_by(name: str) -> str | None:
    """The module to import, if a backbone's name is a class's, such as `mine.Net`, and its package can be found."""
    parts = name.split(".")
    is_path = len(parts) > 1 and all(part.isidentifier() for part in parts) and not timm.is_model(name)
    return name.rpartition(".")[0] if is_path and parts[0] != "__main__" and find_spec(parts[0]) else None


def _is_own_class(name: str) -> bool:
    """Nothing is imported here, since the name may come from a checkpoint."""
    return issubclass(imported_class(name) or object, nn.Module)


def check_backbone_name(name: str, allow_sources: bool = True) -> None:
    """Refuse a name that neither timm nor torchvision has. A repository or folder is not opened here."""
    if allow_sources and (_with_usual_prefix(name).startswith((HUB, FOLDER, MODULE)) or _is_own_class(name)):
        return
    from_torchvision = [f"{TORCHVISION}{model}" for model in torchvision.models.list_models(torchvision.models)]
    if name in from_torchvision:
        return
    try:
        if timm.is_model(name):
            timm.get_pretrained_cfg(name)  # Raises on an unknown tag.
            return
    except RuntimeError:
        pass
    close = difflib.get_close_matches(name, [*timm.list_pretrained(), *from_torchvision])
    raise LeafnetError(
        f"There is no backbone called '{name}'. Give a timm name, {HUB}OWNER/MODEL, {FOLDER}FOLDER, "
        f"{TORCHVISION}NAME, or your own nn.Module class as MODULE.CLASS, whose module you import first in Python."
        + (f" Close names: {listing(close)}." if close else "")
    )


def resolve(source: BackboneSource, options: Mapping[str, Any] | None = None) -> Architecture:
    """The architecture of a name, a `spec()` or a module. `options` are its constructor's, and `mean` and `std`."""
    if isinstance(source, Architecture):
        found = source
    elif isinstance(source, nn.Module):
        found = _from_module(source)
    elif isinstance(source, Mapping):
        found = Architecture(**source)
    elif (name := _with_usual_prefix(source)).startswith((HUB, FOLDER)):
        found = _from_repository(name)
    elif _is_own_class(name):
        found = Architecture(f"{MODULE}{name}", description={"class_path": name})
    else:
        found = Architecture(name)

    options = to_plain(options or {})
    normalisation = {key: options.pop(key) for key in ("mean", "std") if key in options}
    for key, values in normalisation.items():
        is_three_numbers = isinstance(values, list) and [type(value) in (int, float) for value in values] == [True] * 3
        if not is_three_numbers or (key == "std" and min(values) <= 0):
            raise LeafnetError(f"The backbone's {key} is {values}. Give three numbers, as in [0.5, 0.5, 0.5].")
    if options and found.module is not None:
        raise LeafnetError(f"A module is built already, so it takes only mean and std, not {listing(options)}.")
    return replace(found, options=found.options | options, **normalisation)


def _check_options(options: Mapping[str, Any]) -> None:
    if reserved := sorted(RESERVED_OPTIONS & options.keys()):
        raise LeafnetError(
            f"{listing(reserved)} cannot be among the backbone's options. The classes and the image size come from "
            "the data, and a file of weights goes in --model.weights."
        )


def _with_usual_prefix(name: str) -> str:
    if name.startswith(FOLDER):
        return f"{FOLDER}{Path(name.removeprefix(FOLDER)).expanduser()}"
    return HUB + name.removeprefix("hf_hub:") if name.startswith("hf_hub:") else name


def _first_file(repository: str, *names: str) -> Path:
    """The first of these files that a hub repository or a folder has."""
    cause: object = f"it has no {' or '.join(names)}"
    for name in names:
        if repository.startswith(FOLDER):
            if (file := Path(repository.removeprefix(FOLDER), name)).is_file():
                return file
            continue
        try:
            return Path(timm_hub.download_from_hf(repository.removeprefix(HUB), name))
        except Exception as error:  # The hub client raises many types.
            cause = str(error).partition("\n")[0]
    raise LeafnetError(f"{repository} could not be read ({cause}). Check the name and, for the hub, the connection.")


def _from_repository(name: str) -> Architecture:
    # An open_clip repository often has a config.json as well, for the transformers library.
    with reading_hub(name.startswith(HUB)):
        file = _first_file(name, open_clip.CONFIG_FILE, "config.json")
    try:
        config = json.loads(file.read_bytes())
        if file.name == open_clip.CONFIG_FILE:
            return Architecture(name, is_open_clip=True, **open_clip.image_tower(config))
        return _from_timm_config(
            name, config["architecture"], config.get("pretrained_cfg", config), config.get("model_args")
        )
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise LeafnetError(
            f"{name} is neither a timm nor an open_clip model: its {file.name} gave {error!r}. For a model of the "
            "transformers library, look for its copy under hf-hub:timm/."
        ) from error


def _from_timm_config(name: str, model: str, config: Mapping[str, Any], arguments: Any) -> Architecture:
    arguments = arguments or {}
    return Architecture(
        name,
        model,
        options={key: value for key, value in arguments.items() if key not in RESERVED_OPTIONS},
        mean=list(config.get("mean", IMAGENET_DEFAULT_MEAN)),
        std=list(config.get("std", IMAGENET_DEFAULT_STD)),
        takes_size="img_size" in arguments,
    )


def _from_module(module: nn.Module) -> Architecture:
    name, timm_config = name_of(module), getattr(module, "pretrained_cfg", {})
    if "architecture" not in timm_config:
        return Architecture(name, description=to_plain(module), module=module)
    if getattr(module, "num_classes", 0):
        without_classifier: Any = copy.deepcopy(module)
        without_classifier.reset_classifier(0)
        module = without_classifier
    return replace(_from_timm_config(name, timm_config["architecture"], timm_config, None), module=module)


def checked_for_saving(architecture: Architecture, image_size: int) -> Architecture:
    """Keep what would rebuild a user's module only if the rebuilt one gives the same features. Otherwise warn."""
    module = architecture.module
    if module is None or not (architecture.model or architecture.description):
        return architecture
    try:
        with torch.random.fork_rng(devices=[]):
            pair = replace(architecture, module=None).build(image_size), copy.deepcopy(module).cpu().float()
            pair[0].load_state_dict(module.state_dict())
            images = torch.randn(1, 3, image_size, image_size)
        with evaluation_mode(pair[0]), evaluation_mode(pair[1]):
            torch.testing.assert_close(pair[0](images), pair[1](images), rtol=1e-4, atol=1e-5)
    except Exception:  # The user's constructor may raise anything.
        warnings.warn(
            f"A checkpoint cannot make this {type(module).__name__} again, so only "
            "LeafClassifier.load_from_checkpoint(FILE, backbone=module) will open it. For `Identifier` and `export`, "
            "name a timm model with `backbone_options`, or wrap the module in a class that keeps each argument of its "
            "constructor in an attribute of the same name.",
            stacklevel=1,
        )
        return replace(architecture, model=None, description=None)
    return architecture
