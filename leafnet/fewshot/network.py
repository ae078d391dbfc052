"""The frozen network, which classifies by its prototypes."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import interpolate, pad

from leafnet.fewshot.head import PrototypeHead
from leafnet.fewshot.pooling import KIND_BLOCKS, Block, coverage_of, pool_leaf, pool_whole
from leafnet.leaves.traits import CURVATURE, IS_LEAF, OUTLINE, OUTLINE_PARTS, TRAIT_COUNT
from leafnet.nn.backbones import Backbone


def view_of(images: Tensor, view: int) -> Tensor:
    """One of a square's eight symmetries: no turn, a half turn, the two quarter turns, then those four mirrored.

    The first 1, 2, 4 or 8 are each closed under composition, so their mean is the same for any of those poses.
    """
    posed = images.flip(-1) if view & 4 else images
    posed = posed.transpose(-2, -1).flip(-1) if view & 2 else posed
    return posed.flip(-2, -1) if view & 1 else posed


class PrototypeNetwork(PrototypeHead):
    """Frozen backbones in front of a `PrototypeHead`. Each pooled stage, averaged over the views, is a block.

    Args:
        classes: The number of classes.
        backbones: Each backbone's name, with the size that images are scaled to for it.
        views: How many of the eight symmetries are averaged.
        widths: The blocks' widths. By default they are measured.
        class_tokens: Take a transformer's class token at four depths, instead of its patches and last class token.
        leaf_pooling: Pool over the blade and the margin, and add three blocks that describe the outline.
        steady: For each block, whether it changes little with the camera. It comes with `widths`.
    """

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
        built = nn.ModuleList(Backbone(name, size) for name, size in backbones).eval()
        if not widths:
            widths, steady = _measure_blocks(built, class_tokens, leaf_pooling)
        pooled_blocks = range(len(widths) - (len(OUTLINE_PARTS) if leaf_pooling else 0))
        super().__init__(classes, widths, steady, pooled_blocks[KIND_BLOCKS] or pooled_blocks if leaf_pooling else None)
        self.pooled_widths = widths[: len(pooled_blocks)]
        self.backbones: Any = built
        self.views, self.class_tokens, self.leaf_pooling = views, class_tokens, leaf_pooling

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
        return _stages(images, backbones or self.backbones, self.class_tokens)

    def blocks(self, stages: list[list[Tensor]], coverage: Tensor) -> list[Block]:
        return _blocks(stages, coverage, self.leaf_pooling)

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

    def forward(self, images: Tensor, traits: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Logits and embeddings."""
        scores = self.score(self.pooled(images, traits).mean(dim=1))
        return scores["logits"], scores["embedding"]

    @torch.no_grad()
    def load_head(self, head: PrototypeHead) -> None:
        """Take what was fitted. `head` may lack the last blocks, which then get no weight."""
        self.block_weights.copy_(pad(head.block_weights, (0, len(self.widths) - len(head.widths))))
        for own, fitted in zip(self.whitenings, head.whitenings, strict=False):
            own.load_state_dict(fitted.state_dict())
        self.set_classes(pad(head.class_means, (0, self.width - head.width)), head.class_counts)


def _stages(images: Tensor, backbones: Any, class_tokens: bool) -> list[list[Tensor]]:
    images = images / 255 if images.dtype == torch.uint8 else images
    found = []
    for backbone in backbones:
        size = backbone.image_size
        scaled = images if size == images.shape[-1] else interpolate(images, size, mode="bilinear", antialias=True)
        maps, tokens = backbone.stages(scaled)
        tokens = [token[:, :, None, None] for token in tokens]
        found.append(tokens if tokens and class_tokens else maps + tokens[-1:])
    return found


def _blocks(stages: list[list[Tensor]], coverage: Tensor, leaf_pooling: bool) -> list[Block]:
    return [block for maps in stages for block in (pool_leaf(maps, coverage) if leaf_pooling else pool_whole(maps))]


@torch.no_grad()
def _measure_blocks(backbones: Any, class_tokens: bool, leaf_pooling: bool) -> tuple[list[int], list[bool] | None]:
    """The blocks' widths and, with leaf pooling, which of them are steady."""
    for backbone in backbones:
        backbone.measure_width()  # Refuses a size that the backbone cannot take, and says why.
    images, traits = torch.zeros(1, 3, backbones[0].image_size, backbones[0].image_size), torch.zeros(1, TRAIT_COUNT)
    blocks = _blocks(_stages(images, backbones, class_tokens), coverage_of(traits), leaf_pooling)
    if leaf_pooling:
        blocks += [Block(traits[:, part], steady=part == CURVATURE) for part in OUTLINE_PARTS]
    return [block.features.shape[1] for block in blocks], [block.steady for block in blocks] if leaf_pooling else None
