"""Photos with several leaves, with none, and from another set-up, through fit, test, predict, enroll and export."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import TINY, TINY_ALONE, run
from PIL import Image, ImageDraw
from sheets import on_plant

from leafnet import Identifier, LeafDataModule, Preprocessing, enroll
from leafnet.checkpoint import load_model
from leafnet.data.synthetic import draw_leaf
from leafnet.decision.verdicts import decide
from leafnet.inference.engines import Outputs
from leafnet.inference.scores import score_photos
from leafnet.leaves.square import GROUND
from leafnet.leaves.traits import CUT_OUT, IN_PLACE, IS_LEAF, OUTLINE
from leafnet.preprocessing import Finding
from leafnet.tables import read_csv, write_csv

QUICK = f"fit --config quick.yaml {TINY_ALONE} --data.image_size 64"
NAMES = ("oval", "lobed", "narrow", "round")


def sheet(kinds, seed=0, ground=(240, 240, 240)):
    """A page with a leaf of each kind, side by side."""
    random, page = np.random.default_rng([seed, *kinds]), Image.new("RGB", (800, 400), ground)
    for place, kind in enumerate(kinds):
        leaf = draw_leaf(kind % 3, kind // 3, 0, random, 180)
        page.paste(leaf, (20 + 190 * place, 100), Image.fromarray(np.asarray(leaf)[..., 2] < 170))
    return page


def save(page, path):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    page.save(path)
    return str(path)


@pytest.fixture(scope="module")
def sheets(tmp_path_factory):
    root, rows = tmp_path_factory.mktemp("sheets"), []
    for kind, name in enumerate(NAMES):
        for number, split in enumerate(["train"] * 3 + ["test"]):
            path = save(sheet([kind] * (2 + number % 3), number), root / f"{name}/{number}.png")
            rows.append({"path": path, "label": name, "split": split, "day": f"day {number}"})
    for split, shade in (("train", 250), ("test", 245)):
        path = save(sheet([], ground=(shade,) * 3), root / f"oval/{split}-blank.png")
        rows.append({"path": path, "label": "oval", "split": split, "day": "day 0"})
    write_csv(root / "labels.csv", rows)
    return root


@pytest.fixture(scope="module")
def model(sheets, tmp_path_factory):
    folder = tmp_path_factory.mktemp("model") / "run"
    run(QUICK, "--data.root", sheets, "--run_dir", folder)
    return folder


def test_a_fit_counts_leaves_and_scores_photos_and_an_empty_page_is_a_mistake(model):
    results = json.loads((model / "results.json").read_text())
    assert results["data"]["leaves"] == {"found": 44, "photos": 16, "whole": 0, "empty": 2}
    assert results["cross_validation"]["count"] == 12 and not results["cross_validation"]["optimistic"]
    assert (results["test"]["count"], results["test"]["accuracy"]) == (5, pytest.approx(0.8))
    assert any("No leaf was found in 2" in text for text in results["warnings"])
    assert len(Identifier(model).card.trained_hashes) == 12


def test_predict_test_and_the_export_agree(model):
    run("export", model, "--output model.onnx")
    rows = read_csv(model / "predictions.csv")
    for identifier in (Identifier(model), Identifier("model.onnx")):
        for row, found in zip(rows, identifier.predict([row["path"] for row in rows]), strict=True):
            assert (found.label or "", found.verdict, found.photo_note) == (
                row["label"],
                row["verdict"],
                row["photo_note"],
            )
            assert (found.leaves, found.confidence) == (
                int(row["leaves"]),
                pytest.approx(float(row["confidence"]), abs=1e-3),
            )


def test_an_empty_page_gets_no_name_and_is_no_error_and_joins_no_pool(model):
    run("predict", model, save(sheet([]), "blank.png"), "--output answers.csv")
    (row,) = read_csv(Path("answers.csv"))
    assert (row["label"], float(row["confidence"]), row["verdict"]) == ("", 0, "unknown")
    assert float(row["novelty"]) > 0 and "no leaf" in row["photo_note"]
    blank, pooled = Identifier(model).predict([sheet([]), sheet([1, 1], 9)], pool_by="all")
    assert blank.label is None and pooled.confidence == Identifier(model).predict(sheet([1, 1], 9))[0].confidence


def test_a_sheet_gets_one_answer_with_a_note_when_its_leaves_disagree(model):
    identifier, mixed = Identifier(model), sheet([1, 2, 1], 9)
    (found,) = identifier.predict(mixed)
    assert (found.label, found.leaves, len(found.outlines)) == ("lobed", 3, 3) and "1 of 3" in found.photo_note
    each = identifier.predict(mixed, per_leaf=True)
    assert [(one.leaf, one.label) for one in each] == [(1, "lobed"), (2, "narrow"), (3, "lobed")]


def test_another_background_is_noted_and_does_not_change_the_name(model):
    usual, brown = Identifier(model).predict([sheet([2, 2], 9), sheet([2, 2], 9, (200, 160, 130))])
    assert "background" in brown.photo_note and "background" not in usual.photo_note
    assert brown.label == usual.label == "narrow" and brown.verdict != "unknown"


def test_a_class_with_its_own_background_is_named(model, sheets):
    for number in range(2):
        save(sheet([4, 4], number, (150, 170, 230)), f"more/odd/{number}.png")
    assert any("gives these classes away: odd" in text for text in enroll(model, "more", "grown").warnings)
    odd = [{"path": path.resolve(), "label": "odd", "split": "train", "day": ""} for path in Path("more/odd").iterdir()]
    write_csv(Path("all.csv"), read_csv(sheets / "labels.csv") + odd)
    assert any(
        "gives these classes away: odd." in text for text in LeafDataModule("all.csv", find_leaves=True).warnings
    )
    run("inspect all.csv --backbone none --output found.json")
    assert "gives these classes away: odd." in Path("found.json").read_text()


def test_one_sheet_a_class_is_calibrated_on_its_leaves_and_called_optimistic():
    for kind in range(6):
        save(sheet([kind] * 4), f"own/class {kind}/sheet.png")
    run(QUICK, "--data.root own --run_dir run")
    assert Identifier("run").card.calibration.count == 24 and "optimistic" in Identifier("run").notes[0]


def test_a_model_of_leaves_on_the_plant_keeps_their_surroundings_and_ignores_their_outlines():
    for number in range(4):
        save(Image.fromarray(on_plant(number)[0]), f"field/{number % 2}/{number}.png")
    run(QUICK, "--data.root field --run_dir run")
    network, card, _ = load_model(Path("run/checkpoints/last.ckpt"))
    photo = card.preprocessing.prepare("field/0/0.png")
    assert photo.traits[0, IS_LEAF] == IN_PLACE and photo.squares[0, :4].max() < GROUND
    assert (network.block_weights > 0).tolist() == network.steady


def test_a_model_of_picked_leaves_judges_one_on_the_plant_by_its_steady_blocks_and_not_its_distance(model):
    network, card, _ = load_model(model / "checkpoints/last.ckpt")
    photo = card.preprocessing.prepare(on_plant()[0])
    images, traits = torch.tensor(photo.squares).permute(0, 3, 1, 2), torch.tensor(photo.traits)
    ragged = traits.clone()
    ragged[:, OUTLINE] += 1
    assert torch.equal(network(images, traits)[0], network(images, ragged)[0])
    traits[:, IS_LEAF] = ragged[:, IS_LEAF] = CUT_OUT
    assert not torch.allclose(network(images, traits)[0], network(images, ragged)[0])
    assert card.calibration.distance_limit and Identifier(model).predict([on_plant()[0]])[0].verdict != "unknown"


@pytest.mark.parametrize(("kind", "is_foreign"), [(IN_PLACE, False), (CUT_OUT, True)])
def test_a_far_leaf_in_the_usual_set_up_is_foreign_unless_it_kept_its_surroundings(model, kind, is_foreign):
    card = Identifier(model).card
    card.setup.samples[0][0] = kind
    traits, logits = np.array(card.setup.samples[:1], np.float32), np.eye(1, len(NAMES))
    assert not card.setup.unlike(traits).any()
    outputs = Outputs(9 * logits, logits, logits, np.array([card.calibration.distance_limit + 1]))
    (photo,) = score_photos(card, outputs, traits, [Finding(1)])
    assert (decide(card.calibration, photo.evidence).verdict == "unknown") == is_foreign


def test_a_stalk_changes_neither_the_outline_nor_which_way_is_up_and_its_length_changes_nothing():
    page = Image.new("RGB", (500, 700), "white")
    ImageDraw.Draw(page).polygon([(250, 40), (350, 250), (320, 340), (180, 340), (150, 250)], (60, 120, 50))
    short, long = page.copy(), page.copy()
    ImageDraw.Draw(short).line([(250, 330), (250, 440)], (60, 120, 50), 9)
    ImageDraw.Draw(long).line([(250, 330), (250, 640)], (60, 120, 50), 9)

    def difference(*pictures, **options):
        first, second = map(Preprocessing(96, find_leaves=True, **options).load, pictures)
        return np.abs(first.astype(int) - second).mean()

    assert difference(short, long) < 1 and difference(short, long, blades=False) > 20
    bare, stalked = map(Preprocessing(96, find_leaves=True).prepare, (page, long))
    assert np.abs(bare.traits - stalked.traits)[0, OUTLINE].mean() < 0.15
    for photo in (bare, stalked):
        widths = (photo.squares[0, ..., 2] < 128).sum(axis=1)
        assert widths.argmax() > 48 and widths[90] < (8 if photo is stalked else 96)


@pytest.mark.parametrize(
    ("leaf", "ground", "is_sure"),
    [((95, 95, 95), (150, 150, 150), False), ((95, 95, 95), (245, 245, 245), True), ((60, 120, 50), (150,) * 3, True)],
)
def test_the_outline_of_a_grey_leaf_on_a_grey_ground_does_not_count(model, leaf, ground, is_sure):
    page = Image.new("RGB", (500, 500), ground)
    ImageDraw.Draw(page).polygon([(250, 80), (350, 290), (320, 380), (180, 380), (150, 290)], leaf)
    network, card, _ = load_model(model / "checkpoints/last.ckpt")
    traits = torch.tensor(card.preprocessing.prepare(page).traits)
    assert traits[0, IS_LEAF] == CUT_OUT
    assert network.trust(traits)[0].tolist() == [is_sure or steady for steady in network.steady]


def test_named_sittings_are_held_out_whole(sheets):
    run(QUICK, "--data.sitting_by day --run_dir run --data.root", sheets)
    results = json.loads(Path("run/results.json").read_text())
    assert (results["data"]["sittings"], results["cross_validation"]["folds"]) == (4, 3)


@pytest.mark.parametrize("cache_gb", [0, 20])
def test_a_trained_network_sees_one_leaf_a_step_and_answers_for_the_sheet(sheets, cache_gb):
    options = f"--data.find_leaves true --data.cache_gb {cache_gb} --trainer.max_epochs 1"
    run("fit --config pel.yaml", TINY, options, "--run_dir run --data.root", sheets)
    row = read_csv(Path("run/predictions.csv"))[0]
    (found,) = Identifier("run").predict(row["path"])
    assert found.leaves == 2 and found.confidence == pytest.approx(float(row["confidence"]), abs=1e-4)


@pytest.mark.parametrize("angle", [37, 90, 200])
def test_a_turned_leaf_gives_the_same_square_and_traits(angle):
    leaf = Image.new("RGB", (600, 600), "white")
    drawn = draw_leaf(0, 0, 2, np.random.default_rng(0), 400)
    leaf.paste(drawn, (100, 100), Image.fromarray(np.asarray(drawn)[..., 2] < 170))
    turned = leaf.rotate(angle, Image.Resampling.BICUBIC, fillcolor="white")
    first, second = map(Preprocessing(96, find_leaves=True).prepare, (leaf, turned))
    assert np.abs(first.squares.astype(int) - second.squares).mean() < 4
    assert np.abs(first.traits - second.traits)[0, OUTLINE].mean() < 0.15
