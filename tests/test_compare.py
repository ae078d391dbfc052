"""`compare`, on run folders whose answers are written here, so that every figure is known."""

import csv
import io
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import yaml
from conftest import run
from scipy.stats import binomtest

from leafnet import Taxonomy, compare
from leafnet.files import write_json
from leafnet.report.outcomes import paired_difference
from leafnet.runs import RunFolder
from leafnet.tables import read_csv, write_csv

CE, PEL = {"class_path": "torch.nn.CrossEntropyLoss"}, {"class_path": "leafnet.PELLoss", "init_args": {"beta": 6}}


def write_run(name, right, criterion=CE, data="oaks", lr=0.1, val=None, seed=0, trainer=None, **model):
    """A run that names the first `right` of 200 test images rightly."""
    folder = RunFolder(Path(name))
    folder.path.mkdir(parents=True)
    model |= {"criterion": criterion, "optimizer": {"class_path": "torch.optim.SGD", "init_args": {"lr": lr}}}
    source = {"class_path": "leafnet.LeafDataModule", "init_args": {"root": f"/data/{data}"}}
    folder.write_config(
        yaml.safe_dump({"seed_everything": seed, "trainer": trainer or {}, "model": model, "data": source})
    )
    paths = [f"{data}{number}.png" for number in range(200)]
    write_csv(folder.split, [{"path": path, "label": "a", "split": "test", "hash": path} for path in paths])
    answers = [{"path": path, "truth": "a", "label": "ab"[number >= right]} for number, path in enumerate(paths)]
    write_csv(folder.predictions, answers)
    results = {"test": {"accuracy": right / 200, "count": 200, "ranks": ["species"]}, "data": {}, "warnings": []}
    folder.write_results(results | ({} if val is None else {"val": {"accuracy": val}}))


@pytest.fixture
def study():
    for seed, extra in enumerate((0, 2, 4)):
        write_run(f"study/oaks/ce/{seed}", 100 + extra, seed=seed)
        write_run(f"study/oaks/pel/{seed}", 140 + extra, PEL, seed=seed)
        write_run(f"study/vines/ce/{seed}", 122 + extra, data="vines_&_50%", lr=0.5, seed=seed)
        write_run(f"study/vines/pel/{seed}", 120 + extra, PEL, data="vines_&_50%", lr=0.5, seed=seed)


def test_methods_are_rows_and_data_sets_are_columns(study, capsys):
    run("compare study")
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert lines[:3] == ["method oaks vines_&_50%", "CE 51.00 ± 1.00 62.00 ± 1.00 *", "PEL 71.00 ± 1.00 * 61.00 ± 1.00"]
    assert lines[5].startswith("oaks PEL CE +20.00 +14.") and lines[5].endswith("better")
    assert lines[6].startswith("vines_&_50% PEL CE -1.00") and lines[6].endswith("undecided")
    run("compare study --format markdown")
    assert "| PEL | **71.00 ± 1.00** | 61.00 ± 1.00 |" in capsys.readouterr().out
    run("compare study --format latex")
    latex = capsys.readouterr().out
    assert r"method & oaks & vines\_\&\_50\% \\" in latex and "CE & $-$1.00 & " in latex
    assert r"PEL & \textbf{71.00 $\pm$ 1.00} & 61.00 $\pm$ 1.00 \\" in latex
    assert all(line.startswith("%") for line in latex.rpartition(r"\end{tabular}")[2].strip().splitlines())


def test_the_csv_holds_pythons_rows_as_plain_numbers(study, capsys):
    rows = compare("study", baseline="PEL")
    assert [(row["method"], row["runs"], row["top-1"], row["sd"], row.get("difference")) for row in rows] == [
        ("CE", 3, 51, 1, -20),
        ("PEL", 3, 71, 1, None),
        ("CE", 3, 62, 1, 1),
        ("PEL", 3, 61, 1, None),
    ]
    assert rows[0]["outcome"] == "worse" and [row["best"] for row in rows] == [0, 1, 1, 0]
    run("compare study --baseline PEL --format csv")
    printed = next(csv.DictReader(io.StringIO(capsys.readouterr().out)))
    numbers = {name: value for name, value in rows[0].items() if not isinstance(value, str)}
    assert {name: float(printed[name]) for name in numbers} == numbers


