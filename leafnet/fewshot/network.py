"""The frozen network, which classifies by its prototypes."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import interpolate, pad

from leafnet.fewshot.head import PrototypeHead
from leafnet.fewshot.pooling import KIND_BLOCKS, Block, coverage_of, pool_blade, pool_leaf, pool_whole
from leafnet.leaves.traits import CUT_OUT, GROUND_COLOUR, IS_LEAF, LEAF_COLOUR, OUTLINE, OUTLINE_PARTS, TRAIT_COUNT
from leafnet.nn.backbones import Backbone

# In CIELAB. Without colour, an edge is traced by lightness alone, and is ragged where that differs little.
LEAST_CHROMA, LEAST_GREY_CONTRAST = 2.0, 35.0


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
        steady: For each block, whether it counts for a square with no sure edge. It comes with `widths`.
        blades: With `leaf_pooling`, use `pool_blade`. Formats 3 and 4 had `pool_leaf`, and their steady blocks were
            those to lean on in another set-up.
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
        blades: bool = True,
    ) -> None:
        built = nn.ModuleList(Backbone(name, size) for name, size in backbones).eval()
        if not widths:
            widths, steady = _measure_blocks(built, class_tokens, leaf_pooling)
        pooled_blocks = range(len(widths) - (len(OUTLINE_PARTS) if leaf_pooling else 0))
        super().__init__(classes, widths, pooled_blocks[KIND_BLOCKS] or pooled_blocks if leaf_pooling else None)
        self.pooled_widths = widths[: len(pooled_blocks)]
        self.backbones: Any = built
        self.views, self.class_tokens, self.leaf_pooling = views, class_tokens, leaf_pooling
        self.steady, self.blades = steady, blades

    def spec(self) -> dict[str, Any]:
        spec = {
            "kind": "prototypes",
            "backbones": [[backbone.spec, backbone.image_size] for backbone in self.backbones],
            "views": self.views,
            "widths": self.widths,
            "class_tokens": self.class_tokens,
        }
        leaves = {"leaf_pooling": True, "steady": self.steady, "blades": self.blades}
        return spec | leaves if self.leaf_pooling else spec

    def train(self, mode: bool = True) -> PrototypeNetwork:
        """Always in evaluation mode: frozen weights alone would leave BatchNorm's statistics moving."""
        return super().train(False)

    def traits_or_zeros(self, images: Tensor, traits: Tensor | None) -> Tensor:
        """An image without traits is taken as a photo that is used whole."""
        if traits is None or not traits.shape[1]:
            return torch.zeros(images.shape[0], TRAIT_COUNT, device=images.device)
        return traits

    def stages(self, images: Tensor) -> list[list[Tensor]]:
        """Each backbone's maps, with a class token as a map of one pixel."""
        return [_stages(images, backbone, self.class_tokens) for backbone in self.backbones]

    def blocks(self, stages: list[list[Tensor]], coverage: Tensor) -> list[Block]:
        return [block for place, maps in enumerate(stages) for block in self._pool(maps, coverage, place)]

    def _pool(self, maps: list[Tensor], coverage: Tensor, place: int) -> list[Block]:
        if not self.leaf_pooling:
            return pool_whole(maps)
        return pool_blade(maps, coverage, place == 0) if self.blades else pool_leaf(maps, coverage)

    def backbone_features(self, images: Tensor, coverage: Tensor, place: int, backbones: Any = None) -> Tensor:
        """`[batch, width]` joined blocks of the backbone at `place`. `backbones` stand in for the network's own."""
        maps = _stages(images, (backbones or self.backbones)[place], self.class_tokens)
        return torch.cat([block.features for block in self._pool(maps, coverage, place)], dim=1)

    def trust(self, traits: Tensor) -> Tensor:
        """`[batch, blocks]`: every block counts for a leaf with a sure edge, and only the steady ones for any other."""
        if not (self.steady and self.blades):
            return traits.new_ones(traits.shape[0], len(self.widths))
        steady = torch.tensor(self.steady, device=traits.device)
        # A model with no weight on the outline learnt from no cut-out leaf, so its weights suit such squares already.
        return (steady | _has_sure_edge(traits) | (self.block_weights[-1] == 0)).float()

    def score_squares(self, features: Tensor, traits: Tensor) -> dict[str, Tensor]:
        """`score` for the `[batch, views, width]` features of squares with these traits."""
        scores = self.score(features.mean(dim=1), self.trust(traits))
        if self.steady and not self.blades:
            cosines = self._block_cosines(scores["embedding"], self.bank.prototypes)
            steady = [block for block, is_steady in zip(cosines, self.steady, strict=True) if is_steady]
            scores["steady_logits"] = self.block_weights.sum() * torch.stack(steady).mean(dim=0)
        return scores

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
        posed, masks = (
            torch.cat([view_of(part, view) for view in range(views)]) for part in (images, coverage_of(traits))
        )
        features = torch.cat(
            [self.backbone_features(posed, masks, place) for place in range(len(self.backbones))], dim=1
        )
        return self.with_outline(features.unflatten(0, (views, -1)).transpose(0, 1), traits)

    def forward(self, images: Tensor, traits: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Logits and embeddings."""
        scores = self.score_squares(self.pooled(images, traits), self.traits_or_zeros(images, traits))
        return scores["logits"], scores["embedding"]

    @torch.no_grad()
    def load_head(self, head: PrototypeHead) -> None:
        """Take what was fitted. `head` may lack the last blocks, which then get no weight."""
        self.block_weights.copy_(pad(head.block_weights, (0, len(self.widths) - len(head.widths))))
        for own, fitted in zip(self.whitenings, head.whitenings, strict=False):
            own.load_state_dict(fitted.state_dict())
        self.set_classes(pad(head.class_means, (0, self.width - head.width)), head.class_counts)


def _has_sure_edge(traits: Tensor) -> Tensor:
    """`[batch, 1]` marks of the leaves that were cut out, from a photo in colour or from a ground of another grey."""
    leaf, ground = traits[:, LEAF_COLOUR], traits[:, GROUND_COLOUR]
    has_colour = (leaf[:, 1:].abs() + ground[:, 1:].abs()).amax(dim=1, keepdim=True) > LEAST_CHROMA
    stands_out = (leaf[:, :1] - ground[:, :1]).abs() > LEAST_GREY_CONTRAST
    return (traits[:, IS_LEAF] == CUT_OUT) & (has_colour | stands_out)


def _stages(images: Tensor, backbone: Any, class_tokens: bool) -> list[Tensor]:
    images, size = images / 255 if images.dtype == torch.uint8 else images, backbone.image_size
    scaled = images if size == images.shape[-1] else interpolate(images, size, mode="bilinear", antialias=True)
    maps, tokens = backbone.stages(scaled)
    tokens = [token[:, :, None, None] for token in tokens]
    return tokens if tokens and class_tokens else maps + tokens[-1:]


@torch.no_grad()
def _measure_blocks(backbones: Any, class_tokens: bool, leaf_pooling: bool) -> tuple[list[int], list[bool] | None]:
    """The blocks' widths and, with leaf pooling, which of them are steady."""
    images, traits = torch.zeros(1, 3, backbones[0].image_size, backbones[0].image_size), torch.zeros(1, TRAIT_COUNT)
    blocks = []
    for place, backbone in enumerate(backbones):
        backbone.measure_width()  # Refuses a size that the backbone cannot take, and says why.
        maps = _stages(images, backbone, class_tokens)
        blocks += pool_blade(maps, coverage_of(traits), place == 0) if leaf_pooling else pool_whole(maps)
    if leaf_pooling:
        blocks += [Block(traits[:, part], steady=False) for part in OUTLINE_PARTS]
    return [block.features.shape[1] for block in blocks], [block.steady for block in blocks] if leaf_pooling else None
