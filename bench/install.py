"""Install a built wheel, then this checkout's git URL, into a new environment, and fit by a recipe's bare name."""

import subprocess
import sys
import tempfile
import venv
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parent.parent
FIT = "fit --config pel.yaml --data.root leaves --model.backbone test_resnet --model.pretrained false"
FIT += " --data.image_size 32 --trainer.max_epochs 1 --run_dir"


def main():
    with tempfile.TemporaryDirectory() as folder:
        venv.create(Path(folder, "env"), with_pip=True)
        programs = Path(folder, "env", "Scripts" if sys.platform == "win32" else "bin")

        def run(program, *arguments):
            subprocess.run([programs / program, *arguments], cwd=folder, check=True)

        run("python", "-m", "pip", "wheel", "--quiet", "--no-deps", CHECKOUT)
        for name, source in (("wheel", next(Path(folder).glob("*.whl"))), ("git", f"git+{CHECKOUT.as_uri()}")):
            run("python", "-m", "pip", "install", "--quiet", source)
            run("python", "-c", "import leafnet; leafnet.draw_leaves('leaves', size=64)")
            run("leafnet", *FIT.split(), name)
            run("leafnet", "report", name)
            run("python", "-m", "pip", "uninstall", "--quiet", "--yes", "leafnet")
            print(f"Installed from the {name}: works.")


if __name__ == "__main__":
    main()
