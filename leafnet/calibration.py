"""Turning a network's scores into probabilities, short lists and a novelty limit, from images it was not fitted on."""

from dataclasses import dataclass, field

import numpy as np

MIN_IMAGES = 20
COVERAGE = 0.98
FALSE_UNKNOWN_RATE, UNUSUAL_RATE = 0.05, 0.12
RIVALS = 5
PRECISION = 0.95
LEAST_CONFIDENCE, LEAST_CONFIDENCE_IF_OPTIMISTIC = 0.7, 0.85
CONFIDENCES = np.array([*np.arange(0.5, 0.985, 0.01), 0.99, 0.995, 0.999]).round(3)
USUAL_ANSWERS = 100
LEAF_CORRELATION = 0.4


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
        precisions: For each of `CONFIDENCES`, how often the answers from that confidence up are right. Empty before
            format 3.
        usual_novelty: An image is not `identified` above this novelty, since many unknown plants lie just below the
            limit. None before format 3.
        leaf_correlation: How much of their error the leaves of one plant share. At 1, more leaves are no firmer.
    """

    count: int
    temperature: float
    coverage: float
    shortlist_floor: float
    novelty_limit: float
    caveats: list[str] = field(default_factory=list)
    precisions: list[float] = field(default_factory=list)
    usual_novelty: float | None = None
    leaf_correlation: float = 1.0

    def firmness(self, leaves: np.ndarray) -> np.ndarray:
        """How many independent leaves a mean over `leaves` is worth: `n / (1 + (n - 1) * correlation)`."""
        return leaves / (1 + (leaves - 1) * self.leaf_correlation)

    def confidence_for(self, precision: float) -> float:
        """The least confidence from which answers are right at the rate `precision`.

        It has a floor, since on an easy set even the doubtful answers could be added without breaking the rate.
        """
        floor = LEAST_CONFIDENCE_IF_OPTIMISTIC if self.caveats else LEAST_CONFIDENCE
        floor = 1 - (1 - floor) * (1 - precision) / (1 - PRECISION)
        failing = [row for row, found in enumerate(self.precisions) if found < precision]
        first = failing[-1] + 1 if failing else 0
        return max(floor, float(CONFIDENCES[first])) if first < len(CONFIDENCES) else np.inf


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


def precisions(confidences: np.ndarray, is_right: np.ndarray) -> list[float]:
    """For each of `CONFIDENCES`, the share of the answers from there up that are right.

    Few held-out answers give a noisy count, so `USUAL_ANSWERS` more are counted at the rate that is usual on real
    leaves. Those above a confidence c are wrong `(1 - c) * e` of the time, where e is the model's error rate, or a
    quarter if that is less. A higher confidence is taken to be no worse than a lower one.
    """
    kept = confidences >= CONFIDENCES[:, None]
    usual = 1 - (1 - CONFIDENCES) * max(1 - is_right.mean(), 0.25)
    found = ((kept & is_right).sum(axis=1) + USUAL_ANSWERS * usual) / (kept.sum(axis=1) + USUAL_ANSWERS)
    return np.maximum.accumulate(found).round(4).tolist()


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
    probabilities = np.exp(log_softmax(logits / temperature))
    truth = probabilities[np.arange(count), labels]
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
        precisions=precisions(probabilities.max(axis=1), probabilities.argmax(axis=1) == labels),
        usual_novelty=float(np.quantile(novelty(similarity), 1 - UNUSUAL_RATE)),
        leaf_correlation=LEAF_CORRELATION,
    )
