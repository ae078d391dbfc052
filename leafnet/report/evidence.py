"""Heat maps of what in a picture raised a class's score."""

from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from leafnet.checkpoint import Network
from leafnet.fewshot.network import PrototypeNetwork
from leafnet.fewshot.pooling import coverage_of
from leafnet.preprocessing import Preprocessing
from leafnet.report.pictures import SIDE, thumbnail


def evidence(network: Network, pixels: np.ndarray, label: int, traits: np.ndarray | None = None) -> np.ndarray | None:
    """`[SIDE, SIDE]` from 0 to 1: where the feature maps raise the class's score (gradient times activation).

    None for a network whose classifier does not read a feature map directly.
    """
    images = torch.tensor(pixels[None]).permute(0, 3, 1, 2)
    if isinstance(network, PrototypeNetwork):
        pairs = _through_prototypes(network, images, None if traits is None else torch.tensor(traits[None]), label)
    else:
        with torch.no_grad():
            stage = network.backbone.stages(images)[0][-1]
        if stage.shape[1] != (width := network.backbone.measure_width()):
            return None
        weights = network.classifier.weight.detach()[:, -width:]
        if network.stages:
            weights = weights / network.get_buffer("norm.running_var")[-width:].sqrt()
        pairs = [(stage, (weights[label] - weights.mean(dim=0))[:, None, None])]
    heat = torch.zeros(1, 1, SIDE, SIDE)
    for stage, gradient in pairs:
        # Measured from the map's own mean, so that what is the same everywhere is no evidence for anywhere.
        shares = ((stage - stage.mean(dim=(2, 3), keepdim=True)) * gradient).detach().sum(dim=1, keepdim=True)
        coarse = torch.nn.functional.adaptive_avg_pool2d(shares * shares.numel(), min(14, shares.shape[-1]))
        heat += torch.nn.functional.interpolate(coarse, SIDE, mode="bicubic")
    return (heat.clamp(min=0) / heat.max())[0, 0].numpy() if heat.max() > 0 else None


def _through_prototypes(
    network: PrototypeNetwork, images: Tensor, traits: Tensor | None, label: int
) -> list[tuple[Tensor, Tensor]]:
    """Each map that the prototypes read, with the gradient of the class's cosine."""
    traits = network.traits_or_zeros(images, traits)
    with torch.no_grad():
        stages = [[stage.clone().requires_grad_() for stage in maps] for maps in network.stages(images)]
    with torch.enable_grad():
        features = torch.cat([block.features for block in network.blocks(stages, coverage_of(traits))], dim=1)
        embedding = network.embed(network.with_outline(features[:, None], traits)[:, 0], network.trust(traits))
        network.bank(embedding)[0, label].backward()
    return [(stage, stage.grad) for maps in stages for stage in maps if stage.grad is not None]


def heat_map(network: Network, preprocessing: Preprocessing, file: Path | None, label: int) -> np.ndarray | None:
    """What the network saw, in grey, with the evidence in orange."""
    if file is None or thumbnail(file) is None:
        return None
    photo = preprocessing.prepare(file)
    pixels = preprocessing.centre(photo.squares[0])
    if (heat := evidence(network, pixels, label, photo.traits[0])) is None:
        return None
    grey = np.asarray(Image.fromarray(pixels).resize((SIDE, SIDE)).convert("L"))[..., None]
    strength = 0.85 * heat[..., None]
    return (grey * (1 - strength) + np.array([255, 90, 0]) * strength).astype(np.uint8)
