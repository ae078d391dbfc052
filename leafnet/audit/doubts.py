"""What the pixels of a data set give away: doubtful labels, and a telling background."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from leafnet.data.loader import LeafDataset
from leafnet.data.splits import make_folds, units
from leafnet.decision.calibration import MIN_IMAGES, Calibration, log_softmax
from leafnet.decision.held_out import HeldOut
from leafnet.decision.verdicts import decide
from leafnet.fewshot.fit import FrozenPrototypes, fit_frozen
from leafnet.fewshot.network import PrototypeNetwork
from leafnet.nn.whitening import whitening_matrix

CHUNK = 256
WRONG_SHARE = 0.1  # The share of labels that the calibration allows to be wrong. It was chosen on the development sets.
TEMPERATURES, MOST_CALIBRATED = np.geomspace(0.02, 20, 61), 2000
# As for quick.yaml's first backbone, so that a fit finds that one's features in the cache.
SETTINGS = FrozenPrototypes(views=1, leaf_pooling=True, bf16=True)


def border_colours(images: Tensor) -> Tensor:
    """`[images, 12]`: the median colour of each edge's outermost pixels."""
    edges = images[:, :, :3], images[:, :, -3:], images[..., :3], images[..., -3:]
    return torch.cat([edge.flatten(2).float().median(dim=2).values for edge in edges], dim=1)


def background_accuracy(
    colours: Tensor, labels: np.ndarray, groups: Sequence[str], pictures: Sequence[str]
) -> tuple[float, float]:
    """How often the image with the nearest border colours, in another fold, has the same class; and chance's rate."""
    folds = torch.from_numpy(make_folds(labels, [units(groups, pictures), units(pictures)], most=3))
    classes = torch.from_numpy(labels)
    # Whitened, so that a slight tint counts for as much as a large change of brightness.
    centred = colours - colours.mean(dim=0)
    covariance = centred.T @ centred / len(centred)
    whitened = centred @ whitening_matrix(covariance, 0.05 * float(covariance.diagonal().mean()) + 1)
    right = chance = 0.0
    for rows in torch.arange(len(labels)).split(CHUNK):
        elsewhere, same_class = folds[rows, None] != folds, classes[rows, None] == classes
        distances = torch.cdist(whitened[rows], whitened).masked_fill(~elsewhere, torch.inf)
        # Equal borders share the vote, so that plain white paper scores as chance does.
        nearest = elsewhere & (distances <= distances.amin(dim=1, keepdim=True) + 1e-2)
        right += float(((nearest & same_class).sum(dim=1) / nearest.sum(dim=1).clamp(min=1)).sum())
        chance += float(((elsewhere & same_class).sum(dim=1) / elsewhere.sum(dim=1).clamp(min=1)).sum())
    return right / len(labels), chance / len(labels)


def load_network(backbone: str, weights: str | None, image_size: int) -> PrototypeNetwork:
    network = PrototypeNetwork(1, [(backbone, image_size)], leaf_pooling=SETTINGS.leaf_pooling)
    network.backbones[0].load_weights(weights)
    return network


def cross_validate(network: PrototypeNetwork, dataset: LeafDataset) -> HeldOut | None:
    """Each leaf's scores from a model that has not seen its plant, as `fit` gets them."""
    network.to(dataset.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    return fit_frozen(network, SETTINGS, dataset, seed=0).held_out


def label_doubts(held_out: HeldOut, classes: Sequence[str]) -> tuple[list[dict[str, Any]], float]:
    """Check each photo's label as `verify` checks a tag.

    Returns:
        A row for each photo, the most doubtful first. Its `doubt` is above 0 only if the label is contradicted, and
        `nearest` is the most typical photo of the class that it `resembles`.
        The share of wrong labels, drawn at random, that would be contradicted.
    """
    calibration = _calibration(held_out)
    own_scores = held_out.evidence.logits[np.arange(len(held_out)), held_out.labels]
    typical = {held_out.labels[row]: str(held_out.paths[row]) for row in np.argsort(own_scores)}
    photos = defaultdict(list)
    for row, path in enumerate(held_out.paths.tolist()):
        photos[path].append(row)
    found, ruled_out = [], []
    for path, rows in photos.items():
        label = held_out.labels[rows[0]]
        decision = decide(calibration, held_out.evidence.take(np.array(rows)))
        rival = next(other for other in np.argsort(-decision.log_probabilities) if other != label)
        chance = float(np.exp(decision.log_probabilities[label]))
        doubt = 1 - chance if decision.check(label) == "contradicts" else -chance
        names = {"label": classes[label], "resembles": classes[rival], "nearest": typical.get(rival)}
        found.append({"path": path, **names, "doubt": round(doubt, 6)})
        ruled_out.append(np.mean(~np.delete(decision.is_plausible, label)))
    return sorted(found, key=lambda row: -row["doubt"]), float(np.mean(ruled_out))


def _calibration(held_out: HeldOut) -> Calibration:
    """One that wrong labels do not soften, as they would `Calibration.fit` until it excused them.

    The temperature is the posterior mean where each label is drawn at random with the probability w = `WRONG_SHARE`:
    `p(label) = (1 - w) * softmax(logits / temperature)[label] + w / classes`.
    """
    step = 1 + len(held_out) // MOST_CALIBRATED
    logits, labels = held_out.evidence.logits[::step], held_out.labels[::step]
    own = np.array([log_softmax(logits / each)[np.arange(len(labels)), labels] for each in TEMPERATURES])
    likelihoods = np.log((1 - WRONG_SHARE) * np.exp(own) + WRONG_SHARE / logits.shape[1]).sum(axis=1)
    temperature = np.exp(np.exp(log_softmax(likelihoods)) @ np.log(TEMPERATURES))
    return Calibration(max(len(labels), MIN_IMAGES), float(temperature))
