"""Running a checkpoint."""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from leafnet.checkpoint import Network, load_network
from leafnet.inference.engines import Outputs
from leafnet.nn.devices import exact_float32, find_device


class Scorer(nn.Module):
    """From uint8 `[images, size, size, 3]` to the fields of `Outputs`. This is also the graph that is exported."""

    def __init__(self, network: Network) -> None:
        super().__init__()
        self.network = network

    def forward(self, pixels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        logits, features = self.network(pixels.permute(0, 3, 1, 2).float() / 255)
        return logits, self.network.bank(features), nn.functional.normalize(features, dim=1)


class TorchEngine:
    def __init__(self, file: Path, device: str | None = None) -> None:
        self.device = find_device(device)
        self.batch_size = 4 if self.device.type == "cpu" else 32
        self.network, self.card = load_network(file)
        self.scorer = Scorer(self.network).eval().to(self.device)

    @torch.inference_mode()
    def __call__(self, pixels: np.ndarray) -> Outputs:
        with exact_float32(self.device):
            outputs = self.scorer(torch.tensor(pixels, device=self.device))
        return Outputs(*(output.cpu().numpy() for output in outputs))
