"""Earlier cards become present ones, and a model treats all its photos alike."""

import base64
import json
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from conftest import QUIET, TINY, run
from lightning.pytorch import Trainer
from PIL import Image

from leafnet import Identifier, LeafClassifier, LeafDataModule
from leafnet.checkpoint import CARD_KEY, load_model, read_checkpoint, write_checkpoint
from leafnet.data.synthetic import sample_leaves
from leafnet.leaves.finder import FINDER_VERSION
from leafnet.migrations import migrate_checkpoint
from leafnet.tables import read_csv


def as_format_3(text, **changes):
    """A present card's JSON, as the release of format 3 wrote it."""
    card = json.loads(text) | {"format": 3} | changes
    signatures = b"".join(map(base64.b64decode, card["trained_hashes"].values()))
    card |= {name: list(card[name]) for name in ("trained_hashes", "held_out_hashes")}
    card["trained_signatures"] = base64.b64encode(signatures).decode()
    card["calibration"] |= {"coverage": 0.98, "shortlist_floor": 0.01, "leaf_correlation": 0.4}
    del card["finder_version"]
    for name in ("miss_rates", "distance_limit", "rival_limit"):
        del card["calibration"][name]
    return json.dumps(card)


def rewrite_card(file, rewrite):
    if file.suffix == ".onnx":
        model = onnx.load(file)
        (entry,) = [entry for entry in model.metadata_props if entry.key == "leafnet"]
        entry.value = rewrite(entry.value)
        onnx.save(model, file)
    else:
        checkpoint = read_checkpoint(file)
        text = rewrite(checkpoint["state_dict"][CARD_KEY].numpy().tobytes())
        checkpoint["state_dict"][CARD_KEY] = torch.tensor(list(text.encode()), dtype=torch.uint8)
        write_checkpoint(checkpoint, file)


@pytest.mark.parametrize(
    "recipe", ["quick.yaml --model.frozen.extra_backbones []", "ce.yaml --data.find_leaves true --trainer.max_epochs 1"]
)
def test_a_fit_on_photos_that_are_mostly_not_of_leaves_uses_every_photo_whole(recipe):
    random = np.random.default_rng(0)
    for number, leaf in enumerate(sample_leaves(12)):
        Path(f"photos/{number % 2}").mkdir(parents=True, exist_ok=True)
        bare = Image.fromarray(random.integers(200, 204, (96, 96, 3), np.uint8))
        (Image.fromarray(np.asarray(leaf)) if number < 3 else bare).save(f"photos/{number % 2}/{number}.png")
    data = LeafDataModule("photos", 32, find_leaves=True)
    assert sum(finding.leaves > 0 for finding in data.store.findings) == 3

    run("fit photos --config", recipe, TINY, "--data.test_share 0.3 --run_dir run")
    model = Identifier("run")
    assert not model.card.preprocessing.find_leaves and model.card.finder_version is None
    assert {(each.leaves, each.label is None) for each in model.predict("photos")} == {(0, False)}
    run("test run --output scored")
    assert read_csv(Path("scored/predictions.csv")) == read_csv(Path("run/predictions.csv"))
    classifier = LeafClassifier.load_from_checkpoint("run/checkpoints/last.ckpt")
    asked = model.card.preprocessing
    data = LeafDataModule("photos", asked.image_size, asked.framing, asked.crop_share, find_leaves=True)
    assert len(torch.cat(Trainer(**QUIET).predict(classifier, data))) == 12 and not data.preprocessing.find_leaves


def test_a_format_3_model_finds_leaves_only_if_it_learnt_from_them(quick_run, leaves):
    photo = next((leaves / "images").glob("*/*.png"))
    run("export", quick_run, "--output model.onnx")
    Path("model.ckpt").write_bytes((quick_run / "checkpoints/last.ckpt").read_bytes())
    assert Identifier("model.onnx").card.finder_version == FINDER_VERSION
    whole = []
    for file in (Path("model.ckpt"), Path("model.onnx")):
        present = file.read_bytes()
        rewrite_card(file, as_format_3)
        assert Identifier(file).card.finder_version == 5 and Identifier(file).predict(photo)[0].leaves == 1
        file.write_bytes(present)
        rewrite_card(file, lambda text: as_format_3(text, setup=None))
        whole += Identifier(file).predict(photo)
    assert [each.leaves for each in whole] == [0, 0]
    assert whole[0].confidence == pytest.approx(whole[1].confidence, abs=1e-3)


@pytest.mark.parametrize(("caveat", "is_usable"), [("The backbone comes from a run on 3", False), ("2 of 5", True)])
def test_an_earlier_models_scores_check_no_tag_if_its_backbone_learnt_the_photos(quick_run, caveat, is_usable):
    _, card, held_out = load_model(quick_run / "checkpoints/last.ckpt")
    fields = json.loads(card.to_json()) | {"format": 4}
    fields["calibration"]["caveats"] = [caveat]
    migrated = migrate_checkpoint(fields, {}, held_out, Path("last.ckpt"))
    assert len(migrated) == len(held_out) and set(migrated.hashes != "") == {is_usable}
