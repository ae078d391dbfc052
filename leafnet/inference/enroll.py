"""Adding classes, or more images of known ones, to a model of frozen prototypes."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from leafnet.checkpoint import save_network
from leafnet.data.cache import open_store
from leafnet.data.index import Index
from leafnet.data.loader import LeafDataset, evaluation_loader
from leafnet.data.readers.collection import read_collection
from leafnet.data.readers.lookup import join_taxonomy
from leafnet.errors import LeafnetError, listing
from leafnet.fewshot.fit import add_images
from leafnet.fewshot.network import PrototypeNetwork
from leafnet.files import check_overwrite
from leafnet.inference.engines import is_exported, model_file
from leafnet.inference.torch_engine import TorchEngine
from leafnet.runs import RunFolder
from leafnet.taxonomy import Taxonomy, loose_name

CAVEAT = "Images were enrolled after this model was calibrated. If they were many, fit it again on all the images."


@dataclass
class Enrolment:
    """`added` counts images; `repeated` those that the model held already; `held_out` those of a val or test split."""

    file: Path
    new_classes: list[str]
    added: int
    repeated: int
    held_out: int
    warnings: list[str]


def enroll(
    model: str | Path,
    images: str | Path,
    output: str | Path,
    levels: Sequence[str] | str | None = None,
    taxonomy: str | Path | None = None,
    path_column: str = "path",
    encoding: str = "utf-8-sig",
) -> Enrolment:
    """Write a new model whose class means take in `images`. The whitening stays, and the old images are not needed.

    `output` is a `.ckpt` file or a new folder. Where `images` has a split, only its training images are enrolled.
    """
    file, output = model_file(model), Path(output)
    if is_exported(file):
        raise LeafnetError(f"{file} is an exported graph, with no class means. Enroll into its run, and export that.")
    target = output if output.suffix == ".ckpt" else RunFolder(output).checkpoint
    if is_exported(output) or output.is_file() or RunFolder(output).taken_names():
        raise LeafnetError(f"{output} cannot take the new model. Give --output a new folder or a new .ckpt file.")
    check_overwrite(target)
    engine = TorchEngine(file)
    network, card = engine.network, engine.card
    if not isinstance(network, PrototypeNetwork):
        raise LeafnetError(
            f"{file} answers through a trained linear layer, which has no output for a new class and does not change "
            "with its prototypes. Train it again with the new images, or use quick.yaml or best.yaml, which enroll."
        )
    whole = read_collection(Path(images), levels, path_column=path_column, encoding=encoding)
    whole = join_taxonomy(whole, Path(taxonomy), encoding) if taxonomy else whole
    index = whole.subset(np.flatnonzero(np.isin(whole.splits, ["", "train"])).tolist())
    store = open_store(index.root, index.paths, card.preprocessing, limit_gb=0) if len(index) else None
    known = set(card.trained_hashes)
    fresh = {digest: row for row, digest in enumerate(store.hashes if store else []) if digest not in known}
    if store is None or not fresh:
        raise LeafnetError(f"{images} holds no training image that the model does not have already.")
    rows = np.array(list(fresh.values()))
    merged = _merge(card.taxonomy, index.subset(rows.tolist()))
    add_images(network, merged, evaluation_loader(LeafDataset(index, store, rows, engine.device), engine.batch_size))

    calibration = card.calibration
    calibration = calibration and replace(calibration, caveats=list(dict.fromkeys([*calibration.caveats, CAVEAT])))
    hashes = [*card.trained_hashes, *fresh]
    new_card = replace(card, taxonomy=merged, calibration=calibration, trained_hashes=hashes)
    save_network(network.cpu(), new_card, target)
    new_classes = list(merged.classes[len(card.taxonomy) :])
    return Enrolment(target, new_classes, len(rows), len(index) - len(rows), len(whole) - len(index), whole.warnings)


def _merge(old: Taxonomy, index: Index) -> Taxonomy:
    """The old classes in their places, then the new ones. A known class needs only its name."""
    given = index.taxonomy
    spellings = {loose_name(name): name for name in old.classes}
    has_ranks = set(old.ranks[:-1]) <= set(given.ranks[:-1])
    lineages = list(old.lineages)
    for row in (given.lineages[label] for label in np.unique(index.labels)):
        name = row[-1]
        if name not in old.classes and loose_name(name) in spellings:
            raise LeafnetError(f"'{name}' looks like the known class '{spellings[loose_name(name)]}'. Spell it so.")
        if has_ranks:
            lineages.append((*(row[given.ranks.index(rank)] for rank in old.ranks[:-1]), name))
        elif name not in old.classes:
            raise LeafnetError(
                f"The new class '{name}' needs its {listing(old.ranks[:-1])}. Give them as columns, as nested folders "
                "with --levels, or from a table with --taxonomy."
            )
    return Taxonomy(old.ranks, dict.fromkeys(lineages))
