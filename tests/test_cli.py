"""The commands as a newcomer types them."""

import inspect
import json
import logging
import shutil
from pathlib import Path

import lxml.html
import numpy as np
import pytest
from conftest import TINY, TINY_FROZEN, in_new_process, run
from PIL import Image

from leafnet import LeafDataModule
from leafnet.inference.references import References
from leafnet.runs import RunFolder
from leafnet.training.trainer import make_trainer


def test_a_bare_folder_is_fitted_by_the_quick_recipe_and_tested(leaves, refused, capsys):
    shutil.copytree(leaves, "2024")
    run("fit --run_dir vines 2024", TINY_FROZEN)
    config = RunFolder(Path("vines")).read_config()
    assert config["model"]["frozen"] and config["data"]["init_args"]["root"] == str(Path("2024").resolve())
    assert "--data.sitting_by" in capsys.readouterr().out
    run("test vines", leaves, "--output scored")
    printed = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert sum(int(line[1]) for line in printed if line[:1] in (["identified"], ["uncertain"], ["unknown"])) == 54
    run("report scored")
    assert "of 54 test images" in Path("scored/report.html").read_text(encoding="utf-8")
    assert json.loads(Path("scored/results.json").read_text())["data"]["root"] == str(leaves)
    assert "Put quotes" in refused("fit my photos")
    assert "Name the photos once" in refused("fit 2024 --data.root other")


def test_a_paper_recipe_prints_a_researchers_lines(leaves, pel_run, capsys):
    run("fit --config", pel_run / "config.yaml", "--run_dir", pel_run)
    run("test", pel_run)
    printed = capsys.readouterr().out
    assert printed.count("top-1") == 2 and not any(word in printed for word in ("sitting", "verdict", "calibrated"))
    run("test", pel_run, leaves / "images")
    assert "verdict" in capsys.readouterr().out


def test_fine_tuning_on_ones_own_photos_prints_a_curators_lines(leaves, capsys):
    run("fit --config finetune.yaml", TINY, "--trainer.max_epochs 1 --run_dir run --data.root", leaves)
    printed = capsys.readouterr().out
    assert all(words in printed for words in ("named rightly", "sitting", "leafnet predict run"))


def test_lightning_advertises_nothing(caplog):
    with caplog.at_level("INFO", "lightning.pytorch"):
        logging.getLogger("lightning.pytorch").addHandler(caplog.handler)
        make_trainer({"accelerator": "cpu"}, [], [])
        logging.getLogger("lightning.pytorch").removeHandler(caplog.handler)
    assert "GPU available" in caplog.text and "Tip" not in caplog.text


def test_a_fit_that_goes_well_writes_nothing_to_stderr(leaves):
    done = in_new_process("fit", leaves, TINY_FROZEN, "--run_dir run")
    assert "Saved in run" in done.stdout and done.stderr == ""


def test_a_config_takes_the_place_of_the_quick_recipe(capsys):
    with pytest.raises(SystemExit):
        run("fit photos --config pel.yaml --print_config")
    printed = capsys.readouterr().out
    assert "PELLoss" in printed and "frozen: null" in printed and "photos" in printed


@pytest.mark.parametrize("command", ["fit", "test", "validate"])
def test_help_is_one_screen_and_the_whole_list_is_a_flag_away(command, capsys):
    run(command, "--help")
    lines = capsys.readouterr().out.splitlines()
    assert len(lines) <= 24 and max(map(len, lines)) <= 80
    with pytest.raises(SystemExit):
        run(command, "--help_all")
    whole = capsys.readouterr().out
    assert "--trainer.max_epochs" in whole
    for option in (line.split()[0] for line in lines if line.startswith("  --data.")):
        assert option.removeprefix("--data.") in inspect.signature(LeafDataModule).parameters


def test_an_enrolled_model_has_a_report(quick_run, leaves, refused):
    Path("more/Lobia dentata").mkdir(parents=True)
    Image.open(leaves / "images/Lobia_dentata/synthetic_0.png").rotate(40).save("more/Lobia dentata/new.png")
    run("enroll", quick_run, "more --output grown")
    run("report grown")
    page = lxml.html.parse("grown/report.html")
    assert page.xpath("//table[@id='classes']//tr[td[1]='Lobia dentata']/td[3]/text()") == ["4"]
    assert "no test score" in page.getroot().text_content()
    assert "is not a run folder" in refused("report more")


def test_references_come_from_different_plants_and_keep_any_name():
    names, groups = ["a/../<b>-1"] * 4 + ["Müller"], ["1", "1", "1", "2", ""]
    asked = []
    References().add(names, groups, lambda row: asked.append(row) or np.zeros((8, 8, 3), np.uint8)).save(Path("model"))
    Path("model/checkpoints").mkdir()
    Path("model/checkpoints/last.ckpt").touch()
    found = References.open("model")
    assert sorted(asked) == [0, 1, 3, 4] and [len(found.of(name)) for name in (names[0], "Müller", "x")] == [3, 1, 0]
