"""Classes, plants and sittings are separate things, and several collections are read as one."""

import json
import shutil
from pathlib import Path

import pytest
from conftest import TINY_FROZEN, run

from leafnet import LeafDataModule, LeafnetError
from leafnet.fewshot.fit import deal_leaves
from leafnet.tables import read_csv, write_csv

SPECIES = ("Lobia_dentata", "Palmia_integra", "Ovalia_serrata")


def lay_out(leaves, *folders):
    """Each species' photos, one in each of the folders. `{}` stands for the species."""
    for species in SPECIES:
        for number, folder in enumerate(folders):
            Path(folder.format(species)).mkdir(parents=True, exist_ok=True)
            shutil.copy(leaves / f"images/{species}/synthetic_{number}.png", folder.format(species))


def sides(data, column):
    """How many folds each value of a column lies in."""
    folds = deal_leaves(data.dataset(data.rows("train")), seed=0)
    return {value: len({fold for fold, own in zip(folds, column, strict=True) if own == value}) for value in column}


def test_a_day_is_one_sitting_across_the_classes(leaves):
    lay_out(leaves, *["photos/{}/monday", "photos/{}/friday"] * 3)
    data = LeafDataModule("photos", 32, levels="cultivar,day", sitting_by="day", test_share=0)
    assert data.summary()["sittings"] == 2 and sides(data, data.index.sittings) == {"monday": 1, "friday": 1}
    tested = LeafDataModule("photos", 32, levels="cultivar,day", sitting_by="day", test_share=0.5)
    assert len({tested.index.sittings[row] for row in tested.rows("test")}) == 1


def test_plants_are_kept_beside_sittings(leaves):
    lay_out(leaves, *(f"photos/{{}}/day {day}/{plant}" for day, plant in ["1a", "1b", "2b", "3c", "4d", "4d"]))
    data = LeafDataModule("photos", 32, levels="cultivar,day,plant", group_by="plant", sitting_by="day", test_share=0)
    assert data.taxonomy.ranks == ("cultivar",) and len(set(data.index.groups)) == 12
    assert {*sides(data, data.index.groups).values(), *sides(data, data.index.sittings).values()} == {1}


def test_sittings_go_first_where_every_plant_is_in_each(leaves):
    rows = [
        {"path": leaves / f"images/{species}/synthetic_{number}.png", "label": species}
        | {"plant": number % 3, "year": 2024 + number // 3}
        for species in SPECIES
        for number in range(6)
    ]
    write_csv(Path("photos.csv"), rows)
    data = LeafDataModule("photos.csv", 32, sitting_by="year", test_share=0)
    assert sides(data, data.index.sittings) == {"2024": 1, "2025": 1}
    assert data.split_table()[4].items() >= {"group": "Lobia_dentata/1", "sitting": "2025"}.items()
    assert "9 plants are in more than one sitting" in " ".join(data.warnings)


@pytest.mark.parametrize(("second_day", "is_optimistic"), [("{0} day", True), ("friday", False)])
def test_a_score_within_the_only_sitting_of_a_class_is_optimistic(leaves, second_day, is_optimistic):
    lay_out(leaves, *["photos/{0}/{0} day", "photos/{0}/" + second_day] * 2)
    run("fit photos", TINY_FROZEN, "--data.levels cultivar,day --data.sitting_by day --run_dir run")
    assert json.loads(Path("run/results.json").read_text())["cross_validation"]["optimistic"] == is_optimistic


def test_several_folders_are_fitted_as_one(leaves, capsys):
    lay_out(leaves, "2024/{}", "2024/{}", "2024/{}", "2025/{}", "2025/{}", "2026/{}")
    write_csv(Path("2025/labels.csv"), [{"path": p, "cultivar": p.parent.name} for p in Path.cwd().glob("2025/*/*")])
    for _ in range(2):
        run("fit 2024 2025", TINY_FROZEN, "--data.sitting_by collection --run_dir run")
    assert "already finished" in capsys.readouterr().out
    results = json.loads(Path("run/results.json").read_text())
    assert (results["data"]["images"], results["data"]["sittings"], results["cross_validation"]["folds"]) == (15, 2, 2)
    assert read_csv(Path("run/split.csv"))[0]["path"] == "2024/Lobia_dentata/synthetic_0.png"
    run("test run 2026 --output scored")
    scores = json.loads(Path("scored/results.json").read_text())["test"]
    assert (scores["count"], scores["left_out"]) == (3, 0)
    with pytest.raises(LeafnetError, match="Give both the same"):
        _ = LeafDataModule("2024", more_roots=[leaves]).index


def test_a_plant_is_one_whether_or_not_its_number_was_saved_with_a_decimal_zero(leaves):
    for year, form, numbers in (("2024", "{}", (0, 1)), ("2025", "{}.0", (2, 3))):
        rows = [
            {"path": leaves / f"images/{species}/synthetic_{number}.png", "label": species}
            | {"plant": form.format(number % 2)}
            for species in SPECIES
            for number in numbers
        ]
        write_csv(Path(f"{year}.csv"), rows)
    assert len(set(LeafDataModule("2024.csv", more_roots=["2025.csv"]).index.groups)) == 6
