"""The statistical model of a plant's scores, and its estimation from held-out leaves.

A leaf's logits are taken as a step toward its true class, plus Gaussian noise, of which the leaves of one plant share
the part `r`. The mean logits `s` of `n` leaves then give

    p(class) = softmax(s / (temperature * (r + (1 - r) / n)))
"""

from dataclasses import dataclass, field
from statistics import NormalDist

import numpy as np

from leafnet.decision.evidence import Evidence
from leafnet.decision.held_out import HeldOut

MIN_IMAGES, MIN_FOR_DISTANCE = 20, 8
CONFIDENCES = np.array([*np.arange(0.5, 0.985, 0.01), 0.99, 0.995, 0.999]).round(3)
CAUTION = 0.5  # How many answers' weight the least confidence has in an estimate of precision.
RATIOS = np.geomspace(1e-4, 0.6, 80)
# The shares of known leaves that each limit is set to exclude.
UNUSUAL_RATE, NOVEL_RATE, FOREIGN_RATE = 0.06, 0.04, 0.0175
# These are assumed, since a collection cannot measure them. The first serves where no held-out plant has two leaves.
# In quite another set-up, the temperature grows by the share that is second, and a known leaf's novelty by the third.
USUAL_CORRELATION, SHIFT_TEMPERATURE, SHIFT_NOVELTY = 0.4, 0.8, 0.15


@dataclass(frozen=True)
class Calibration:
    """What the held-out leaves showed. The defaults are those of a model that had none, whose scores stay raw.

    Attributes:
        count: How many held-out leaves it rests on.
        temperature: That of a single leaf.
        leaf_correlation: The share of their noise that the leaves of one plant have in common. None if no held-out
            plant had two.
        precisions: For each of `CONFIDENCES`, how often the answers from that confidence up are right.
        miss_rates: For each of `RATIOS`, how often the true class has at most that share of the best one's probability.
        usual_novelty, novelty_limit, distance_limit: What all but `UNUSUAL_RATE`, `NOVEL_RATE` and `FOREIGN_RATE` of
            known leaves stay below. None if there were too few to say.
        rival_limit: No answer is identified while another class has this probability.
        caveats: Why the above may be optimistic.
    """

    count: int = 0
    temperature: float = 1.0
    leaf_correlation: float | None = None
    precisions: list[float] = field(default_factory=list)
    miss_rates: list[float] = field(default_factory=list)
    usual_novelty: float | None = None
    novelty_limit: float | None = None
    distance_limit: float | None = None
    rival_limit: float = 1.0
    caveats: list[str] = field(default_factory=list)

    @classmethod
    def fit(cls, held_out: HeldOut | None, caveats: list[str] | None = None) -> Calibration:
        if held_out is None or len(held_out) < MIN_FOR_DISTANCE or not np.isfinite(held_out.evidence.logits).all():
            return cls()
        leaves, labels, count = held_out.evidence, held_out.labels, len(held_out)
        distance_limit = _prediction_limit(leaves.distance, FOREIGN_RATE)
        if count < MIN_IMAGES:
            return cls(count, distance_limit=distance_limit)

        temperature = _fit_temperature(cls().scaled_logits(leaves), labels)
        plants, plant_labels = held_out.by_plant()
        is_pooled = plants.leaves > 1
        plants, plant_labels = plants.take(is_pooled), plant_labels[is_pooled]
        correlation = _fit_correlation(plants, plant_labels, temperature) if len(plant_labels) else None
        # The rates are those of single leaves. Pooled answers keep them too, and plants are too few to give better.
        served = cls(count, temperature).log_probabilities(leaves)
        truth = served[np.arange(count), labels]
        confidences, true_ratios = np.exp(served.max(axis=1)), np.exp(truth - served.max(axis=1))
        misses = np.sort(true_ratios).searchsorted(RATIOS, "right")
        novelty = np.sort(leaves.novelty - SHIFT_NOVELTY * leaves.shift)
        return cls(
            count=count,
            temperature=temperature,
            leaf_correlation=correlation,
            precisions=_precisions(confidences, is_right=true_ratios == 1),
            miss_rates=((misses + 0.5) / (count + 1)).round(5).tolist(),
            # Split-conformal limits: a new leaf exceeds the k-th greatest of n with probability k / (n + 1).
            usual_novelty=float(novelty[-int(UNUSUAL_RATE * (count + 1))]),
            novelty_limit=float(novelty[-max(int(NOVEL_RATE * (count + 1)), 1)]),
            distance_limit=distance_limit,
            caveats=list(caveats or []),
        )

    @property
    def is_fitted(self) -> bool:
        return self.count >= MIN_IMAGES

    def scaled_logits(self, evidence: Evidence) -> np.ndarray:
        correlation = USUAL_CORRELATION if self.leaf_correlation is None else self.leaf_correlation
        variance = (correlation + (1 - correlation) / evidence.leaves) * (1 + SHIFT_TEMPERATURE * evidence.shift)
        return evidence.logits / (self.temperature * variance[:, None])

    def log_probabilities(self, evidence: Evidence) -> np.ndarray:
        """`[rows, classes]`. More leaves make them sharper, and another set-up softer."""
        return log_softmax(self.scaled_logits(evidence) if self.is_fitted else evidence.logits.astype(float))

    def confidence_for(self, precision: float) -> float:
        """The least confidence from which answers are right at the rate `precision`; infinite if there is none.

        On an easy set even the doubtful answers could be added without breaking that rate. So no single answer may be
        more than six times as likely to be wrong as the rate allows, or three times if the calibration has caveats.
        """
        floor = 1 - (1 - precision) * (3 if self.caveats else 6)
        enough = CONFIDENCES[: len(self.precisions)][np.array(self.precisions) >= precision]
        return max(floor, float(enough[0])) if len(enough) else np.inf

    def ratio_for(self, error_rate: float, leaves: int = 1) -> float:
        """The share of the best class's probability up to which a class is ruled out, losing true ones at this rate.

        It is that quantile of the held-out answers, as in conformal prediction. It is kept from half to five times the
        rate itself, or twice if they are optimistic, so that neither wrong labels nor a lucky few can move it far.
        Several `leaves` miss far less often than the single ones that were counted, so theirs is at least the rate.
        """
        if not self.miss_rates:
            return error_rate
        allowed = RATIOS[np.array(self.miss_rates) <= error_rate]
        least, most = 0.5 if leaves == 1 else 1, 2 if self.caveats else 5
        return float(np.clip(allowed.max(initial=0), least * error_rate, most * error_rate))


