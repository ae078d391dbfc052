"""Files and folders that appear whole or not at all, and commands that can be run again after a failure."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from conftest import run

from leafnet.data.synthetic import draw_leaf
from leafnet.errors import LeafnetError
from leafnet.files import atomic_file, atomic_folder, draft_name, write_text
from leafnet.overwrite import output_file, write_output
from leafnet.runs import RunFolder


def names(folder="."):
    return sorted(entry.name for entry in Path(folder).iterdir())


def fill_the_disk(monkeypatch, at):
    """Fail when the file whose name holds `at` is put in its place."""
    replace = Path.replace

    def full(draft, target):
        if at in Path(target).name:
            raise OSError(28, "No space left on device")
        return replace(draft, target)

    monkeypatch.setattr(Path, "replace", full)


def test_a_full_disk_keeps_the_earlier_file(monkeypatch):
    write_text(Path("a.txt"), "first")
    fill_the_disk(monkeypatch, "a.txt")
    with pytest.raises(LeafnetError, match="No space left"):
        write_text(Path("a.txt"), "second")
    assert names() == ["a.txt"] and Path("a.txt").read_text() == "first"


def test_two_writers_of_one_file_both_finish():
    with atomic_file(Path("a.txt")) as slow:
        slow.write(b"slow")
        write_output(Path("a.txt"), "quick")
    assert names() == ["a.txt"] and Path("a.txt").read_text() == "slow"


def test_a_write_does_not_list_the_folder(monkeypatch):
    with monkeypatch.context() as patch:
        for owner, name in ((os, "scandir"), (os, "listdir"), (Path, "glob"), (Path, "iterdir")):
            patch.delattr(owner, name)
        write_text(Path("a.txt"), "text")
    assert names() == ["a.txt"]


def test_drafts_of_killed_writers_are_removed_by_the_next_command():
    Path("run/checkpoints").mkdir(parents=True)
    drafts = [Path(draft_name("a[1].csv")), Path("run/checkpoints", draft_name("last.ckpt"))]
    for draft in drafts:
        draft.touch()
    os.utime(drafts[0], (0, 0))
    write_output(Path("a[1].csv"), "text")
    with RunFolder(Path("run")).locked({}):
        assert not any(draft.exists() for draft in drafts)


def test_an_output_that_is_edited_during_the_work_is_kept():
    write_output(Path("a.csv"), "first")
    with pytest.raises(LeafnetError, match="Give another --output"), output_file(Path("a.csv")) as file:
        file.write(b"second")
        Path("a.csv").write_text("corrected")
    assert names() == ["a.csv"] and Path("a.csv").read_text() == "corrected"


def test_a_folder_takes_one_writer_at_a_time_and_loses_no_file():
    with atomic_folder(Path("out")) as draft:
        (draft / "a.txt").write_text("first")
        with pytest.raises(LeafnetError, match="Another leafnet command"), atomic_folder(Path("out")):
            pass
    with pytest.raises(LeafnetError, match=r"already holds a\.txt"), atomic_folder(Path("out")) as draft:
        (draft / "a.txt").write_text("second")
    assert names("out") == ["a.txt"] and Path("out/a.txt").read_text() == "first"


@pytest.mark.parametrize(
    ("command", "written"),
    [
        ("leaves", ["Lobia dentata", "leaves.csv", "leaves.html", "leaves.json"]),
        ("enroll", ["checkpoints", "references.zip"]),
        ("test", ["predictions.csv", "results.json"]),
    ],
)
def test_a_command_runs_again_after_a_full_disk(command, written, quick_run, leaves, monkeypatch, refused):
    Path("photos/Lobia dentata").mkdir(parents=True)
    draw_leaf(1, 0, 0, np.random.default_rng(7)).save("photos/Lobia dentata/a.png")
    inputs = {"leaves": ["photos"], "enroll": [quick_run, "photos"], "test": [quick_run]}[command]
    with monkeypatch.context() as patch:
        fill_the_disk(patch, written[-1])
        assert "run the command again" in refused(command, *inputs, "--output out")
    run(command, *inputs, "--output out")
    assert names("out") == sorted(written)


def test_leaves_runs_again_after_a_kill_and_keeps_no_crop_of_the_first_try(leaves):
    for name in ("first.png", "second.png"):
        shutil.copy(leaves / "images/Lobia_dentata/synthetic_3.png", name)
    script = """
import os
from leafnet.report import leaf_folder
leaf_folder._write_tables = lambda *arguments: os._exit(9)
leaf_folder.crop_leaves("first.png", "out")
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == 9
    assert list(Path("out").rglob("first_*.png"))
    run("leaves second.png --output out")
    assert names("out") == ["leaves.csv", "leaves.html", "leaves.json", "second_1.png"]
