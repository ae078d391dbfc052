"""How far apart the classes are, and which plants do not fit their own, from held-out scores."""

import numpy as np

PRIOR_PLANTS = 8  # A pair's own spread rests on few plants, so that of all pairs counts as this many more.


def separations(scores: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """`[classes, classes]` d' from `[plants, classes]` held-out scores; infinite where neither class has a plant.

    For classes a and b, each plant of either has the contrast `x = score[a] - score[b]`, and
    `d' = (mean of x in a - mean of x in b) / standard deviation of x within a class`. As the scores are held out, two
    names for one variety give about 0, or less. A class with no held-out plant is taken to mirror the other.

    >>> scores, labels = np.array([[5.0, 0], [3, 0], [0, 5], [0, 3]]), np.array([0, 0, 1, 1])
    >>> round(float(separations(scores, labels)[0, 1]), 1)
    5.7
    """
    size = scores.shape[1]
    counts = np.bincount(labels, minlength=size)
    means, squares = np.zeros((2, size, size), np.float32)
    for label in np.flatnonzero(counts):
        own = scores[labels == label]
        contrasts = own[:, [label]] - own
        means[label], squares[label] = contrasts.mean(axis=0), contrasts.var(axis=0) * len(own)
    means[counts == 0] = means.T[counts == 0]
    freedom = np.maximum(counts - 1, 0).astype(np.float32)
    usual = max(squares.sum() / (freedom.sum() * (size - 1)), 1e-12)
    variance = (squares + squares.T + PRIOR_PLANTS * usual) / (freedom[:, None] + freedom + PRIOR_PLANTS)
    return np.where(counts[:, None] + counts > 0, (means + means.T) / np.sqrt(variance), np.inf)


def shortfalls(fit: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """How far each plant's `fit` lies below the median of the rest of its class, in robust standard deviations.

    It is 0 in a class of fewer than three plants, where nothing says which is the odd one.
    """
    gaps = np.full(len(fit), np.nan)
    for label in np.flatnonzero(np.bincount(labels) >= 3):
        rows = np.flatnonzero(labels == label)
        gaps[rows] = [np.median(np.delete(fit[rows], place)) - fit[row] for place, row in enumerate(rows)]
    if np.isnan(gaps).all():
        return np.zeros(len(fit))
    return np.nan_to_num(gaps / max(1.4826 * np.nanmedian(np.abs(gaps)), 1e-6))
