"""The two ways to run a model: a checkpoint with torch, or an exported file with onnxruntime."""

from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np

from leafnet.card import ModelCard
from leafnet.decision.held_out import HeldOut
from leafnet.errors import LeafnetError
from leafnet.images import usable_cores
from leafnet.leaves.traits import TRAIT_COUNT
from leafnet.runs import RunFolder

CARD_PROPERTY = "leafnet"


class Outputs(NamedTuple):
    """`[images, classes]` logits and cosines with the prototypes, and `[images, width]` unit-length embeddings.

    A frozen network also gives each image's `distance`. One of format 3 or 4 adds the logits of its steady blocks.
    """

    logits: np.ndarray
    similarity: np.ndarray
    embedding: np.ndarray
    distance: np.ndarray | None = None
    steady_logits: np.ndarray | None = None


class Engine(Protocol):
    card: ModelCard
    held_out: HeldOut | None
    batch_size: int

    def __call__(self, pixels: np.ndarray, traits: np.ndarray) -> Outputs:
        """Score `[images, size, size, 3]` uint8, with their `[images, trait_count]` traits."""
        ...


def model_file(model: str | Path) -> Path:
    """The file that a run folder, a checkpoint or an exported model stands for."""
    path = Path(model).expanduser()
    file = RunFolder(path).model if path.is_dir() else path
    if not file.is_file():
        raise LeafnetError(f"{file} does not exist. A model is a run folder, a .ckpt file or an exported .onnx file.")
    return file


def is_exported(file: Path) -> bool:
    return file.suffix.lower() == ".onnx"


def open_engine(model: str | Path, device: str | None = None) -> Engine:
    file = model_file(model)
    if is_exported(file):
        if device not in (None, "cpu"):
            raise LeafnetError(f"An exported model runs on the CPU. For the device '{device}', give its run instead.")
        return OnnxEngine(file)
    from leafnet.inference.torch_engine import TorchEngine

    return TorchEngine(file, device)


class OnnxEngine:
    held_out: HeldOut | None = None
    batch_size = 1  # On a CPU one image's activations stay in the cache, and a larger batch is slower.

    def __init__(self, file: Path, contents: bytes | None = None) -> None:
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = usable_cores(), 3
        # Threads that spin between operators would starve the image decoders.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        try:
            self.session = onnxruntime.InferenceSession(contents or file, options, ["CPUExecutionProvider"])
        except Exception as error:  # onnxruntime has a type for each status code, and no base class.
            raise LeafnetError(f"{file} is cut short, or is not an ONNX model. Copy or export it again.") from error
        properties = self.session.get_modelmeta().custom_metadata_map
        if CARD_PROPERTY not in properties:
            raise LeafnetError(f"{file} was not written by `leafnet export`, so it holds no class names.")
        self.card = ModelCard.from_json(properties[CARD_PROPERTY], file)

    def __call__(self, pixels: np.ndarray, traits: np.ndarray) -> Outputs:
        if not traits.size:  # A graph that takes traits reads zeros as a photo that is used whole.
            traits = np.zeros((len(pixels), TRAIT_COUNT), np.float32)
        given = {"pixels": pixels, "traits": traits}
        inputs = {each.name: np.ascontiguousarray(given[each.name]) for each in self.session.get_inputs()}
        names = [each.name for each in self.session.get_outputs()]
        return Outputs(**dict(zip(names, self.session.run(None, inputs), strict=True)))
