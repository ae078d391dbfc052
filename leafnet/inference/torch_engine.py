"""Running a network with torch."""

import copy
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from leafnet.checkpoint import Network, load_model
from leafnet.fewshot.cache import FeatureCache
from leafnet.fewshot.extraction import Extractor
from leafnet.fewshot.network import PrototypeNetwork
from leafnet.inference.engines import Outputs
from leafnet.nn.devices import exact_float32, find_device


def _outputs(network: Network, images: Tensor, traits: Tensor | None, extract: Any = None) -> dict[str, Tensor]:
    """The fields of `Outputs`. `extract` stands in for a frozen network's own `pooled`."""
    if isinstance(network, PrototypeNetwork):
        traits = network.traits_or_zeros(images, traits)
        return network.score_squares((extract or network.pooled)(images, traits), traits)
    logits, features = network(images)
    return {"logits": logits, "similarity": network.bank(features), "embedding": nn.functional.normalize(features)}


class Graph(nn.Module):
    """What is exported: from uint8 `[images, size, size, 3]`, and any traits, to the fields of `Outputs`."""

    def __init__(self, network: Network) -> None:
        super().__init__()
        self.network = network

    def forward(self, pixels: Tensor, traits: Tensor | None = None) -> tuple[Tensor, ...]:
        images = pixels.permute(0, 3, 1, 2).float() / 255
        return tuple(_outputs(self.network, images, traits).values())


class Scorer:
    """Gives what `Graph` gives, in float32 on any device. A frozen network takes its faster path, and the `cache`."""

    def __init__(self, network: Network, cache: FeatureCache | None = None) -> None:
        if network.bank.prototypes.dtype != torch.float32:  # It was trained in a true half or double precision.
            network = copy.deepcopy(network).float()
        self.network = network
        self.extract = Extractor(network, cache) if isinstance(network, PrototypeNetwork) else None

    @torch.no_grad()
    def __call__(self, images: Tensor, traits: Tensor) -> Outputs:
        """Score `[images, 3, size, size]`."""
        with exact_float32(images.device):
            outputs = _outputs(self.network, images, traits, self.extract)
        return Outputs(**{name: output.cpu().numpy() for name, output in outputs.items()})


class TorchEngine:
    """It keeps nothing of the photos that it is shown, so it uses no feature cache."""

    def __init__(self, file: Path, device: str | None = None) -> None:
        self.device = find_device(device)
        self.network, self.card, self.held_out = load_model(file)
        self.scorer = Scorer(self.network.to(self.device))
        on_cpu = 8 * torch.get_num_threads() if self.scorer.extract else 4
        self.batch_size = on_cpu if self.device.type == "cpu" else 64

    def __call__(self, pixels: np.ndarray, traits: np.ndarray) -> Outputs:
        images = torch.tensor(pixels, device=self.device).permute(0, 3, 1, 2)
        return self.scorer(images, torch.tensor(traits, device=self.device))
