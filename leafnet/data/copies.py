"""Recognising one photo that was saved twice: resized, recompressed, mirrored or turned by quarters."""

import base64
from collections.abc import Iterator

import numpy as np
from scipy.fft import dctn
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

FREQUENCIES = 16
SIGNATURE_WIDTH = FREQUENCIES**2 + 3
MOST_COMPARED = 50_000
MOST_REMEMBERED = 20_000  # They are half a kilobyte each, in every checkpoint.
CHUNK = 512


def signature(thumbnail: np.ndarray, source_side: int) -> np.ndarray:
    """`[SIGNATURE_WIDTH]` float16, from a `[64, 64, 3]` stretched thumbnail and the shorter side of its picture.

    It holds the sizes of the low cosine frequencies at unit length, the mean tint, and last a tolerance: another
    signature within that distance is of the same picture. Signs are dropped, so the picture cannot be rebuilt from it.
    """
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


def _matches(first: np.ndarray, second: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """For each chunk of `first`: its first row, and `[rows, len(second)]` marks of the pairs that are one picture."""
    others, other_limits = second[:, :-1].astype(np.float32), second[:, -1].astype(np.float32) ** 2
    other_lengths = np.square(others).sum(axis=1)
    for start in range(0, len(first), CHUNK):
        chunk = first[start : start + CHUNK].astype(np.float32)
        own, limits = chunk[:, :-1], chunk[:, -1:] ** 2
        squared_distances = np.square(own).sum(axis=1, keepdims=True) + other_lengths - 2 * own @ others.T
        yield start, squared_distances < np.maximum(limits, other_limits)


def first_copies(signatures: np.ndarray) -> np.ndarray:
    """For each image, the first that is the same picture, directly or through other copies. Mostly that is itself."""
    count = len(signatures)
    first = np.arange(count)
    for start, matches in _matches(signatures, signatures):
        rows, columns = np.nonzero(matches)
        links = np.concatenate([np.arange(count), rows + start]), np.concatenate([first, columns])
        components = connected_components(coo_array((np.ones(len(links[0])), links), (count, count)), directed=False)[1]
        first = np.unique(components, return_index=True)[1][components]
    return first


def has_copy(signatures: np.ndarray, among: np.ndarray) -> np.ndarray:
    """For each of `signatures`, whether `among` holds the same picture."""
    return np.concatenate([matches.any(axis=1) for _, matches in _matches(signatures, among)])


def packed(earlier: str, signatures: np.ndarray | None) -> str:
    """Text for a model card, holding its `earlier` signatures and these. Past the limit, nothing is added."""
    if signatures is None or len(signatures) > MOST_REMEMBERED:
        return earlier
    distinct = dict.fromkeys(row.astype("<f2").tobytes() for row in (*unpacked(earlier), *signatures))
    return base64.b64encode(b"".join(distinct)).decode()


def unpacked(text: str) -> np.ndarray:
    return np.frombuffer(base64.b64decode(text), "<f2").reshape(-1, SIGNATURE_WIDTH)
