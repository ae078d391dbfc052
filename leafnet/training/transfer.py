"""Starting from the backbone of an earlier run, with other classes or another image size."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from torch import Tensor

from leafnet.card import ModelCard
from leafnet.checkpoint import load_model
from leafnet.errors import LeafnetError
from leafnet.nn.architectures import Architecture
from leafnet.runs import RunFolder
from leafnet.saved_card import saved_card


@dataclass
class EarlierBackbone:
    """The first backbone of a saved model. `state` is that of its `body`, and `card` the whole model's."""

    architecture: Architecture
    state: dict[str, Tensor]
    card: ModelCard


def earlier_backbone(weights: str | None) -> EarlierBackbone | None:
    """The backbone of the run or checkpoint that `weights` names, or None for any other file."""
    if weights is None:
        return None
    path = Path(weights).expanduser()
    if RunFolder(path).is_run():
        path = RunFolder(path).model
    elif path.is_dir():
        raise LeafnetError(f"{path} is not a run folder. For a timm model's folder: --model.backbone local-dir:{path}")
    elif saved_card(path) is None:
        return None
    network, card, _ = load_model(path)
    backbone = network.backbones[0]
    return EarlierBackbone(replace(backbone.architecture, vit_tokens_only=False), backbone.body.state_dict(), card)


def earlier_backbone_name(weights: str | Path | None) -> str | None:
    """The name alone. None too if that run has gone, since a model that was made from it must still open."""
    if weights is None:
        return None
    path = Path(weights).expanduser()
    card = saved_card(RunFolder(path).checkpoint if path.is_dir() else path)
    if card is None:
        return None
    spec = first_backbone(card.network)
    return spec if isinstance(spec, str) else spec["name"]


def first_backbone(network: dict[str, Any]) -> Any:
    """The `spec` of the backbone that `--model.backbone` chose, in a card's description of a network."""
    return network["backbone"] if "backbone" in network else network["backbones"][0][0]


def with_first_backbone(network: dict[str, Any], backbone: Architecture) -> dict[str, Any]:
    if "backbone" in network:
        return network | {"backbone": backbone}
    (_, size), *others = network["backbones"]
    return network | {"backbones": [(backbone, size), *others]}
