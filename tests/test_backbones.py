"""Backbones from repositories, folders, modules and earlier runs."""

import json
import selectors
import shutil
import socket
from pathlib import Path

import pytest
import timm
import torch
import torchvision
from conftest import QUIET, TINY, TINY_FROZEN, run, state_of
from huggingface_hub import constants as hub_constants
from lightning.pytorch import Trainer
from safetensors.torch import save_file
from timm.models import _hub as timm_hub
from torch import nn
from torch.testing import assert_close

from leafnet import Backbone, Identifier, LeafClassifier, LeafDataModule, LeafnetError, fit_run
from leafnet.checkpoint import load_model
from leafnet.runs import RunFolder
from leafnet.tables import read_csv, write_csv

STILL = "--trainer.max_epochs 1 --trainer.limit_train_batches 1 --model.optimizer.lr 0"


def timm_folder(folder):
    """A small transformer as timm saves one, with its own depth and normalisation."""
    model = timm.create_model("test_vit", depth=2, num_classes=7)
    model.pretrained_cfg |= {"mean": (0.1, 0.2, 0.3)}
    timm_hub.save_for_hf(model, folder, model_args={"depth": 2}, safe_serialization=True)
    return model


def body_of(run_folder):
    return load_model(RunFolder(Path(run_folder)).model)[0].backbones[0].body


def results_of(run_folder):
    return RunFolder(Path(run_folder)).read_results()


def test_a_timm_folder_trains_and_is_not_needed_afterwards(leaves):
    source = timm_folder("published")
    flags = "--model.backbone local-dir:published --model.pretrained true --model.backbone_options.drop_path_rate 0.2"
    run("fit", TINY, STILL, flags, "--run_dir run --data.root", leaves)
    shutil.rmtree("published")
    backbone = load_model(RunFolder(Path("run")).model)[0].backbone
    assert torch.equal(backbone.body.blocks[1].attn.qkv.weight, source.blocks[1].attn.qkv.weight)
    assert len(backbone.body.blocks) == 2 and backbone.body.blocks[1].drop_path1.drop_prob == pytest.approx(0.2)
    assert backbone.mean.flatten().tolist() == pytest.approx([0.1, 0.2, 0.3])
    assert Identifier("run").predict(leaves / "images/Lobia_dentata")


def test_a_frozen_model_of_a_timm_folder_needs_no_folder_and_predicts_through_the_trainer(leaves):
    timm_folder("published")
    flags = "--model.frozen.extra_backbones [] --model.backbone local-dir:published --model.pretrained true"
    run("fit --config quick.yaml", TINY, flags, "--run_dir run --data.root", leaves)
    shutil.rmtree("published")
    model = LeafClassifier.load_from_checkpoint("run/checkpoints/last.ckpt")
    data = LeafDataModule.load_from_checkpoint("run/checkpoints/last.ckpt")
    logits = torch.cat(Trainer(**QUIET).predict(model, data))[data.rows("test")]
    expected = [row["label"] for row in read_csv(Path("run/predictions.csv"))]
    assert [model.taxonomy.classes[label] for label in logits.argmax(1)] == expected


def test_a_hub_repository_is_read_through_timm(monkeypatch):
    source = timm_folder("published")

    def download(repo_id, filename, **options):
        assert repo_id == "someone/leaves"
        return str(Path("published", filename).resolve(strict=True))

    monkeypatch.setattr(timm_hub, "hf_hub_download", download)
    backbone = Backbone("hf-hub:someone/leaves", 32)
    backbone.load_weights()
    assert torch.equal(backbone.body.cls_token, source.cls_token)
    shutil.rmtree("published")
    Backbone(json.loads(json.dumps(backbone.spec)), 32).load_state_dict(backbone.state_dict())
    with pytest.raises(LeafnetError, match="hf-hub:someone/leaves could not be read"):
        Backbone("hf-hub:someone/leaves", 32)


