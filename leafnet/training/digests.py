"""Digests of the user's own classes. A config holds only their names, and the code behind a name can change."""

import ast
import dataclasses
import dis
import hashlib
import inspect
import json
import sys
import textwrap
from collections.abc import Iterable, Iterator
from functools import cached_property, partial
from types import CodeType, FunctionType, ModuleType
from typing import Any

from torch import nn

from leafnet.nn.architectures import MODULE
from leafnet.settings import class_path, imported_class
from leafnet.training.module import LeafClassifier

# results.json holds the versions of these in place of digests.
LIBRARIES = ("leafnet", "torch", "torchvision", "lightning", "timm")
NOT_OWN = {*LIBRARIES, "torchmetrics", *sys.stdlib_module_names}
GLOBAL, ATTRIBUTE = ("LOAD_GLOBAL",), ("LOAD_ATTR", "LOAD_METHOD")


def run_digests(config: dict[str, Any], model: LeafClassifier, *objects: Any) -> dict[str, str]:
    """What code.json holds. `objects` are the DataModule and the callbacks."""
    path = model.hparams["backbone"].removeprefix(MODULE)
    extras = (name.partition("@")[0] for name in (model.hparams["frozen"] or {}).get("extra_backbones", []))
    backbones = filter(None, map(imported_class, [path, *extras]))
    digests = code_digests([*backbones, *_used_classes(config, model, *objects)])
    if model._own_backbone:  # The config has only the class of a backbone that was given as an object.
        digests[path] = _digest(f"{digests.get(path)} {model._own_backbone.spec()}")
    return digests


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:12]


def _used_classes(*parts: Any) -> Iterator[type]:
    """The classes of objects and of their layers, and those that a config names."""
    for part in parts:
        if isinstance(part, dict):
            if cls := imported_class(str(part.get("class_path"))):
                yield cls
            yield from _used_classes(*(value for key, value in part.items() if key != "logger"))
        elif isinstance(part, list):
            yield from _used_classes(*part)
        else:
            yield from map(type, part.modules() if isinstance(part, nn.Module) else [part])


def code_digests(classes: Iterable[type]) -> dict[str, str]:
    """A digest for each class that is not a library's, by its name.

    It covers the class's methods and bases, and the user's functions, classes and constants that they name, in turn.
    Comments, docstrings, layout and the rest of the file do not count, so another class can be added beside it.
    """
    own = {class_path(cls): cls for cls in set(classes) if _package(cls) not in NOT_OWN}
    return {name: _digest(_Reader(own[name]).text(own[name])) for name in sorted(own)}


def _module_name(value: Any) -> str:
    return value.__name__ if isinstance(value, ModuleType) else str(value.__module__)


def _package(value: Any) -> str:
    return _module_name(value).partition(".")[0]


class _Reader:
    """Writes out a class and all of the user's code that it names."""

    def __init__(self, cls: type) -> None:
        self.package = _package(cls)
        self.seen: set[int] = set()

    def text(self, value: Any) -> str:
        # A class may name itself, as in `super(Net, self)`. `seen` ends such a circle.
        return json.dumps(value, default=self._parts, skipkeys=True, check_circular=False)

    def _parts(self, value: Any) -> Any:
        """What stands for a value that JSON has no form for."""
        if isinstance(value, property):
            value = value.fget
        elif isinstance(value, cached_property | partial):
            return [value.func, getattr(value, "args", None), getattr(value, "keywords", None)]
        elif isinstance(value, classmethod):
            value = value.__func__
        if callable(value) and not isinstance(value, type):
            value = inspect.unwrap(value)  # Decorators such as torch.no_grad and staticmethod.
        if not isinstance(value, type | FunctionType):
            return self._constant(value)
        if id(value) in self.seen or not self._is_own(value):
            return value.__name__
        self.seen.add(id(value))
        if isinstance(value, type):
            members = {name: each for name, each in vars(value).items() if name[:2] != "__" or inspect.isfunction(each)}
            return [value.__name__, value.__bases__, sorted(members.items())]
        return [_source(value), value.__defaults__, self._named_by(value)]

    def _constant(self, value: Any) -> Any:
        """An array's or a set's items, or the settings of a layer or a dataclass. Of anything else, only its kind."""
        if type(value).__name__ in ("Tensor", "ndarray"):
            return value.tolist()
        if isinstance(value, set | frozenset):
            return sorted(map(self.text, value))
        if id(value) in self.seen or not (isinstance(value, nn.Module) or dataclasses.is_dataclass(value)):
            return type(value).__name__
        self.seen.add(id(value))
        attributes = getattr(value, "__dict__", {})
        settings = {name: each for name, each in attributes.items() if name[0] != "_" and name != "training"}
        return [type(value), settings, attributes.get("_modules")]

    def _named_by(self, function: FunctionType) -> dict[str, Any]:
        """The globals that a function names, and what it may take from the user's modules among them."""
        global_names, attributes = (sorted(set(_names(function.__code__, kind))) for kind in (GLOBAL, ATTRIBUTE))
        found, scopes, opened = {}, [("", function.__globals__, global_names)], set()
        while scopes:
            prefix, scope, names = scopes.pop()
            for name in (name for name in names if name in scope and not name.startswith("__")):
                if not isinstance(value := scope[name], ModuleType):
                    found[prefix + name] = value
                elif value not in opened and self._is_own(value):
                    opened.add(value)
                    scopes.append((f"{prefix}{name}.", vars(value), attributes))
        return found

    def _is_own(self, value: Any) -> bool:
        """Whether it is in the class's own package, or in any that was not installed."""
        file = getattr(sys.modules.get(_module_name(value)), "__file__", None) or ""
        is_installed = "site-packages" in file or "dist-packages" in file
        return _package(value) not in NOT_OWN and (_package(value) == self.package or not is_installed)


def _names(code: CodeType, operations: tuple[str, ...]) -> Iterator[str]:
    yield from (step.argval for step in dis.get_instructions(code) if step.opname in operations)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant, operations)


def _source(function: FunctionType) -> str:
    try:
        tree: Any = ast.parse(textwrap.dedent(inspect.getsource(function)))
    except OSError, SyntaxError:  # It was typed at a prompt, or is a lambda in the middle of a statement.
        code = function.__code__
        return repr([code.co_code, code.co_names, [each for each in code.co_consts if not isinstance(each, CodeType)]])
    if isinstance(tree.body[0], ast.FunctionDef) and ast.get_docstring(tree.body[0]) is not None:
        del tree.body[0].body[0]
    return ast.unparse(tree)
