"""A model as one ONNX file, with its card inside."""

import logging
import warnings
from pathlib import Path

import numpy as np
import torch

from leafnet.data.synthetic import sample_leaves
from leafnet.errors import LeafnetError
from leafnet.files import atomic_file, check_overwrite
from leafnet.inference.engines import CARD_PROPERTY, OnnxEngine, Outputs, is_exported, model_file
from leafnet.inference.torch_engine import TorchEngine

TOLERANCE = 2e-3


def export(model: str | Path, output: str | Path) -> float:
    """Write `output`, but only if it scores as the checkpoint does. Returns the greatest relative difference.

    The graph maps `pixels`, uint8 `[images, size, size, 3]`, to `logits`, `similarity` and `embedding`.
    """
    file, output = model_file(model), Path(output)
    if is_exported(file):
        raise LeafnetError(f"{file} is exported already. Give the run folder or checkpoint that it came from.")
    if not is_exported(output):
        raise LeafnetError(f"{output} should end in .onnx, which is how `predict` recognises it.")
    check_overwrite(output)
    engine = TorchEngine(file, "cpu")
    pixels = np.stack([engine.card.preprocessing.load(leaf) for leaf in sample_leaves(3)])
    expected = engine(pixels)

    for name in ("torch.onnx", "onnxscript", "onnx_ir"):
        logging.getLogger(name).setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            program = torch.onnx.export(
                engine.scorer,
                (torch.tensor(pixels[:2]),),
                input_names=["pixels"],
                output_names=Outputs._fields,
                dynamic_shapes=({0: "images"},),
                dynamo=True,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        raise LeafnetError(f"torch cannot export this network. Predict from {file} instead. ({error})") from error
    assert program is not None
    # The exporter notes the source file of every node, which would give away paths on this machine.
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()
    program.model.metadata_props[CARD_PROPERTY] = engine.card.without_images().to_json()
    contents = program.model_proto.SerializeToString()

    found = OnnxEngine(output, contents)(pixels)
    difference = max(float(np.abs(a - b).max() / max(np.abs(b).max(), 1)) for a, b in zip(found, expected, strict=True))
    if not difference <= TOLERANCE:
        raise LeafnetError(f"The export differs from {file} by {difference:.2g}, so it was not written.")
    with atomic_file(output) as target:
        target.write(contents)
    return difference
