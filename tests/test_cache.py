"""The cache folder as a whole: archives in it, its limit, and `leafnet cache`."""

import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from conftest import run
from PIL import Image

from leafnet import Preprocessing
from leafnet.cache import entries
from leafnet.data.archives import unpack_to_cache
from leafnet.data.cache import open_store
from leafnet.overwrite import may_replace, write_output


@pytest.fixture(autouse=True)
def own_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("LEAFNET_CACHE", str(tmp_path / "cache"))


def archive(name):
    """30 kB when unpacked."""
    Image.new("RGB", (100, 100), "green").save("leaf.bmp")
    with zipfile.ZipFile(name, "w") as file:
        file.write("leaf.bmp", "oak/leaf.bmp")
    return Path(name)


def unpack_in_a_process_that_is_killed(name):
    script = f"from leafnet.data.archives import *; unpack_to_cache(Path('{name}')); os._exit(0)"
    subprocess.run([sys.executable, "-c", script], check=True)


def unpacked_names():
    return sorted(entry.name.split("-")[0] for entry in entries(("archives",)))


@pytest.mark.parametrize("damage", [Path.unlink, lambda file: file.write_bytes(bytes(file.stat().st_size))])
def test_a_damaged_copy_of_an_archive_is_unpacked_again(damage, capsys):
    leaf = unpack_to_cache(archive("a.zip")) / "oak/leaf.bmp"
    written = leaf.stat().st_mtime_ns
    assert unpack_to_cache(Path("a.zip")) and leaf.stat().st_mtime_ns == written
    assert not capsys.readouterr().err
    damage(leaf)
    unpack_to_cache(Path("a.zip"))
    assert "unpack the archive yourself" in capsys.readouterr().err
    assert leaf.read_bytes() == Path("leaf.bmp").read_bytes()


def test_archives_count_toward_the_limit_and_one_in_use_stays():
    root = unpack_to_cache(archive("used.zip"))
    for name in ("older.zip", "newer.zip"):
        unpack_in_a_process_that_is_killed(archive(name))
    assert open_store(root, ["oak/leaf.bmp"], Preprocessing(16), limit_gb=8e-5).pixels is not None
    assert unpacked_names() == ["newer", "used"]
    store = open_store(root, ["oak/leaf.bmp"], Preprocessing(17), limit_gb=1e-5)
    assert unpacked_names() == ["used"] and store.pixels is None and store.read([0])[0, 0, 0, 1] == 128


def test_the_command_shows_the_cache_and_clears_only_what_is_leafnets_and_unused(capsys):
    unpack_in_a_process_that_is_killed(archive("old.zip"))
    open_store(unpack_to_cache(archive("used.zip")), ["oak/leaf.bmp"], Preprocessing(600))
    write_output(Path("answers.csv"), "text")
    own = [Path("cache", name) for name in ("images/leaf.json", "archives/photos-2024.zip", "notes.txt")]
    for file in (*own, Path("cache/features.sqlite")):
        file.write_text("text")
    run("cache")
    printed = capsys.readouterr().out
    assert str(Path("cache").resolve()) in printed and "images 1.1" in " ".join(printed.split())
    run("cache --clear")
    assert [entry.part for entry in entries()] == ["archives"] and unpacked_names() == ["used"]
    assert all(file.exists() for file in own) and may_replace(Path("answers.csv"))
