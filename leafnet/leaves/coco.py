"""Outlines in the COCO format, which annotation and segmentation tools read."""

from typing import Any

import cv2
import numpy as np

from leafnet.leaves.outlines import Leaf

TOLERANCE = 0.4  # In pixels. A point that lies closer to the line between its neighbours is dropped.


def annotation(leaf: Leaf) -> dict[str, Any]:
    """A leaf's annotation, without its ids. COCO's polygons have no holes, so those have a key of their own."""
    left, top, right, bottom = leaf.box
    return {
        "category_id": 1,
        "segmentation": [_polygon(leaf.outline)],
        "holes": [_polygon(hole) for hole in leaf.holes],
        "area": round(leaf.area, 1),
        "bbox": [round(value, 1) for value in (left, top, right - left, bottom - top)],
        "iscrowd": 0,
    }


def _polygon(outline: np.ndarray) -> list[float]:
    simple = cv2.approxPolyDP(outline, TOLERANCE, closed=True)
    return (simple if len(simple) > 2 else outline).astype(float).round(1).ravel().tolist()


def document(photos: list[tuple[str, tuple[int, int], list[dict[str, Any]]]]) -> dict[str, Any]:
    """The whole file, from each photo's name, its width and height, and its annotations."""
    images: list[dict[str, Any]] = []
    annotations: list[dict[str, Any]] = []
    for number, (name, (width, height), found) in enumerate(photos, 1):
        images.append({"id": number, "file_name": name, "width": width, "height": height})
        for each in found:
            annotations.append({"id": len(annotations) + 1, "image_id": number, **each})
    info = {"description": "Model-labelled leaf outlines, from leafnet"}
    return {"info": info, "images": images, "annotations": annotations, "categories": [{"id": 1, "name": "leaf"}]}
