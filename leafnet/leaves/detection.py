"""Where the finder looks: at the whole picture, and then closer at whatever is small in it."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from leafnet.images import Box, MultiscaleImage, UnreadableImage
from leafnet.leaves.instances import CLEAR, LIKELY, POSSIBLE, Detection, look

MOST_LEAVES = 1000
# The network sees the picture, and each close look, at about this side squared.
WHOLE_SIDE, MOST_WHOLE_SIDE, CLOSE_SIDE = 256, 1024, 144
# In the network's pixels: the area from which a leaf shows at all clearly, and that from which it shows in full.
CLEAR_AREA, WELL_SEEN = 25, 1000
LEAST_GAIN = 1.4  # A closer look must enlarge by this much to be worth its time.
MOST_LOOKS = 3
CLOSE_MARGIN = 0.2  # Around a leaf in a close look, as a share of its length.
DUST = 0.003  # A thing with less area than a square of this share of the picture's longer side is not looked at.
LEAST_CONFIRMED = 0.3  # A closer look that finds less of a candidate's area does not confirm it.
BENEFIT = 3.5  # Of the doubt, in log odds.
SECOND_OPINION = 0.6  # The scale of one more view, before a page is called empty.


class Detections(NamedTuple):
    """Everything that may be a leaf, largest first, and what kind of picture it is."""

    found: list[Detection]
    is_plain: bool
    is_plant: bool
    is_guess: bool  # Nothing looked much like a leaf.


def detect(picture: MultiscaleImage) -> Detections:
    """Raises `UnreadableImage` if there are too many leaves."""
    whole, full_side = (0, 0, *picture.size), math.sqrt(picture.size[0] * picture.size[1])
    side = first_side = np.clip(full_side, CLOSE_SIDE, WHOLE_SIDE)
    maps, candidates = look(picture, whole, side)
    is_plain = maps.plain > LIKELY
    # A page that shows only specks, or nothing, may hold leaves that are too small for that view.
    while is_plain and 2 * side <= min(full_side, MOST_WHOLE_SIDE) and not _are_clear(candidates):
        side *= 2
        _, finer = look(picture, whole, side)
        # A large leaf breaks up in so fine a view, and its pieces must not take its place.
        clear_area = sum(each.area for each in finer if each.score > CLEAR)
        if 2 * clear_area > sum(each.score * each.area for each in candidates):
            candidates = finer
    found = _settled(candidates, picture)
    # People seldom photograph a page without a leaf, so there the likeliest thing gets the benefit of the doubt.
    is_guess = is_plain and not any(each.score > LIKELY for each in found)
    if is_guess and (guess := _guess(picture, first_side) or _guess(picture, SECOND_OPINION * first_side)):
        found = guess + [each for each in found if each.share_in(guess[0]) <= 0.5]
    return Detections(found, is_plain, maps.plant > LIKELY, is_guess)


def _guess(picture: MultiscaleImage, side: float) -> list[Detection]:
    """The largest thing that is a leaf with the benefit of the doubt, if there is one."""
    largest = look(picture, (0, 0, *picture.size), side, BENEFIT)[1][:1]
    confirmed = [each for each in _settled(largest, picture, BENEFIT)[:1] if each.score > LIKELY]
    return confirmed or (largest if _are_clear(largest) else [])


def _settled(candidates: list[Detection], picture: MultiscaleImage, bias: float = 0) -> list[Detection]:
    """What each candidate turns out to be, largest first: one leaf, several, a part of another, or a doubt."""
    found: list[Detection] = []
    _check_count(candidates)
    for candidate in candidates:
        _settle(candidate, candidate.score, MOST_LOOKS, found, picture, bias)
        _check_count(found)
    return sorted(found, key=lambda each: -each.area)


def _settle(
    candidate: Detection, first_score: float, looks: int, found: list[Detection], picture: MultiscaleImage, bias: float
) -> None:
    """Add what a candidate is to `found`. As a closure that calls itself, this would keep the picture in memory."""
    if candidate.area < (DUST * max(picture.size)) ** 2:
        return
    if any(candidate.share_in(other) > 0.5 and other.score >= min(candidate.score, LIKELY) for other in found):
        return
    window = _window(candidate.box, picture.size)
    step = math.sqrt((window[2] - window[0]) * (window[3] - window[1])) / CLOSE_SIDE
    is_small = math.sqrt(candidate.step.prod()) > LEAST_GAIN * max(step, 0.5)
    if not looks or not (is_small or candidate.is_partial):
        found.append(candidate)
        return
    _, seen = look(picture, window, CLOSE_SIDE, bias)
    parts = [each for each in seen if each.share_in(candidate) > 0.5 or candidate.share_in(each) > 0.3]
    # The more of it the earlier view showed, the more that view counts.
    weight = min(max(candidate.area / float(candidate.step.prod()) / WELL_SEEN, 0.3), 0.9)
    if sum(part.area for part in parts) < LEAST_CONFIRMED * candidate.area:
        found.append(replace(candidate, score=max(weight * candidate.score, POSSIBLE * (candidate.score > LIKELY))))
        return
    weight = max(weight, 0.5)
    for part in parts:
        score = first_score**weight * part.score ** (1 - weight)
        _settle(replace(part, score=score), first_score, looks - 1, found, picture, bias)


def _check_count(found: list[Detection]) -> None:
    if len(found) > MOST_LEAVES and sum(each.score > LIKELY for each in found) > MOST_LEAVES:
        raise UnreadableImage(f"more than the limit of {MOST_LEAVES:,} leaves; photograph fewer at a time")


def _are_clear(candidates: list[Detection]) -> bool:
    """Whether most of what may be leaf is seen well."""
    clear = [each for each in candidates if each.score > CLEAR and each.area > CLEAR_AREA * each.step.prod()]
    return 2 * sum(each.area for each in clear) > sum(each.area for each in candidates)


def _window(box: Box, size: tuple[int, int]) -> Box:
    start, end = np.reshape(box, (2, 2))
    length = (end - start).max()
    half = np.maximum(end - start, 0.4 * length) / 2 + CLOSE_MARGIN * length
    left, top, right, bottom = np.clip([(start + end) / 2 - half, (start + end) / 2 + half], 0, size).ravel().tolist()
    return left, top, right, bottom
