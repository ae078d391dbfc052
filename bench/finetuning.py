"""The tables of fine-tuning: the papers' claims, finetune.yaml against ce.yaml, taxonomic.yaml, and when to fine-tune.

DATA must hold leaves100 and trees103. All four studies take about an hour of one core.
"""

import subprocess
import sys
from collections import Counter

from common import fit, leafnet, parser_for, show

from leafnet.report.compare import compare
from leafnet.tables import read_csv, write_csv


def small(size, epochs):
    return f"--model.backbone resnet18.tv_in1k --data.image_size {size} --trainer.max_epochs {epochs}"


def halvings(epochs):
    """The PEL paper halves the rate after 1/2, 2/3 and 5/6 of its run."""
    return f"--model.scheduler.milestones [{epochs // 2},{epochs * 2 // 3},{epochs * 5 // 6}]"


TREES, LEAVES, SMALL_LEAVES = small(64, 6), small(112, 30), small(64, 20)
CLAIMS = f"--config ce.yaml {TREES} {halvings(6)} --data.batch_size 32 --model.optimizer.lr 0.005"
PAPER = f"--config taxonomic_plantclef2015.yaml --data leafnet.LeafDataModule {SMALL_LEAVES}"
GENTLE = "--data.augmentation.translation 0 --data.augmentation.scale [1,1] --data.augmentation.shear 0"
# Each study has a set, and settings with their seeds. The first setting is the baseline.
STUDIES = {
    "claims": (
        "trees103",
        {
            "ce": (CLAIMS, "0-2"),
            "taxonomic": (f"{CLAIMS} --model.criterion TaxonomicLoss", "0-2"),
            # The loss is a sum of three terms, so at one rate it takes larger steps than cross-entropy.
            "taxonomic-slower": (f"{CLAIMS} --model.criterion TaxonomicLoss --model.optimizer.lr 0.0017", "0-2"),
            "pel": (f"{CLAIMS} --model.criterion PELLoss", "0-2"),
            # PEL's target gives the true class 0.8 of the mass at 103 classes, and so does this.
            "smoothing": (f"{CLAIMS} --model.criterion.label_smoothing 0.2", "0-2"),
        },
    ),
    "trees": (
        "trees103",
        {
            "ce": (f"--config ce.yaml {TREES} {halvings(6)}", "0"),
            "finetune": (f"--config finetune.yaml {TREES}", "0"),
            "cut-out": (f"--config finetune.yaml {TREES} --data.find_leaves true", "0"),
        },
    ),
    "leaves": (
        "leaves100",
        {
            "ce": (f"--config ce.yaml {LEAVES} {halvings(30)}", "0"),
            "finetune": (f"--config finetune.yaml {LEAVES}", "0"),
        },
    ),
    "taxonomic": (
        "leaves100",
        {
            "paper": (PAPER, "0"),
            "padded": (f"{PAPER} --data.framing pad", "0"),
            "padded-slower": (f"{PAPER} --data.framing pad --model.optimizer.lr 0.003", "0"),
            "padded-gentle": (f"{PAPER} --data.framing pad {GENTLE}", "0"),
            "shipped": (f"--config taxonomic.yaml {SMALL_LEAVES}", "0"),
        },
    ),
}


def study(name, options):
    data, settings = STUDIES[name]
    folders = {}
    for setting, (flags, seeds) in settings.items():
        if options.settings and setting not in options.settings:
            continue
        folders[setting] = folder = options.work / name / setting
        if not (folder / f"seed{seeds[-1]}" / "results.json").exists():
            command = leafnet(
                "repeat", flags, "--seeds", seeds, "--data.root", options.data / data, "--run_dir", folder
            )
            subprocess.run(command, check=True, stdout=sys.stderr)
    show_comparison(folders)
    if {"smoothing", "pel"} <= folders.keys():
        show_comparison({setting: folders[setting] for setting in ("smoothing", "pel")})


def show_comparison(folders):
    rows = compare(folders.values(), ranks=True)
    scores = [{key: value for key, value in row.items() if "." not in key} for row in rows]
    show([row | {"setting": setting} for setting, row in zip(folders, scores, strict=True)])


def oaks(options, count):
    """A table of the 18 oaks of trees103, with the first `count` training images of each, and all test images."""
    root, seen, rows = options.data / "trees103", Counter(), []
    for row in read_csv(root / "labels.csv"):
        seen[row["species"], row["split"]] += 1
        if row["genus"] == "Quercus" and (row["split"] == "test" or seen[row["species"], "train"] <= count):
            rows.append({"path": str(root / row["path"]), "species": row["species"], "split": row["split"]})
    table = options.work / "advice" / f"oaks{count}.csv"
    table.parent.mkdir(parents=True, exist_ok=True)
    write_csv(table, rows)
    return table


def advice(options):
    """quick.yaml as it is; finetune.yaml's own backbone, scaled down; and the frozen head on that backbone."""
    scaled_down = "--data.image_size 128 --trainer.max_epochs 8 --data.val_share 0"
    as_fine_tuned = "--data.image_size 128 --data.find_leaves false --data.framing stretch"
    for count in options.counts:
        data = "--data.root", oaks(options, count)
        runs = {name: options.work / "advice" / f"{name}{count}" for name in ("quick", "finetune", "both")}
        fit(runs["quick"], "--config quick.yaml", *data)
        fit(runs["finetune"], "--config finetune.yaml", scaled_down, *data)
        fit(runs["both"], "--config quick.yaml", as_fine_tuned, "--model.weights", runs["finetune"], *data)
        show_comparison({f"{name}, {count} a class": run for name, run in runs.items()})


def main():
    parser = parser_for(__doc__)
    parser.add_argument("--only", nargs="+", default=[*STUDIES, "advice"], choices=[*STUDIES, "advice"])
    parser.add_argument("--settings", nargs="+", help="only these settings of a study")
    parser.add_argument("--counts", nargs="+", type=int, default=[3, 8, 20], help="for advice: images a class")
    options = parser.parse_args()
    for name in options.only:
        if name == "advice":
            advice(options)
        else:
            study(name, options)


if __name__ == "__main__":
    main()
