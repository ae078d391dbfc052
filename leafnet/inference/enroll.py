"""Adding classes, or more images of known ones, to a model of frozen prototypes."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from leafnet.card import ModelCard
from leafnet.checkpoint import SavedModel, load_model, save_model
from leafnet.data.cache import open_store
from leafnet.data.checks import leaf_warnings
from leafnet.data.copies import recognise
from leafnet.data.index import Index
from leafnet.data.loader import LeafDataset
from leafnet.data.readers.collection import read_collection
from leafnet.data.readers.lookup import join_taxonomy
from leafnet.errors import LeafnetError, listing
from leafnet.fewshot.fit import add_images
from leafnet.fewshot.network import PrototypeNetwork
from leafnet.files import atomic_folder
from leafnet.inference.engines import is_exported, model_file
from leafnet.inference.references import References
from leafnet.nn.devices import find_device
from leafnet.overwrite import check_overwrite
from leafnet.runs import RunFolder
from leafnet.setups import background_warnings
from leafnet.taxonomy import Taxonomy, loose_name

CAVEAT = "Images were enrolled after this model was calibrated. If they were many, fit it again on all the images."
NO_RECORD = (
    "This model comes from an earlier leafnet, which did not record its held-out images or its images' labels. So its "
    "val and test images may have been enrolled, and a corrected label was not noticed. Fit it again to be sure."
)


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
    label_pattern: str | None = None,
) -> Enrolment:
    """Write a new model whose class means take in `images`. The whitening stays, and the old images are not needed.

    `output` is a `.ckpt` file or a new folder. Val and test images are left out: those of the model's run, and those
    that `images` itself marks so.
    """
    file, output = model_file(model), Path(output)
    if is_exported(file):
        raise LeafnetError(f"{file} is an exported graph, with no class means. Enroll into its run, and export that.")
    target = output if output.suffix == ".ckpt" else RunFolder(output).checkpoint
    if is_exported(output) or output.is_file() or RunFolder(output).taken_names():
        raise LeafnetError(f"{output} cannot take the new model. Give --output a new folder or a new .ckpt file.")
    check_overwrite(target)
    network, card, held_out = load_model(file)
    if not isinstance(network, PrototypeNetwork):
        raise LeafnetError(
            f"{file} answers through a trained linear layer, which has no output for a new class and does not change "
            "with its prototypes. Train it again with the new images, or use quick.yaml, which enrolls."
        )
    index = read_collection(
        Path(images), levels, path_column=path_column, encoding=encoding, label_pattern=label_pattern
    )
    index = join_taxonomy(index, Path(taxonomy), encoding) if taxonomy else index
    store = open_store(index.root, index.paths, card.preprocessing)
    labels = [index.taxonomy.classes[label] for label in index.labels]
    marked = np.flatnonzero(np.isin(index.splits, ["val", "test"])).tolist()
    training = np.flatnonzero(np.isin(index.splits, ["", "train"])).tolist()
    _merge(card.taxonomy, index.subset(training))  # Refuses names that do not fit, before any image is left out.
    # The other trained images are those that an earlier run taught the backbone, which are in no class mean.
    known = {digest: card.trained_hashes.get(digest, "") for digest in card.trained_labels}
    learnt = recognise(store.fingerprints(training), known)
    reserved = recognise(store.fingerprints(training), card.held_out_hashes | store.fingerprints(marked))
    offered = [row for row in training if store.hashes[row] in learnt or store.hashes[row] not in reserved]
    pictures = {row: learnt.get(store.hashes[row], store.pictures[row]) for row in offered}
    _check_labels(card, [(index.paths[row], pictures[row], labels[row]) for row in offered])
    left_out, offered = len(index) - len(offered), [row for row in offered if not store.is_empty[row]]
    rows = sorted({pictures[row]: row for row in reversed(offered) if pictures[row] not in known}.values())
    repeated = len(offered) - len(rows)
    if not rows:
        raise LeafnetError(
            f"{images} holds no training image that the model does not have already: it has {repeated:,}, and "
            f"{left_out:,} are val or test images. Give new photos, or fit on all with --data.train_on_all true."
        )
    merged = _merge(card.taxonomy, index.subset(rows))
    dataset = LeafDataset(index, store, np.array(rows), find_device())
    added = add_images(network.to(dataset.device), merged, dataset, card.training_views)
    assert added is not None
    added = added.without_hashes(recognise(dataset.fingerprints, card.trained_hashes))  # The backbone learnt them.
    held_out = held_out.extended(added) if held_out else added.without_lone_leaves(len(card.taxonomy))

    calibration = replace(card.calibration, caveats=list(dict.fromkeys([*card.calibration.caveats, CAVEAT])))
    grown = SavedModel(network.cpu(), replace(card, taxonomy=merged, calibration=calibration), held_out)
    grown.card.note_training(dataset.fingerprints)
    grown.card.note_labels(((store.hashes[row], labels[row]) for row in rows), store.fingerprints(marked))
    if target == output:
        save_model(grown, target)
    else:
        references = References.open(file).add(
            [labels[row] for row in rows], dataset.index.groups, dataset.first_square
        )
        with atomic_folder(output) as draft:
            save_model(grown, RunFolder(draft).checkpoint)
            references.save(draft)

    warnings = index.warnings + leaf_warnings(index, store.findings)
    if card.setup:
        unfamiliar = card.setup.unlike(dataset.traits)
        warnings += background_warnings(unfamiliar, dataset.index.labels[dataset.photos], index.taxonomy.classes)
    if absent := sorted(set(labels) - set(merged.classes)):
        warnings.append(f"These classes were not added, since all their images were left out: {listing(absent)}.")
    if not all(card.trained_labels.values()):
        warnings.append(NO_RECORD)
    return Enrolment(target, list(merged.classes[len(card.taxonomy) :]), len(rows), repeated, left_out, warnings)


def _check_labels(card: ModelCard, images: list[tuple[str, str, str]]) -> None:
    """Refuse an image, given as its path, hash and label, that has another label among these or in the model."""
    first: dict[str, tuple[str, str]] = {}
    doubled, moved = [], []
    for path, digest, label in images:
        other_path, other_label = first.setdefault(digest, (path, label))
        if other_label != label:
            doubled.append(f"{other_path} ('{other_label}') = {path} ('{label}')")
        if old := [name for name in card.trained_labels.get(digest, []) if name != label]:
            moved.append(f"{path} ('{old[0]}' then, '{label}' now)")
    if doubled:
        raise LeafnetError(
            f"Copies of one picture carry two labels: {listing(doubled)}. Remove the wrong one of each pair."
        )
    if moved:
        raise LeafnetError(
            f"The model learnt these images under another label: {listing(moved)}. Enrolling cannot take an image out "
            "of a class. If the new labels are right, run `leafnet fit` on the corrected images with a new --run_dir, "
            "or enroll into a model from before it had them. Otherwise move them back."
        )


def _merge(old: Taxonomy, index: Index) -> Taxonomy:
    """The old classes in their places, then the new ones. A known class needs only its name."""
    given = index.taxonomy
    spellings = {loose_name(name): name for name in old.classes}
    has_ranks = set(old.ranks[:-1]) <= set(given.ranks[:-1])
    lineages = list(old.lineages)
    for row in (given.lineages[label] for label in np.unique(index.labels)):
        name = row[-1]
        for spelling in map(loose_name, (name, " ".join(row[-2:]))):  # The second is an epithet after its genus.
            if name not in old.classes and spelling in spellings:
                raise LeafnetError(f"'{name}' looks like the known class '{spellings[spelling]}'. Spell it so.")
        if has_ranks:
            lineages.append((*(row[given.ranks.index(rank)] for rank in old.ranks[:-1]), name))
        elif name not in old.classes:
            raise LeafnetError(
                f"The new class '{name}' needs its {listing(old.ranks[:-1])}. Give them as columns, as nested folders "
                "with --levels, or from a table with --taxonomy."
            )
    return Taxonomy(old.ranks, dict.fromkeys(lineages))