def test_a_rate_is_chosen_on_validation_images_and_never_on_test_images(capsys, refused):
    for lr, val, right in ((0.01, 0.5, 190), (0.1, 0.7, 100), (1, 0.6, 180)):
        write_run(f"study/ce{lr}", right, lr=lr, val=val)
        write_run(f"study/pel{lr}", right - 10, PEL, lr=lr, val=lr / 2)
    assert [row["method"] for row in compare("study")][:3] == ["CE, lr 0.01", "CE, lr 0.1", "CE, lr 1"]
    rows = compare("study", best_on_val="model.optimizer.lr")
    assert [(row["method"], row["model.optimizer.lr"], row["top-1"]) for row in rows] == [
        ("CE", 0.1, 50),
        ("PEL", 1, 85),
    ]
    run("compare study --best_on_val model.optimizer.lr")
    (edge,) = (line for line in capsys.readouterr().out.splitlines() if "edge of its grid" in line)
    assert edge.startswith("PEL on oaks")
    assert "No run has the option lr" in refused("compare study --best_on_val lr")
    assert "Choose the baseline from: CE; PEL" in refused("compare study --best_on_val model.optimizer --baseline X")
    write_run("study/unvalidated", 200, lr=0.3)
    assert "unvalidated has no validation score" in refused("compare study --best_on_val model.optimizer.lr")


def test_equal_settings_are_one_and_unequal_ones_are_not():
    schedule = {"class_path": "torch.optim.lr_scheduler.StepLR", "init_args": {"step_size": 3}}
    as_typed = schedule | {"init_args": {"step_size": 3, "last_epoch": -1}}
    whole, one_batch = ({"limit_train_batches": limit} for limit in (1.0, 1))
    write_run("runs/a", 100, PEL, scheduler=schedule)
    write_run("runs/b", 100, PEL | {"init_args": {"beta": 6.0}}, scheduler=as_typed, stages=None, trainer=whole)
    write_run("runs/c", 100, PEL, scheduler=schedule, trainer=one_batch)
    write_run("runs/d", 100, PEL, scheduler=schedule, method={"class_path": "leafnet.CutMix"})
    assert [(row["method"], row["runs"]) for row in compare("runs")] == [
        ("PEL", 2),
        ("PEL, limit_train_batches 1", 1),
        ("PEL + CutMix", 1),
    ]


def test_runs_of_edited_code_are_not_averaged():
    for name, digest in (("a", "11"), ("b", "11"), ("c", "22")):
        write_run(f"runs/{name}", 100, {"class_path": "mine.Loss"})
        write_json(Path("runs", name, "code.json"), {"mine.Loss": digest})
    assert [(row["method"], row["runs"]) for row in compare("runs")] == [("Loss, code 11", 2), ("Loss, code 22", 1)]


def test_code_that_was_edited_between_two_methods_is_noted(capsys):
    for name, criterion in (("11", CE), ("22", PEL)):
        write_run(f"runs/{name}", 100, criterion, backbone="mine.Net")
        write_json(Path("runs", name, "code.json"), {"mine.Net": name})
    run("compare runs")
    assert "different versions of mine.Net: 11, 22" in capsys.readouterr().out


@pytest.mark.parametrize("off", [False, 0, None])
def test_a_backbones_part_that_is_switched_off_is_not_averaged_with_its_default(off):
    write_run("runs/a", 100, backbone_options=None)
    write_run("runs/b", 120, backbone_options={"attention": off})
    assert [(row["method"], row["top-1"]) for row in compare("runs")] == [("CE", 50), (f"CE, attention {off}", 60)]