def test_offline_a_cached_repository_is_read_without_retries(monkeypatch):
    repository = Path("hub/models--someone--leaves")
    source = timm_folder(repository / "snapshots" / ("a" * 40))
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text("a" * 40)
    monkeypatch.setattr(hub_constants, "HF_HUB_CACHE", str(Path("hub").resolve()))
    monkeypatch.setattr(hub_constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr("time.sleep", lambda seconds: pytest.fail("The client waited to try again."))
    with socket.socket() as closed:  # Bound and not listening, so a connection is refused.
        closed.bind(("127.0.0.1", 0))
        endpoint = f"http://127.0.0.1:{closed.getsockname()[1]}"
        monkeypatch.setattr(hub_constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(hub_constants, "HUGGINGFACE_CO_URL_TEMPLATE", endpoint + "/{repo_id}/{revision}/{filename}")
        backbone = Backbone("hf-hub:someone/leaves", 32)
        backbone.load_weights()
    assert torch.equal(backbone.body.cls_token, source.cls_token) and not hub_constants.HF_HUB_OFFLINE


def test_a_timeout_that_means_never_does_not_overflow(monkeypatch):
    def download(*arguments, **options):
        with selectors.DefaultSelector() as selector:  # As the client waits for a connection, with one that is ready.
            selector.register(ready, selectors.EVENT_WRITE)
            selector.select(hub_constants.HF_HUB_ETAG_TIMEOUT)
        return weights

    weights, (ready, other) = timm.create_model("test_vit").state_dict(), socket.socketpair()
    monkeypatch.setattr(hub_constants, "HF_HUB_ETAG_TIMEOUT", 10**9)
    monkeypatch.setattr(timm.models._builder, "load_state_dict_from_hf", download)
    backbone = Backbone("test_vit", 160)
    with ready, other:
        backbone.load_weights()
    assert torch.equal(backbone.body.cls_token, weights["cls_token"]) and hub_constants.HF_HUB_ETAG_TIMEOUT == 10**9


def test_weights_beside_a_config_with_another_normalisation_are_refused(leaves, refused):
    timm_folder("published")
    Path("published/model.safetensors").rename("blob")  # As the hub's cache keeps it.
    Path("published/model.safetensors").symlink_to("../blob")
    flags = "--model.backbone test_vit --model.backbone_options.depth 2 --model.weights published/model.safetensors"
    assert "mean [0.1, 0.2, 0.3]" in refused("fit", TINY, STILL, flags, "--run_dir run --data.root", leaves)
    for stated in ({"mean": [0.1, 0.2, 0.3]}, {"mean": [0, 0, 0], "std": [1, 1, 1]}):
        Backbone("test_vit", 32, {"depth": 2, **stated}).load_weights("published/model.safetensors")


@pytest.mark.parametrize(
    "source", ["--model.weights published/model.safetensors", "--model.backbone local-dir:published"]
)
def test_a_run_is_not_reprinted_once_its_starting_weights_have_changed(source, leaves, refused, capsys):
    def publish(seed):
        torch.manual_seed(seed)
        timm_hub.save_for_hf(timm.create_model("test_convnext"), "published", safe_serialization=True)

    publish(1)
    command = "fit", TINY, STILL, "--model.pretrained true", source, "--run_dir run --data.root", leaves
    run(*command)
    run(*command)
    publish(2)
    assert "model.safetensors). To fit from them" in refused(*command)
    shutil.rmtree("published")
    run(*command)
    assert "has already finished" in capsys.readouterr().out


def test_a_run_is_not_reprinted_once_its_taxonomy_has_changed(leaves, refused):
    rows = [row | {"path": leaves / row["path"]} for row in read_csv(leaves / "labels.csv")]
    write_csv(Path("table.csv"), rows)
    run(*(command := ("fit", TINY, STILL, "--run_dir run --data.root table.csv")))
    write_csv(Path("table.csv"), [row | {"family": "Other"} if row["genus"] == "Lobia" else row for row in rows])
    assert "taxonomy has changed (Lobia" in refused(*command)


class ClipTower(nn.Module):
    """A one-block CLIP transformer under open_clip's names, written from torch's own layers."""

    def __init__(self):
        super().__init__()
        self.conv1 = nn.Conv2d(3, 32, 8, 8, bias=False)
        self.class_embedding, self.positional_embedding = (
            nn.Parameter(torch.randn(32)),
            nn.Parameter(torch.randn(17, 32)),
        )
        self.ln_pre, self.ln_post, self.proj = nn.LayerNorm(32), nn.LayerNorm(32), nn.Parameter(torch.randn(32, 5))
        mlp = nn.ModuleDict({"c_fc": nn.Linear(32, 128), "c_proj": nn.Linear(128, 32)})
        attention = nn.MultiheadAttention(32, 2, batch_first=True)
        block = nn.ModuleDict({"ln_1": nn.LayerNorm(32), "attn": attention, "ln_2": nn.LayerNorm(32), "mlp": mlp})
        self.transformer = nn.ModuleDict({"resblocks": nn.ModuleList([block])})

    def forward(self, images):
        block, patches = self.transformer.resblocks[0], self.conv1(images).flatten(2).mT
        tokens = torch.cat([self.class_embedding.expand(len(images), 1, -1), patches], dim=1)
        tokens = self.ln_pre(tokens + self.positional_embedding)
        tokens = tokens + block.attn(*[block.ln_1(tokens)] * 3)[0]
        hidden = block.mlp.c_fc(block.ln_2(tokens))
        return self.ln_post(tokens + block.mlp.c_proj(hidden * torch.sigmoid(1.702 * hidden)))[:, 0]


def clip_folder(vision, state):
    Path("clip").mkdir(exist_ok=True)
    config = {"model_cfg": {"vision_cfg": vision, "quick_gelu": True}, "preprocess_cfg": {"mean": [0.2] * 3}}
    Path("clip/open_clip_config.json").write_text(json.dumps(config))
    save_file(state | {"logit_scale": torch.ones(1)}, "clip/open_clip_model.safetensors")
    return "local-dir:clip"


def test_an_open_clip_tower_gives_its_own_features():
    tower, images = ClipTower().eval(), torch.rand(2, 3, 32, 32)
    vision = {"image_size": 32, "layers": 1, "width": 32, "head_width": 16, "patch_size": 8}
    name = clip_folder(vision, tower.state_dict(prefix="visual."))
    backbone = Backbone(name, 32).eval()
    backbone.load_weights()
    assert_close(backbone(images), tower(backbone.normalise(images)), atol=1e-4, rtol=0)
    assert backbone.mean.flatten().tolist() == pytest.approx([0.2] * 3)
    Backbone(name, 48).load_weights()

    trunk = timm.create_model("test_convnext", num_classes=0).eval()
    backbone = Backbone(clip_folder({"timm_model_name": "test_convnext"}, trunk.state_dict(prefix="visual.trunk.")), 32)
    backbone.eval().load_weights()
    assert_close(backbone(images), trunk(backbone.normalise(images)))
    with pytest.raises(LeafnetError, match="attentional_pool"):
        Backbone(clip_folder(vision | {"attentional_pool": True}, {}), 32)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("local-dir:absent", {}, "could not be read"),
        ("local-dir:other", {}, "neither a timm nor an open_clip model"),
        ("timm/resnet18", {}, "hf-hub:OWNER/MODEL"),
        ("test_resnet", {"depht": 2}, "depht"),
        ("test_resnet", {"checkpoint_path": "file"}, "--model.weights"),
        ("test_resnet", {"std": [0, 1, 1]}, "three numbers"),
        ({"name": "saved", "model": "local-dir:other"}, {}, "no backbone called"),
        (nn.Conv2d(3, 4, 3, bias=False), {}, r"\[batch, width\]"),
    ],
)
@pytest.mark.filterwarnings("ignore:A checkpoint cannot make")
def test_a_bad_backbone_is_refused(name, options, message):
    Path("other").mkdir()
    Path("other/config.json").write_text('{"model_type": "dinov2"}')
    with pytest.raises(LeafnetError, match=message):
        Backbone(name, 32, options).measure_width()


