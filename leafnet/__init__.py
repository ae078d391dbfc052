"""Name a plant from pictures of its leaves.

Names load on first use, so that the command line, and prediction with an exported model, never wait for torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from leafnet.telemetry import disable_telemetry

if TYPE_CHECKING:
    from leafnet.data.benchmarks import *  # noqa: F403
    from leafnet.data.datamodule import LeafDataModule as LeafDataModule
    from leafnet.inference.identifier import Identifier as Identifier
    from leafnet.nn.losses.pel import PELLoss as PELLoss
    from leafnet.nn.losses.taxonomic import TaxonomicLoss as TaxonomicLoss
    from leafnet.nn.methods.method import Method as Method
    from leafnet.nn.methods.method import Step as Step
    from leafnet.nn.prototypes import PrototypeBank as PrototypeBank
    from leafnet.taxonomy import Taxonomy as Taxonomy
    from leafnet.training.module import LeafClassifier as LeafClassifier

disable_telemetry()

_EXPORTS = {
    "audit.tags": ["verify"],
    "data.benchmarks": [
        *("Cotton80", "SoyLocal", "SoyGene", "SoyGlobal", "SoyAgeing", "SoyCultivar200", "SweetCherry"),
        *("PlantCLEF2015", "PlantCLEF2017", "PlantCLEF2024", "PlantNet300K", "INat2021Plants"),
    ],
    "data.datamodule": ["LeafDataModule"],
    "data.index": ["Index", "Record"],
    "data.loader": ["Batch"],
    "data.synthetic": ["draw_leaves"],
    "errors": ["LeafnetError"],
    "fewshot.estimator": ["PrototypeClassifier"],
    "fewshot.fit": ["FrozenPrototypes"],
    "inference.answers": ["Answer"],
    "inference.enroll": ["enroll"],
    "inference.export": ["export"],
    "inference.identifier": ["Identifier"],
    "inference.synonyms": ["synonyms"],
    "inference.verify": ["TagCheck"],
    "leaves.finder": ["find_leaves"],
    "leaves.measures": ["measure_leaf"],
    "nn.augment": ["Augmentation"],
    "nn.backbones": ["Backbone"],
    "nn.losses.pel": ["PELLoss"],
    "nn.losses.taxonomic": ["TaxonomicLoss"],
    "nn.methods.cutmix": ["CutMix"],
    "nn.methods.method": ["Method", "Step"],
    "nn.methods.second_view": ["SecondView"],
    "nn.metrics": ["RankAccuracy"],
    "nn.prototypes": ["PrototypeBank"],
    "nn.schedules": ["WarmupCosine"],
    "preprocessing": ["Preprocessing"],
    "report.compare": ["compare"],
    "report.leaf_folder": ["crop_leaves"],
    "taxonomy": ["Taxonomy"],
    "training.fitting": ["fit_run"],
    "training.module": ["LeafClassifier"],
    "training.scoring": ["score_run"],
}
_HOMES = {name: module for module, names in _EXPORTS.items() for name in names}
__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'leafnet' has no attribute '{name}'")
    return getattr(import_module(f"leafnet.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
