"""Turning a network's scores into probabilities, short lists and a novelty limit, from images it was not fitted on."""

from dataclasses import dataclass, field

import numpy as np

MIN_IMAGES = 20
COVERAGE = 0.98
FALSE_UNKNOWN_RATE = 0.05
RIVALS = 5


@dataclass
class Calibration:
    """What the held-out images showed.

    Attributes:
        count: How many held-out images it rests on.
        temperature: Probabilities are `softmax(logits / temperature)`.
        coverage: The rate at which a short list is meant to hold the truth.
        shortlist_floor: A class is on the short list from this probability up.
        novelty_limit: An image is `unknown` above this novelty.
        caveats: Why the above may be optimistic.
    """

    count: int
    temperature: float
    coverage: float
    shortlist_floor: float
    novelty_limit: float
    caveats: list[str] = field(default_factory=list)


def log_softmax(logits: np.ndarray) -> np.ndarray:
    shifted = logits - logits.max(axis=-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True))


def novelty(similarity: np.ndarray, allowed: np.ndarray | None = None) -> np.ndarray:
    """`[images]` from `[images, classes]` cosines: `1 - best + mean(five nearest rivals) / 2`.

    A leaf of an unseen class tends to be fairly near several prototypes, where a known one stands out for one.
    `allowed` limits which class may be the best.
    """
    best = (similarity if allowed is None else np.where(allowed, similarity, -np.inf)).argmax(axis=1)[:, None]
    others = similarity.copy()
    np.put_along_axis(others, best, -np.inf, axis=1)
    count = min(RIVALS, similarity.shape[1] - 1)
    rivals = np.partition(others, -count, axis=1)[:, -count:]
    return 1 - np.take_along_axis(similarity, best, axis=1)[:, 0] + rivals.mean(axis=1) / 2


def fit_temperature(logits: np.ndarray, labels: np.ndarray) -> float:
    """The temperature of greatest likelihood, with a pseudo-count of one mistake so that it never falls to zero."""
    from scipy.optimize import minimize_scalar

    rows = np.arange(len(labels))
    runner_up = np.argpartition(logits, -2, axis=1)[:, -2]

    def cost(log_temperature: float) -> float:
        log_probabilities = log_softmax(logits / float(np.exp(log_temperature)))
        return -float(log_probabilities[rows, labels].sum() + log_probabilities[rows, runner_up].mean())

    return float(np.exp(minimize_scalar(cost, bounds=(-6, 6), method="bounded", options={"xatol": 1e-3}).x))


def calibrate(
    logits: np.ndarray, similarity: np.ndarray, labels: np.ndarray, caveats: list[str] | None = None
) -> Calibration | None:
    """Calibrate on held-out `[images, classes]` scores, or return None if there are too few.

    Both limits are split-conformal: a new image exceeds the k-th most extreme of n with probability k / (n + 1).
    """
    count = len(labels)
    if count < MIN_IMAGES:
        return None
    temperature = fit_temperature(logits, labels)
    truth = np.exp(log_softmax(logits / temperature)[np.arange(count), labels])
    misses = max(1, int((1 - COVERAGE) * (count + 1)))
    rejections = max(1, int(FALSE_UNKNOWN_RATE * (count + 1)))
    return Calibration(
        count=count,
        temperature=temperature,
        coverage=min(COVERAGE, 1 - misses / (count + 1)),
        # However clean the held-out images were, a name with a one-in-ten chance belongs on the list.
        shortlist_floor=min(float(np.sort(truth)[misses - 1]), 0.1),
        novelty_limit=float(np.sort(novelty(similarity))[-rejections]),
        caveats=list(caveats or []),
    )
