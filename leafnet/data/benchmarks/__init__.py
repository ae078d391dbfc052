"""A DataModule for each benchmark."""

from leafnet.data.benchmarks.base import Benchmark
from leafnet.data.benchmarks.cultivars import (
    Cotton80,
    SoyAgeing,
    SoyCultivar200,
    SoyGene,
    SoyGlobal,
    SoyLocal,
    SweetCherry,
)
from leafnet.data.benchmarks.species import INat2021Plants, PlantCLEF2015, PlantCLEF2017, PlantCLEF2024, PlantNet300K

__all__ = [
    "Benchmark",
    "Cotton80",
    "INat2021Plants",
    "PlantCLEF2015",
    "PlantCLEF2017",
    "PlantCLEF2024",
    "PlantNet300K",
    "SoyAgeing",
    "SoyCultivar200",
    "SoyGene",
    "SoyGlobal",
    "SoyLocal",
    "SweetCherry",
]