def test_a_copy_of_a_papers_loss_does_not_take_its_name():
    write_run("run", 100, {"class_path": "mine.PELLoss"})
    assert compare("run")[0]["method"] == "mine.PELLoss"


def test_a_difference_that_the_names_hide_and_an_unfinished_run_are_noted(capsys):
    write_run("runs/a", 100, backbone="resnet18")
    write_run("runs/b", 107, PEL, backbone="resnet50")
    write_run("runs/c", 100)
    Path("runs/c/results.json").unlink()
    run("compare runs")
    printed = capsys.readouterr().out
    assert "model.backbone (resnet50, not resnet18)" in printed and f"not finished: {Path('runs/c')}" in printed
    assert compare("runs")[1]["p"] == binomtest(7, 7).pvalue
    shutil.copytree("runs/a", "runs/copy")
    run("compare runs --baseline PEL")
    again = capsys.readouterr().out
    assert again.splitlines()[1].startswith("PEL") and "the same seed" in again and "the same seed" not in printed


def test_an_interval_stays_within_what_is_possible():
    write_run("none", 0)
    write_run("all", 200, PEL)
    assert compare(["none", "all"])[1]["difference high"] == compare(["all"])[0]["high"] == 100


@pytest.mark.parametrize(("mistakes", "outcome"), [(1, "undecided"), (2, "undecided"), (20, "worse")])
def test_a_mistake_or_two_do_not_decide_on_severity(mistakes, outcome, monkeypatch):
    taxonomy = Taxonomy(["genus", "species"], [("near", "a"), ("near", "b"), ("far", "c")])
    monkeypatch.setattr("leafnet.report.outcomes.saved_card", lambda _: SimpleNamespace(taxonomy=taxonomy))
    for name, criterion in (("b", CE), ("c", PEL)):
        write_run(name, 200 - mistakes, criterion)
        folder = RunFolder(Path(name))
        answers = [row | {"label": row["label"].replace("b", name)} for row in read_csv(folder.predictions)]
        write_csv(folder.predictions, answers)
        results = folder.read_results()
        results["test"] |= {"ranks": ["genus", "species"], "genus": {"accuracy": 1}}
        folder.write_results(results)
    row = compare(["b", "c"], ranks=True)[1]
    assert (row["mistake severity difference"], row["mistake severity outcome"]) == (1, outcome)


@pytest.mark.parametrize("file", ["split.csv", "predictions.csv"])
def test_a_table_whose_heading_was_edited_is_named(file, refused):
    write_run("run", 100)
    Path("run", file).write_text(Path("run", file).read_text().replace("label", "Label"))
    assert f"{file} should have rows with path, label" in refused("compare run")


def test_runs_are_compared_though_a_test_photo_is_blank(quick_run):
    shutil.copytree(quick_run, "blank")
    first, *others = read_csv(Path("blank/predictions.csv"))
    write_csv(Path("blank/predictions.csv"), [first | {"label": "", "genus": "", "family": ""}, *others])
    assert sum(row["runs"] for row in compare([quick_run, "blank"])) == 2


@pytest.mark.parametrize(("runs", "run_spread"), [(1, 0), (3, 0), (3, 0.05)])
def test_the_paired_interval_covers_no_difference_about_95_times_in_100(runs, run_spread):
    random = np.random.default_rng(0)

    def method(ease):
        chances = ease + random.normal(0, 0.1, len(ease)) + random.normal(0, run_spread, (runs, 1))
        return [dict(enumerate(row.tolist())) for row in (random.random(chances.shape) < chances).astype(float)]

    found = [paired_difference(method(ease), method(ease)) for ease in random.beta(0.7, 0.4, (400, 200))]
    assert 0.92 <= np.mean([each.low <= 0 <= each.high for each in found]) <= 0.99
