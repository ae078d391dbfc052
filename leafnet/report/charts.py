"""The geometry of the report's charts. The template draws it as SVG, and escapes every name."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

WIDTH, HEIGHT, LEFT, BOTTOM, EDGE = 440, 250, 44, 34, 12
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#7b3294", "#5a5a00")


def _ticks(top: float) -> np.ndarray:
    """Round numbers from 0 to at least `top`."""
    unit = 10 ** np.floor(np.log10(top / 5))
    step = next(unit * factor for factor in (1, 2, 5, 10) if unit * factor * 5 >= top * (1 - 1e-9))
    return np.arange(np.ceil(top / step - 1e-9) + 1) * step


def line_chart(
    title: str, x_label: str, series: Mapping[str, Sequence[tuple[float, float]]], y_top: float | None = None
) -> dict[str, Any]:
    points = np.array([point for line in series.values() for point in line])
    x_ticks, y_ticks = _ticks(max(points[:, 0].max(), 1)), _ticks(y_top or max(points[:, 1].max(), 1e-6))

    def place(x: float, y: float) -> tuple[float, float]:
        across = LEFT + x / x_ticks[-1] * (WIDTH - LEFT - EDGE)
        return round(float(across), 1), round(float(HEIGHT - BOTTOM - y / y_ticks[-1] * (HEIGHT - BOTTOM - EDGE)), 1)

    return {
        "title": title,
        "x_label": x_label,
        "x_ticks": [(place(tick, 0)[0], f"{tick:g}") for tick in x_ticks],
        "y_ticks": [(place(0, tick)[1], f"{tick:g}") for tick in y_ticks],
        "lines": [
            {"name": name, "colour": colour, "points": [place(*point) for point in line]}
            for (name, line), colour in zip(series.items(), COLOURS, strict=False)
        ],
    }


def scatter(places: np.ndarray, names: Sequence[str], kinds: Sequence[str]) -> dict[str, Any]:
    """Points in a 900 x 560 box, coloured by the commonest kinds. A point is labelled where there is room."""
    span = np.maximum(np.ptp(places, axis=0), 1e-9)
    placed = ((places - places.min(axis=0)) / span * [700, 520] + 20).round(1).tolist()
    values, counts = np.unique(kinds, return_counts=True)
    colours = dict(zip(values[np.argsort(-counts, kind="stable")].tolist(), COLOURS, strict=False))
    labelled: list[tuple[float, float, float]] = []
    points = []
    for (x, y), name, kind in zip(placed, names, kinds, strict=True):
        end = x + 10 + 6 * min(len(name), 28)
        has_room = len(labelled) < 60 and all(
            abs(y - row) > 13 or end < start or x > stop for start, stop, row in labelled
        )
        if has_room:
            labelled.append((x, end, y))
        points.append({"x": x, "y": y, "name": name, "colour": colours.get(kind, "#999"), "labelled": has_room})
    return {"points": points, "legend": {kind: colour for kind, colour in colours.items() if kind}}


def tree(dendrogram: Mapping[str, Any]) -> dict[str, Any]:
    """scipy's dendrogram on its side, root at the left, with a leaf every 15 pixels."""
    deepest = max(np.max(dendrogram["dcoord"]), 1e-9)
    links = [
        [(round(220 - 210 * depth / deepest, 1), round(1.5 * along, 1)) for along, depth in zip(*link, strict=True)]
        for link in zip(dendrogram["icoord"], dendrogram["dcoord"], strict=True)
    ]
    return {"links": links, "leaves": dendrogram["ivl"], "height": 15 * len(dendrogram["ivl"])}
