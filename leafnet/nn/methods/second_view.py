"""A masked and shuffled second view with a contrastive term, after CLE-ViT (Yu, Wang and Gao, IJCAI 2023)."""

import torch
from torch import Tensor
from torch.nn.functional import normalize

from leafnet.errors import LeafnetError
from leafnet.nn.losses.criterion import full_precision
from leafnet.nn.methods.method import Method, Step


class SecondView(Method):
    """Classifies a damaged copy of each image too, and holds the image nearer to that copy than to another image.

        loss = criterion(image) + view_weight * criterion(copy) + contrast_weight * contrast
        contrast = max(0, |image - copy|^2 - |image - other|^2 + margin), between unit features

    Args:
        mask: The share of the copy that a black square covers.
        grid: The copy is then cut into `grid` x `grid` tiles, which are shuffled.
        view_weight: The weight of the copy's criterion.
        contrast_weight: The weight of the contrastive term.
        margin: How much farther the other image must be.
    """

    single_pass = True

    def __init__(
        self, mask: float = 0.3, grid: int = 2, view_weight: float = 0.75, contrast_weight: float = 1, margin: float = 1
    ) -> None:
        super().__init__()
        if not 0 <= mask < 1 or grid < 1 or min(view_weight, contrast_weight, margin) < 0:
            raise LeafnetError("SecondView needs a mask from 0 to below 1, grid >= 1, and no negative setting.")
        self.mask, self.grid, self.margin = mask, grid, margin
        self.view_weight, self.contrast_weight = view_weight, contrast_weight

    def second_view(self, step: Step) -> Tensor:
        size, grid = step.images.shape[-1], self.grid
        side, tile = round(size * self.mask**0.5), size // grid
        offsets = torch.arange(size, device=step.images.device) - (step.rand(2, 1) * (size - side + 1)).floor()
        rows, columns = ((offsets >= 0) & (offsets < side)).unbind(dim=1)
        view = step.images.masked_fill(rows[:, None, :, None] & columns[:, None, None, :], 0)
        # [batch, grid, grid, 3, tile, tile], over the view's own memory. Pixels beyond the last whole tile stay put.
        tiles = view.unfold(2, tile, tile).unfold(3, tile, tile)[:, :, :grid, :grid].permute(0, 2, 3, 1, 4, 5)
        order = step.rand(grid**2, 1, 1, 1).argsort(dim=1)
        tiles.copy_(tiles.flatten(1, 2).take_along_dim(order, dim=1).view(tiles.shape))
        return view

    def forward(self, step: Step) -> dict[str, Tensor]:
        first, second = step.run_views(step.images, self.second_view(step))
        image, copy = (normalize(full_precision(output.features), dim=1) for output in (first, second))
        other = step.share(step.join(image).roll(1, dims=0))
        contrast = ((image - copy).square() - (image - other).square()).sum(dim=1).add(self.margin).relu().mean()
        first_loss, second_loss = step.criterion(first, step.labels), step.criterion(second, step.labels)
        loss = first_loss + self.view_weight * second_loss + self.contrast_weight * contrast
        return {"loss": loss, "first_view": first_loss, "second_view": second_loss, "contrast": contrast}
