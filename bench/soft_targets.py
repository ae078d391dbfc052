"""Does a soft target that carries real similarity beat cross-entropy and label smoothing?

Only the training images of leaves100 are used. Each of three seeds holds out another third of them, with true labels.
"""

from collections import Counter

import numpy as np
import torch
from common import parser_for, show
from torch.nn.functional import cross_entropy, normalize, one_hot

from leafnet.cli.main import main as run_leafnet
from leafnet.statistics import paired_test
from leafnet.tables import read_csv, write_csv

# PEL's released target also gives the label 0.8 at 100 classes.
SOFT_SHARE, TEMPERATURE = 0.2, 0.1
CRITERIA = {
    "cross-entropy": [],
    "label smoothing": [f"--model.criterion.label_smoothing={SOFT_SHARE}"],
    "centred similarity": ["--model.criterion=__main__.CentredSimilarity"],
}
RECIPE = "--config=ce.yaml --model.backbone=resnet18.tv_in1k --data.image_size=64 --trainer.max_epochs=24"
RECIPE += " --model.scheduler.milestones=[12,16,20] --trainer.enable_progress_bar=false"


class CentredSimilarity(torch.nn.Module):
    """target = 0.8 y + 0.2 softmax(cos(f - m, P - m) / 0.1), where m is the mean prototype."""

    def forward(self, logits, labels, features, bank):
        centre = bank.prototypes.mean(dim=0)
        cosines = normalize(normalize(features.detach()) - centre) @ normalize(bank.prototypes - centre).T
        soft = (cosines / TEMPERATURE).softmax(dim=1)
        return cross_entropy(logits, (1 - SOFT_SHARE) * one_hot(labels, logits.shape[1]) + SOFT_SHARE * soft)


def write_fold(folder, table, fold, wrong_share):
    seen, rows = Counter(), []
    for row in (row for row in read_csv(folder / "labels.csv") if row["split"] == "train"):
        split = "test" if seen[row["species"]] == fold else "train"
        seen[row["species"]] += 1
        rows.append({"path": str(folder / row["path"]), "label": row["species"], "split": split})
    random, train = np.random.default_rng(fold), [row for row in rows if row["split"] == "train"]
    for place in random.choice(len(train), round(wrong_share * len(train)), replace=False):
        train[place]["label"] = str(random.choice([name for name in seen if name != train[place]["label"]]))
    write_csv(table, rows)


def main():
    options = parser_for(__doc__).parse_args()
    work, rows = options.work / "soft-targets", []
    for wrong_share in (0.0, 0.2):
        right = {name: [] for name in CRITERIA}
        for seed in range(3):
            table = work / f"{wrong_share}-{seed}.csv"
            write_fold(options.data / "leaves100", table, seed, wrong_share)
            for name, flags in CRITERIA.items():
                run = work / f"{name.replace(' ', '-')}-{wrong_share}-{seed}"
                if not (run / "results.json").exists():
                    varied = [f"--data.root={table}", f"--seed_everything={seed}", f"--run_dir={run}"]
                    assert run_leafnet(["fit", *RECIPE.split(), *flags, *varied]) == 0
                right[name].append([row["label"] == row["truth"] for row in read_csv(run / "predictions.csv")])
        for name, outcomes in right.items():
            gains = np.ravel(outcomes).astype(int) - np.ravel(right["label smoothing"])
            rows.append(
                {
                    "wrong labels": f"{wrong_share:.0%}",
                    "criterion": name,
                    "top-1 %": f"{100 * np.mean(outcomes):.1f}",
                    "by seed": ", ".join(f"{100 * np.mean(each):.0f}" for each in outcomes),
                    "p against label smoothing": f"{paired_test(gains):.2f}" if name != "label smoothing" else "",
                }
            )
    show(rows)


if __name__ == "__main__":
    main()
