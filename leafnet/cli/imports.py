"""Importing a researcher's own modules. Only her command line or her config names them, and never a model's file."""

import sys
from importlib import import_module
from pathlib import Path

from leafnet.errors import LeafnetError


def search_in(*folders: Path) -> None:
    """Let modules be imported from these folders, after those that are installed."""
    sys.path += [name for name in dict.fromkeys(map(str, folders)) if name not in sys.path]


def import_own(name: str) -> None:
    """Import a module by its name, or by the path of its file."""
    search_in(Path.cwd())
    module, file = name, Path(name).expanduser().resolve() if name.endswith(".py") else None
    if file:
        search_in(file.parent)
        module = file.stem
    if not all(part.isidentifier() for part in module.split(".")):
        raise LeafnetError(f"--import takes a module's name or its file, such as mine or code/mine.py, not '{name}'.")
    try:
        found = import_module(module)
    except ImportError as error:
        raise LeafnetError(
            f"{name} cannot be imported ({error}). Run leafnet in its folder, or give its file: --import code/mine.py."
        ) from error
    if file and Path(getattr(found, "__file__", None) or "").resolve() != file:
        raise LeafnetError(f"{name} cannot be imported, since its name stands for another module: {found}.")


def take_option(arguments: list[str], *flags: str) -> tuple[list[str], list[str]]:
    """Each value that an option is given, under any of its `flags`, and the other arguments.

    >>> take_option(["run", "--import", "mine", "leaf.jpg", "--import=more"], "--import")
    (['mine', 'more'], ['run', 'leaf.jpg'])
    """
    values, others, rest = [], [], iter(arguments)
    for argument in rest:
        flag, equals, value = argument.partition("=")
        if flag in flags:
            values.append(value if equals else next(rest, ""))
        else:
            others.append(argument)
    return values, others
