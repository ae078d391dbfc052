"""Cells of a user's table that could be read in two ways."""

from pathlib import Path

import pytest
from conftest import run

from leafnet.tables import read_csv


def write_scale(leaves, cell):
    Path("t.csv").write_text(f'path,px_per_cm\n{leaves / "images/Lobia_dentata/synthetic_3.png"},"{cell}"\n')


@pytest.mark.parametrize("cell", ["1,181", " 118,110 "])
def test_a_scale_whose_comma_may_mark_thousands_is_refused(cell, leaves, refused):
    write_scale(leaves, cell)
    message = refused("leaves t.csv --output out")
    assert f"synthetic_3.png is {cell.strip()}, which could mean" in message and not Path("out").exists()


@pytest.mark.parametrize(("cell", "scale"), [("118,1", 118.1), ("0,125", 0.125), ("1.181", 1.181), ("1181", 1181)])
def test_a_scale_with_one_reading_is_taken(cell, scale, leaves):
    write_scale(leaves, cell)
    run("leaves t.csv --output out")
    assert float(read_csv(Path("out/leaves.csv"))[0]["px_per_cm"]) == pytest.approx(scale, abs=0.01)
