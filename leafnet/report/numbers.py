"""Everything that the report and the W&B dashboard show about a run, as plain numbers."""

from collections import Counter, defaultdict
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from leafnet.checkpoint import load_model
from leafnet.data.archives import is_archive, unpack_to_cache
from leafnet.errors import LeafnetError
from leafnet.inference.references import References, model_folder
from leafnet.runs import RunFolder, flatten
from leafnet.statistics import reliability
from leafnet.tables import read_csv


class RunNumbers:
    """Read from the folder that `fit`, `test`, `validate` or `enroll` wrote.

    Attributes:
        origin: The model's own folder, which for a test is not the folder that is read.
        part: The part of the results that `predictions` are of: the test split or, without one, cross-validation.
        scores: That part. Both are empty if nothing was scored.
    """

    def __init__(self, run: RunFolder) -> None:
        if not (run.is_run() or run.results.is_file() or run.checkpoint.is_file()):
            raise LeafnetError(
                f"{run.path} is not a run folder. Give the folder that `leafnet fit` printed, or the --output of "
                "`leafnet test` or `leafnet enroll`."
            )
        self.run = run
        self.results = run.read_results() if run.is_run() or run.results.exists() else {"warnings": [], "data": {}}
        self.model = run.model if run.is_run() or run.checkpoint.exists() else Path(self.results.get("model", ""))
        if not run.is_run() and not self.model.is_file():
            raise LeafnetError(f"The model that {run.path} scored cannot be found. Run `leafnet test` again.")
        self.network, self.card, self.held_out = load_model(self.model)
        self.origin, self.references = model_folder(self.model), References.open(self.model)
        parts = ("test", "cross_validation") if run.is_run() else ("test", "val")
        self.part = next((part for part in parts if part in self.results), "")
        self.scores = self.results.get(self.part, {})
        table = run.cross_validation if self.part == "cross_validation" else run.predictions
        known = set(self.card.taxonomy.classes)
        self.predictions = [row for row in read_csv(table) if row["truth"] in known] if self.part else []

    def file(self, path: str) -> Path | None:
        return Path(self._root, path) if self._root else None

    @cached_property
    def _root(self) -> str | None:
        root = self.results["data"].get("root")
        if root and not Path(root).exists() and self.run.is_run():
            given = Path(flatten(self.run.read_config()).get("data.root") or "")
            if is_archive(given):
                with suppress(LeafnetError):  # A report is still useful without its pictures.
                    unpack_to_cache(given)  # The cache dropped its copy, which returns to the same place.
        return root

    @cached_property
    def training_counts(self) -> Counter[str]:
        """How many images of each class the model has learnt."""
        if self.origin.split.exists():
            return Counter(row["label"] for row in read_csv(self.origin.split) if row["split"] == "train")
        return Counter(name for names in self.card.trained_labels.values() for name in names)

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
        wrong = [row for row in self.predictions if row["label"] and row["label"] != row["truth"]]
        return sorted(wrong, key=lambda row: -float(row["confidence"]))

    def per_class(self) -> list[dict[str, Any]]:
        answers = defaultdict(list)
        for row in self.predictions:
            answers[row["truth"]].append(row["label"])
        rows = []
        for *above, name in self.card.taxonomy.lineages:
            given = answers[name]
            wrong = Counter(label for label in given if label and label != name).most_common(2)
            is_clear = len(wrong) == 1 or (wrong and wrong[0][1] > wrong[1][1])
            rows.append(
                {
                    "name": name,
                    "above": " / ".join(above[-2:]),
                    "trained": self.training_counts[name],
                    "scored": len(given),
                    "right": given.count(name),
                    "taken_for": wrong[0][0] if is_clear else "",
                }
            )
        return rows

    def reliability(self) -> tuple[list[dict[str, float]], float]:
        confidence = np.array([float(row["confidence"]) for row in self.predictions])
        return reliability(confidence, np.array([row["label"] == row["truth"] for row in self.predictions]))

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
