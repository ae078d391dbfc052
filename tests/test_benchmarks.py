"""Every benchmark and recipe, on miniatures of the real layouts."""

import io
import json
import shutil
import tarfile
import threading
import zipfile
from collections import Counter
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import miniatures
import numpy as np
import pytest
import yaml
from conftest import TINY, TINY_FROZEN, run, words

import leafnet
from leafnet import LeafnetError
from leafnet.cli.lightning import Command
from leafnet.data.archives import unpacked
from leafnet.data.downloads import Download
from leafnet.recipes import shipped
from leafnet.report.published import method_of, published_rows
from leafnet.runs import experiment_settings, flatten
from leafnet.tables import read_csv

BENCHMARK_RECIPES = [name for name in shipped() if "_" in name]
DOCS = Path(__file__).parent.parent / "docs"


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return miniatures.all_benchmarks(tmp_path_factory.mktemp("benchmarks") / "data")


def settings(arguments):
    return flatten(Command("fit", words(arguments)).recorded_config())


@pytest.mark.parametrize("recipe", [name for name in shipped() if name != "wandb.yaml"])
def test_a_recipe_fits_tests_and_reloads(recipe, data, leaves):
    root = data if recipe in BENCHMARK_RECIPES else leaves
    tiny = TINY_FROZEN if recipe in ("quick.yaml", "best.yaml") else TINY
    run("fit --config", recipe, tiny, "--trainer.max_epochs 1 --run_dir run --data.root", root)
    run("test run --output again")
    results = json.loads(Path("run/results.json").read_text())
    assert read_csv(Path("again/predictions.csv")) == read_csv(Path("run/predictions.csv"))
    if recipe in BENCHMARK_RECIPES:
        assert "This is not the whole" in results["warnings"][0] and not results["data"]["as_published"]


@pytest.mark.parametrize("benchmark", [name for name in leafnet.data.benchmarks.__all__ if name != "Benchmark"])
def test_frozen_recipes_run_on_a_benchmark(benchmark, data):
    run("fit --config quick.yaml", TINY_FROZEN, "--data", benchmark, "--run_dir run --data.root", data)
    config = flatten(yaml.safe_load(Path("run/config.yaml").read_text()))
    assert config["data.framing"] == "pad" and json.loads(Path("run/results.json").read_text())["test"]["count"] >= 3


def test_a_benchmarks_run_scores_the_users_own_folders_and_another_copy(data):
    run(
        "fit --config pel_cotton.yaml",
        TINY,
        "--trainer.max_epochs 1 --data.download true --run_dir run --data.root",
        data,
    )
    name = leafnet.Identifier("run").taxonomy.classes[0]
    shutil.copytree(leafnet.draw_leaves("drawn", size=32) / "images/Lobia_dentata", Path("own", name))
    run("test run --data.root own --output own-scores")
    assert [row["truth"] for row in read_csv(Path("own-scores/predictions.csv"))] == [name] * 6
    assert [folder.name for folder in Path("own").iterdir()] == [name]
    run("test run --output copy-scores --data.root", Path(shutil.copytree(data / "Cotton80", "copy")))
    assert read_csv(Path("copy-scores/predictions.csv")) == read_csv(Path("run/predictions.csv"))


