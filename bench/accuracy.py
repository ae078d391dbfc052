"""The papers' recipes, scaled down, on two real sets. About 25 minutes."""

import numpy as np
from common import fit, parser_for, show

from leafnet.statistics import wilson_interval

SMALL = {
    "grapevine60": "--model.backbone resnet18.tv_in1k --data.image_size 224 --trainer.max_epochs 60",
    "leaves100": "--model.backbone resnet18.tv_in1k --data.image_size 112 --trainer.max_epochs 30",
}
RECIPES = {
    "ce": {"leaves100": f"--config ce.yaml {SMALL['leaves100']}"},
    "pel": {name: f"--config pel.yaml {flags}" for name, flags in SMALL.items()},
    "taxonomic-criterion": {"leaves100": f"--config pel.yaml {SMALL['leaves100']} --model.criterion TaxonomicLoss"},
}


def main():
    parser = parser_for(__doc__)
    parser.add_argument("--only", nargs="+", default=RECIPES, choices=RECIPES)
    parser.add_argument("--sets", nargs="+", default=SMALL, choices=SMALL)
    options = parser.parse_args()
    rows = []
    for name in options.sets:
        for recipe in options.only:
            run, root = options.work / f"{recipe}-{name}", options.data / name
            if name not in RECIPES[recipe]:
                continue
            results = fit(run, RECIPES[recipe][name], "--data.root", root)
            scores = results["test"]
            rows.append(
                {
                    "set": name,
                    "recipe": recipe,
                    "top-1 %": f"{100 * scores['accuracy']:.1f}",
                    "95% interval": "{:.1f} to {:.1f}".format(
                        *100 * np.array(wilson_interval(scores["accuracy"], scores["count"]))
                    ),
                    "genus / family": " / ".join(
                        f"{100 * scores[r]['accuracy']:.1f}" for r in ("genus", "family") if r in scores
                    ),
                    "minutes": f"{results['seconds'] / 60:.1f}",
                }
            )
    show(rows)


if __name__ == "__main__":
    main()
