"""A researcher's own file. Tests copy it into a working folder under another name."""

import os
import signal

import torch
from lightning.pytorch import Callback, LightningDataModule
from torch.utils.data import DataLoader, TensorDataset

from leafnet import Preprocessing, Taxonomy


class CentreLoss(torch.nn.Module):
    """Has parameters, dropout, and takes everything on offer."""

    def __init__(self, strength: float = 0.1):
        super().__init__()
        self.strength = strength

    def setup(self, taxonomy, width):
        self.centres = torch.nn.Parameter(torch.zeros(len(taxonomy), width))

    def forward(self, logits, features, labels, bank, taxonomy):
        assert bank(features).shape[1] == len(taxonomy)
        pull = torch.nn.functional.dropout(features - self.centres[labels]).square().mean()
        return torch.nn.functional.cross_entropy(logits, labels) + self.strength * pull


class Noise(LightningDataModule):
    """Plain DataLoaders, with an odd number of test images."""

    def __init__(self, classes: str = "abc"):
        super().__init__()
        self.taxonomy, self.preprocessing = Taxonomy.flat(classes), Preprocessing(32)
        images = torch.rand(17, 3, 32, 32, generator=torch.Generator().manual_seed(0))
        labels = torch.tensor([classes.index(sorted(classes)[row % 3]) for row in range(17)])
        self.train, self.test = TensorDataset(images[:12], labels[:12]), TensorDataset(images[12:], labels[12:])

    def train_dataloader(self):
        return DataLoader(self.train, 2, shuffle=True)

    def test_dataloader(self):
        return DataLoader(self.test, 2)


class Crash(Callback):
    """Ends the run in its second epoch, in the way that the variable CRASH names."""

    def on_train_batch_end(self, trainer, pl_module, outputs, batch, batch_idx):
        how = os.environ.get("CRASH")
        if how and (trainer.current_epoch, batch_idx) == (1, 1) and trainer.global_rank == trainer.world_size - 1:
            if how == "kill":
                os.kill(os.getpid(), getattr(signal, "SIGKILL", signal.SIGTERM))
            raise ZeroDivisionError


class TurnsNaN(torch.nn.Module):
    calls = 0

    def forward(self, logits, labels):
        self.calls += 1
        return torch.nn.functional.cross_entropy(logits, labels) * (torch.nan if self.calls > 9 else 1)
