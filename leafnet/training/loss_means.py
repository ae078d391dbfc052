"""The means of an epoch's loss terms."""

from collections import Counter
from collections.abc import Mapping

from torch import Tensor

from leafnet.distributed import gather_items


class LossMeans:
    """Adds up named terms on the device. A term's mean is over the steps that gave it."""

    def __init__(self) -> None:
        self.sums: dict[str, Tensor] = {}
        self.counts: Counter[str] = Counter()

    def add(self, terms: Mapping[str, Tensor]) -> None:
        for name, value in terms.items():
            self.sums[name] = self.sums.get(name, 0) + value.detach().float()
            self.counts[name] += 1

    def compute(self) -> dict[str, float]:
        """Call it in every process; it waits for the device."""
        sums: dict[str, float] = {}
        counts: Counter[str] = Counter()
        for name, total, count in gather_items([(n, float(total), self.counts[n]) for n, total in self.sums.items()]):
            sums[name] = sums.get(name, 0) + total
            counts[name] += count
        return {name: total / counts[name] for name, total in sums.items()}