def log_softmax(logits: np.ndarray) -> np.ndarray:
    shifted = logits - logits.max(axis=-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True))


def _fit_temperature(logits: np.ndarray, labels: np.ndarray) -> float:
    """The temperature of greatest likelihood, with a pseudo-count of one mistake so that it never falls to zero."""
    runners_up = np.partition(logits, -2, axis=1)[:, -2]
    observed = (logits[np.arange(len(labels)), labels].sum() + runners_up.mean()) / (len(labels) + 1)
    # At the optimum the expected logit of the true class is the observed one. It falls as the temperature rises.
    low, high = -6.0, 6.0
    while high - low > 1e-3:
        middle = (low + high) / 2
        expected = (np.exp(log_softmax(logits / np.exp(middle))) * logits).sum(axis=1).mean()
        low, high = (middle, high) if expected > observed else (low, middle)
    return float(np.exp(low))


def _fit_correlation(plants: Evidence, labels: np.ndarray, temperature: float) -> float:
    """The posterior mean, under a broad prior, Beta(2, 3), whose mean is `USUAL_CORRELATION`."""
    grid, rows = np.arange(0.025, 1, 0.05), np.arange(len(labels))
    models = [Calibration(MIN_IMAGES, temperature, correlation) for correlation in grid]
    likelihoods = np.array([model.log_probabilities(plants)[rows, labels].sum() for model in models])
    return float(np.exp(log_softmax(likelihoods + np.log(grid * (1 - grid) ** 2))) @ grid)


def _precisions(confidences: np.ndarray, is_right: np.ndarray) -> list[float]:
    """For each of `CONFIDENCES`, how often the answers from there up are right.

    A count is noisy, so it is averaged with the rate that the answers' own confidences promise. A few answers may be
    right by luck, so the estimate is drawn down toward the least confidence. A higher one is taken to be no worse.
    """
    kept = confidences >= CONFIDENCES[:, None]
    right = (kept * (is_right + confidences) / 2).sum(axis=1)
    found = (right + CAUTION * CONFIDENCES) / (kept.sum(axis=1) + CAUTION)
    return np.maximum.accumulate(found).round(4).tolist()


def _prediction_limit(values: np.ndarray, rate: float) -> float:
    """What a new value from the same Gaussian exceeds at this rate: Student's limit, by its Cornish-Fisher series."""
    count, normal = len(values), NormalDist().inv_cdf(1 - rate)
    student = normal + (normal**3 + normal) / (4 * (count - 1))
    return float(values.mean() + student * values.std(ddof=1) * np.sqrt(1 + 1 / count))
