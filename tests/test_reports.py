"""The report, inspect and W&B."""

import json
import shutil
import socket
from pathlib import Path

import lxml.html
import numpy as np
import pytest
import timm
import torch
from conftest import TINY, TINY_FROZEN, in_new_process, run, words
from PIL import Image, ImageEnhance

from leafnet.audit.doubts import background_accuracy, label_doubts
from leafnet.checkpoint import build_network
from leafnet.cli.main import main
from leafnet.decision.held_out import HeldOut
from leafnet.fewshot.estimator import PrototypeClassifier
from leafnet.report.evidence import evidence
from leafnet.report.numbers import RunNumbers
from leafnet.report.summary import summary
from leafnet.runs import RunFolder
from leafnet.statistics import paired_test, reliability
from leafnet.tables import read_csv, write_csv

AWKWARD = {"Lobia dentata": "<script>alert(1)</script>", "Lobia serrata": "=1+1", "Lobia integra": "Müller-Thurgau"}


@pytest.fixture(scope="module")
def awkward_run(leaves, tmp_path_factory):
    folder = tmp_path_factory.mktemp("awkward")
    rows = read_csv(leaves / "labels.csv")
    lines = [f"{leaves / row['path']},{AWKWARD.get(row['species'], row['species'])},{row['split']}" for row in rows]
    (folder / "labels.csv").write_text("\n".join(["path,label,split", *lines]), encoding="utf-8")
    run("fit --config quick.yaml", TINY_FROZEN, "--data.root", folder, "--run_dir", folder / "run")
    run("report", folder / "run")
    return folder / "run"


def test_names_stay_text_in_the_page_and_in_a_spreadsheet(awkward_run):
    page = lxml.html.parse(awkward_run / "report.html")
    assert set(AWKWARD.values()) <= set(page.xpath("//table[@id='classes']//td[1]/text()"))
    assert len(page.xpath("//script")) == 1 and "Where the evidence lies" in page.xpath("//h2/text()")
    assert not {"Map of the classes", "Tree of the classes"} & set(page.xpath("//h2/text()"))
    assert all(source.startswith("data:") for source in page.xpath("//@src | //@href"))
    table = (awkward_run / "predictions.csv").read_bytes().decode()
    assert table.startswith("\ufeff") and ",'=1+1," in table and ",=1+1" not in table and "Müller-Thurgau" in table


def test_a_trained_runs_report_has_every_part_and_replaces_no_other_file(pel_run, refused):
    run("report", pel_run, "--output page.html")
    headings = " ".join(lxml.html.parse("page.html").xpath("//h2/text()"))
    assert all(word in headings for word in ("Training", "confused", "mistakes", "Calibration", "Map", "Tree"))
    Path("mine.html").write_text("mine")
    assert "Give another --output" in refused("report", pel_run, "--output mine.html")


def test_a_report_that_came_with_a_run_folder_is_kept_beside_the_new_one(quick_run):
    shutil.copytree(quick_run, "run")
    Path("run/report.html").write_text("with my notes")
    for _ in range(2):
        run("report run")
    assert [page.read_text() for page in Path("run").glob("report-*.html")] == ["with my notes"]
    assert lxml.html.parse("run/report.html").xpath("//h2")


def opening(run_folder, answers, warnings=(), within=(0.84, 0.95), **scores):
    """The summary of a run whose test images got these `(truth, label, verdict)`."""
    numbers = RunNumbers(RunFolder(run_folder))
    numbers.predictions = [dict(zip(("truth", "label", "verdict"), each, strict=True)) for each in answers]
    numbers.scores |= scores
    numbers.results["warnings"] = list(warnings)
    numbers.results["cross_validation"] |= {"accuracy": 0.907, "interval": within}
    return " ".join(summary(numbers).values())


def test_the_report_opens_with_its_answer(quick_run):
    good, bad = "Lobia dentata", "Lobia serrata"
    answers = [(good, good, "identified")] * 4 + [(good, good, "uncertain")] * 2 + [(bad, good, "uncertain")] * 4
    text = opening(quick_run, answers, accuracy=0.6, count=10, interval=[0.31, 0.83])
    assert "60% of 10 test images" in text and "expect 31% to 83%" in text and "gave 91%. Rely on the test" in text
    assert "4 of the 10 answers (40%)" in text and "can be accepted as they are: 4 of 4" in text
    assert f"{bad} (0 of 4 right, most often taken for {good})" in text and "Nothing is known of 16" in text
    assert f"Photograph more plants of {bad}, {good}." in text and "taken as the test images were" in text
    text = opening(quick_run, [*answers, (bad, good, "identified")], accuracy=0.8, interval=[0.5, 0.95])
    assert "only 4 of those were right" in text and "accepted" not in text and "agrees with the test" in text


