"""The plain script that leafnet is measured against: `python probe.py TRAIN.csv TEST.csv`.

Logistic regression on DINOv2-S's standardised class token, with timm, in float32, at 224 px and batch 8.
"""

import csv
import sys
from pathlib import Path

import timm
import torch
from PIL import Image
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from torchvision import transforms

network = timm.create_model("vit_small_patch14_dinov2.lvd142m", pretrained=True, num_classes=0, img_size=224).eval()
normalise = transforms.Normalize(IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD)
transform = transforms.Compose([transforms.Resize((224, 224)), transforms.ToTensor(), normalise])


@torch.inference_mode()
def read(table):
    rows, features = list(csv.DictReader(Path(table).read_text(encoding="utf-8-sig").splitlines())), []
    for start in range(0, len(rows), 8):
        images = [transform(Image.open(row["path"]).convert("RGB")) for row in rows[start : start + 8]]
        features.append(network(torch.stack(images)))
    return torch.cat(features).numpy(), [row["label"] for row in rows]


model = make_pipeline(StandardScaler(), LogisticRegression(max_iter=2000)).fit(*read(sys.argv[1]))
print(model.score(*read(sys.argv[2])))
