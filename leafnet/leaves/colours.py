"""What a pixel's colour says of whether it is leaf, given a rough map of where the leaf is.

Both kinds of evidence are log odds, to be added to the network's. The first is how much commoner the colour c is on
the leaf than around it, which settles shadows, pale patches and holes. The second places an edge halfway between the
mean colours of the leaf (f) and of the ground (g) close by, whose spread is s:

    (c - (f + g) / 2) . (f - g) / s^2

So a clear contrast decides, and where there is none, as among foliage, both are near 0.
"""

import cv2
import numpy as np

BINS = 32  # Of each of red, green and blue.
RARE = 3e-4  # A colour that has less than this share of the leaf and of the ground says little.
FREQUENCY_GAIN, MOST_FREQUENCY = 1.5, 4.0
SHADOW_TINT = 0.35  # How much more a shadow may darken one of red, green and blue than another, as a share.
NOISE = 6.0  # The least spread of a colour, in levels of 255.


def logit(shares: np.ndarray) -> np.ndarray:
    shares = shares.clip(1e-4, 1 - 1e-4)
    return np.asarray(np.log(shares / (1 - shares)))


def sigmoid(odds: np.ndarray) -> np.ndarray:
    return np.asarray(1 / (1 + np.exp(-odds)))


def sure_weights(shares: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """From `[h, w]` probabilities: how surely each pixel and those around it are leaf, and how surely ground."""
    soft = cv2.blur(shares, (3, 3))
    return cv2.pow(shares * soft, 2), cv2.pow((1 - shares) * (1 - soft), 4)


def mean_colour(samples: np.ndarray, weights: np.ndarray) -> np.ndarray:
    return np.asarray(weights.ravel() @ samples.reshape(-1, 3) / (weights.sum() + 1e-9))


def could_be_shadow(samples: np.ndarray, ground: np.ndarray) -> np.ndarray:
    """`[h, w]` bool: whether a colour is the ground's, with red, green and blue all darkened about alike."""
    red, green, blue = cv2.split(cv2.log(cv2.divide(samples + np.float32(1), ground + 1)))
    most, least = np.maximum(np.maximum(red, green), blue), np.minimum(np.minimum(red, green), blue)
    return np.asarray(most - least < SHADOW_TINT * -most)


def _bins(pixels: np.ndarray) -> np.ndarray:
    return cv2.transform((pixels // (256 // BINS)).astype(np.uint16), np.array([[BINS**2, BINS, 1]]))


def frequency_odds(pixels: np.ndarray, samples: np.ndarray, leaf: np.ndarray, ground: np.ndarray) -> np.ndarray:
    """`[h, w]` for those pixels, from the colours of `samples`, which are weighted as `leaf` and as `ground`."""
    bins, shares = _bins(samples).ravel(), []
    for weights in (leaf, ground):
        counts = np.bincount(bins, weights.ravel(), BINS**3).astype(np.float32) / (weights.sum() + np.float32(1e-9))
        counts = cv2.GaussianBlur(counts.reshape(BINS, BINS, BINS), (3, 3), 0)
        shares.append(cv2.GaussianBlur(counts.reshape(BINS**2, BINS), (3, 1), 0).ravel() + RARE)
    odds = FREQUENCY_GAIN * np.log(shares[0] / shares[1])
    return np.asarray(odds.clip(-MOST_FREQUENCY, MOST_FREQUENCY).take(_bins(pixels)))


def discriminant(samples: np.ndarray, leaf: np.ndarray, ground: np.ndarray) -> np.ndarray:
    """`[h / 2, w / 2, 4]`: for each cell, the three slopes and the constant of the linear discriminant."""
    values = samples.astype(np.float32)
    moments = cv2.merge([values, _sum(values * values)])
    means, variance = [], np.asarray(NOISE**2, np.float32)
    for weights in (leaf, ground):
        local = _local_mean(moments, weights)
        means.append(mean := cv2.cvtColor(local, cv2.COLOR_RGBA2RGB))
        variance = variance + np.maximum(local[..., 3] - _sum(mean * mean), 0) / 2
    slopes = (means[0] - means[1]) / cv2.merge([variance] * 3)
    return cv2.merge([slopes, -_sum(slopes * (means[0] + means[1])) / 2])


def _sum(values: np.ndarray) -> np.ndarray:
    """Over three channels, which numpy does slowly."""
    return cv2.transform(values, np.ones((1, 3)))


def _local_mean(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """A weighted mean around each cell of two pixels square. It reaches further where there is little weight nearby."""
    cells = (values.shape[1] + 1) // 2, (len(values) + 1) // 2

    def spread(amounts: np.ndarray) -> np.ndarray:
        amounts = cv2.resize(amounts, cells)
        nearby = cv2.scaleAdd(cv2.blur(amounts, (9, 9)), 0.01, cv2.blur(amounts, (3, 3)))
        return cv2.add(nearby, 1e-6 * np.array(cv2.mean(amounts)))

    return spread(values * cv2.merge([weights] * 4)) / cv2.merge([spread(weights) + 1e-20] * 4)


def contrast_odds(pixels: np.ndarray, places: np.ndarray, contrast: np.ndarray) -> np.ndarray:
    """The discriminant at the flat indices `places` of `[h, w, 3]` pixels."""
    (height, width), (rows, columns) = pixels.shape[:2], contrast.shape[:2]
    y, x = np.divmod(places, width)
    terms = contrast.reshape(-1, 4).take(y * rows // height * columns + x * columns // width, axis=0)
    return np.asarray(np.einsum("nc,nc->n", terms[:, :3], pixels.reshape(-1, 3).take(places, axis=0)) + terms[:, 3])
