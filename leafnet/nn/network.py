"""The network that is trained by gradient descent."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn

from leafnet.nn.architectures import BackboneSource
from leafnet.nn.backbones import Backbone
from leafnet.nn.prototypes import PrototypeBank


class Output(NamedTuple):
    """What the network makes of a batch.

    Attributes:
        logits: `[batch, classes]`.
        features: `[batch, width]`, which the classifier reads.
        maps: If asked for, up to four `[batch, channels, height, width]` maps, from shallow to deep.
        tokens: With the maps, a plain transformer's last `[batch, tokens, channels]`, any class token first.
    """

    logits: Tensor
    features: Tensor
    maps: Sequence[Tensor] = ()
    tokens: Tensor | None = None

    def split(self, sizes: list[int]) -> list[Output]:
        """One output for each run of images."""
        tokens = [None] * len(sizes) if self.tokens is None else self.tokens.split(sizes)
        parts = zip(tokens, *(each.split(sizes) for each in (self.logits, self.features, *self.maps)), strict=True)
        return [Output(logits, features, maps, own_tokens) for own_tokens, logits, features, *maps in parts]


class LinearNetwork(nn.Module):
    """A backbone and a linear classifier, which map images to `(logits, features)`. The bank follows the features.

    Args:
        classes: The number of classes.
        backbone: What `Backbone` takes as its name.
        image_size: The side of the input.
        width: The width of the features. By default it is measured.
        stages: Join the pooled outputs of this many of the backbone's last stages, and standardise each channel.
            Earlier stages keep the texture and the margin, which the last has learnt to ignore. By default the
            features are the backbone's own.

    >>> LinearNetwork(classes=5, backbone="resnet18", image_size=64, stages=3).width  # 128 + 256 + 512
    896
    """

    def __init__(
        self,
        classes: int,
        backbone: BackboneSource,
        image_size: int,
        width: int | None = None,
        stages: int | None = None,
    ) -> None:
        super().__init__()
        self.backbone, self.stages = Backbone(backbone, image_size), stages
        self.width = width or self.backbone.measure_width(stages or 1)
        self.norm = FeatureNorm(self.width, affine=False) if stages else nn.Identity()
        self.classifier = nn.Linear(self.width, classes)
        self.bank = PrototypeBank(classes, self.width)

    @property
    def backbones(self) -> list[Backbone]:
        return [self.backbone]

    def spec(self) -> dict[str, Any]:
        backbone = self.backbone
        spec = {"kind": "linear", "backbone": backbone.spec, "image_size": backbone.image_size, "width": self.width}
        return spec | {"stages": self.stages} if self.stages else spec

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        features = self.norm(self.backbone(images, self.stages or 1))
        return self.classifier(features), features

    def with_maps(self, images: Tensor) -> Output:
        """The same pass, with the backbone's maps and tokens where timm gives them."""
        pooled, maps, tokens = self.backbone.with_maps(images, self.stages or 1)
        features = self.norm(pooled)
        return Output(self.classifier(features), features, maps, tokens)


class FeatureNorm(nn.BatchNorm1d):
    """BatchNorm that takes a training batch of one image too, by its running statistics."""

    def forward(self, features: Tensor) -> Tensor:
        if self.training and features.shape[0] == 1:
            return nn.functional.batch_norm(features, self.running_mean, self.running_var, eps=self.eps)
        return super().forward(features)
