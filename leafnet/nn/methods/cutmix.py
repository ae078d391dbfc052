"""CutMix (Yun et al., ICCV 2019)."""

import math

from torch import Tensor

from leafnet.errors import LeafnetError
from leafnet.nn.methods.method import Method, Step


class CutMix(Method):
    """Pastes one box of each image into the next, and weighs the two labels by their areas.

        loss = (1 - area) * criterion(mixed, own label) + area * criterion(mixed, the box's label)

    Args:
        alpha: The box's share of the image is drawn from Beta(alpha, alpha), and the box is then cut to the frame.
        probability: The share of the batches that are mixed.

    Example:
        model = LeafClassifier(criterion=PELLoss(), method=CutMix())
    """

    single_pass = True

    def __init__(self, alpha: float = 1.0, probability: float = 0.5) -> None:
        super().__init__()
        if not (alpha > 0 and 0 <= probability <= 1):
            raise LeafnetError("CutMix needs alpha > 0, and a probability from 0 to 1.")
        self.alpha, self.probability = alpha, probability

    def forward(self, step: Step) -> Tensor:
        if step.random.random() >= self.probability:
            return step.criterion(step.run(step.images), step.labels)
        size = step.images.shape[-1]
        half = round(size * math.sqrt(step.random.beta(self.alpha, self.alpha)) / 2)
        rows, columns = (slice(max(centre - half, 0), centre + half) for centre in step.random.integers(size, size=2))
        # The batch is in random order, so an image's neighbour is a random partner.
        boxes = step.share(step.join(step.images).roll(1, dims=0))[:, :, rows, columns]
        box_labels = step.share(step.join(step.labels).roll(1, dims=0))
        mixed = step.images.clone()
        mixed[:, :, rows, columns] = boxes
        area = boxes.shape[2] * boxes.shape[3] / size**2
        output = step.run(mixed)
        return (1 - area) * step.criterion(output, step.labels) + area * step.criterion(output, box_labels)