def test_the_opening_claims_no_more_than_the_test_shows(quick_run):
    answers = [("Lobia dentata", "Lobia dentata", "identified")] * 20
    text = opening(quick_run, answers, ["Overlap: 20 of 20 test images are copies of training images"])
    assert "That flatters it" in text and "accepted" not in text and "Cross-validation" not in text
    text = opening(quick_run, answers, new_classes={"count": 10, "verdicts": {"identified": 5, "unknown": 5}})
    assert "25 of the 30 answers" in text and "only 20 of those were right" in text
    text = opening(quick_run, answers, within=(0.62, 0.98), accuracy=0.85, interval=[0.82, 0.88])
    assert "agrees with the test" in text  # A cross-validation of 11 images cannot show that the two differ.


def test_the_evidence_lies_where_the_class_shows():
    torch.manual_seed(0)
    network = build_network(2, "linear", backbone="test_convnext", image_size=160).eval()
    plain = np.full((160, 160, 3), 128, np.uint8)
    marked = plain.copy()
    marked[32:64, 96:128] = (255, 0, 0)
    with torch.no_grad():
        features = network(torch.tensor(np.stack([plain, marked])).permute(0, 3, 1, 2))[1]
        network.classifier.weight.copy_(features)
    heat = evidence(network, marked, 1)
    row, column = np.array(np.unravel_index(heat.argmax(), heat.shape)) * 160 / len(heat)
    assert 32 <= row < 64 and 96 <= column < 128


def test_the_demo_ends_with_a_report(capsys):
    run("demo", TINY_FROZEN)
    printed = capsys.readouterr().out
    assert "synthetic" in printed and Path(printed.splitlines()[-1].removeprefix("Report: ")).is_file()


def test_statistics():
    # The exact answer: the eight signs of (2, 2, 1) give sums of size 5 twice.
    assert paired_test([2, 2, 1, 0]) == pytest.approx(0.25, abs=0.01)
    assert reliability(np.array([0.9, 0.9, 0.5, 0.5]), np.array([1, 0, 1, 0]))[1] == pytest.approx(0.2)


def test_inspect_finds_each_kind_of_fault(leaves, capsys):
    root = Path(shutil.copytree(leaves, "own"))
    rows = read_csv(root / "labels.csv")
    shutil.copy(root / rows[0]["path"], root / "copy.png")
    mirrored = Image.open(root / rows[20]["path"]).transpose(Image.Transpose.FLIP_LEFT_RIGHT)
    ImageEnhance.Brightness(mirrored.resize((128, 128), Image.Resampling.LANCZOS)).enhance(0.9).save(
        root / "near.jpg", quality=90
    )
    (root / "broken.jpg").write_text("words")
    rows[7]["species"], rows[40]["family"] = rows[7]["species"].upper(), "Otheraceae"
    extra = [
        rows[0] | {"path": "copy.png", "split": "test"},
        rows[50] | {"path": "near.jpg"},
        rows[1] | {"path": "broken.jpg"},
    ]
    write_csv(root / "labels.csv", rows + extra)
    torch.save(timm.create_model("test_convnext").state_dict(), "weights.pth")
    for output in ("found.json", "found.html"):
        assert main(words("inspect own --backbone test_convnext --weights weights.pth --output", output)) == 1
    run("inspect --backbone none", leaves)
    found = json.loads(Path("found.json").read_text())
    assert [(pair["second"], pair["remark"]) for pair in found["duplicates"]] == [
        ("copy.png", "identical files, across train and test"),
        ("near.jpg", "nearly the same picture, under two labels"),
    ]
    assert list(found["unreadable"]) == ["broken.jpg"] and "Otheraceae" in found["conflicts"][0]
    assert "OVALIA DENTATA" in found["alike_names"][0] and not found["can_be_fitted"]
    assert len(found["suspects"]) == 54  # The class of one has nothing to be compared with.
    printed, page = capsys.readouterr(), lxml.html.parse("found.html")
    assert "broken.jpg" in printed.out and "What to do: Copy each again" in printed.out
    assert "fit would accept" in printed.out and "First put right: unreadable files, taxonomy conflicts." in printed.err
    assert page.xpath("//h2[span='stops a fit']/text()") == ["Unreadable files ", "Taxonomy conflicts "]
    assert len(page.xpath("//b[.='What to do.']")) == len(page.xpath("//h2")) - 1
    doubted = [row["path"] for row in found["suspects"] if row["doubt"] > 0]
    assert page.xpath("//div[@class='card'][.//figcaption[starts-with(., 'Labelled')]]/p/text()") == doubted


def doubts_of(features, labels):
    model, names = PrototypeClassifier().fit(features.numpy(), labels), np.arange(len(labels)).astype(str)
    rows = model.held_out_rows_
    held_out = HeldOut(model.held_out_, labels[rows], names[rows], names[rows], np.full(len(rows), ""))
    found, sensitivity = label_doubts(held_out, [str(label) for label in model.classes_])
    return [int(row["path"]) for row in found if row["doubt"] > 0], sensitivity


