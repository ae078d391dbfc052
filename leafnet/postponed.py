"""Putting off two imports, of half a second each, that libraries make for parts that leafnet does not use."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from types import ModuleType
from typing import Any


class _StandIn(ModuleType):
    """Imports the module of its name as soon as anything in that is used. It claims to have the `unused` names."""

    def __init__(self, name: str, *unused: str) -> None:
        super().__init__(name)
        vars(self).update(dict.fromkeys(["__file__", *unused]))  # `inspect` asks every module for its file.

    def __getattr__(self, attribute: str) -> Any:
        self.withdraw()
        return getattr(import_module(self.__name__), attribute)

    def withdraw(self) -> None:
        if sys.modules.get(self.__name__) is self:
            del sys.modules[self.__name__]


@contextmanager
def postponed_imports() -> Iterator[None]:
    """Code that imports one of the modules in here gets a stand-in, and any later import gets the module itself."""
    # timm imports the first for its training script. torchmetrics looks for that name in the second, for audio.
    stand_ins = [_StandIn("wandb"), _StandIn("scipy.signal", "hamming")]
    for stand_in in stand_ins:
        sys.modules.setdefault(stand_in.__name__, stand_in)
    try:
        yield
    finally:
        for stand_in in stand_ins:
            stand_in.withdraw()
