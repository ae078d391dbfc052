"""Checking tags, and finding synonyms and off-types."""

import shutil
import subprocess
import sys
from pathlib import Path

import lxml.html
import numpy as np
import openpyxl
import pytest
from conftest import TINY_FROZEN, calibrated, run
from PIL import Image, ImageDraw

from leafnet import Identifier, LeafnetError, Preprocessing, Taxonomy, enroll, synonyms
from leafnet.audit.tags import verify
from leafnet.card import ModelCard
from leafnet.data.readers.collection import read_collection
from leafnet.data.splits import make_folds
from leafnet.decision.evidence import Evidence
from leafnet.decision.held_out import HeldOut
from leafnet.fewshot.estimator import PrototypeClassifier
from leafnet.inference.claims import read_claims
from leafnet.inference.synonyms import find_synonyms
from leafnet.tables import read_csv, write_csv

KINDS = {
    "Gamay": ((40, 130, 40), 60),
    "Pinot noir": ((150, 40, 30), 80),
    "Syrah": ((190, 170, 30), 100),
    "Merlot": ((30, 70, 30), 120),
    "Müller": ((120, 80, 30), 140),
}


def draw_leaf(file, name, seed):
    """An oval whose colour and width are its class's, give or take a little."""
    random, (colour, width) = np.random.default_rng(seed), KINDS[name]
    sheet = Image.new("RGB", (300, 300), "white")
    box = (80, 50, 80 + width + random.integers(6), 240 + random.integers(6))
    ImageDraw.Draw(sheet).ellipse(box, tuple(colour + random.integers(-6, 7, 3)))
    Path(file).parent.mkdir(parents=True, exist_ok=True)
    sheet.save(file)
    return str(file)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Five classes of five photos."""
    folder = tmp_path_factory.mktemp("verify")
    for kind, name in enumerate(KINDS):
        for number in range(5):
            draw_leaf(folder / f"photos/{name}/{number}.png", name, 10 * kind + number)
    run("fit", folder / "photos", TINY_FROZEN, "--run_dir", folder / "run")
    return folder / "run"


def orchard(plants):
    """A table of three new leaves for each `(truth, tag)`."""
    rows = [
        {"Plant": f"0{plant}", "Photo": draw_leaf(f"new/{plant}-{leaf}.png", truth, 100 + 3 * plant + leaf)}
        | {"Cultivar": tag, "Side": "NSS"[leaf]}
        for plant, (truth, tag) in enumerate(plants)
        for leaf in range(3)
    ]
    write_csv(Path("orchard.csv"), rows)
    return Path("orchard.csv")


def test_each_plant_gets_a_row_with_its_own_columns_and_the_worst_come_first(model, refused):
    plants = [("Gamay", "GAMAY"), ("Syrah", "Syra"), ("Merlot", "Merlot"), ("Syrah", "pinot_noir"), ("Gamay", "")]
    table = orchard([*plants, ("Gamay", "Gamay"), ("Gamay", "Gamay")])
    for file in [*Path("new").glob("5-*"), Path("new/2-0.png")]:
        file.write_text("words")
    for file in Path("new").glob("6-*"):
        Image.new("RGB", (300, 300), "white").save(file)
    for output in ("checks.csv", "checks.csv", "checks.xlsx", "checks.html"):
        assert "4 of 21 images could not be read" in refused("verify", model, table, "--pool_by plant --output", output)

    rows = read_csv(Path("checks.csv"))
    assert [(row["Plant"], row["outcome"]) for row in rows[:5]] == [
        *[("03", "contradicts"), ("06", "cannot tell"), ("01", "not in model"), ("04", "not in model"), ("05", "error")]
    ]
    assert {row["Plant"]: (row["outcome"], row["photos"]) for row in rows[5:]} == {
        "00": ("agrees", "3"),
        "02": ("agrees", "2"),
    }
    assert [rows[0][name] for name in ("claim", "Cultivar", "label", "Side")] == [*["pinot_noir"] * 2, "Syrah", "N | S"]
    assert "Did you mean 'Syrah'" in rows[2]["reason"] and rows[2]["label"] == "Syrah" and "no tag" in rows[3]["reason"]
    assert [row[0] for row in openpyxl.load_workbook("checks.xlsx").active.values][1:] == [row["Plant"] for row in rows]

    cards = lxml.html.parse("checks.html").xpath("//article")
    shown = [cards[0].xpath(f".//img[@alt='A reference leaf of {name}']") for name in ("Pinot noir", "Syrah")]
    assert len(cards) == 6 and [len(pictures) for pictures in shown] == [3, 3]


def test_five_classes_of_five_photos_decide_four_plants_in_five(model):
    names = list(KINDS)
    plants = [(name, names[(kind + step) % 5]) for kind, name in enumerate(names) for step in (0, 0, 1, 3)]
    checks = verify(model, orchard(plants), pool_by="plant", on_note=print)
    expected = {f"0{plant}": "agrees" if truth == tag else "contradicts" for plant, (truth, tag) in enumerate(plants)}
    decided = [check for check in checks if check.outcome != "cannot tell"]
    assert len(decided) >= 16 and all(check.outcome == expected[check.name] for check in decided)


def test_each_tags_own_plant_1_is_a_plant_and_unpooled_photos_get_advice(model):
    rows = [row | {"Plant": "1"} for row in read_csv(orchard([("Gamay", "Gamay"), ("Syrah", "Syrah")]))]
    write_csv(Path("orchard.csv"), rows)
    notes = []
    checks = verify(model, "orchard.csv", pool_by="plant", on_note=notes.append)
    assert [(check.outcome, len(check.photos)) for check in checks] == [("agrees", 3)] * 2
    assert "different tags" in notes[-1]
    assert len(verify(model, "orchard.csv", on_note=notes.append)) == 6 and "--pool_by 'Plant'" in notes[-1]


def test_the_table_that_is_checked_is_never_the_output(model, refused):
    orchard([("Gamay", "Gamay")])
    shutil.copy("orchard.csv", "labels.csv")
    assert "is an input" in refused("verify", model, "orchard.csv --output orchard.csv")
    assert "Give another --output" in refused("verify", model, ". --output labels.csv")
    assert "no column 'sort'" in refused("verify", model, "orchard.csv --claim_column sort")


@pytest.mark.parametrize(
    ("files", "claims"),
    [
        (["Gamay/a", "Other/b", "c"], ["", "Gamay", "Other"]),
        (["red/Gamay/1/a", "red/Other/1/b"], ["Gamay", "Other"]),
        (["test/Gamay/a", "train/Other/b"], ["Gamay", "Other"]),
        (["Other/1/a"], ["Other"]),
    ],
)
def test_a_folders_name_is_the_tag_at_any_depth(files, claims):
    for file in files:
        draw_leaf(f"photos/{file}.png", "Gamay", 0)
    assert read_claims("photos", Taxonomy.flat(KINDS))[1] == claims


def test_a_plants_number_is_not_taken_for_its_tag():
    numbered = Taxonomy.flat(map(str, range(1, 21)))
    for file in ("17/1", "17/2", "18/1", "18/2"):
        draw_leaf(f"photos/{file}/a.png", "Gamay", 0)
    assert read_claims("photos", numbered)[1] == ["17", "17", "18", "18"]
    draw_leaf("photos/18/3/a.png", "Gamay", 0)
    with pytest.raises(LeafnetError, match="could be the folders 17, 18 or"):
        read_claims("photos", numbered)


@pytest.mark.parametrize("tag", ["99", "Gamay"])
def test_the_plants_of_a_tag_that_the_model_lacks_are_not_taken_for_tags(tag):
    draw_leaf(f"photos/{tag}/1/a.png", "Gamay", 0)
    with pytest.raises(LeafnetError, match=f"could be the folders {tag} or"):
        read_claims("photos", Taxonomy.flat(map(str, range(1, 21))))
    assert read_claims("photos", Taxonomy(["series", "clone"], [(tag, "1"), (tag, "2")]))[1] == ["1"]


def test_numbered_tags_beside_named_ones_are_read_inside_a_seasons_folder():
    for tag in ("17", "Gamay"):
        draw_leaf(f"photos/2024/{tag}/a.png", "Gamay", 0)
    assert read_claims("photos", Taxonomy.flat(["17", "Gamay"]))[1] == ["17", "Gamay"]


def test_a_plants_number_with_a_decimal_zero_is_not_taken_for_its_tag():
    draw_leaf("photos/99/1.0/a.png", "Gamay", 0)
    with pytest.raises(LeafnetError, match="could be the folders 99 or"):
        read_claims("photos", Taxonomy.flat("12"))


def test_a_tag_names_no_class_of_another_number():
    numbered = Taxonomy.flat(["1", "1.1", "7", "1000"])
    assert [numbered.find(tag) for tag in ("1.0", "1,000", "1.000", "1.10", "07")] == [0, None, None, None, None]


@pytest.mark.parametrize(
    ("tags", "plants", "message"),
    [
        (["Gamay", "#N/A"], ["1", "2"], "line 3: 'cultivar' holds #N/A"),
        (["Gamay", "Gamay"], ["1", '"'], "line 3: 'plant' holds \""),
        (["Gamay", "Gamay"], ["1", "1.0"], "both '1' and '1.0'"),
        (["Gamay", "Gamay"], ["1", ""], "typed only once"),
    ],
)
def test_verify_refuses_the_cells_that_fit_refuses(tags, plants, message):
    rows = [{"path": f"{row}.png", "cultivar": tags[row], "plant": plants[row]} for row in range(2)]
    write_csv(Path("tags.csv"), rows)
    with pytest.raises(LeafnetError, match=message):
        read_collection(Path("tags.csv"))
    with pytest.raises(LeafnetError, match=message):
        read_claims("tags.csv", Taxonomy.flat(KINDS), pool_by="plant")


@pytest.mark.parametrize(
    ("cells", "claim"),
    [
        ({"species": "Vitis vinifera", "variety": "Gamay"}, "Gamay"),
        ({"label": "Syrah", "verdict": "identified", "your_label": "Gamay"}, "Gamay"),
        ({"genus": "Acer", "species": "mono"}, "Acer mono"),
    ],
)
def test_the_tags_column_is_the_one_that_names_the_models_classes(cells, claim):
    write_csv(Path("tags.csv"), [{"path": "a.png"} | cells])
    assert read_claims("tags.csv", Taxonomy.flat([*KINDS, "Acer mono"]))[1] == [claim]


def test_two_names_for_one_class_come_first_and_an_odd_plant_is_listed():
    random = np.random.default_rng(0)
    centres, labels = 4 * np.eye(6)[[0, 1, 2, 3, 4, 4]], np.repeat(np.arange(6), 12)
    plants = np.arange(72) // 2
    # Plant 0 is really of class 3, and plant 6 is of no class.
    places = np.where(plants[:, None] == 0, centres[3], np.where(plants[:, None] == 6, 0, centres[labels]))
    leaves = places + 0.3 * random.normal(size=(36, 6))[plants] + 0.3 * random.normal(size=(72, 6))
    logits = leaves @ (centres + 0.1 * random.normal(size=(6, 6))).T / 2
    names = np.arange(72).astype(str)
    held_out = HeldOut(Evidence.of(logits, logits / 10), labels, names, names, plants.astype(str))
    card = ModelCard(Taxonomy.flat("012345"), Preprocessing(32), {}, calibrated(novelty_limit=9.0))
    found = find_synonyms(card, held_out)
    first, second = found.pairs[:2]
    assert (first.first, first.second, first.finding, first.first_plants) == ("4", "5", "cannot be told apart", 6)
    assert second.finding != first.finding
    assert [(plant.plant, plant.resembles) for plant in found.off_types] == [("0", "3"), ("6", "")]


@pytest.mark.parametrize("photos", [1, 4])
def test_a_duplicate_of_one_plant_is_not_called_distinct(photos):
    random, plants = np.random.default_rng(1), np.repeat(np.arange(21), [4] * 20 + [photos])
    labels, noise = plants // 4, random.normal(size=(len(plants), 128))
    features = random.normal(size=(5, 128))[labels % 5] + random.normal(size=(21, 128))[plants] + noise
    fitted = PrototypeClassifier().fit(features, labels, make_folds(labels, [plants, np.arange(len(plants))]))
    rows = fitted.held_out_rows_
    held_out = HeldOut(fitted.held_out_, labels[rows], rows.astype(str), rows.astype(str), plants[rows].astype(str))
    card = ModelCard(Taxonomy.flat("012345"), Preprocessing(32), {}, calibrated())
    pairs = {(pair.first, pair.second): pair for pair in find_synonyms(card, held_out, [("0", "5")]).pairs}
    assert pairs["0", "5"].separation > 3 and pairs["0", "5"].finding == "too few plants to tell"


def test_a_synonym_and_a_wrong_label_among_the_training_photos_are_found(model, pel_run, refused, capsys):
    shutil.copytree(model.parent / "photos", "photos")
    for number in range(5):
        draw_leaf(f"photos/Gamay noir/{number}.png", "Gamay", 200 + number)
    draw_leaf("photos/Merlot/wrong.png", "Syrah", 300)
    run("fit photos --run_dir run", TINY_FROZEN)
    for _ in range(2):
        run("synonyms run --output pairs.csv --off_types odd.xlsx")
    assert "do not prove" in capsys.readouterr().out
    assert list(read_csv(Path("pairs.csv"))[0].values())[:3] == ["Gamay", "Gamay noir", "cannot be told apart"]
    assert next(openpyxl.load_workbook("odd.xlsx").active.iter_rows(2, values_only=True))[:2] == (
        "Merlot/wrong.png",
        "Merlot",
    )
    run("report run")
    assert lxml.html.parse("run/report.html").xpath("//table[@id='pairs']//td/text()")[:2] == ["Gamay", "Gamay noir"]
    assert "no cross-validated scores" in refused("synonyms", pel_run)

    # Training photos are checked by what a model made of them without having seen them.
    notes, held_out = [], {row["path"]: float(row["confidence"]) for row in read_csv(Path("run/cross_validation.csv"))}
    checks = {
        Path(each.name).relative_to("photos").as_posix(): each for each in verify("run", "photos", on_note=notes.append)
    }
    assert {path: check.confidence for path, check in checks.items()} == pytest.approx(held_out, abs=1e-4)
    assert checks["Merlot/wrong.png"].outcome == "contradicts" and "trained on 31 of these" in " ".join(notes)


def test_a_training_photo_is_known_in_any_form_and_never_vouches_for_its_own_label(model, pel_run, leaves):
    shutil.copytree(model.parent / "photos", "photos")
    draw_leaf("photos/Merlot/wrong.png", "Syrah", 300)
    run("fit photos --run_dir run", TINY_FROZEN)
    Path("again/Merlot").mkdir(parents=True)
    Image.open("photos/Merlot/wrong.png").save("again/Merlot/wrong.jpg", quality=95)
    shutil.copy("run/checkpoints/last.ckpt", "alone.ckpt")
    notes = []
    assert [check.outcome for check in verify("alone.ckpt", "again", on_note=notes.append)] == ["contradicts"]
    assert "trained on 1 of these" in " ".join(notes)

    write_csv(Path("tags.csv"), [{"path": leaves / "images/Lobia_dentata/synthetic_0.png", "tag": "Lobia dentata"}])
    (check,) = verify(pel_run, "tags.csv", on_note=notes.append)
    assert check.outcome == "cannot tell" and "trained on these" in check.reason


def test_predict_and_verify_agree_and_copies_of_a_photo_change_nothing(model):
    identifier, photo = Identifier(model), draw_leaf("new/a.png", "Syrah", 400)
    Image.open(photo).save("new/b.jpg", quality=95)
    (alone,) = identifier.predict(photo)
    for copies in ([photo, photo], [photo, "new/b.jpg", Image.open(photo).rotate(90)]):
        pooled = identifier.predict(copies, pool_by="all")[0]
        assert (pooled.verdict, pooled.confidence) == (alone.verdict, pytest.approx(alone.confidence, abs=1e-5))
    write_csv(Path("tags.csv"), [{"path": photo, "tag": name} for name in KINDS])
    outcomes = {check.claim: check.outcome for check in verify(model, "tags.csv", on_note=print)}
    assert alone.verdict == "identified" and outcomes == dict.fromkeys(KINDS, "contradicts") | {"Syrah": "agrees"}


def test_two_kinds_of_leaf_pooled_as_one_plant_are_not_identified(model):
    photos = [draw_leaf(f"new/{seed}.png", name, 500 + seed) for seed, name in enumerate(["Syrah", "Gamay", "Gamay"])]
    found = Identifier(model).predict(photos, pool_by="all")[0]
    assert found.verdict != "identified" and {"Syrah", "Gamay"} <= set(found.shortlist)


@pytest.mark.parametrize(("photos", "output"), [(4, "grown"), (1, "grown.ckpt")])
def test_an_enrolled_duplicate_is_found_as_a_synonym(model, photos, output):
    for number in range(photos):
        draw_leaf(f"more/Accession 7/{number}.png", "Gamay", 600 + number)
    added = enroll(model, "more", output).added
    first, second = synonyms(output).pairs[:2]
    assert (first.first, first.second, first.finding) == ("Gamay", "Accession 7", "too few plants to tell")
    assert first.low < 0 < 2 < first.high
    assert first.second_plants == added and second.separation > 3
    assert (second.finding == "distinct") == (second.second_plants > 1)


def test_the_only_photo_of_an_enrolled_class_does_not_vouch_for_its_own_label(model):
    draw_leaf("more/Accession 7/0.png", "Gamay", 600)
    enroll(model, "more", "grown")
    (check,) = verify("grown", "more", on_note=lambda note: None)
    assert check.claim_probability is None and "trained on these photos" in check.reason


def test_plants_enrolled_into_a_model_of_one_photo_a_class_are_held_out(model):
    shutil.copytree(model.parent / "photos", "photos", ignore=shutil.ignore_patterns("[1-9].png"))
    run("fit photos --run_dir run", TINY_FROZEN)
    for number in range(3):
        draw_leaf(f"more/Accession 7/{number}.png", "Gamay", 600 + number)
    draw_leaf("more/Lone/0.png", "Syrah", 610)
    added = enroll("run", "more", "grown").added
    assert Identifier("grown").engine.held_out.labels.tolist() == [len(KINDS)] * (added - 1)
    first = synonyms("grown").pairs[0]
    assert (first.first, first.second) == ("Gamay", "Accession 7")


def test_a_photo_that_the_backbone_learnt_does_not_vouch_for_its_own_label(pel_run, leaves):
    for species in ("Lobia_dentata", "Palmia_integra"):
        shutil.copytree(leaves / "images" / species, f"photos/{species}")
    shutil.copytree(leaves / "images/Ovalia_serrata", "more/Ovalia_serrata")
    run("fit photos --run_dir run", TINY_FROZEN, "--model.frozen.extra_backbones [] --model.weights", pel_run)
    enroll("run", "more", "grown")
    learnt = {row["path"].removeprefix("images/") for row in read_csv(pel_run / "split.csv") if row["split"] == "train"}
    for folder in ("photos", "more"):
        checks = verify("grown", folder, on_note=print)
        unused = {Path(each.name).relative_to(folder).as_posix() for each in checks if each.claim_probability is None}
        assert unused <= learnt and len(unused) == len(checks) / 2


def test_an_export_checks_tags_without_torch_and_shows_its_references(model):
    run("export", model, "--output model.onnx --references")
    script = "import sys; from leafnet.cli.main import main; import leafnet.serve.server; "
    script += "sys.exit(main() or 'torch' in sys.modules)"
    arguments = ["verify", "model.onnx", orchard([("Syrah", "Gamay")]), "--pool_by=plant", "--output=checks.html"]
    subprocess.run([sys.executable, "-c", script, *arguments], check=True)
    assert len(lxml.html.parse("checks.html").xpath("//img[@alt='A reference leaf of Gamay']")) == 3
