"""Install the lowest version of each dependency that pyproject.toml allows, in a new environment, and run the demo."""

import re
import subprocess
import sys
import tempfile
import tomllib
import venv
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parent.parent
TRAIN = (
    "fit --config pel.yaml --config wandb.yaml --trainer.logger.offline true --data.root leaves.tar --run_dir trained"
)
TRAIN += " --model.backbone test_resnet --model.pretrained false --data.image_size 32 --trainer.max_epochs 2"
PACK = "import leafnet, shutil; shutil.make_archive('leaves', 'tar', leafnet.draw_leaves('leaves', size=64))"


def main():
    declared = tomllib.loads((CHECKOUT / "pyproject.toml").read_text(encoding="utf-8"))["project"]["dependencies"]
    lowest = [re.sub(r">=([^,]+).*", r"==\1", requirement) for requirement in declared]
    with tempfile.TemporaryDirectory() as folder:
        venv.create(Path(folder, "env"), with_pip=True)
        programs = Path(folder, "env", "Scripts" if sys.platform == "win32" else "bin")

        def run(program, *arguments):
            subprocess.run([programs / program, *arguments], cwd=folder, check=True)

        run("python", "-m", "pip", "install", "--quiet", CHECKOUT, *lowest)
        run("python", "-c", PACK)
        for command in (
            "demo --run_dir demo",
            "export demo --output demo.onnx",
            TRAIN,
            "test trained",
            "compare trained",
        ):
            run("leafnet", *command.split())
        run("leafnet", "predict", "demo.onnx", "leaves", "--output", "answers.csv")
    print("These work together:", *lowest, sep="\n  ")


if __name__ == "__main__":
    main()
