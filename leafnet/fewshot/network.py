"""The frozen network, which classifies by its prototypes."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import interpolate, normalize

from leafnet.fewshot.pooling import Block, coverage_of, pool_leaf, pool_whole
from leafnet.fewshot.whitening import Whitening
from leafnet.leaves.traits import CURVATURE, IS_LEAF, OUTLINE, OUTLINE_PARTS, TRAIT_COUNT
from leafnet.nn.backbones import Backbone
from leafnet.nn.prototypes import PrototypeBank


def view_of(images: Tensor, view: int) -> Tensor:
    """One of a square's eight symmetries: no turn, a half turn, the two quarter turns, then those four mirrored.

    The first 1, 2, 4 or 8 are each closed under composition, so their mean is the same for any of those poses.
    """
    posed = images.flip(-1) if view & 4 else images
    posed = posed.transpose(-2, -1).flip(-1) if view & 2 else posed
    return posed.flip(-2, -1) if view & 1 else posed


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
        leaf_pooling: Pool over the blade and the margin, and add three blocks that describe the outline.
        steady: For each block, whether it changes little with the camera. It comes with `widths`.
    """

    block_weights: Tensor
    class_means: Tensor
    class_counts: Tensor

    def __init__(
        self,
        classes: int,
        backbones: Sequence[tuple[Any, int]],
        views: int = 1,
        widths: list[int] | None = None,
        class_tokens: bool = False,
        leaf_pooling: bool = False,
        steady: list[bool] | None = None,
    ) -> None:
        super().__init__()
        self.backbones: Any = nn.ModuleList(Backbone(name, size) for name, size in backbones).eval()
        self.views, self.class_tokens, self.leaf_pooling = views, class_tokens, leaf_pooling
        self.widths, self.steady = (widths, steady) if widths else self._measure_blocks()
        self.width = sum(self.widths)
        self.whitenings: Any = nn.ModuleList(Whitening(width) for width in self.widths)
        self.bank = PrototypeBank(classes, self.width)
        self.register_buffer("block_weights", torch.ones(len(self.widths)))
        self.register_buffer("class_means", torch.zeros(classes, self.width))
        self.register_buffer("class_counts", torch.zeros(classes))

    @torch.no_grad()
    def _measure_blocks(self) -> tuple[list[int], list[bool] | None]:
        for backbone in self.backbones:
            backbone.measure_width()  # Refuses a size that the backbone cannot take, and says why.
        images = torch.zeros(1, 3, self.backbones[0].image_size, self.backbones[0].image_size)
        traits = self.traits_or_zeros(images, None)
        blocks = self.blocks(self.stages(images), coverage_of(traits))
        if self.leaf_pooling:
            blocks += [Block(traits[:, part], steady=part == CURVATURE) for part in OUTLINE_PARTS]
        steady = [block.steady for block in blocks] if self.leaf_pooling else None
        return [block.features.shape[1] for block in blocks], steady

    def spec(self) -> dict[str, Any]:
        spec = {
            "kind": "prototypes",
            "backbones": [[backbone.spec, backbone.image_size] for backbone in self.backbones],
            "views": self.views,
            "widths": self.widths,
            "class_tokens": self.class_tokens,
        }
        return spec | {"leaf_pooling": True, "steady": self.steady} if self.leaf_pooling else spec

    def train(self, mode: bool = True) -> "PrototypeNetwork":
        """Always in evaluation mode: frozen weights alone would leave BatchNorm's statistics moving."""
        return super().train(False)

    def traits_or_zeros(self, images: Tensor, traits: Tensor | None) -> Tensor:
        """An image without traits is taken as a photo that is used whole."""
        if traits is None or not traits.shape[1]:
            return torch.zeros(images.shape[0], TRAIT_COUNT, device=images.device)
        return traits

    def stages(self, images: Tensor, backbones: Any = None) -> list[list[Tensor]]:
        """Each backbone's maps, with a class token as a map of one pixel."""
        images = images / 255 if images.dtype == torch.uint8 else images
        found = []
        for backbone in backbones or self.backbones:
            size = backbone.image_size
            scaled = images if size == images.shape[-1] else interpolate(images, size, mode="bilinear", antialias=True)
            maps, tokens = backbone.stages(scaled)
            tokens = [token[:, :, None, None] for token in tokens]
            found.append(tokens if tokens and self.class_tokens else maps + tokens[-1:])
        return found

    def blocks(self, stages: list[list[Tensor]], coverage: Tensor) -> list[Block]:
        pooled = [pool_leaf(maps, coverage) if self.leaf_pooling else pool_whole(maps) for maps in stages]
        return [block for blocks in pooled for block in blocks]

    def backbone_features(self, images: Tensor, coverage: Tensor, backbones: Any = None) -> Tensor:
        """`[batch, width]` joined blocks, without the outline's. `backbones` stand in for the network's own."""
        return torch.cat([block.features for block in self.blocks(self.stages(images, backbones), coverage)], dim=1)

    @torch.no_grad()
    def centre_outlines(self, traits: np.ndarray) -> None:
        """Before a fit: have the mean of these squares' outlines stand in where a photo has none."""
        if self.leaf_pooling and traits[:, IS_LEAF].any():
            mean = traits.mean(axis=0, where=traits[:, IS_LEAF] > 0, dtype=np.float64)
            for whitening, columns in zip(self.whitenings[-len(OUTLINE_PARTS) :], OUTLINE_PARTS, strict=True):
                whitening.centre.copy_(torch.from_numpy(mean[columns]))

    def with_outline(self, features: Tensor, traits: Tensor) -> Tensor:
        """Add the outline's blocks to `[batch, views, width]`. Without a leaf they are the centre: no evidence."""
        if not self.leaf_pooling:
            return features
        centre = torch.cat([whitening.centre for whitening in self.whitenings[-len(OUTLINE_PARTS) :]])
        outline = torch.where(traits[:, IS_LEAF] > 0, traits[:, OUTLINE], centre)
        return torch.cat([features, outline[:, None].expand(-1, features.shape[1], -1)], dim=2)

    def pooled(self, images: Tensor, traits: Tensor | None = None, views: int | None = None) -> Tensor:
        """`[batch, views, width]`: the joined blocks of each view, before whitening."""
        traits, views = self.traits_or_zeros(images, traits), views or self.views
        posed = [torch.cat([view_of(part, view) for view in range(views)]) for part in (images, coverage_of(traits))]
        return self.with_outline(self.backbone_features(*posed).unflatten(0, (views, -1)).transpose(0, 1), traits)

    def embed(self, pooled: Tensor) -> Tensor:
        """`[batch, width]` joined blocks to unit-length features."""
        shares = (self.block_weights / self.block_weights.sum()).sqrt()
        blocks = zip(self.whitenings, pooled.split(self.widths, dim=1), strict=True)
        # A block that is at its centre but for rounding must stay near 0, and not be stretched to unit length.
        parts = [shares[b] * normalize(whiten(block), dim=1, eps=1e-2) for b, (whiten, block) in enumerate(blocks)]
        return normalize(torch.cat(parts, dim=1), dim=1)

    def forward(self, images: Tensor, traits: Tensor | None = None) -> tuple[Tensor, Tensor]:
        return self.classify(self.pooled(images, traits))

    def classify(self, pooled: Tensor) -> tuple[Tensor, Tensor]:
        """Logits and features, from `[batch, views, width]`."""
        features = self.embed(pooled.mean(dim=1))
        return self.block_weights.sum() * self.bank(features), features

    def steady_logits(self, features: Tensor) -> Tensor:
        """The logits that the steady blocks alone would give, with even weights."""
        assert self.steady is not None
        blocks = zip(
            features.split(self.widths, 1), self.bank.prototypes.split(self.widths, 1), self.steady, strict=True
        )
        cosines = [normalize(own, eps=1e-4) @ normalize(known, eps=1e-4).T for own, known, steady in blocks if steady]
        return self.block_weights.sum() * torch.stack(cosines).mean(dim=0)

    @torch.no_grad()
    def set_classes(self, means: Tensor, counts: Tensor) -> None:
        """Make the bank from `[classes, width]` class means. A class without images gets a prototype of zeros."""
        self.class_means, self.class_counts = means.to(self.class_means), counts.to(self.class_counts)
        self.bank.prototypes = self.embed(self.class_means) * (self.class_counts[:, None] > 0)
