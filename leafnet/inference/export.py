"""A model as one ONNX file, with its card inside."""

import json
import logging
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import torch

from leafnet.data.synthetic import sample_leaves
from leafnet.errors import LeafnetError
from leafnet.files import atomic_file, check_overwrite
from leafnet.inference.engines import CARD_PROPERTY, OnnxEngine, Outputs, is_exported, model_file
from leafnet.inference.torch_engine import TorchEngine
from leafnet.preprocessing import Preprocessing

TOLERANCE = 2e-3
STEPS_PROPERTY = "preprocessing"


def export(model: str | Path, output: str | Path) -> float:
    """Write `output`, but only if it scores as the checkpoint does. Returns the greatest relative difference.

    The graph maps `pixels`, uint8 `[images, size, size, 3]`, to `logits`, `similarity` and `embedding`. Its
    metadata holds the model's card under `leafnet`, and the steps that make `pixels` under `preprocessing`.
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
    program.model.metadata_props[STEPS_PROPERTY] = json.dumps(preprocessing_steps(engine.card.preprocessing))
    contents = program.model_proto.SerializeToString()

    found = OnnxEngine(output, contents)(pixels)
    difference = max(float(np.abs(a - b).max() / max(np.abs(b).max(), 1)) for a, b in zip(found, expected, strict=True))
    if not difference <= TOLERANCE:
        raise LeafnetError(f"The export differs from {file} by {difference:.2g}, so it was not written.")
    with atomic_file(output) as target:
        target.write(contents)
    return difference


def preprocessing_steps(preprocessing: Preprocessing) -> list[dict[str, Any]]:
    """What `Preprocessing.load` does, in order, for a program that has only the exported file."""
    side, framing = preprocessing.stored_size, preprocessing.framing
    fitted = f"max(1, round_half_to_even(length * ({side} / longer_side))), for the width and for the height"
    size = fitted if framing == "pad" else [side, side]
    steps: list[dict[str, Any]] = [
        {
            "step": "decode",
            "pixels": "8 bits a channel, with transparency laid on white",
            "jpeg_draft_size": size,
            "note": "A JPEG is decoded at the least of 1/8, 1/4, 1/2 and full size that covers jpeg_draft_size, as by "
            "Pillow's Image.draft.",
        },
        {
            "step": "resize",
            "size": size,
            "box": "the central square, with its edges not rounded" if framing == "crop" else "the whole image",
            "filter": "bilinear",
            "antialias": True,
            "reducing_gap": 3,
            "note": "Pillow's Image.resize(size, BILINEAR, box, reducing_gap), on uint8 pixels.",
        },
        {"step": "to_srgb", "note": "From the embedded ICC profile, if there is one. Grey becomes three channels."},
        {"step": "turn_upright", "note": "By the EXIF orientation."},
    ]
    if framing == "pad":
        fill = "each channel's median over the first and last rows and columns (corners twice), rounded down"
        steps.append({"step": "pad", "size": [side, side], "offset": f"floor(({side} - length) / 2)", "fill": fill})
    margin, kept = preprocessing.margin, preprocessing.image_size
    note = "Give the graph these RGB values from 0 to 255. It scales and normalises them itself."
    return [*steps, {"step": "crop", "left": margin, "top": margin, "size": [kept, kept], "note": note}]