@pytest.mark.parametrize(
    ("name", "options", "count"),
    [
        ("vit_small_patch16_dinov3", {"embed_dim": 48, "depth": 8}, 4),
        ("eva02_tiny_patch14_224", {"embed_dim": 48, "depth": 8, "patch_size": 16, "global_pool": "token"}, 4),
        ("beit_base_patch16_224", {"embed_dim": 48, "depth": 8, "global_pool": "token"}, 4),
        ("cait_xxs24_224", {"embed_dim": 48, "depth": 8}, 1),
    ],
)
def test_every_kind_of_transformer_gives_its_class_token(name, options, count):
    is_averaged = name.endswith("dinov3")
    backbone = Backbone(name, 32, options | ({"global_pool": "token"} if is_averaged else {})).eval()
    images = torch.rand(2, 3, 32, 32)
    maps, tokens = backbone.stages(images)
    assert (len(maps), len(tokens)) == (4, count)
    assert_close(tokens[-1], backbone(images))
    assert Backbone(backbone.spec | {"vit_tokens_only": True}, 32).stages(images)[1] == []


def test_any_torchvision_classifier_loses_its_last_layer():
    theirs = torchvision.models.regnet_y_400mf().eval()
    torch.save(theirs.state_dict(), "weights.pth")
    ours, images = Backbone("torchvision/regnet_y_400mf", 32).eval(), torch.rand(2, 3, 32, 32)
    ours.load_weights("weights.pth")
    assert_close(theirs.fc(ours(images)), theirs(ours.normalise(images)))


