"""The files that a fit starts from. Its config holds only their paths, and what is at a path can change."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from leafnet.files import content_hash
from leafnet.nn.architectures import FOLDER
from leafnet.runs import RunFolder

MODEL_FILES = ("*config.json", "*.safetensors", "*.bin", "*.pth", "*.pth.tar")


def source_hashes(model: Mapping[str, Any], parent: str | None) -> dict[str, str]:
    """The hash of each such file that exists, by its path. `model` is a `LeafClassifier`'s hyperparameters."""
    files = {str(path): Path(path).expanduser() for path in (model["weights"], parent) if path}
    files = {name: RunFolder(path).model if path.is_dir() else path for name, path in files.items()}
    extra_backbones = [name.partition("@")[0] for name in (model["frozen"] or {}).get("extra_backbones", [])]
    for name in (model["backbone"], *extra_backbones):
        if name.startswith(FOLDER):
            folder = Path(name.removeprefix(FOLDER)).expanduser()
            files |= {str(file): file for pattern in MODEL_FILES for file in folder.glob(pattern)}
    return {name: content_hash(file) for name, file in files.items() if file.is_file()}
