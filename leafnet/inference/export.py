"""A model as one ONNX file, with its card inside."""

import json
import logging
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch

from leafnet.data.synthetic import sample_leaves
from leafnet.errors import LeafnetError
from leafnet.files import atomic_file
from leafnet.inference.engines import CARD_PROPERTY, OnnxEngine, is_exported, model_file
from leafnet.inference.references import REFERENCES_PROPERTY, References
from leafnet.inference.torch_engine import Graph, TorchEngine
from leafnet.overwrite import check_overwrite
from leafnet.preprocessing import Preprocessing

TOLERANCE = 2e-3
STEPS_PROPERTY = "preprocessing"
STRIP_ROWS = 64


def export(model: str | Path, output: str | Path, references: bool = False) -> float:
    """Write `output`, but only if it scores as the checkpoint does. Returns the greatest relative difference.

    The graph maps `pixels`, uint8 `[images, size, size, 3]`, to `logits`, `similarity` and `embedding`. Its
    metadata holds the model's card under `leafnet`, and the steps that make `pixels` under `preprocessing`. A model
    that finds leaves also takes their `traits`. With `references`, the file holds a few pictures of each class.
    """
    file, output = model_file(model), Path(output)
    if is_exported(file):
        raise LeafnetError(f"{file} is exported already. Give the run folder or checkpoint that it came from.")
    if not is_exported(output):
        raise LeafnetError(f"{output} should end in .onnx, which is how `predict` recognises it.")
    check_overwrite(output)
    engine = TorchEngine(file, "cpu")
    preprocessing = engine.card.preprocessing
    photos = [preprocessing.prepare(leaf) for leaf in sample_leaves(3)]
    pixels = preprocessing.centre(np.concatenate([photo.squares for photo in photos]))
    traits = np.concatenate([photo.traits for photo in photos])
    expected = {name: output for name, output in engine(pixels, traits)._asdict().items() if output is not None}
    inputs = {"pixels": pixels}
    if preprocessing.find_leaves and getattr(engine.network, "leaf_pooling", False):
        inputs["traits"] = traits

    for name in ("torch.onnx", "onnxscript", "onnx_ir"):
        logging.getLogger(name).setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            program = torch.onnx.export(
                Graph(engine.network).eval(),
                tuple(torch.tensor(values[:2]) for values in inputs.values()),
                input_names=list(inputs),
                output_names=list(expected),
                dynamic_shapes=({0: "images"},) * len(inputs),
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
    program.model.metadata_props[STEPS_PROPERTY] = json.dumps(preprocessing_steps(preprocessing))
    if references:
        program.model.metadata_props[REFERENCES_PROPERTY] = References.open(model).to_property()
    proto = program.model_proto
    _trim_triangular_weights(proto.graph)
    _halve_rounded_weights(proto.graph)
    contents = proto.SerializeToString()

    found = OnnxEngine(output, contents)(pixels, traits)._asdict()
    difference = max(float(np.abs(found[name] - b).max() / max(np.abs(b).max(), 1)) for name, b in expected.items())
    if not difference <= TOLERANCE:
        raise LeafnetError(f"The export differs from {file} by {difference:.2g}, so it was not written.")
    with atomic_file(output) as target:
        target.write(contents)
    return difference


def _trim_triangular_weights(graph: onnx.GraphProto) -> None:
    """Store each whitening as strips of rows, without their leading zeros. The graph joins them again as it loads."""
    for weight in [each for each in graph.initializer if len(each.dims) == 2 and min(each.dims) > STRIP_ROWS]:
        matrix = onnx.numpy_helper.to_array(weight)
        if np.tril(matrix, -1).any():
            continue
        nodes = []
        for start in range(0, len(matrix), STRIP_ROWS):
            name, strip = f"{weight.name}.{start}", matrix[start : start + STRIP_ROWS, start:]
            parts = {f"{name}.strip": strip, f"{name}.pads": np.array([0, matrix.shape[1] - strip.shape[1], 0, 0])}
            graph.initializer.extend(onnx.numpy_helper.from_array(part, key) for key, part in parts.items())
            nodes.append(onnx.helper.make_node("Pad", list(parts), [name]))
        nodes.append(onnx.helper.make_node("Concat", [node.output[0] for node in nodes], [weight.name], axis=0))
        for place, node in enumerate(nodes):
            graph.node.insert(place, node)
        graph.initializer.remove(weight)


def _halve_rounded_weights(graph: onnx.GraphProto) -> None:
    """Store in two bytes each float32 weight that loses nothing by it. The graph widens them again as it loads."""
    for weight in graph.initializer:
        if weight.data_type != onnx.TensorProto.FLOAT or len(weight.raw_data) < 4096:
            continue
        halves = np.frombuffer(weight.raw_data, "<u2").reshape(-1, 2)
        if not halves[:, 0].any():
            name, weight.name = weight.name, f"{weight.name}.bf16"
            weight.raw_data, weight.data_type = halves[:, 1].tobytes(), onnx.TensorProto.BFLOAT16
            graph.node.insert(0, onnx.helper.make_node("Cast", [weight.name], [name], to=onnx.TensorProto.FLOAT))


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
    if preprocessing.find_leaves:
        note = "leafnet.Identifier(model).card.preprocessing.prepare gives `pixels` and `traits`."
        note += " The next steps are for a photo used whole."
        steps.insert(0, {"step": "find_leaves", "note": note})
    margin, kept = preprocessing.margin, preprocessing.image_size
    note = "Give the graph these RGB values from 0 to 255. It scales and normalises them itself."
    return [*steps, {"step": "crop", "left": margin, "top": margin, "size": [kept, kept], "note": note}]
