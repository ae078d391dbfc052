"""From a backbone's maps to blocks of features."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import avg_pool2d, interpolate

from leafnet.leaves.traits import COVERAGE, COVERAGE_SIDE

# Of `pool_leaf`'s blocks, those that best tell another kind of leaf from another camera: the middle map's margin and
# spread, and the last map's blade and margin.
KIND_BLOCKS = slice(2, 6)


class Block(NamedTuple):
    """`[batch, width]` features. A `steady` block holds where the leaf's edge is unsure, and among other leaves."""

    features: Tensor
    steady: bool


def _spread(stage: Tensor) -> Tensor:
    return ((stage - stage.mean(dim=(2, 3), keepdim=True)).square().mean(dim=(2, 3)) + 1e-12).sqrt()


def pool_whole(stages: list[Tensor]) -> list[Block]:
    """Each channel's mean, spread and peak over each map. The last two tell a strong local pattern from a faint one."""
    blocks = []
    for stage in stages:
        parts = [stage.mean(dim=(2, 3))]
        if stage.shape[2] * stage.shape[3] > 1:
            parts += [_spread(stage), stage.amax(dim=(2, 3))]
        blocks += [Block(part, stage is stages[-1]) for part in parts]
    return blocks


def coverage_of(traits: Tensor) -> Tensor:
    """`[batch, 1, side, side]`: how much of each cell is leaf. It is all 0 for a photo that is used whole."""
    return traits[:, COVERAGE].reshape(-1, 1, COVERAGE_SIDE, COVERAGE_SIDE)


def pool_leaf(stages: list[Tensor], coverage: Tensor) -> list[Block]:
    """The last three maps' means over the blade; the last two's means along the margin, and spreads; and any tokens.

    The first map is left out, since it holds the light more than the plant.
    """
    maps = _maps(stages)[-3:]
    coarse = avg_pool2d(coverage, 2)
    blocks = []
    for depth, stage in enumerate(maps, start=3 - len(maps)):
        parts = [_weighted_mean(stage, coverage)]
        if depth > 0:
            parts += [_weighted_mean(stage, coarse * (1 - coarse)), _spread(stage)]
        blocks += [Block(part, depth > 0 and part is parts[0]) for part in parts]
    return blocks + pool_whole(_tokens(stages))


def pool_blade(stages: list[Tensor], coverage: Tensor, is_first: bool) -> list[Block]:
    """For the first backbone, `pool_leaf` and the last map's plain mean and peak, which need no outline at all.

    A further backbone is a second opinion: any tokens, and its last map's mean over the blade and its peak.
    """
    blocks = pool_leaf(stages, coverage) if is_first else pool_whole(_tokens(stages))
    for last in _maps(stages)[-1:]:
        mean = last.mean(dim=(2, 3)) if is_first else _weighted_mean(last, coverage)
        blocks += [Block(mean, steady=True), Block(last.amax(dim=(2, 3)), steady=False)]
    return blocks


def _maps(stages: list[Tensor]) -> list[Tensor]:
    return [stage for stage in stages if stage.shape[2] * stage.shape[3] > 1]


def _tokens(stages: list[Tensor]) -> list[Tensor]:
    return [stage for stage in stages if stage.shape[2] * stage.shape[3] == 1]


def _weighted_mean(stage: Tensor, weights: Tensor) -> Tensor:
    """Weights that are all 0 give the plain mean."""
    while weights.shape[-1] >= 2 * stage.shape[-1] and weights.shape[-1] % 2 == 0:
        weights = avg_pool2d(weights, 2)
    if weights.shape[2:] != stage.shape[2:]:
        weights = interpolate(weights, stage.shape[2:], mode="bilinear")
    weights = weights + 1e-3
    return torch.einsum("bchw,bhw->bc", stage, weights[:, 0]) / weights.sum(dim=(2, 3))
