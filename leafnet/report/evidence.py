"""Heat maps of what in a picture raised a class's score."""

from pathlib import Path

import numpy as np
import torch
from PIL import Image

from leafnet.checkpoint import Network
from leafnet.fewshot.network import PrototypeNetwork, pool_stage
from leafnet.preprocessing import Preprocessing
from leafnet.report.pictures import SIDE, thumbnail


def evidence(network: Network, pixels: np.ndarray, label: int) -> np.ndarray | None:
    """`[SIDE, SIDE]` from 0 to 1: where the feature maps raise the class's score (gradient times activation).

    None for a network whose classifier does not read a feature map directly.
    """
    images = torch.tensor(pixels[None]).permute(0, 3, 1, 2)
    with torch.no_grad():
        stages = network.stages(images) if isinstance(network, PrototypeNetwork) else network.backbone.stages(images)[0]
    if isinstance(network, PrototypeNetwork):
        stages = [stage.clone().requires_grad_() for stage in stages]
        with torch.enable_grad():
            pooled = torch.cat([block for stage in stages for block in pool_stage(stage)], dim=1)
            gradients = torch.autograd.grad(network.bank(network.embed(pooled))[0, label], stages)
    elif stages[-1].shape[1] == network.width:
        weights = network.classifier.weight.detach()
        stages, gradients = stages[-1:], ((weights[label] - weights.mean(dim=0))[:, None, None],)
    else:
        return None
    heat = torch.zeros(1, 1, SIDE, SIDE)
    for stage, gradient in zip(stages, gradients, strict=True):
        # Measured from the map's own mean, so that what is the same everywhere is no evidence for anywhere.
        shares = ((stage - stage.mean(dim=(2, 3), keepdim=True)) * gradient).detach().sum(dim=1, keepdim=True)
        coarse = torch.nn.functional.adaptive_avg_pool2d(shares * shares.numel(), min(14, shares.shape[-1]))
        heat += torch.nn.functional.interpolate(coarse, SIDE, mode="bicubic")
    return (heat.clamp(min=0) / heat.max())[0, 0].numpy() if heat.max() > 0 else None


def heat_map(network: Network, preprocessing: Preprocessing, file: Path | None, label: int) -> np.ndarray | None:
    """What the network saw, in grey, with the evidence in orange."""
    if file is None or thumbnail(file) is None:
        return None
    pixels = preprocessing.load(file)
    if (heat := evidence(network, pixels, label)) is None:
        return None
    grey = np.asarray(Image.fromarray(pixels).resize((SIDE, SIDE)).convert("L"))[..., None]
    strength = 0.85 * heat[..., None]
    return (grey * (1 - strength) + np.array([255, 90, 0]) * strength).astype(np.uint8)
