"""The checks that need no network. `fit` runs them before it trains, and `inspect` among its own."""

from collections import Counter, defaultdict
from collections.abc import Sequence

import numpy as np

from leafnet.data.index import Index
from leafnet.data.store import ImageStore
from leafnet.errors import listing
from leafnet.preprocessing import Finding
from leafnet.setups import SetUp, background_warnings
from leafnet.taxonomy import Taxonomy, loose_name


def alike_names(taxonomy: Taxonomy) -> list[str]:
    """Taxa of one rank whose names differ only in case or spacing."""
    spellings = defaultdict(list)
    for rank in taxonomy.ranks:
        for name in taxonomy.names(rank):
            spellings[rank, loose_name(name)].append(f"'{name}'")
    return [" and ".join(names) for names in spellings.values() if len(names) > 1]


def copies(pictures: Sequence[str]) -> list[tuple[int, int]]:
    """Each later copy of a picture, with its first."""
    first: dict[str, int] = {}
    return [(first[digest], row) for row, digest in enumerate(pictures) if first.setdefault(digest, row) != row]


def label_warnings(index: Index, pictures: Sequence[str]) -> list[str]:
    warnings = []
    if alike := alike_names(index.taxonomy):
        warnings.append(f"Names that differ only in case or spacing are taken as different taxa: {listing(alike)}.")
    pairs = [(a, b) for a, b in copies(pictures) if index.labels[a] != index.labels[b]]
    if pairs:
        files = listing((f"{index.paths[a]} = {index.paths[b]}" for a, b in pairs), 3)
        warnings.append(f"Copies of one picture carry two labels: {files}.")
    return warnings


def overlap_warnings(index: Index, pictures: Sequence[str], splits: np.ndarray, split: str) -> list[str]:
    """Pictures, plants and sittings that a scored split shares with the training one."""
    train, rows = (np.flatnonzero(splits == name).tolist() for name in ("train", split))
    warnings = []
    for keys, names, fault in (
        (pictures, index.paths, "are copies of"),
        (index.groups, index.groups, "share a group with"),
        (index.sittings, index.sittings, "share a sitting with"),
    ):
        trained = {keys[row] for row in train} - {""}
        if shared := [names[row] for row in rows if keys[row] in trained]:
            warnings.append(
                f"Overlap: {len(shared)} of {len(rows)} {split} images {fault} training images "
                f"({listing(dict.fromkeys(shared), 3)}), so what is measured on them is optimistic."
            )
    return warnings


def split_warnings(index: Index, pictures: Sequence[str], splits: np.ndarray) -> list[str]:
    """What a reader of the score should know about this split."""
    warnings = [text for split in ("val", "test") for text in overlap_warnings(index, pictures, splits, split)]
    named = {pair for pair in zip(index.groups, index.sittings, strict=True) if all(pair)}
    if revisited := [plant for plant, count in Counter(plant for plant, _ in named).items() if count > 1]:
        warnings.append(
            f"{len(revisited):,} plants are in more than one sitting ({listing(sorted(revisited), 3)}), so a score "
            "across sittings may be on plants that the model has seen."
        )
    classes = set(index.labels.tolist())
    if untrained := sorted(classes - set(index.labels[splits == "train"].tolist())):
        names = listing(index.taxonomy.classes[label] for label in untrained)
        warnings.append(f"These classes have no training image, so they cannot be learnt: {names}.")
    if "test" in splits and (untested := classes - set(index.labels[splits == "test"].tolist())):
        warnings.append(f"{len(untested)} of {len(classes)} classes have no test image.")
    return warnings


def setup_warnings(index: Index, store: ImageStore, rows: np.ndarray) -> list[str]:
    """A sentence on the classes that their background gives away, among the images at `rows`."""
    labels = np.repeat(index.labels[rows], store.counts[rows])
    traits = store.traits[store.squares_of(rows)]
    setup = SetUp.of(traits, labels)
    return background_warnings(setup.unlike(traits, labels), labels, index.taxonomy.classes) if setup else []


def leaf_warnings(index: Index, findings: Sequence[Finding]) -> list[str]:
    """A sentence on each kind of fault that the leaf finder saw, with the photos that have it."""
    empty, faulty = [], defaultdict(list)
    for path, finding in zip(index.paths, findings, strict=True):
        if finding.is_empty:
            empty.append(path)
            continue
        for problem in finding.problems:
            faulty[problem].append(path)
    found = [f"In {len(paths):,} of the photos, {problem}: {listing(paths, 3)}." for problem, paths in faulty.items()]
    if empty:
        found.append(
            f"No leaf was found in {len(empty):,} of the photos, so nothing is learnt from them: {listing(empty)}. "
            "If they do show leaves, add --data.find_leaves false."
        )
    return found
