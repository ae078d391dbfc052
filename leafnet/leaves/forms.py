"""The forms of things that people lay beside leaves."""

import cv2
import numpy as np

from leafnet.leaves.pieces import Piece


def is_box(piece: Piece) -> bool:
    """A rectangle, also with torn or clipped ends, or seen at a slant."""
    long, short = piece.sides
    if short < 5:
        return False
    if piece.filled_area > (0.88 if short > 12 else 0.92) * long * short:
        return True
    if piece.filled_area > 0.7 * long * short and piece.straight_runs(1.5)[:2].min() > max(30, 0.7 * long):
        return True
    hull = cv2.convexHull(piece.contour)
    corners = cv2.approxPolyDP(hull, 0.02 * cv2.arcLength(hull, closed=True), closed=True)
    return (
        len(corners) == 4
        and piece.filled_area > 0.7 * long * short
        and cv2.contourArea(corners) > 0.96 * cv2.contourArea(hull)
        and cv2.contourArea(piece.contour) > 0.96 * cv2.contourArea(hull)
    )


def is_chart(piece: Piece) -> bool:
    """Whether it has strong colours from all round the colour wheel."""
    chroma = (piece.colours[:, 1:] - 128) @ (1, 1j)
    counts, _ = np.histogram(np.angle(chroma[np.abs(chroma) > 20]), bins=8, range=(-np.pi, np.pi))
    return bool((counts > 0.025 * len(chroma)).sum() >= 5)


def is_ruled(piece: Piece) -> bool:
    """Whether it has a straight side along most of its length."""
    return bool(piece.straight_runs(1 + 0.006 * piece.sides[0])[0] > 0.6 * piece.sides[0])


def is_ruled_all_round(piece: Piece) -> bool:
    runs = piece.straight_runs(1.5 + 0.004 * piece.sides[0])
    return bool(runs[:4].sum() > 0.85 * runs.sum())


def is_needle(piece: Piece) -> bool:
    """Long and straight, as a needle or a bundle of them is, and a word is not."""
    long, short = piece.sides
    return long > 2.5 * short and bool(piece.straight_runs(max(1.5, 0.05 * long))[0] > 0.7 * long)


def is_disc(piece: Piece) -> bool:
    """A coin, a sticker or a dish: rounder than any leaf."""
    long, short = piece.sides
    if short < 8 or long > 1.15 * short:
        return False
    (x, y), (across, down), degrees = cv2.fitEllipse(piece.contour)
    points = (piece.contour - (x, y)) @ (1, 1j) * np.exp(-1j * np.radians(degrees))
    radii = np.hypot(2 * points.real / max(across, 1), 2 * points.imag / max(down, 1))
    return bool(radii.std() * short / 2 < min(0.45, 0.02 * short) + 0.003 * short)


def is_stroke(piece: Piece) -> bool:
    """A line of one width, as a pen or a needle makes."""
    return piece.area > 2.2 * piece.thickness**2 and piece.thickness < 0.3 * piece.sides[0] and piece.evenness > 0.47


def is_writing(piece: Piece, side: int) -> bool:
    """Strokes no taller than a line of text, which are compact or winding where a needle is long and straight."""
    long, short = piece.sides
    if short > 0.12 * side or piece.thickness > 0.02 * side or not is_stroke(piece):
        return False
    runs = piece.straight_runs(max(1.5, piece.thickness, 0.03 * long))
    is_winding = len(runs) > 8 and runs.max() < 0.4 * long
    return bool(is_winding or long < 0.04 * side or (long < 0.1 * side and long < 2.5 * short))


def is_along_margin(piece: Piece, size: tuple[int, int]) -> bool:
    """A strip beside an edge of the picture and parallel to it, as rulers and the rims of scanners are."""
    height, width = piece.mask.shape
    if width > 6 * height:
        return piece.top + height < 0.15 * size[1] or piece.top > 0.85 * size[1]
    return height > 6 * width and (piece.left + width < 0.15 * size[0] or piece.left > 0.85 * size[0])