def test_recipes_keep_the_papers_settings():
    pel = {"model.backbone": "resnet50.tv_in1k", "data.image_size": 448, "data.crop_share": 0.875, "data.batch_size": 8}
    pel |= {"model.optimizer.lr": 0.001, "model.optimizer.momentum": 0.9, "model.optimizer.weight_decay": 1e-4}
    pel |= {"model.scheduler.milestones": [60, 80, 100], "model.scheduler.gamma": 0.5, "trainer.max_epochs": 120}
    pel |= {"model.criterion.beta": 6, "data.augmentation.rotation": 15, "data.framing": "stretch"}
    taxonomic = {"data.image_size": 224, "data.framing": "crop", "data.crop_share": 1, "data.batch_size": 32}
    taxonomic |= {"model.optimizer.lr": 0.01, "model.optimizer.momentum": 0.9, "model.optimizer.weight_decay": 0}
    taxonomic |= {"model.scheduler.milestones": [30, 60, 90], "model.scheduler.gamma": 0.5, "trainer.max_epochs": 100}
    taxonomic |= {
        f"data.augmentation.{key}": value
        for key, value in [("rotation", 10), ("shear", 10), ("translation", 0.15), ("scale", [0.8, 1.2])]
    }
    special = {
        "pel_soygene.yaml": {"trainer.max_epochs": 200, "model.criterion.beta": 8},
        "pel_soyglobal.yaml": {"model.optimizer.lr": 0.01, "data.batch_size": 64, "model.criterion.beta": 8},
    }
    for recipe in (name for name in shipped() if name.startswith(("pel", "taxonomic_"))):
        found = settings(f"--config {recipe}")
        expected = (pel if recipe.startswith("pel") else taxonomic) | special.get(recipe, {})
        assert {key: found[key] for key in expected} == expected, recipe
        twin = settings(f"--config {recipe.replace('pel', 'ce').replace('taxonomic', 'ce')}")
        assert twin["model.criterion"] == "torch.nn.CrossEntropyLoss"
        assert all(key.startswith("model.criterion") for key in found | twin if found.get(key) != twin.get(key))
    found, twin = settings("--config taxonomic.yaml"), settings("--config finetune.yaml")
    assert all(key.startswith("model.criterion") for key in found | twin if found.get(key) != twin.get(key))


def test_every_published_row_is_a_command_in_the_docs():
    page = (DOCS / "benchmarks.md").read_text(encoding="utf-8")
    for row in published_rows():
        command = f"{row['recipe']} {row['flags']}".strip()
        assert any(f"`{command}`" in line and row["accuracy"] in line for line in page.splitlines()), command
        parsed = Command("fit", words("--config", command))
        found = experiment_settings(parsed.recorded_config())
        described = (
            parsed.instantiate()[1].variant,
            found["model.backbone"],
            method_of(found, ["family", "genus", "species"]),
        )
        assert described == (row["benchmark"], row["backbone"], row["method"])


@pytest.mark.parametrize(
    ("name", "options", "inner", "counts", "first"),
    [
        ("Cotton80", {}, "Cotton80/COTTON", {"train": 6, "test": 3}, "1"),
        ("SoyGlobal", {}, "SoyGlobal", {"train": 6, "test": 3}, "1"),
        ("SoyGene", {}, "soybean_gene", {"train": 6, "test": 3}, "GDC001"),
        ("SoyAgeing", {"stage": "R3"}, "SoyAgeing/R3", {"train": 6, "test": 3}, "yd011"),
        ("SoyAgeing", {"stage": "all"}, "SoyAgeing", {"train": 30, "test": 15}, "yd011"),
        ("SoyCultivar200", {}, "SoyCultivar200_dataset", {"train": 18, "test": 9}, "001"),
        ("SoyCultivar200", {"part": "up", "swap": True}, "SoyCultivar200_dataset", {"train": 3, "test": 6}, "001"),
        ("SweetCherry", {}, "cherry", {"train": 11, "test": 4}, "017"),
        ("PlantCLEF2015", {}, "PlantCLEF2015TrainingData", {"train": 6, "test": 3}, "Fagus sylvatica L."),
        ("PlantCLEF2015", {"organs": "leaf"}, ".", {"train": 3, "test": 3}, "Fagus sylvatica L."),
        ("PlantCLEF2017", {}, "PlantCLEF2017Train1EOL/data", {"train": 9, "test": 3}, "Fagus sylvatica L."),
        ("PlantCLEF2024", {}, "PlantCLEF2024", {"train": 6, "val": 3, "test": 3}, "Fagus sylvatica L."),
        ("PlantNet300K", {"organs": "leaf"}, "plantnet_300K", {"train": 3, "val": 3, "test": 3}, "Fagus sylvatica L."),
        ("INat2021Plants", {}, "train_mini", {"train": 6, "test": 3}, "Fagus sylvatica"),
    ],
)
def test_a_layout_is_read_from_its_own_folder_or_the_one_above(data, name, options, inner, counts, first):
    for root in (data, data / inner):
        module = getattr(leafnet, name)(root, image_size=16, **options)
        assert (Counter(module.splits.tolist()), len(module.taxonomy), module.taxonomy.classes[0]) == (counts, 3, first)