class Small(nn.Module):
    def __init__(self, width=6):
        super().__init__()
        self.width, self.convolution = width, nn.Conv2d(3, width, 3)

    def forward(self, images):
        return self.convolution(images).relu().mean(dim=(2, 3))


@pytest.mark.parametrize("make", [lambda: Small(9), lambda: timm.create_model("test_resnet")], ids=["own", "timm"])
def test_a_module_trains_from_its_own_weights_and_opens_again(leaves, make):
    module = make()
    first = next(module.parameters()).clone()
    model = LeafClassifier(module, optimizer=lambda weights: torch.optim.SGD(weights, lr=0))
    fit_run(model, LeafDataModule(leaves, 32), "run", QUIET | {"max_steps": 1, "precision": 32})
    assert torch.equal(next(body_of("run").parameters()), first)
    assert not any(key.startswith("_own") for key in state_of(Path("run")))
    assert Identifier("run").predict(leaves / "images/Lobia_dentata")


def test_a_module_that_cannot_be_made_again_says_how_to_open_it(leaves):
    def make():  # No weight shows that the pooling is not the usual one.
        return timm.create_model("test_resnet", num_classes=0, global_pool="max")

    model, trainer = LeafClassifier(make()), Trainer(**QUIET, max_steps=1, enable_checkpointing=False)
    with pytest.warns(UserWarning, match="cannot make this ResNet again"):
        trainer.fit(model, LeafDataModule(leaves, 64))
    trainer.save_checkpoint("model.ckpt")
    with pytest.raises(LeafnetError, match="backbone=module"):
        LeafClassifier.load_from_checkpoint("model.ckpt")
    with pytest.warns(UserWarning, match="cannot make"):
        loaded = LeafClassifier.load_from_checkpoint("model.ckpt", backbone=make())
    images = torch.rand(2, 3, 32, 32)
    assert_close(loaded.eval()(images), model.eval()(images))


def other_table(leaves, **changes):
    """A table of the first six species, with the splits renamed by `changes`."""
    rows = read_csv(leaves / "labels.csv")
    kept = sorted({row["species"] for row in rows})[:6]
    rows = [row | {"path": str(leaves / row["path"])} for row in rows if row["species"] in kept]
    write_csv(Path("other.csv"), [row | {"split": changes.get(row["split"], row["split"])} for row in rows])
    return Path("other.csv")


def test_a_run_starts_from_another_with_other_classes_and_another_size(leaves):
    run("fit", TINY, "--model.backbone test_vit --trainer.max_epochs 1 --run_dir first --data.root", leaves)
    command = "fit", TINY, STILL, "--model.weights first --data.image_size 64 --run_dir second --data.root"
    run(*command, other_table(leaves))
    first, second = body_of("first"), body_of("second")
    assert torch.equal(first.blocks[0].attn.qkv.weight, second.blocks[0].attn.qkv.weight)
    assert (first.pos_embed.shape[1], second.pos_embed.shape[1]) == (5, 17)
    assert results_of("second")["test"]["count"] == 18
    shutil.rmtree("first")
    model = LeafClassifier.load_from_checkpoint("second/checkpoints/last.ckpt")
    assert (model.hparams["backbone"], len(model.taxonomy)) == ("test_vit", 6)


def test_images_that_the_earlier_run_trained_on_are_not_scored(leaves, pel_run, refused):
    swapped = other_table(leaves, train="test", test="train")
    message = refused("fit", TINY, STILL, "--run_dir run --data.root", swapped, "--model.weights", pel_run)
    assert "trained on all 18" in message


def test_a_fine_tuned_run_becomes_a_frozen_identifier(leaves, pel_run):
    command = "fit --config quick.yaml", TINY_FROZEN, "--model.frozen.extra_backbones [] --model.weights", pel_run
    run(*command, "--model.frozen.bf16 false --run_dir run --data.root", leaves)
    assert_close(body_of("run").state_dict(), body_of(pel_run).state_dict(), rtol=0, atol=0)
    results = results_of("run")
    assert results["cross_validation"]["optimistic"] and "54 of these training" in str(results["calibration"]["notes"])


@pytest.mark.parametrize(("weights", "message"), [(".", "not a run folder"), ("absent", "not a readable state dict")])
def test_weights_that_are_no_run_are_refused(leaves, refused, weights, message):
    assert message in refused("fit", TINY, STILL, "--model.weights", weights, "--run_dir run --data.root", leaves)
    assert not Path("run").exists()
