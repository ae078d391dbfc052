"""Can quick.yaml's answers be trusted? Unknown classes, calibration, pooling, enrolment, export and wrong labels.

Each set is fitted six times through the real commands. The backbone is frozen, so its features are remembered between
the fits; the label and export checks run without that.
"""

import json
import sys
from collections import defaultdict
from contextlib import contextmanager, redirect_stdout
from unittest.mock import patch

import numpy as np
import torch
import xxhash
from common import SETS, parser_for, show
from sklearn.metrics import roc_auc_score

from leafnet import Identifier, enroll, export
from leafnet.cli.main import main as run_leafnet
from leafnet.fewshot.network import PrototypeNetwork, view_of
from leafnet.statistics import reliability
from leafnet.tables import read_csv, write_csv


@contextmanager
def remembered_features(file):
    memory = torch.load(file) if file.exists() else {}

    def pooled(network, images, views=None):
        pixels = images if images.dtype == torch.uint8 else (255 * images).round().byte()
        keys = [xxhash.xxh3_64_hexdigest(image.contiguous().numpy().tobytes()) for image in pixels]
        for view in range(views or network.views):
            if new := [row for row, key in enumerate(keys) if (key, view) not in memory]:
                found = torch.cat(network.blocks(view_of(pixels[new], view)), dim=1)
                memory.update({(keys[row], view): features for row, features in zip(new, found, strict=True)})
        return torch.stack([torch.stack([memory[key, view] for view in range(views or network.views)]) for key in keys])

    with patch.object(PrototypeNetwork, "pooled", pooled):
        yield
    torch.save(memory, file)


class Study:
    def __init__(self, root, work):
        self.root, self.work = root, work
        table = read_csv(root / "labels.csv")
        column = next(name for name in ("label", "cultivar", "species") if name in table[0])
        rows = [
            {
                "path": str(root / row["path"]),
                "label": row[column],
                "group": row.get("photo", ""),
                "split": row["split"],
            }
            for row in table
        ]
        self.train, self.test = ([row for row in rows if row["split"] == split] for split in ("train", "test"))
        self.truth = np.array([row["label"] for row in self.test])
        self.whole = self.fit("whole", self.train)
        self.answers = self.predict(self.whole)

    def table(self, name, rows):
        write_csv(self.work / f"{name}.csv", rows)
        return self.work / f"{name}.csv"

    def fit(self, name, rows):
        flags = ["--config=quick.yaml", f"--data.root={self.table(name, rows)}", f"--run_dir={self.work / name}"]
        with redirect_stdout(sys.stderr):
            assert run_leafnet(["fit", *flags, "--trainer.accelerator=cpu"]) == 0
        return self.work / name

    def predict(self, model):
        return Identifier(model, "cpu").predict([row["path"] for row in self.test])

    def right(self, answers):
        return np.array([each.label for each in answers]) == self.truth

    def calibration(self):
        right, confidence = self.right(self.answers), np.array([each.confidence for each in self.answers])
        identified = np.array([each.verdict == "identified" for each in self.answers])
        covered = [truth in each.shortlist for truth, each in zip(self.truth, self.answers, strict=True)]
        return {
            "top-1": f"{right.mean():.1%}",
            "expected calibration error": f"{reliability(confidence, right)[1]:.3f}",
            "AUROC, right over wrong": f"{auroc(confidence[right], confidence[~right]):.3f}",
            "short list holds the truth": f"{np.mean(covered):.1%}",
            "names on the short list": f"{np.mean([len(each.shortlist) for each in self.answers]):.2f}",
            "called identified": f"{identified.mean():.1%}",
            "right when identified": f"{right[identified].mean():.1%}",
        }

    def pooling(self):
        by_class = defaultdict(list)
        for row in self.test:
            by_class[row["label"]].append(row)
        paired = [
            row | {"group": f"{label} {place // 2}"}
            for label, rows in by_class.items()
            for place, row in enumerate(rows[: len(rows) // 2 * 2])
        ]
        answers = Identifier(self.whole, "cpu").predict(self.table("pairs", paired), pool_by="group")
        right = [each.label == row["label"] for each, row in zip(answers, paired, strict=True)]
        return {"two leaves pooled": f"{np.mean(right):.1%}"}

    def fifths(self):
        classes, found = sorted({row["label"] for row in self.train}), []
        for fifth in range(5):
            unseen = classes[fifth::5]
            model = self.fit(f"without-{fifth}", [row for row in self.train if row["label"] not in unseen])
            answers, is_unseen = self.predict(model), np.isin(self.truth, unseen)
            novelty, unknown = np.array([(each.novelty, each.verdict == "unknown") for each in answers]).T
            if not (grown := self.work / f"enrolled-{fifth}").exists():
                enroll(
                    model, self.table(f"fifth-{fifth}", [row for row in self.train if row["label"] in unseen]), grown
                )
            separation = auroc(novelty[is_unseen], novelty[~is_unseen])
            found.append(
                [
                    separation,
                    unknown[~is_unseen].mean(),
                    unknown[is_unseen].mean(),
                    self.right(self.predict(grown)).mean(),
                ]
            )
        separation, false_alarms, caught, enrolled = np.mean(found, axis=0)
        return {
            "AUROC, unseen over known": f"{separation:.3f}",
            "known leaves called unknown": f"{false_alarms:.1%}",
            "unseen leaves called unknown": f"{caught:.1%}",
            "top-1 after enrolling a fifth": f"{enrolled:.1%}",
        }

    def exported(self):
        if not (file := self.work / "model.onnx").exists():
            export(self.whole, file)
        pairs = zip(self.predict(file), self.answers, strict=True)
        same = sum((ours.label, ours.verdict) == (theirs.label, theirs.verdict) for ours, theirs in pairs)
        return {"export gives the same label and verdict": f"{same} of {len(self.test)}"}


def auroc(higher, lower):
    return roc_auc_score([1] * len(higher) + [0] * len(lower), [*higher, *lower])


def main():
    parser = parser_for(__doc__)
    parser.add_argument("--sets", nargs="+", default=SETS, choices=SETS)
    options, columns = parser.parse_args(), {}
    for name in options.sets:
        with remembered_features(options.work / f"features-{name}.pt"):
            study = Study(options.data / name, options.work / f"trust-{name}")
            columns[name] = study.calibration() | study.pooling() | study.fifths()
        columns[name] |= study.exported()
        print(json.dumps({name: columns[name]}), file=sys.stderr)
    show([{"": figure} | {name: column[figure] for name, column in columns.items()} for figure in columns[name]])


if __name__ == "__main__":
    main()