@pytest.mark.parametrize("size", [3, 30])
def test_swapped_labels_are_the_most_doubted(size):
    labels = np.arange(300) // size
    features = 1.5 * torch.randn(100, 32)[labels] + torch.randn(300, 32)
    swapped = np.arange(0, 300, 10)
    labels[swapped] = (labels[swapped] + 4) % (300 // size)
    doubted, _ = doubts_of(features, labels)
    assert np.isin(swapped, doubted).mean() >= 0.8 and len(set(doubted) - set(swapped)) <= 0.05 * 270


@pytest.mark.parametrize("classes", [3, 5])
def test_only_the_wrong_label_of_a_small_set_is_doubted(classes):
    labels = np.arange(5 * classes) // 5
    features = 3 * torch.randn(classes, 32)[labels] + torch.randn(5 * classes, 32)
    labels[0] = 1
    assert doubts_of(features, labels)[0] == [0]


def test_right_labels_are_not_doubted_where_the_classes_are_too_close_to_judge():
    labels = np.arange(200) // 5
    doubted, sensitivity = doubts_of(0.2 * torch.randn(40, 32)[labels] + torch.randn(200, 32), labels)
    assert len(doubted) <= 10 and sensitivity < 0.5


def test_a_telling_background_is_told_from_a_plain_one():
    labels, names = np.arange(60) % 10, [str(row) for row in range(60)]
    tinted = torch.tensor(200.0 + 4 * labels)[:, None].expand(-1, 12).float()
    assert background_accuracy(tinted, labels, [""] * 60, names) == pytest.approx((1, 0.1))
    assert background_accuracy(torch.full((60, 12), 255.0), labels, [""] * 60, names) == pytest.approx((0.1, 0.1))


def offline_records(folder):
    """The protobuf records of an offline run: a 7-byte header, then LevelDB's log format."""
    from wandb.proto.wandb_internal_pb2 import Record

    contents, place, pending = next(Path(folder).rglob("offline-run-*/*.wandb")).read_bytes(), 7, b""
    while place + 7 <= len(contents):
        if (room := 32768 - place % 32768) < 7:
            place += room
            continue
        size, kind = int.from_bytes(contents[place + 4 : place + 6], "little"), contents[place + 6]
        pending, place = pending + contents[place + 7 : place + 7 + size], place + 7 + size
        if kind in (1, 4):
            yield Record.FromString(pending)
            pending = b""


def test_an_offline_wandb_run_reads_back(leaves):
    run("fit --config pel.yaml --config wandb.yaml", TINY, "--trainer.max_epochs 2 --run_dir run --data.root", leaves)
    records = list(offline_records("run"))
    logged = {
        "/".join([item.key or item.nested_key[0]]): item.value_json
        for record in records
        for item in record.history.item
    }
    config = {item.key: item.value_json for record in records for item in record.config.update}
    scores = json.loads(Path("run/results.json").read_text())["test"]
    for rank in scores["ranks"]:
        assert json.loads(logged[f"test/{rank}/accuracy"]) == scores[rank]["accuracy"]
    assert json.loads(logged["bank/drift"]) > 0 and {"mistakes", "class_similarity_table"} <= logged.keys()
    assert json.loads(config["model.criterion.beta"]) == 6
    assert "model" in [record.artifact.type for record in records] and any(
        record.HasField("exit") for record in records
    )
    assert Path("run/metrics.csv").exists()


def test_the_offline_flag_holds_for_a_logged_in_user_and_a_resumed_fit_keeps_its_wandb_run(leaves):
    command = "fit --config pel.yaml --config wandb.yaml --trainer.logger.offline true", TINY, "--data.root", leaves
    command += ("--trainer.max_epochs 2 --trainer.callbacks plugins.Crash --run_dir run",)
    with socket.create_server(("127.0.0.1", 0)) as service:
        login = {"WANDB_MODE": "online", "WANDB_API_KEY": "a" * 40, "PYTHONPATH": str(Path(__file__).parent)}
        login["WANDB_BASE_URL"] = f"http://127.0.0.1:{service.getsockname()[1]}"
        in_new_process(*command, status=1, CRASH="raise", **login)
        in_new_process(*command, **login)
        service.setblocking(False)
        with pytest.raises(BlockingIOError):
            service.accept()
    files = list(Path("run").rglob("offline-run-*/*.wandb"))
    assert len(files) == 2 and len({file.name for file in files}) == 1


@pytest.mark.parametrize("key", ["", "a" * 40], ids=["no login", "outage"])
def test_wandb_goes_offline_rather_than_wait(leaves, key):
    # A local port that accepts and never answers stands in for the service.
    with socket.create_server(("127.0.0.1", 0)) as silent:
        done = in_new_process(
            "fit --config quick.yaml --config wandb.yaml",
            TINY_FROZEN,
            "--run_dir run --data.root",
            leaves,
            WANDB_MODE="online",
            WANDB_API_KEY=key,
            WANDB_BASE_URL=f"http://127.0.0.1:{silent.getsockname()[1]}",
            WANDB_INIT_TIMEOUT="5",
            NETRC="none",
        )
    assert "W&B logs offline" in done.stderr and Path("run/results.json").exists()