def test_plantnet_v2_and_a_bare_ampersand(data):
    miniatures.plantnet_v2(Path("v2"))
    for module in (leafnet.PlantNet300K("v2"), leafnet.PlantCLEF2017(data)):
        assert set(module.taxonomy.lineages) == set(miniatures.SPECIES)
    with pytest.raises(LeafnetError, match="It has: flower, leaf"):
        leafnet.PlantNet300K("v2", organs="bark").setup("fit")


def test_the_cherry_split_has_the_papers_size():
    labels = np.random.default_rng(0).integers(88, size=5411)
    quota = leafnet.SweetCherry().test_quota(labels)
    assert quota.sum() == 1623 and np.abs(quota - 0.3 * np.bincount(labels)).max() < 1


def test_edited_xml_is_read_again_and_an_entity_bomb_is_refused(data):
    root = Path(shutil.copytree(data / "PlantCLEF2017Train1EOL", "copy"))
    assert len(leafnet.PlantCLEF2017(root).index) == 12
    (root / "data/5/0.xml").write_text('<!DOCTYPE a [<!ENTITY b "bb"><!ENTITY c "&b;&b;">]><Image>&c;</Image>')
    with pytest.raises(LeafnetError, match=r"0\.xml .* declares entities"):
        leafnet.PlantCLEF2017(root).setup("fit")


def test_missing_data_says_where_to_get_it_and_where_to_put_it(refused):
    message = refused("fit --config pel_cotton.yaml")
    assert "pan.baidu.com" in message and str(Path("data/COTTON")) in message and not list(Path().iterdir())


def test_a_published_figure_stands_only_beside_whole_data(data, monkeypatch, capsys):
    monkeypatch.setattr(leafnet.Cotton80, "published", {"cultivar": 3, "train": 6, "test": 3})
    root = Path(shutil.copytree(data / "Cotton80/COTTON", "COTTON"))
    command = "fit --config pel_cotton.yaml", TINY, "--model.backbone densenet121.tv_in1k --trainer.max_epochs 0"
    for name, expected in (("whole", "63.33"), ("half", "withheld")):
        run(*command, "--data.root COTTON --run_dir", name)
        capsys.readouterr()
        run("compare", name)
        printed = capsys.readouterr().out
        assert expected in printed and ("63.33" in printed) == (name == "whole")
        (root / "images/2_0_train.png").unlink(missing_ok=True)
    assert "train: 5 found, 6 published" in printed


@pytest.mark.parametrize("format", ["zip", "gztar"])
def test_the_root_may_be_an_archive(data, format):
    archive = Path(shutil.make_archive("download", format, data / "Cotton80"))
    assert len(leafnet.Cotton80(archive).index) == 9
    archive.write_bytes(archive.read_bytes()[:3000])
    with pytest.raises(LeafnetError, match="could not be unpacked"):
        unpacked(archive)


@pytest.mark.parametrize("name", ["../escaped", "/escaped", "a\\..\\..\\escaped", "link"])
def test_an_archive_cannot_write_outside_its_folder(name):
    with tarfile.open("bad.tar", "w") as tar, zipfile.ZipFile("bad.zip", "w") as archive:
        member = tarfile.TarInfo(name)
        if name == "link":
            member.type, member.linkname = tarfile.SYMTYPE, "../.."
        tar.addfile(member, io.BytesIO())
        archive.writestr(zipfile.ZipInfo(name), "x")
    for file in ["bad.tar"] if name == "link" else ["bad.tar", "bad.zip"]:
        with pytest.raises(LeafnetError, match="outside"):
            unpacked(Path(file))


def test_a_download_from_a_local_server(data, monkeypatch, capsys):
    shutil.make_archive("served/Cotton80", "zip", data / "Cotton80")
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory="served")) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(leafnet.Cotton80, "downloads", (Download(f"{address}/gone.zip", "gone.zip"),))
        with pytest.raises(LeafnetError, match="could not be downloaded"):
            leafnet.Cotton80(download=True).setup("fit")
        monkeypatch.setattr(
            leafnet.Cotton80, "downloads", (Download(f"{address}/Cotton80.zip", "Cotton80.zip", False),)
        )
        assert len(leafnet.Cotton80(download=True).index) == 9
        server.shutdown()
    assert "UNOFFICIAL mirror" in capsys.readouterr().err
    assert len(leafnet.Cotton80(download=True).index) == 9
