"""The finder's network: a small U-Net of dense convolutions, which a CPU trains far faster than depthwise ones."""

import torch
from torch import nn
from torch.nn import functional

WIDTHS = (16, 32, 64, 112, 160)  # At strides 2, 4, 8, 16 and 32.
SCENE_FACTS = 2  # A plain ground, and a living plant.


def convolution(inputs, outputs, kernel=3, stride=1, is_linear=False):
    layers = [nn.Conv2d(inputs, outputs, kernel, stride, (kernel - 1) // 2, bias=False), nn.BatchNorm2d(outputs)]
    return nn.Sequential(*layers, *([] if is_linear else [nn.ReLU(inplace=True)]))


class Residual(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.branch = nn.Sequential(convolution(width, width), convolution(width, width, is_linear=True))
        nn.init.constant_(self.branch[1][1].weight, 0.3)

    def forward(self, maps):
        return functional.relu(maps + self.branch(maps), inplace=True)


class Up(nn.Module):
    def __init__(self, coarse, fine):
        super().__init__()
        self.narrow, self.mix = nn.Conv2d(coarse, fine, 1), convolution(fine, fine)

    def forward(self, coarse, skip):
        return self.mix(functional.interpolate(self.narrow(coarse), scale_factor=2.0) + skip)


class FinderNetwork(nn.Module):
    """From `[n, 3, h, w]` RGB of 0 to 255, with sides that are multiples of 32, and the ground's colour `[n, 3]`.

    It gives logits: of tissue `[n, 1, h, w]`; of envelopes, contacts and other objects `[n, 3, h / 2, w / 2]`; and of
    the scene's facts `[n, 2]`.
    """

    def __init__(self):
        super().__init__()
        a, b, c, d, e = WIDTHS
        self.down = nn.ModuleList(
            [
                convolution(8, a, kernel=4, stride=2),
                nn.Sequential(convolution(a, b, stride=2), convolution(b, b)),
                nn.Sequential(convolution(b, c, stride=2), Residual(c)),
                nn.Sequential(convolution(c, d, stride=2), Residual(d), Residual(d)),
                nn.Sequential(convolution(d, e, stride=2), Residual(e), Residual(e)),
            ]
        )
        self.place = nn.Conv2d(2, c, 1)
        self.context = nn.Sequential(nn.Conv2d(e, e, 1), nn.ReLU(), nn.Conv2d(e, e, 1))
        self.up = nn.ModuleList([Up(e, d), Up(d, c), Up(c, b)])
        self.finest, self.tissue = Up(b, a), nn.Sequential(nn.Conv2d(a, 4, 1), nn.PixelShuffle(2))
        self.instances = nn.Sequential(convolution(b, b), nn.Conv2d(b, 3 * 4, 1), nn.PixelShuffle(2))
        self.scene = nn.Conv2d(e, SCENE_FACTS, 1)

    def forward(self, pixels, ground):
        maps, skips = inputs(pixels, ground), []
        for level, stage in enumerate(self.down):
            if level == 3:  # On the plant, the leaf that a photo is of lies near its middle.
                maps = maps + self.place(coordinates(maps))
            maps = stage(maps)
            skips.append(maps)
        whole = self.context(maps.mean((2, 3), keepdim=True))
        maps = maps + whole
        for stage, skip in zip(self.up, skips[-2:0:-1], strict=True):
            maps = stage(maps, skip)
        return self.tissue(self.finest(maps, skips[0])), self.instances(maps), self.scene(whole).flatten(1)


def inputs(pixels, ground):
    """`[n, 8, h, w]`: the colours, their log ratios to the ground's, and how far they differ in hue and in light.

    The ratios show at once that a hole is bare ground, that a shadow has the ground's hue, and that cream does not.
    """
    red, green, blue = ((pixels + 12) / (ground[:, :, None, None] + 12)).log().contiguous().unbind(1)
    light, warmth, tint = (red + green + blue) / 3, red - blue, green - (red + blue) / 2
    differences = [2 * light, 5 * warmth, 6 * tint, 5 * light.abs(), 6 * (warmth.abs() + tint.abs())]
    squashed = functional.softsign(torch.stack(differences, 1))
    return torch.cat([pixels.contiguous() / 64 - 2, 3 * squashed], 1).contiguous(memory_format=torch.channels_last)


def coordinates(maps):
    """`[1, 2, h, w]`: each cell's x and y, from -1 to 1."""
    ones = torch.ones_like(maps[:1, :1], dtype=torch.float32)
    return torch.cat([(2 * ones.cumsum(axis) - 1) / ones.sum(axis, keepdim=True) - 1 for axis in (3, 2)], 1)
