"""Features are extracted once, by the fast path, and are never stale."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import TINY_ALONE, run, state_of
from torch.testing import assert_close

from leafnet import Identifier, LeafnetError, Preprocessing
from leafnet.checkpoint import SavedModel, load_model, save_model
from leafnet.data.synthetic import sample_leaves
from leafnet.fewshot import extraction, fast_layers
from leafnet.fewshot.cache import FeatureCache
from leafnet.fewshot.extraction import Extractor, round_to_bf16
from leafnet.fewshot.network import PrototypeNetwork

QUICK = f"fit --config quick.yaml {TINY_ALONE} --model.frozen.relighting 0"


@pytest.fixture(autouse=True)
def own_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("LEAFNET_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def extracted(monkeypatch):
    """The number of images in each pass through the backbones."""
    counts, original = [], PrototypeNetwork.backbone_features

    def counting(self, images, *arguments):
        counts.append(len(images))
        return original(self, images, *arguments)

    monkeypatch.setattr(PrototypeNetwork, "backbone_features", counting)
    return counts


def network_and_leaves():
    photos = [Preprocessing(64, find_leaves=True).prepare(leaf) for leaf in sample_leaves(5)]
    images = torch.tensor(np.concatenate([photo.squares for photo in photos])).permute(0, 3, 1, 2)
    network = PrototypeNetwork(2, [("test_convnext", 64), ("test_vit", 32)], views=2, leaf_pooling=True)
    return network, images, torch.tensor(np.concatenate([photo.traits for photo in photos]))


@pytest.mark.parametrize("threads", [1, 2])
def test_the_fast_path_gives_the_networks_own_features(threads):
    network, images, traits = network_and_leaves()
    earlier = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        assert_close(Extractor(network)(images, traits), network.pooled(images, traits), atol=1e-4, rtol=1e-4)
        assert torch.get_num_threads() == threads
    finally:
        torch.set_num_threads(earlier)


def test_bf16_serves_only_a_fit_and_only_rounded_weights(monkeypatch):
    monkeypatch.setattr(extraction, "has_bf16", lambda device: True)
    monkeypatch.setattr(fast_layers, "_has_onednn", lambda device: False)  # As on a GPU or a Mac.
    network, images, traits = network_and_leaves()
    assert Extractor(network, for_fitting=True).dtype == torch.float32
    round_to_bf16(network.backbones)
    fitting, answering = Extractor(network, for_fitting=True), Extractor(network)
    assert (fitting.dtype, answering.dtype) == (torch.bfloat16, torch.float32)
    assert_close(fitting(images, traits), answering(images, traits), atol=0.05, rtol=0.05)


def test_a_fit_does_without_bf16_where_onednn_is_kept_from_it():
    code = "from leafnet.fewshot import fast_layers as f; f.cpu_has_bf16 = lambda: True; "
    code += "assert not f.has_bf16(f.torch.device('cpu'))"
    subprocess.run([sys.executable, "-c", code], env=os.environ | {"ONEDNN_MAX_CPU_ISA": "AVX2"}, check=True)


@pytest.mark.parametrize("change", ["a pixel", "the mask", "a weight", "the normalisation", "the size"])
def test_no_change_brings_back_a_stale_feature(change, extracted):
    network, images, traits = network_and_leaves()
    before = Extractor(network, FeatureCache(1e9))(images, traits)
    extracted.clear()
    assert torch.equal(Extractor(network, FeatureCache(1e9))(images, traits), before) and not extracted
    with torch.no_grad():
        if change == "a pixel":
            images[:, 0, 30, 30] += 1
        elif change == "the mask":
            traits[:, -400] += 0.5
        elif change == "a weight":
            next(network.backbones[1].parameters()).view(-1)[0] += 0.1
        elif change == "the normalisation":
            network.backbones[0].mean += 0.1
        else:
            network.backbones[0].image_size = 48
    after = Extractor(network, FeatureCache(1e9))(images, traits)
    backbones = 2 if change in ("a pixel", "the mask") else 1
    assert sum(extracted) == 10 * backbones and torch.equal(after, Extractor(network)(images, traits))


def test_a_refit_sends_only_new_images_through_the_backbone(leaves, extracted):
    shutil.copytree(leaves / "images", "own")
    run(QUICK, "--data.root own --run_dir first")
    shutil.move("own/Lobia_dentata/synthetic_0.png", "own/Lobia_serrata/corrected.png")
    shutil.move("own/Palmia_integra", "own/renamed")
    shutil.rmtree("own/Lancea_dentata")
    sample_leaves(1)[0].save("own/renamed/new.png")
    extracted.clear()
    run(QUICK, "--data.root own --run_dir second")
    assert sum(extracted) == 2
    run(QUICK, "--data.root own --run_dir uncached --data.cache_gb 0")
    assert_close(state_of(Path("second")), state_of(Path("uncached")))


def test_a_fit_takes_up_what_inspect_extracted_and_predict_leaves_nothing(leaves, extracted):
    torch.save(PrototypeNetwork(1, [("test_convnext", 224)]).backbones[0].body.state_dict(), "weights.pth")
    run("inspect", leaves, "--backbone test_convnext --weights weights.pth --output found.json")
    extracted.clear()
    options = "--model.weights weights.pth --data.image_size 224 --trainer.limit_test_batches 0"
    run(QUICK, options, "--run_dir run --data.root", leaves)
    assert sum(extracted) == 54  # The second view of each.
    stored = FeatureCache(1).file.read_bytes()
    Identifier("run").predict(sample_leaves(2))
    assert FeatureCache(1).file.read_bytes() == stored


def test_the_least_recently_used_go_first_and_damage_costs_only_time():
    cache, row = FeatureCache(400_000), np.ones(10_000, np.float32)
    for number in range(30):
        cache.write({bytes([number]): row})
        assert cache.read([b"\0"]) and cache.file.stat().st_size <= 400_000
    assert not cache.read([b"\1"]) and cache.read([bytes([29])])
    cache.file.write_bytes(b"not a database" * 100)
    assert not cache.read([b"\0"])
    cache.write({b"\0": row})
    assert np.array_equal(cache.read([b"\0"])[b"\0"], row)


def test_damage_anywhere_in_the_file_never_gives_a_wrong_row():
    cache, random = FeatureCache(1e9), np.random.default_rng(0)
    rows = {random.bytes(17): random.random(300, np.float32) for _ in range(8)}
    cache.write(rows)
    whole = cache.file.read_bytes()
    for start in range(0, len(whole), 64):
        cache.file.write_bytes(whole[:start] + b"\xff" * 64 + whole[start + 64 :])
        assert all(np.array_equal(row, rows[key]) for key, row in cache.read(list(rows)).items())


class Pooled(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.pool = torch.nn.Conv2d(3, 4, 3), torch.nn.AdaptiveAvgPool2d(1)

    def forward(self, images):
        return self.pool(self.layer(images)).flatten(1)


@pytest.mark.filterwarnings("ignore:A checkpoint cannot make")
@pytest.mark.parametrize("change", ["forward", "pooling", "stride"])
def test_modules_with_the_same_weights_and_other_code_share_no_features(change, extracted, monkeypatch):
    module, images = Pooled(), torch.randint(0, 256, (2, 3, 16, 16), dtype=torch.uint8)
    network = PrototypeNetwork(2, [(module, 16)])
    before = Extractor(network, FeatureCache(1e9))(images)
    extracted.clear()
    assert torch.equal(Extractor(network, FeatureCache(1e9))(images), before) and not extracted
    if change == "forward":
        monkeypatch.setattr(Pooled, "forward", lambda self, images: self.layer(images).relu().mean(dim=(2, 3)))
    elif change == "pooling":
        module.pool = torch.nn.AdaptiveMaxPool2d(1)
    else:
        module.layer.stride = (2, 2)
    after = Extractor(network, FeatureCache(1e9))(images)
    assert torch.equal(after, Extractor(network)(images)) and not torch.equal(after, before)


def test_a_model_with_an_attention_mask_is_saved(quick_run):
    network, card, _ = load_model(quick_run / "checkpoints/last.ckpt")
    network.register_buffer("mask", torch.nn.Transformer.generate_square_subsequent_mask(3))
    save_model(SavedModel(network, card), Path("masked.ckpt"))
    assert Path("masked.ckpt").exists()


def test_a_model_that_is_not_finite_is_not_saved(quick_run):
    network, card, _ = load_model(quick_run / "checkpoints/last.ckpt")
    network.bank.prototypes[0, 0] = float("nan")
    with pytest.raises(LeafnetError, match="NaN or infinite values, in bank"):
        save_model(SavedModel(network, card), Path("broken.ckpt"))
    assert not Path("broken.ckpt").exists()
