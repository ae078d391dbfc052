"""Random augmentation of whole batches on the device, with a draw for each image."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
from torch import Tensor
from torchvision.transforms.v2.functional import rgb_to_grayscale

from leafnet.errors import LeafnetError


@dataclass
class Augmentation:
    """The ranges that each image's transform is drawn from. The defaults are the PEL paper's.

    Args:
        rotation: Up to this many degrees either way.
        flip: Mirror half of the images, left to right.
        translation: Up to this share of the side, along each axis.
        scale: The least and greatest zoom.
        shear: Up to this many degrees either way, along the horizontal.
        interpolation: `bicubic` keeps fine teeth and veins as sharp as they are in scoring. By default, bilinear.
        fill: `edge` repeats the picture's edge where a transform uncovers the frame. By default, that is black.
        color_jitter: Brightness, contrast and saturation each change by up to this share.

    >>> Augmentation(rotation=10, scale=(0.8, 1.2)).draw(4, np.random.default_rng(0)).shape
    torch.Size([4, 2, 3])
    """

    rotation: float = 15.0
    flip: bool = True
    translation: float = 0.0
    scale: tuple[float, float] = (1.0, 1.0)
    shear: float = 0.0
    interpolation: Literal["bilinear", "bicubic"] | None = None
    fill: Literal["black", "edge"] | None = None
    color_jitter: float = 0.0

    def __post_init__(self) -> None:
        if self.interpolation not in (None, "bilinear", "bicubic") or self.fill not in (None, "black", "edge"):
            raise LeafnetError("The augmentation's interpolation is bilinear or bicubic, and its fill black or edge.")
        if not 0 <= self.color_jitter <= 1:
            raise LeafnetError(f"color_jitter is {self.color_jitter}; it must be from 0 to 1.")

    def draw(self, count: int, random: np.random.Generator) -> Tensor:
        """`[count, 2, 3]` maps from a point of the output to the point of the input that it shows, both in -1..1."""
        angle = np.radians(random.uniform(-self.rotation, self.rotation, count))
        slant = np.tan(np.radians(random.uniform(-self.shear, self.shear, count)))
        zoom = random.uniform(*self.scale, count)
        shift = 2 * random.uniform(-self.translation, self.translation, (count, 2, 1))
        mirror = np.where(self.flip & (random.random(count) < 0.5), -1.0, 1.0)
        cos, sin = np.cos(angle), np.sin(angle)
        # The inverse of: mirror, shear, rotate, zoom; then shift.
        entries = np.array([[mirror * (cos + slant * sin), mirror * (sin - slant * cos)], [-sin, cos]]) / zoom
        linear = np.moveaxis(entries, -1, 0)
        return torch.from_numpy(np.concatenate([linear, -linear @ shift], axis=2).astype(np.float32))

    def draw_colors(self, count: int, random: np.random.Generator) -> Tensor:
        """`[count, 3]` factors of brightness, contrast and saturation."""
        jitter = self.color_jitter
        return torch.from_numpy(random.uniform(1 - jitter, 1 + jitter, (count, 3)).astype(np.float32))

    def apply(self, images: Tensor, maps: Tensor, colors: Tensor, size: int) -> Tensor:
        """`[batch, 3, side, side]` uint8 to `[batch, 3, size, size]` floats from 0 to 1, by each image's draws."""
        warped = warp(images, maps, size, self.interpolation or "bilinear", self.fill or "black")
        return jitter_colors(warped, colors) if self.color_jitter else warped


def jitter_colors(images: Tensor, factors: Tensor) -> Tensor:
    """torchvision's brightness, contrast and saturation, in that order, by `[batch, 3]` factors."""
    brightness, contrast, saturation = factors[:, :, None, None].split(1, dim=1)
    images = (images * brightness).clamp_(0, 1)
    images = rgb_to_grayscale(images).mean(dim=(2, 3), keepdim=True).lerp(images, contrast).clamp_(0, 1)
    return rgb_to_grayscale(images).lerp(images, saturation).clamp_(0, 1)


def transform_each(images: Tensor, transforms: Sequence[Callable[[Tensor], Tensor]]) -> Tensor:
    """Apply a user's transforms image by image, since torchvision's draw only once for a whole batch."""
    results = []
    for image in images:
        for transform in transforms:
            image = transform(image)
        if not (isinstance(image, Tensor) and image.is_floating_point() and image.shape == images.shape[1:]):
            found = f"{image.dtype} {list(image.shape)}" if isinstance(image, Tensor) else type(image).__name__
            raise LeafnetError(f"The transform must return floats of shape {list(images.shape[1:])}, not {found}.")
        results.append(image)
    return torch.stack(results)


def warp(images: Tensor, maps: Tensor, size: int, interpolation: str = "bilinear", fill: str = "black") -> Tensor:
    """Apply each image's map and take the central `size` pixels, in one resampling.

    `images` is `[batch, 3, side, side]` uint8, and the result `[batch, 3, size, size]` floats from 0 to 1.
    """
    # In bf16 the grid would be off by more than a pixel.
    with torch.autocast(images.device.type, enabled=False):
        steps = (torch.arange(size, device=images.device) * 2 + 1 - size) / images.shape[-1]
        across, down, origin = maps[:, :, None, None].unbind(dim=-1)
        # Built as two planes: with x and y as the last axis, the sums would not vectorise.
        grid = (across * steps + (down * steps[:, None] + origin)).permute(0, 2, 3, 1)
        planes = images.to(torch.float32, memory_format=torch.contiguous_format)
        padding = "border" if fill == "edge" else "zeros"
        if images.device.type == "mps" and (interpolation, padding) != ("bilinear", "zeros"):
            planes, grid = planes.cpu(), grid.cpu()  # Not every supported torch has these modes for Apple GPUs.
        warped = torch.nn.functional.grid_sample(planes, grid, interpolation, padding, align_corners=False).div_(255)
        # A cubic overshoots at a sharp edge.
        return (warped.clamp_(0, 1) if interpolation == "bicubic" else warped).to(images.device)


def relight(images: Tensor, seeds: Sequence[int]) -> Tensor:
    """uint8 `[batch, 3, size, size]` as on another day: other exposure, contrast, tint, saturation and focus."""
    draws = np.array([np.random.default_rng(seed).standard_normal(7, dtype=np.float32) for seed in seeds])
    changes = torch.from_numpy(draws).to(images.device)[:, :, None, None]
    contrast, exposure, tint, saturation, blur = changes.split([1, 1, 3, 1, 1], dim=1)
    lit = (images / 255) ** (0.1 * contrast).exp() * (0.1 * exposure + 0.04 * tint).exp()
    lit = lit.mean(dim=1, keepdim=True).lerp(lit, (0.1 * saturation).exp())
    soft = torch.nn.functional.avg_pool2d(lit, 3, stride=1, padding=1, count_include_pad=False)
    return (255 * lit.lerp(soft, 0.25 * blur)).round().clamp(0, 255).byte()
