"""The accuracy table: leafnet's recipes and a linear probe on the three real sets. About 90 minutes."""

import json
import time

import numpy as np
import torch
from common import SETS, fit, parser_for, show

from leafnet import Backbone, LeafDataModule
from leafnet.files import write_json
from leafnet.statistics import wilson_interval

SMALL = {
    "grapevine60": "--model.backbone resnet18.tv_in1k --data.image_size 224 --trainer.max_epochs 60",
    "leaves100": "--model.backbone resnet18.tv_in1k --data.image_size 112 --trainer.max_epochs 30",
}
RECIPES = {
    "quick": dict.fromkeys(SETS, "--config quick.yaml"),
    "best": dict.fromkeys(SETS, "--config best.yaml"),
    "ce": {"leaves100": f"--config ce.yaml {SMALL['leaves100']}"},
    "pel": {name: f"--config pel.yaml {flags}" for name, flags in SMALL.items()},
    "taxonomic-criterion": {"leaves100": f"--config pel.yaml {SMALL['leaves100']} --model.criterion TaxonomicLoss"},
    "taxonomic": {"leaves100": f"--config taxonomic.yaml {SMALL['leaves100']}"},
}


def probe(root, file):
    """Logistic regression on DINOv2-S's standardised class token, at 224 px."""
    from sklearn.linear_model import LogisticRegression
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    if not file.exists():
        started = time.monotonic()
        data, backbone = LeafDataModule(root, 224, crop_share=1), Backbone("vit_small_patch14_dinov2.lvd142m", 224)
        backbone.eval().load_weights()
        with torch.no_grad():
            features = torch.cat([backbone(images) for images, _ in data.predict_dataloader()])
        train, test, labels = data.rows("train"), data.rows("test"), data.index.labels
        model = make_pipeline(StandardScaler(), LogisticRegression(max_iter=2000)).fit(features[train], labels[train])
        scores = {"accuracy": model.score(features[test], labels[test]), "count": len(test)}
        write_json(file, {"test": scores, "seconds": time.monotonic() - started})
    return json.loads(file.read_text())


def main():
    parser = parser_for(__doc__)
    parser.add_argument("--only", nargs="+", default=["probe", *RECIPES], choices=["probe", *RECIPES])
    parser.add_argument("--sets", nargs="+", default=SETS, choices=SETS)
    options = parser.parse_args()
    rows = []
    for name in options.sets:
        for recipe in options.only:
            run, root = options.work / f"{recipe}-{name}", options.data / name
            if recipe == "probe":
                results = probe(root, run.with_suffix(".json"))
            elif name in RECIPES[recipe]:
                groups = "--data.group_by photo" if name == "grapevine60" and recipe in ("quick", "best") else ""
                results = fit(run, RECIPES[recipe][name], groups, "--data.root", root)
            else:
                continue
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
