"""What training needs to know about its data, and the one adapter for data that is not a `LeafDataModule`."""

from typing import Any

from lightning.pytorch import LightningDataModule
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch.utils.data import Subset

from leafnet.card import ModelCard
from leafnet.data.copies import Fingerprints
from leafnet.data.datamodule import LeafDataModule
from leafnet.errors import LeafnetError
from leafnet.preprocessing import Preprocessing
from leafnet.taxonomy import Taxonomy


class ForeignData:
    """Any other DataModule, or a plain loader. Its files are unknown, so no split or overlap can be checked."""

    fingerprint = ""

    def __init__(self, data: Any, card: ModelCard | None) -> None:
        self.data = data[0] if isinstance(data, list) and len(data) == 1 else data
        self.is_datamodule = isinstance(data, LightningDataModule)
        self.warnings: list[str] = []
        owner = data if self.is_datamodule else getattr(self.data, "dataset", None)
        while isinstance(owner, Subset):
            owner = owner.dataset
        self.training_hashes: Fingerprints = getattr(owner, "fingerprints", {})
        taxonomy, preprocessing = getattr(owner, "taxonomy", None), getattr(owner, "preprocessing", None)
        if not self.is_datamodule:
            if taxonomy is None and hasattr(owner, "classes"):
                taxonomy = Taxonomy.flat(map(str, owner.classes))  # type: ignore[union-attr]
            if card:
                taxonomy, preprocessing = taxonomy or card.taxonomy, preprocessing or card.preprocessing
            elif taxonomy and preprocessing is None:
                preprocessing = Preprocessing(next(iter(self.data))[0].shape[-1])
        if not isinstance(taxonomy, Taxonomy) or not isinstance(preprocessing, Preprocessing):
            raise LeafnetError(
                "LeafClassifier needs the class names. Give a DataModule a `taxonomy` (leafnet.Taxonomy) and a "
                "`preprocessing` (leafnet.Preprocessing) by the end of its `setup`, or a DataLoader's dataset a list "
                "of `classes`, as ImageFolder has."
            )
        self.taxonomy, self.preprocessing = taxonomy, preprocessing

    def overlap(self, split: str) -> list[str]:
        return []

    def has_split(self, split: str) -> bool:
        return self.is_datamodule and is_overridden(f"{split}_dataloader", self.data)

    def split_table(self) -> list[dict[str, Any]]:
        return []

    def summary(self) -> dict[str, Any]:
        return {}

    def describe(self) -> str:
        return f"Data: {type(self.data).__name__}; {self.taxonomy.summary()}"

    def prototype_dataloader(self) -> Any:
        if not self.is_datamodule:
            return self.data
        return getattr(self.data, "prototype_dataloader", self.data.train_dataloader)()


DataSource = LeafDataModule | ForeignData


def adapt(data: Any, card: ModelCard | None = None) -> DataSource:
    """A DataModule or a plain loader, as a `DataSource`. `card` supplies what a plain loader does not state."""
    return data if isinstance(data, LeafDataModule) else ForeignData(data, card)
