"""From a network's outputs to each photo's evidence. Fitting, testing, predicting and verifying all come this way."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from leafnet.card import ModelCard
from leafnet.decision.evidence import Evidence
from leafnet.inference.engines import Outputs
from leafnet.leaves.traits import IN_PLACE, IS_LEAF
from leafnet.preprocessing import Finding
from leafnet.setups import CUES

SHIFT_PER_CUE = 0.5


class ScoredPhoto(NamedTuple):
    """One photo. Each array has a row for each of its leaves, or one for a photo that is used whole.

    Attributes:
        unfamiliar: `[rows, cues]`: which of `setups.CUES` are unlike the training photos.
        embeddings: `[rows, width]`, of unit length.
    """

    finding: Finding
    evidence: Evidence
    unfamiliar: np.ndarray
    embeddings: np.ndarray

    def leaf(self, row: int) -> ScoredPhoto:
        return self.take(slice(row, row + 1))

    def take(self, rows: np.ndarray | slice) -> ScoredPhoto:
        return ScoredPhoto(self.finding, self.evidence.take(rows), self.unfamiliar[rows], self.embeddings[rows])

    def note(self, card: ModelCard) -> str:
        """What is wrong with the photo, unlike the training photos, or at odds between its leaves."""
        notes, logits = list(self.finding.problems), self.evidence.logits
        notes += [cue.note for cue, share in zip(CUES, self.unfamiliar.mean(axis=0), strict=True) if share >= 0.5]
        if card.setup and not self.finding.leaves and not self.finding.problems:
            notes.append("no leaf was found, so the whole photo was used, unlike the training photos")
        if dissenting := int(np.sum(logits.argmax(axis=1) != logits.mean(axis=0).argmax())):
            notes.append(f"the leaves disagree: {dissenting} of {len(logits)} look more like another class")
        return "; ".join(notes)


def score_photos(
    card: ModelCard, outputs: Outputs, traits: np.ndarray, findings: Sequence[Finding]
) -> list[ScoredPhoto]:
    """Share out a batch's outputs, which have a row for each square, among its photos.

    In a model of format 3 or 4, the further a leaf is from the training set-up, the more only the steady blocks count.
    """
    unfamiliar = card.setup.unlike(traits) if card.setup else np.zeros((len(traits), len(CUES)), bool)
    logits, shift = outputs.logits, np.minimum(SHIFT_PER_CUE * unfamiliar.sum(axis=1), 1)
    if outputs.steady_logits is not None:
        logits = (1 - shift[:, None]) * logits + shift[:, None] * outputs.steady_logits
    leaves = Evidence.of(logits, outputs.similarity, outputs.distance)._replace(shift=shift)
    if card.setup:
        # Other surroundings alone put a known leaf as far away as a flower is, so distance tells only of them.
        limit = np.inf if card.calibration.distance_limit is None else card.calibration.distance_limit
        is_elsewhere = (traits[:, IS_LEAF.start] == IN_PLACE) & ((shift > 0) | (leaves.distance > limit))
        is_new = is_elsewhere | card.setup.lacks_kind(traits)
        leaves.shift[is_new] = 1
        leaves.distance[is_new] = np.minimum(leaves.distance[is_new], limit - 1e-3)
    photos, start = [], 0
    for finding in findings:
        rows = slice(start, start := start + max(finding.leaves, 1))
        if card.setup and not finding.leaves:  # A whole photo is quite unlike the cut-out leaves that were learnt.
            leaves.shift[rows] = 1
        photos.append(ScoredPhoto(finding, leaves.take(rows), unfamiliar[rows], outputs.embedding[rows]))
    return photos
