"""Which pieces are leaves."""

import cv2

from leafnet.leaves.ground import Ground
from leafnet.leaves.pieces import Piece


def choose_leaves(pieces: list[Piece], ground: Ground) -> list[Piece]:
    def is_coloured(piece: Piece) -> bool:
        return bool(
            piece.colour[2] - 128 - (ground.colour[2] - 128) * min(1, piece.colour[0] / (ground.colour[0] + 1)) < -3
            or piece.colour[2] < 120
        )

    kept = [
        p
        for p in pieces
        if p.edge_share < 0.12
        and p.contrast > 25
        and (p.thickness < 5 or cv2.contourArea(p.contour) < 0.86 * p.sides[0] * p.sides[1])
    ]
    kept = [p for p in kept if is_coloured(p)] or kept
    return [p for p in kept if p.area > 0.08 * kept[0].area]
