"""An output is replaced only while it is as leafnet wrote it."""

from pathlib import Path

import numpy as np
import pytest

from leafnet.tables import read_csv, write_csv


def add_column(name):
    return lambda file: write_csv(file, [row | {name: "mine"} for row in read_csv(file)])


@pytest.mark.parametrize(
    ("option", "name", "edit"),
    [
        ("--output", "a.csv", add_column("checked by")),
        ("--output", "a.csv", add_column("group")),
        ("--output", "a.csv", lambda file: file.write_text(file.read_text().rstrip() + ",no heading\n")),
        ("--output", "a.json", lambda file: file.write_text(file.read_text().replace('"error"', '"a": 1, "error"'))),
        ("--embeddings", "a.npy", lambda file: np.save(file, np.ones((2, 3), "float32"))),
        ("--embeddings", "a.npy", lambda file: file.write_text("words")),
    ],
)
def test_only_untouched_outputs_are_replaced(option, name, edit, quick_run, leaves, refused):
    command = ["predict", quick_run, "gone.png", leaves / "images/Lobia_dentata/synthetic_0.png", option, name]
    for pooling in ("--pool_by all", "", ""):
        assert "1 of 2 images" in refused(*command, pooling)
    edit(Path(name))
    edited = Path(name).read_bytes()
    assert f"Give another {option}" in refused(*command)
    assert Path(name).read_bytes() == edited


@pytest.mark.parametrize("output", ["--output file/a.csv", "--embeddings file/a.npy", f"--output {'a' * 250}.csv"])
def test_an_unwritable_output_is_refused_before_the_model_is_opened(output, refused):
    Path("file").touch()
    assert "cannot be written" in refused("predict no-model leaf.png", output)
    assert list(Path().iterdir()) == [Path("file")]
