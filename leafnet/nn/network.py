"""The network that is trained by gradient descent."""

from typing import Any

from torch import Tensor, nn

from leafnet.nn.architectures import BackboneSource
from leafnet.nn.backbones import Backbone
from leafnet.nn.prototypes import PrototypeBank


class LinearNetwork(nn.Module):
    """A backbone and a linear classifier, which map images to `(logits, features)`. The bank follows the features."""

    def __init__(self, classes: int, backbone: BackboneSource, image_size: int, width: int | None = None) -> None:
        super().__init__()
        self.backbone = Backbone(backbone, image_size)
        self.width = width or self.backbone.measure_width()
        self.classifier = nn.Linear(self.width, classes)
        self.bank = PrototypeBank(classes, self.width)

    @property
    def backbones(self) -> list[Backbone]:
        return [self.backbone]

    def spec(self) -> dict[str, Any]:
        backbone = self.backbone
        return {"kind": "linear", "backbone": backbone.spec, "image_size": backbone.image_size, "width": self.width}

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        features = self.backbone(images)
        return self.classifier(features), features
