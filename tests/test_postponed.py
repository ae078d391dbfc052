"""Slow imports are put off, and whoever needs one still gets it."""

import subprocess
import sys

import pytest
from conftest import TINY_FROZEN, words


def printed(code, *arguments):
    done = subprocess.run([sys.executable, "-c", code, *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()


def imported_by(*command):
    code = "import sys; from leafnet.cli.main import main; assert main() == 0; print(*sys.modules)"
    return set(printed(code, *words(*command))[-1].split())


def test_fit_and_predict_import_nothing_slow_that_they_do_not_use(leaves):
    assert not {"wandb", "scipy.signal"} & imported_by("fit", leaves, TINY_FROZEN, "--run_dir run")
    assert not {"wandb", "scipy", "lightning"} & imported_by("predict run", leaves / "images/Lobia_dentata")


@pytest.mark.parametrize("indent", ["    ", ""], ids=["inside", "afterwards"])
def test_a_stand_in_gives_way_to_its_module(indent):
    code = f"""
import sys
from leafnet.postponed import postponed_imports
with postponed_imports():
    import scipy.signal as early
    assert "scipy.signal.windows" not in sys.modules
{indent}from scipy.signal.windows import boxcar
import scipy.signal
print(boxcar(2), early.convolve is scipy.signal.convolve, "wandb" in sys.modules)
"""
    assert printed(code) == ["[1. 1.] True False"]
