"""Reading and writing checkpoints. They hold tensors and plain values only, so loading one runs no code."""

import io
import json
import pickle
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from leafnet.card import ModelCard
from leafnet.decision.held_out import HeldOut
from leafnet.errors import LeafnetError, listing
from leafnet.fewshot.network import PrototypeNetwork
from leafnet.files import atomic_file
from leafnet.migrations import FORMAT, check_format, migrate_checkpoint
from leafnet.nn.network import LinearNetwork

CARD_KEY = "_extra_state"  # Where torch keeps what a module's `get_extra_state` returns.
PREFIX = "network."

Network = LinearNetwork | PrototypeNetwork


def build_network(classes: int, kind: str, **spec: Any) -> Network:
    """The architecture that a network's `spec()` described, with random weights, channels last."""
    network = PrototypeNetwork(classes, **spec) if kind == "prototypes" else LinearNetwork(classes, **spec)
    return network.to(memory_format=torch.channels_last)


def card_tensor(card: ModelCard) -> Tensor:
    """The card as bytes, so that it goes wherever a state dict goes."""
    return _as_tensor(card.to_json().encode())


def _as_tensor(contents: bytes) -> Tensor:
    return torch.frombuffer(bytearray(contents), dtype=torch.uint8)


def card_of(state: Mapping[str, Any], source: object = "The checkpoint") -> ModelCard:
    return ModelCard.from_json(_card_text(state, source), source)


def _card_text(state: Mapping[str, Any], source: object) -> bytes:
    if not isinstance(state.get(CARD_KEY), Tensor):
        raise LeafnetError(f"{source} was not written by leafnet. For a backbone's weights, use --model.weights.")
    return state[CARD_KEY].cpu().numpy().tobytes()


def network_state(state: Mapping[str, Any]) -> dict[str, Tensor]:
    """The network's own state dict, out of a checkpoint's."""
    return {key.removeprefix(PREFIX): value for key, value in state.items() if key.startswith(PREFIX)}


def weights_checksum(state: Mapping[str, Tensor]) -> int:
    """Changes with any weight, and is the same on every device: the bits are added as integers, which is exact."""
    sums = [tensor.detach().float().view(torch.int32).sum() for tensor in state.values()]
    return hash(tuple(torch.stack(sums).tolist()))


def _is_broken(value: Tensor) -> bool:
    """Whether it is not finite. An attention mask, which holds only 0 and minus infinity, is meant to be so."""
    if value.sum().isfinite():  # Many times quicker than testing each number.
        return False
    return not value.isfinite().all() and not ((value == 0) | value.isneginf()).all()


def write_checkpoint(checkpoint: Mapping[str, Any], file: Path) -> None:
    state = network_state(checkpoint["state_dict"])
    if broken := [name for name, value in state.items() if isinstance(value, Tensor) and _is_broken(value)]:
        raise LeafnetError(
            f"The model holds NaN or infinite values, in {listing(broken, 3)}, so it was not saved. Check the "
            "backbone's weights and, in training, lower the learning rate."
        )
    contents = io.BytesIO()
    torch.save(checkpoint, contents)  # Written straight to a full disk, torch would hide the cause.
    with atomic_file(file) as output:
        output.write(contents.getbuffer())


def read_checkpoint(file: Path) -> dict[str, Any]:
    if not file.is_file():
        raise LeafnetError(f"{file} does not exist. Check the path; a run has a checkpoint after its first epoch.")
    if not zipfile.is_zipfile(file):
        raise LeafnetError(f"{file} is cut short, or is not a checkpoint. Copy it again, or delete it and refit.")
    try:
        checkpoint = torch.load(file, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise LeafnetError(f"{file} holds objects that could run code, so it is not loaded.") from error
    except Exception as error:  # A damaged file fails in many ways.
        raise LeafnetError(f"{file} is damaged ({error}). Copy it again, or delete it and refit.") from error
    migrate(checkpoint if isinstance(checkpoint, dict) else {}, file)
    return checkpoint


def migrate(checkpoint: dict[str, Any], file: Path) -> None:
    """Bring the checkpoint that was read from `file` up to the present format, in place."""
    card = json.loads(_card_text(checkpoint.get("state_dict", {}), file))
    check_format(card.get("format"), file)
    if card["format"] < FORMAT:
        settings = checkpoint.setdefault("hyper_parameters", {})
        set_held_out(checkpoint, migrate_checkpoint(card, settings, held_out_of(checkpoint), file))
        checkpoint["state_dict"][CARD_KEY] = _as_tensor(json.dumps(card).encode())


def held_out_of(checkpoint: Mapping[str, Any]) -> HeldOut | None:
    """A frozen model's cross-validated scores of the leaves that it has learnt."""
    return HeldOut.from_bytes(checkpoint["held_out"].cpu().numpy().tobytes()) if "held_out" in checkpoint else None


def set_held_out(checkpoint: dict[str, Any], held_out: HeldOut | None) -> None:
    if held_out:
        checkpoint["held_out"] = _as_tensor(held_out.to_bytes())


class SavedModel(NamedTuple):
    network: Network
    card: ModelCard
    held_out: HeldOut | None = None


class _NoRandomWeights(torch.overrides.TorchFunctionMode):
    """Layers that are built inside it get zeros. Drawing their weights would take longer than loading them."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if getattr(function, "__name__", "") in ("uniform_", "normal_", "kaiming_uniform_", "erfinv_"):
            weight = args[0] if args else kwargs["tensor"]
            if isinstance(weight, torch.nn.Parameter):
                weight.detach().zero_()
                return weight
        return function(*args, **kwargs)


def load_model(file: Path) -> SavedModel:
    """The model of a checkpoint, ready to evaluate. It needs no data, no hub and none of the criterion's code."""
    checkpoint = read_checkpoint(file)
    card = card_of(checkpoint["state_dict"], file)
    with _NoRandomWeights():
        network = build_network(len(card.taxonomy), **card.network)
    try:
        network.load_state_dict(network_state(checkpoint["state_dict"]))
    except RuntimeError as error:
        raise LeafnetError(
            f"The weights in {file} do not fit its network. If the backbone is your own class, undo any edit to it. "
            f"({' '.join(str(error).split())[:300]})"
        ) from error
    return SavedModel(network.eval(), card, held_out_of(checkpoint))


def save_model(model: SavedModel, file: Path) -> None:
    """A checkpoint of the model alone, with no training state."""
    state = {CARD_KEY: card_tensor(model.card), **model.network.state_dict(prefix=PREFIX)}
    # Lightning refuses a checkpoint that names no version of it.
    checkpoint = {"state_dict": state, "pytorch-lightning_version": "2.6.0"}
    if model.card.network["kind"] == "prototypes":
        checkpoint["hyper_parameters"] = {"frozen": {"views": model.card.training_views}}
    set_held_out(checkpoint, model.held_out)
    write_checkpoint(checkpoint, file)
