"""The time and peak memory of each command as a whole process, on a small input and on one ten times its size.

`photos` takes a breeder's path with quick.yaml's real networks, up to 300 cultivars of four 12 MP photos. `counts` uses
a tiny network on many small images, so that what grows in leafnet's own code shows. `inspect` does the same up to
that command's limit of 50,000 images. All the images are generated.
"""

import os
import shutil
import sys

import timm
import torch
from common import leafnet, measure, parser_for, show
from photos import photos

IDENTIFY = "import sys, leafnet; leafnet.Identifier(sys.argv[1]).predict(sys.argv[2])"
TINY = "--model.backbone test_convnext --model.pretrained false --data.image_size 128 --data.batch_size 32"


def breeder(work, out, times):
    own, new = photos(work, 120 * times, 12, 30 * times), photos(work, 12 * times, 11, 3 * times)
    run, exported = out / "run", out / "model.onnx"
    return {
        "inspect": leafnet("inspect", own),
        "fit quick.yaml, after inspect": leafnet("fit --config quick.yaml --data.root", own, "--run_dir", run),
        "report": leafnet("report", run),
        "export": leafnet("export", run, "--output", exported),
        "predict a tenth as many, exported": leafnet("predict", exported, new, "--output", out / "answers.csv"),
        "the same by Identifier, from the run": [sys.executable, "-c", IDENTIFY, run, new],
        "enroll those": leafnet("enroll", run, new, "--output", out / "grown"),
    }


def many_images(work, out, times):
    own, run, exported = photos(work, 1000 * times, 0.03, 50), out / "run", out / "model.onnx"
    fit = f"fit --config pel.yaml {TINY} --trainer.max_epochs 1 --data.cache_gb 0 --data.test_share 0.5 --data.root"
    return {
        "fit and test, streamed": leafnet(fit, own, "--run_dir", run),
        "test again": leafnet("test", run),
        "report": leafnet("report", run),
        "compare": leafnet("compare", run),
        "export": leafnet("export", run, "--output", exported),
        "predict, exported": leafnet("predict", exported, own, "--output", out / "answers.csv"),
        "Identifier, from the run": [sys.executable, "-c", IDENTIFY, run, own],
        "inspect, without labels": leafnet("inspect --backbone none", own),
    }


def inspect_at_its_limit(work, out, times):
    out.mkdir(parents=True)
    torch.save(timm.create_model("test_convnext").state_dict(), out / "weights.pth")
    own = photos(work, 5000 * times, 0.005, 50)
    return {"inspect": leafnet("inspect", own, "--backbone test_convnext --weights", out / "weights.pth")}


def main():
    parts = {"photos": breeder, "counts": many_images, "inspect": inspect_at_its_limit}
    parser = parser_for(__doc__, data=False)
    parser.add_argument("--only", nargs="+", default=parts, choices=parts)
    parser.add_argument("--times", nargs="+", type=int, default=[1, 10])
    options = parser.parse_args()
    for name in options.only:
        rows = {}
        for times in options.times:
            shutil.rmtree(out := options.work / f"features-{name}-{times}", ignore_errors=True)
            os.environ["LEAFNET_CACHE"] = str(out / "cache")
            for job, command in parts[name](options.work, out, times).items():
                cost = measure(command)
                print(job, times, cost, file=sys.stderr)
                row = rows.setdefault(job, {name: job})
                row |= {f"{times}x, s": f"{cost.seconds:.1f}", f"{times}x, peak GB": f"{cost.peak_gb:.2f}"}
        show(list(rows.values()))


if __name__ == "__main__":
    main()
