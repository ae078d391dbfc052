"""The frozen network, which classifies by its prototypes."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import interpolate, normalize

from leafnet.fewshot.whitening import Whitening
from leafnet.nn.backbones import Backbone
from leafnet.nn.prototypes import PrototypeBank


def view_of(images: Tensor, view: int) -> Tensor:
    """One of a square's eight symmetries: no turn, a half turn, the two quarter turns, then those four mirrored.

    The first 1, 2, 4 or 8 are each closed under composition, so their mean is the same for any of those poses.
    """
    posed = images.flip(3) if view & 4 else images
    posed = posed.transpose(2, 3).flip(3) if view & 2 else posed
    return posed.flip(2, 3) if view & 1 else posed


def pool_stage(stage: Tensor) -> list[Tensor]:
    """Each channel's mean, spread and peak over a map. The last two tell a strong local pattern from a faint one."""
    mean = stage.mean(dim=(2, 3), keepdim=True)
    if stage.shape[2] * stage.shape[3] == 1:
        return [mean.flatten(1)]
    return [mean.flatten(1), ((stage - mean).square().mean(dim=(2, 3)) + 1e-12).sqrt(), stage.amax(dim=(2, 3))]


class PrototypeNetwork(nn.Module):
    """Frozen backbones, with the bank as the classifier.

    Each pooled stage is a block `x_b`, averaged over the views. With a whitening `W_b` and a weight `w_b` for each,

        feature = concat(sqrt(w_b / sum(w)) * unit(W_b(x_b))),    logits = sum(w) * cos(feature, prototypes)

    A class's prototype is that same feature of its mean `x`. The means are kept, so more images can be added later.

    Args:
        classes: The number of classes.
        backbones: Each backbone's name, with the size that images are scaled to for it.
        views: How many of the eight symmetries are averaged.
        widths: The blocks' widths. By default they are measured.
        class_tokens: Take a transformer's class token at four depths, instead of its patches and last class token.
    """

    block_weights: Tensor
    class_means: Tensor
    class_counts: Tensor

    def __init__(
        self,
        classes: int,
        backbones: Sequence[tuple[str, int]],
        views: int = 1,
        widths: list[int] | None = None,
        class_tokens: bool = False,
    ) -> None:
        super().__init__()
        self.backbones: Any = nn.ModuleList(Backbone(name, size) for name, size in backbones).eval()
        self.views, self.class_tokens = views, class_tokens
        self.widths = widths or self._measure_widths()
        self.width = sum(self.widths)
        self.whitenings: Any = nn.ModuleList(Whitening(width) for width in self.widths)
        self.bank = PrototypeBank(classes, self.width)
        self.register_buffer("block_weights", torch.ones(len(self.widths)))
        self.register_buffer("class_means", torch.zeros(classes, self.width))
        self.register_buffer("class_counts", torch.zeros(classes))

    @torch.no_grad()
    def _measure_widths(self) -> list[int]:
        for backbone in self.backbones:
            backbone.measure_width()  # Refuses a size that the backbone cannot take, and says why.
        size = self.backbones[0].image_size
        return [block.shape[1] for block in self.blocks(torch.zeros(1, 3, size, size))]

    def spec(self) -> dict[str, Any]:
        backbones = [[backbone.name, backbone.image_size] for backbone in self.backbones]
        return {
            "kind": "prototypes",
            "backbones": backbones,
            "views": self.views,
            "widths": self.widths,
            "class_tokens": self.class_tokens,
        }

    def train(self, mode: bool = True) -> "PrototypeNetwork":
        """Always in evaluation mode: frozen weights alone would leave BatchNorm's statistics moving."""
        return super().train(False)

    def stages(self, images: Tensor) -> list[Tensor]:
        """Every backbone's maps, with a class token as a map of one pixel."""
        images = images / 255 if images.dtype == torch.uint8 else images
        found: list[Tensor] = []
        for backbone in self.backbones:
            size = backbone.image_size
            scaled = images if size == images.shape[-1] else interpolate(images, size, mode="bilinear", antialias=True)
            maps, tokens = backbone.stages(scaled)
            tokens = [token[:, :, None, None] for token in tokens]
            found += tokens if tokens and self.class_tokens else maps + tokens[-1:]
        return found

    def blocks(self, images: Tensor) -> list[Tensor]:
        return [block for stage in self.stages(images) for block in pool_stage(stage)]

    def pooled(self, images: Tensor, views: int | None = None) -> Tensor:
        """`[batch, views, width]`: the joined blocks of each view, before whitening."""
        posed = [view_of(images, view) for view in range(views or self.views)]
        # A CPU is quickest on small batches and a GPU on large. An export would repeat the backbones for each batch.
        batches = posed if images.is_cpu and not torch.compiler.is_exporting() else [torch.cat(posed)]
        joined = torch.cat([torch.cat(self.blocks(batch), dim=1) for batch in batches])
        return joined.unflatten(0, (len(posed), -1)).transpose(0, 1)

    def embed(self, pooled: Tensor) -> Tensor:
        """`[batch, width]` joined blocks to unit-length features."""
        shares = (self.block_weights / self.block_weights.sum()).sqrt()
        blocks = zip(self.whitenings, pooled.split(self.widths, dim=1), strict=True)
        return torch.cat([shares[b] * normalize(whiten(block), dim=1) for b, (whiten, block) in enumerate(blocks)], 1)

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        features = self.embed(self.pooled(images).mean(dim=1))
        return self.block_weights.sum() * self.bank(features), features

    @torch.no_grad()
    def set_classes(self, means: Tensor, counts: Tensor) -> None:
        """Make the bank from `[classes, width]` class means. A class without images gets a prototype of zeros."""
        self.class_means, self.class_counts = means.to(self.class_means), counts.to(self.class_counts)
        self.bank.prototypes = self.embed(self.class_means) * (self.class_counts[:, None] > 0)
