"""Recognising one photo, even if it was saved again: resized, recompressed, mirrored, turned or with other metadata."""

import base64
from collections.abc import Iterator, Sequence

import numpy as np

FREQUENCIES = 16
SIGNATURE_WIDTH = FREQUENCIES**2 + 3
MOST_COMPARED = 50_000
CHUNK = 512

# Photos by their content hashes, each with its `packed` signature, or with "" if only its bytes are known.
Fingerprints = dict[str, str]


def signature(thumbnail: np.ndarray, source_side: int) -> np.ndarray:
    """`[SIGNATURE_WIDTH]` float16, from a `[64, 64, 3]` stretched thumbnail and the shorter side of its picture.

    It holds the sizes of the low cosine frequencies at unit length, the mean tint, and last a tolerance: another
    signature within that distance is of the same picture. Signs are dropped, so the picture cannot be rebuilt from it.
    """
    from scipy.fft import dctn  # Here, since most answers need no signature and scipy is slow to import.

    grey = thumbnail.mean(axis=2, dtype=np.float32)
    # A mirror changes only signs, and a quarter turn also transposes.
    sizes = np.abs(dctn(grey - grey.mean(), norm="ortho")[:FREQUENCIES, :FREQUENCIES])
    sizes = np.where(np.tri(FREQUENCIES, dtype=bool), np.maximum(sizes, sizes.T), np.minimum(sizes, sizes.T))
    length = float(np.linalg.norm(sizes))
    contrast = length / len(grey)  # In grey levels.
    if contrast < 1:  # There is nothing to recognise it by.
        return np.zeros(SIGNATURE_WIDTH, np.float16)
    tint = np.diff(thumbnail.mean(axis=(0, 1))) / 1000
    # Two plain outlines can agree closely by chance, and two detailed photos cannot. A small file has lost detail,
    # and in a faint one the compression's noise counts for more.
    detail = np.mean(np.hypot(*np.gradient(grey)) > 2)
    tolerance = 0.035 * detail**0.5 + min((1.3 + 30 / contrast) / source_side, 0.05)
    return np.array([*sizes.ravel() / length, *tint, tolerance], np.float16)


def packed(signature: np.ndarray) -> str:
    return base64.b64encode(signature.astype("<f2").tobytes()).decode()


def recognise(photos: Fingerprints, among: Fingerprints) -> dict[str, str]:
    """For each of `photos` that is `among` the others, the hash that it has there.

    Every command asks by this whether a model has seen a photo.
    """
    found = {digest: digest for digest in photos if digest in among}
    asked, known = ([digest for digest, text in side.items() if text] for side in (photos, among))
    if (asked := [digest for digest in asked if digest not in found]) and known:
        for start, distances in _distances(_unpacked(photos, asked), _unpacked(among, known)):
            for row in np.flatnonzero(np.isfinite(distances).any(axis=1)):
                found[asked[start + row]] = known[distances[row].argmin()]
    return found


def first_copies(hashes: Sequence[str], signatures: np.ndarray) -> list[str]:
    """For each photo, the hash of the first that is the same picture, directly or through other copies."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    # Identical files are compared once, and match even where they are too plain to have a signature.
    row_of = {digest: row for row, digest in enumerate(hashes)}
    distinct, signatures, count = list(row_of), signatures[list(row_of.values())], len(row_of)
    first = np.arange(count)
    for start, distances in _distances(signatures, signatures):
        rows, columns = np.nonzero(np.isfinite(distances))
        links = np.concatenate([np.arange(count), rows + start]), np.concatenate([first, columns])
        components = connected_components(coo_array((np.ones(len(links[0])), links), (count, count)), directed=False)[1]
        first = np.unique(components, return_index=True)[1][components]
    first_of = dict(zip(distinct, first.tolist(), strict=True))
    return [distinct[first_of[digest]] for digest in hashes]


def _unpacked(photos: Fingerprints, hashes: list[str]) -> np.ndarray:
    return np.stack([np.frombuffer(base64.b64decode(photos[digest]), "<f2") for digest in hashes])


def _distances(first: np.ndarray, second: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """For each chunk of `first`: its first row, and its squared distances to `second`, infinite past the tolerance."""
    others, other_limits = second[:, :-1].astype(np.float32), second[:, -1].astype(np.float32) ** 2
    other_lengths = np.square(others).sum(axis=1)
    for start in range(0, len(first), CHUNK):
        chunk = first[start : start + CHUNK].astype(np.float32)
        own, limits = chunk[:, :-1], chunk[:, -1:] ** 2
        squares = np.square(own).sum(axis=1, keepdims=True) + other_lengths - 2 * own @ others.T
        squares[squares >= np.maximum(limits, other_limits)] = np.inf
        yield start, squares
