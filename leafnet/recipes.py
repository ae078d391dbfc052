"""The configs that ship with leafnet."""

from pathlib import Path

from leafnet.errors import LeafnetError, listing

_PACKAGE = Path(__file__).parent
# Inside the package in a wheel; beside it in a checkout.
FOLDER = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"


def shipped() -> dict[str, str]:
    """Each recipe's name, with the first line of its comment."""
    return {
        file.name: file.read_text(encoding="utf-8").partition("\n")[0].removeprefix("# ")
        for file in sorted(FOLDER.glob("*.yaml"), key=lambda file: (file.stem.partition("_")[2], file.stem))
    }


def find_config(name: str) -> Path:
    """The user's file if there is one, else the shipped recipe of that name."""
    if Path(name).expanduser().is_file():
        return Path(name).expanduser()
    bare = name.removeprefix("configs/").removesuffix(".yaml") + ".yaml"
    if bare in shipped():
        return FOLDER / bare
    import difflib

    close = difflib.get_close_matches(bare, shipped())
    hint = f"Did you mean {listing(close)}?" if close else "`leafnet recipes` lists them."
    raise LeafnetError(f"'{name}' is neither a file nor a shipped recipe. {hint}")
