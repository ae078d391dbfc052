"""The baselines: what one would write with torch, torchvision and timm alone. It imports nothing of leafnet's.

As a script it predicts: `python plain.py BACKBONE WEIGHTS SIZE PATH`.
"""

import os
import sys
from pathlib import Path

import timm
import torch
from PIL import Image
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from torch.utils.data import DataLoader
from torchvision import transforms


class Photos(torch.utils.data.Dataset):
    """The PEL paper's transforms, on each image as it is read."""

    def __init__(self, files, size, training):
        turn, flip = ([step] * training for step in (transforms.RandomRotation(15), transforms.RandomHorizontalFlip()))
        steps = [transforms.Resize((size * 8 // 7,) * 2), *turn, transforms.CenterCrop(size), *flip]
        steps += [transforms.ToTensor(), transforms.Normalize(IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD)]
        self.files, self.transform = files, transforms.Compose(steps)

    def __len__(self):
        return len(self.files)

    def __getitem__(self, row):
        return self.transform(Image.open(self.files[row]).convert("RGB")), row % 2


def predict(backbone, weights, size, path):
    network = timm.create_model(backbone, num_classes=2).eval()
    network.load_state_dict(torch.load(weights))
    files = sorted(Path(path).rglob("*.jpg")) if Path(path).is_dir() else [path]
    loader = DataLoader(Photos(files, int(size), False), 8, num_workers=os.cpu_count() if len(files) > 1 else 0)
    with torch.inference_mode():
        for images, _ in loader:
            print(network(images).softmax(dim=1).max(dim=1))


if __name__ == "__main__":
    predict(*sys.argv[1:])
