"""Everything that the report and the W&B dashboard show about a run, as plain numbers."""

from collections import Counter, defaultdict
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from leafnet.checkpoint import load_network
from leafnet.runs import RunFolder
from leafnet.statistics import reliability
from leafnet.tables import read_csv


class RunNumbers:
    """Read from a finished run's folder. Predictions are the test split's or, without one, cross-validated."""

    def __init__(self, run: RunFolder) -> None:
        self.run, self.results = run, run.read_results()
        self.network, self.card = load_network(run.model)
        self.part = next((part for part in ("test", "cross_validation") if part in self.results), None)
        self.predictions = (
            read_csv(run.predictions if self.part == "test" else run.cross_validation) if self.part else []
        )
        self.split = read_csv(run.split) if run.split.exists() else []

    def file(self, path: str) -> Path | None:
        root = self.results["data"].get("root")
        return Path(root, path) if root else None

    @cached_property
    def training_images(self) -> dict[str, list[str]]:
        paths = defaultdict(list)
        for row in self.split:
            if row["split"] == "train":
                paths[row["label"]].append(row["path"])
        return dict(paths)

    def example(self, label: str) -> str | None:
        return next(iter(self.training_images.get(label, [])), None)

    def curves(self) -> dict[str, list[tuple[float, float]]]:
        """Each logged value against the epoch."""
        curves = defaultdict(list)
        for row in self.run.read_metrics():
            for name, value in row.items():
                if value and row["epoch"] and name not in ("epoch", "step"):
                    curves[name].append((float(row["epoch"]) + 1, float(value)))
        return dict(curves)

    @cached_property
    def mistakes(self) -> list[dict[str, str]]:
        """The most confident first."""
        wrong = [row for row in self.predictions if row["label"] != row["truth"]]
        return sorted(wrong, key=lambda row: -float(row["confidence"]))

    def confused_pairs(self) -> list[dict[str, Any]]:
        """Pairs of classes, with how often each was taken for the other."""
        taken = Counter((row["truth"], row["label"]) for row in self.mistakes)
        pairs = Counter((min(pair), max(pair)) for pair in taken.elements())
        return [
            {"first": a, "second": b, "first_as_second": taken[a, b], "second_as_first": taken[b, a]}
            for (a, b), _ in pairs.most_common()
        ]

    def per_class(self) -> list[dict[str, Any]]:
        answers = defaultdict(list)
        for row in self.predictions:
            answers[row["truth"]].append(row["label"])
        rows = []
        for *above, name in self.card.taxonomy.lineages:
            given = answers[name]
            wrong = Counter(label for label in given if label != name).most_common(1)
            rows.append(
                {
                    "name": name,
                    "above": " / ".join(above[-2:]),
                    "trained": len(self.training_images.get(name, [])),
                    "scored": len(given),
                    "accuracy": given.count(name) / len(given) if given else None,
                    "taken_for": wrong[0][0] if wrong else "",
                }
            )
        return rows

    def reliability(self) -> tuple[list[dict[str, float]], float]:
        confidence = np.array([float(row["confidence"]) for row in self.predictions])
        return reliability(confidence, np.array([row["label"] == row["truth"] for row in self.predictions]))

    def verdicts(self) -> list[dict[str, Any]]:
        counts = Counter(row["verdict"] for row in self.predictions)
        right = Counter(row["verdict"] for row in self.predictions if row["label"] == row["truth"])
        return [
            {"verdict": name, "count": count, "accuracy": right[name] / count} for name, count in sorted(counts.items())
        ]

    @cached_property
    def class_similarity(self) -> np.ndarray:
        """`[classes, classes]` cosines of the centred prototypes. Uncentred, a trained network's are all near 1."""
        centred = self.network.bank.prototypes - self.network.bank.prototypes.mean(dim=0)
        centred = centred / centred.norm(dim=1, keepdim=True).clamp(min=1e-12)
        return (centred @ centred.T).numpy()

    def class_map(self) -> np.ndarray:
        """`[classes, 2]` places that keep path lengths along nearest-neighbour links (Isomap), from 200 landmarks."""
        from scipy.sparse import csr_array
        from scipy.sparse.csgraph import dijkstra

        similarity, count = self.class_similarity, len(self.class_similarity)
        links = min(7, count)
        rows, columns = np.repeat(np.arange(count), links), np.argpartition(-similarity, links - 1)[:, :links].ravel()
        rows, columns = rows.astype(np.int32), columns.astype(np.int32)  # scipy before 1.15 takes no other.
        graph = csr_array((np.abs(1 - similarity[rows, columns]) + 1e-6, (rows, columns)), shape=(count, count))
        paths = dijkstra(graph, directed=False, indices=np.linspace(0, count - 1, min(count, 200)).astype(int)).T
        squares = np.where(np.isfinite(paths), paths, 1.5 * paths[np.isfinite(paths)].max()) ** 2
        squares -= squares.mean(axis=0)
        axes, strengths, _ = np.linalg.svd(squares - squares.mean(axis=1, keepdims=True), full_matrices=False)
        return axes[:, :2] * np.sqrt(strengths[:2])

    def class_tree(self, most_leaves: int = 110) -> dict[str, Any]:
        """scipy's dendrogram of the prototypes, by average linkage. Past `most_leaves`, a leaf is a cluster."""
        from scipy.cluster.hierarchy import dendrogram, linkage
        from scipy.spatial.distance import squareform

        classes = self.card.taxonomy.classes
        merges = linkage(squareform(np.maximum(1 - self.class_similarity, 0), checks=False), "average")

        def name(node: int) -> str:
            if node < len(classes):
                return classes[node]
            size = int(merges[node - len(classes), 3])
            while node >= len(classes):
                node = int(merges[node - len(classes), 0])
            return f"{classes[node]} and {size - 1} more"

        return dendrogram(merges, most_leaves, "lastp", no_plot=True, leaf_label_func=name)
