"""The one decision about a plant. Its name, its short list and the check of any tag are all read off it."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from leafnet.decision.calibration import SHIFT_NOVELTY, Calibration
from leafnet.decision.evidence import Evidence

PRECISION, ERROR_RATE = 0.95, 0.03
NEW_SETUP = 0.25  # From this shift up, a plant's photos count as being from another set-up.
MOST_DISSENT = 0.2  # If a greater share of a plant's leaves rule out its best class, they are not of one plant.


@dataclass
class Decision:
    """What the leaves of one plant, or of one photo, amount to.

    Attributes:
        log_probabilities: `[classes]`, given that the plant is of one of them.
        best: The most probable class.
        verdict: `identified` as the best class, `unknown`, or else `uncertain`.
        is_plausible: `[classes]`: those that the leaves do not rule out. They are the short list.
        novelty: Higher is less like anything known.
        is_mixed: Whether the leaves disagree more than those of one plant do.
        shift: From 0 in the set-up of the training photos to 1 in quite another.
    """

    log_probabilities: np.ndarray
    best: int
    verdict: Literal["identified", "uncertain", "unknown"]
    is_plausible: np.ndarray
    novelty: float
    is_mixed: bool
    shift: float

    def check(self, tag: int) -> Literal["agrees", "contradicts", "cannot tell"]:
        """A tag agrees only if the plant is identified as its class, and is contradicted if that is ruled out."""
        if not self.is_plausible[tag]:
            return "contradicts"
        return "agrees" if self.verdict == "identified" and tag == self.best else "cannot tell"


def decide(
    calibration: Calibration, leaves: Evidence, precision: float = PRECISION, error_rate: float = ERROR_RATE
) -> Decision:
    """Decide on one plant from its leaves.

    Args:
        precision: How often a plant that is `identified` must be named rightly.
        error_rate: How often its true class may be ruled out.
    """
    plant = leaves.pooled()
    log_probabilities = calibration.log_probabilities(plant)[0]
    chances, best = np.exp(log_probabilities), int(log_probabilities.argmax())
    shift, novelty = float(plant.shift[0]), float(plant.novelty[0])
    is_sure = chances[best] >= calibration.confidence_for(precision)
    is_sure &= np.partition(chances, -2)[-2] < calibration.rival_limit

    is_plausible, is_mixed = np.ones(len(chances), bool), False
    if calibration.is_fitted:
        is_plausible = chances > calibration.ratio_for(error_rate, len(leaves.logits)) * chances[best]
        alone = np.exp(calibration.log_probabilities(leaves))
        dissenting = alone[alone[:, best] <= calibration.ratio_for(ERROR_RATE) * alone.max(axis=1)]
        if is_mixed := len(dissenting) > MOST_DISSENT * len(alone):
            is_plausible[dissenting.argmax(axis=1)] = True

    # A known plant in another set-up is less near its prototype too, which says nothing against the plant.
    excess = novelty - SHIFT_NOVELTY * shift
    is_unknown = _exceeds(excess, calibration.novelty_limit)
    if calibration.distance_limit is not None:
        # Near the known leaves, novelty alone leaves a clear match, or a photo from another set-up, only in doubt.
        beyond = float(plant.distance[0]) - calibration.distance_limit
        is_unknown = beyond > 0 or (is_unknown and not is_sure and shift < NEW_SETUP)
        novelty += max(beyond, 0)
    is_identified = is_sure and not is_mixed and not _exceeds(excess, calibration.usual_novelty)
    verdict: Literal["identified", "uncertain", "unknown"]
    verdict = "unknown" if is_unknown else "identified" if is_identified else "uncertain"
    return Decision(log_probabilities, best, verdict, is_plausible, novelty, is_mixed, shift)


def _exceeds(value: float, limit: float | None) -> bool:
    return limit is not None and value > limit
