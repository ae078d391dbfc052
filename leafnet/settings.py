"""Objects as plain values and back, in the form that a config has: `{class_path: ..., init_args: {...}}`."""

import dataclasses
import inspect
import shlex
import sys
from annotationlib import Format
from collections import Counter
from collections.abc import Mapping
from functools import partial
from pathlib import PurePath
from typing import Any

import numpy as np
import torch

from leafnet.errors import LeafnetError
from leafnet.migrations import UNKNOWN
from leafnet.taxonomy import Taxonomy

# Arguments that are supplied when training starts, and two that torch's losses turn into `reduction`.
NOT_SETTINGS = ("params", "optimizer", "last_epoch", "size_average", "reduce")


def to_plain(value: Any) -> Any:
    """Numbers, text, lists and dicts only, so that a checkpoint loads weights-only. The rest becomes `UNKNOWN`.

    >>> to_plain(partial(torch.optim.lr_scheduler.StepLR, step_size=30))
    {'class_path': 'torch.optim.lr_scheduler.StepLR', 'init_args': {'step_size': 30, 'gamma': 0.1}}
    """
    if isinstance(value, np.generic):
        return value.item()
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, PurePath):
        return str(value)
    if isinstance(value, Taxonomy):  # The model card holds it.
        return None
    if isinstance(value, torch.Tensor):
        return {"tensor": value.tolist()}
    if isinstance(value, Counter):
        return sorted(value.elements())
    if isinstance(value, Mapping):
        return {str(key): to_plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [to_plain(item) for item in value]
    if isinstance(value, type | partial):
        return _describe_factory(partial(value))
    if dataclasses.is_dataclass(value):
        return to_plain(vars(value))
    if inspect.isroutine(value):
        return UNKNOWN
    # Most classes keep each argument in an attribute of its name. An optimiser keeps them in `defaults`.
    names = _init_parameters(type(value))
    # A property is not read, since it may do anything: a logger's `experiment` opens a W&B run.
    plain_names = [name for name in names if not isinstance(getattr(type(value), name, None), property)]
    attributes = {name: getattr(value, name) for name in plain_names if hasattr(value, name)}
    return describe(type(value), value.defaults if isinstance(value, torch.optim.Optimizer) else attributes)


def _init_parameters(cls: Any) -> Mapping[str, inspect.Parameter]:
    # A user's annotation may name a type that is imported only for the type checker.
    return inspect.signature(cls.__init__, annotation_format=Format.FORWARDREF).parameters


def _describe_factory(factory: partial[Any]) -> Any:
    *_, made = factory.func, *factory.args  # jsonargparse passes the class to a function of its own.
    if not isinstance(made, type):
        return UNKNOWN
    parameters = _init_parameters(made).values()
    defaults = {each.name: each.default for each in parameters if each.default is not each.empty}
    return describe(made, defaults | factory.keywords)


def describe(cls: type, arguments: Mapping[str, Any]) -> dict[str, Any]:
    """A class, with those of `arguments` that its constructor takes. One that is lacking is `UNKNOWN`."""
    _, *parameters = _init_parameters(cls).values()
    names = [each.name for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
    if any(each.kind is each.VAR_KEYWORD for each in parameters):
        names += [name for name in arguments if name not in ("args", "kwargs")]
    settings = {name: to_plain(arguments.get(name, UNKNOWN)) for name in names if name not in NOT_SETTINGS}
    return {"class_path": class_path(cls), "init_args": settings}


def class_path(cls: type) -> str:
    """The shortest name that a class can be imported by, such as `leafnet.PELLoss`."""
    parts = cls.__module__.split(".")
    for length in range(1, len(parts)):
        package = ".".join(parts[:length])
        if getattr(sys.modules.get(package), cls.__name__, None) is cls:
            return f"{package}.{cls.__name__}"
    return f"{cls.__module__}.{cls.__qualname__}"


def imported_class(path: str) -> type | None:
    """The class of this name, if its module has been imported already."""
    module, _, name = path.rpartition(".")
    found = getattr(sys.modules.get(module), name, None)
    return found if isinstance(found, type) else None


def require_imported(path: str, role: str) -> type:
    """The class that a saved model names as its `role`. The user must have imported it, and is told how."""
    if found := imported_class(path):
        return found
    module = path.rpartition(".")[0]
    remedy = f"If you trust that code, add --import {shlex.quote(module)} to the command, or import it in Python."
    if module == "__main__" or not all(part.isidentifier() for part in path.split(".")):
        remedy = "It was defined in a script, a notebook or a function, so open, score or export the model there."
    raise LeafnetError(f"The {role} is the class {path!r}, and a saved model never chooses code to run. {remedy}")


def from_plain(description: Any, base: type) -> partial[Any]:
    """What makes the described subclass of `base`. Raises ValueError if that cannot be done exactly.

    Nothing is imported, and no other class is called, so a file from a stranger cannot run code.
    """
    if description == UNKNOWN:
        raise ValueError("it was not recorded")
    cls = imported_class(description["class_path"])
    if not (cls and issubclass(cls, base)):
        raise ValueError(f"{description['class_path']} has not been imported as a {base.__name__}")
    arguments = {}
    for key, value in description.get("init_args", {}).items():
        if isinstance(value, dict) and "class_path" in value:
            value = from_plain(value, torch.nn.Module)()
        elif isinstance(value, dict) and value.keys() == {"tensor"}:
            value = torch.tensor(value["tensor"])
        elif UNKNOWN in repr(value):
            raise ValueError(f"its `{key}` was not recorded")
        arguments[key] = value
    return partial(cls, **arguments)


def same_settings(first: Any, second: Any) -> bool:
    """Whether two descriptions agree in every value that both state."""
    if isinstance(first, dict) and isinstance(second, dict):
        return all(same_settings(first[key], second[key]) for key in first.keys() & second.keys())
    return bool(first == second)
