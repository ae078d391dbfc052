"""What an installed leafnet offers: its names, its recipes, a quick start, and its notebooks."""

import subprocess
import sys
import zipfile
from pathlib import Path

import nbclient
import nbformat
import pytest

import leafnet
from leafnet.recipes import shipped

CHECKOUT = Path(__file__).parent.parent


def test_every_public_name_imports():
    assert all(getattr(leafnet, name).__name__ == name for name in leafnet.__all__)


@pytest.mark.parametrize("arguments", [["--help"], ["recipes"]])
def test_help_and_recipes_import_nothing_heavy(arguments):
    script = (
        "import sys; from leafnet.cli.main import main; sys.exit(main() or bool({'torch', 'numpy'} & set(sys.modules)))"
    )
    done = subprocess.run([sys.executable, "-c", script, *arguments], capture_output=True, text=True, check=True)
    assert "quick.yaml" in done.stdout


def test_importing_leaves_the_settings_of_other_libraries_alone():
    script = """
import warnings, lightning, timm, torch
from PIL import Image
def settings():
    filters = [each for each in warnings.filters if each[2] is Image.DecompressionBombWarning]
    return Image.MAX_IMAGE_PIXELS, "HEIF" in Image.OPEN, filters, torch.get_num_threads(), torch.is_grad_enabled()
before = settings()
from leafnet import *
assert settings() == before
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_the_wheel_holds_the_recipes_and_finds_them_by_name():
    subprocess.run(
        [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", Path.cwd()], cwd=CHECKOUT, check=True
    )
    zipfile.ZipFile(next(Path().glob("*.whl"))).extractall("site")
    script = "from leafnet.recipes import *; print(find_config('pel.yaml'), len(shipped()), sep='\\n')"
    found = subprocess.run([sys.executable, "-c", script], cwd="site", capture_output=True, text=True, check=True)
    assert found.stdout.splitlines() == [str(Path("site/leafnet/configs/pel.yaml").resolve()), str(len(shipped()))]
    assert Path("site/leafnet/leaves/finder.onnx").stat().st_size < 5_000_000
    assert (
        Path("site/leafnet/report/templates/report.html").exists()
        and Path("site/leafnet/report/published.csv").exists()
    )


@pytest.mark.parametrize("file", sorted(CHECKOUT.glob("notebooks/*.ipynb")), ids=lambda file: file.stem)
def test_a_notebook_runs(file):
    notebook = nbformat.read(file, as_version=4)
    # The first code cell holds a notebook's settings. Without a hub, a tiny untrained network stands in.
    settings = next(cell for cell in notebook.cells if cell.cell_type == "code")
    settings.source += "\nBACKBONE, PRETRAINED, SIZE = 'test_convnext', False, 64"
    nbclient.NotebookClient(notebook, timeout=200).execute()
    assert notebook.cells[-1].outputs
