"""`leafnet fit`, `validate` and `test`, and the run folder."""

import json
import shutil
from functools import partial
from pathlib import Path

import pytest
import torch
import yaml
from conftest import QUIET, TINY, in_new_process, run, state_of
from filelock import FileLock
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from plugins import CentreLoss, Noise
from torch.testing import assert_close

from leafnet import LeafClassifier, LeafDataModule, LeafnetError, PELLoss, TaxonomicLoss
from leafnet.recipes import FOLDER
from leafnet.runs import flatten
from leafnet.tables import read_csv, write_csv

FIT = f"fit --config pel.yaml {TINY} --trainer.max_epochs 2 --data.root"


def results(folder):
    return json.loads(Path(folder, "results.json").read_text())


def unsplit_copy(leaves, folder="own"):
    return Path(shutil.copytree(leaves / "images", folder))


def test_the_run_folder(pel_run):
    scores, rows = results(pel_run)["test"], read_csv(pel_run / "predictions.csv")
    assert scores["count"] == len(rows) == scores["family"]["count"] == 54
    assert scores["accuracy"] == scores["species"]["accuracy"] == sum(row["label"] == row["truth"] for row in rows) / 54
    assert scores["genus"]["accuracy"] == sum(row["genus"] == row["truth"].split()[0] for row in rows) / 54
    assert [row["epoch"] for row in read_csv(pel_run / "metrics.csv")] == ["0", "1"]


def test_training_learns(leaves):
    run(FIT, leaves, "--trainer.max_epochs 15 --model.backbone test_resnet --model.optimizer.lr 0.02 --run_dir run")
    assert results("run")["test"]["family"]["accuracy"] > 0.6  # From random weights; chance is a third.


def printed_config(capsys, arguments):
    with pytest.raises(SystemExit):
        run("fit", arguments, "--print_config")
    return flatten(yaml.safe_load(capsys.readouterr().out))


def test_a_flag_wins_wherever_it_stands_and_configs_stack(capsys):
    Path("mine.yaml").write_bytes("\ufeffdata:\r\n  batch_size: 4\r\n  root: feuillés\r\n".encode())
    config = printed_config(
        capsys, "--trainer.max_epochs 7 --model.optimizer.lr 0.5 --config taxonomic --config mine.yaml"
    )
    assert (config["trainer.max_epochs"], config["model.optimizer.lr"]) == (7, 0.5)
    assert (config["data.batch_size"], config["data.image_size"], config["data.root"]) == (4, 224, "feuillés")


def test_a_finished_run_is_reprinted_and_never_overwritten(pel_run, leaves, capsys, refused):
    before = {file: file.read_bytes() for file in pel_run.rglob("*") if file.is_file()}
    run(FIT, leaves, "--run_dir", pel_run)
    assert "already finished" in capsys.readouterr().out
    assert "trainer.max_epochs: 2 then, 3 now" in refused(FIT, leaves, "--trainer.max_epochs 3 --run_dir", pel_run)
    run("test", pel_run)
    assert f"{results(pel_run)['test']['accuracy']:.2%}" in capsys.readouterr().out
    assert before == {file: file.read_bytes() for file in pel_run.rglob("*") if file.is_file()}


def test_a_run_repeats_from_its_own_config(pel_run):
    run("test --config", pel_run / "config.yaml", "--ckpt_path", pel_run / "checkpoints/last.ckpt", "--output scored")
    assert read_csv(Path("scored/predictions.csv")) == read_csv(pel_run / "predictions.csv")
    run("fit --config", pel_run / "config.yaml", "--run_dir again")
    assert_close(state_of(Path("again")), state_of(pel_run), rtol=0, atol=0)


def test_other_peoples_files_and_running_runs_are_left_alone(leaves, refused):
    Path("mine").mkdir()
    Path("mine/config.yaml").write_text("mine")
    assert "is not a run" in refused(FIT, leaves, "--run_dir mine")
    with FileLock("busy/.lock"):
        assert "is running" in refused(FIT, leaves, "--run_dir busy")


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        ("--data.root nowhere", "nowhere does not exist"),
        ("--config pell.yaml", "Did you mean pel.yaml"),
        ("--data.batch_sise 3", "batch_sise"),
        ("--data.batch_size 0", "must be 1 or more"),
        ("--data.image_size big", "image_size"),
        ("--model.backbone resnet81", "no backbone called 'resnet81'"),
        ("--model.backbone resnet18.tv_in2k", "resnet18.tv_in1k"),
        ("--model.weights none.pth", "none.pth is not a readable"),
        ("--model.criterion nowhere.Loss", "nowhere"),
        ("--model.optimizer.lr -1", "learning rate"),
        ("--model.criterion TaxonomicLoss --model.criterion.ranks [tribe]", "no rank 'tribe'"),
        ("--data.group_by plant", "no column 'plant'"),
        ("--trainer.devices 0", "--trainer options"),
        ("--ckpt_path none.ckpt", "none.ckpt"),
    ],
)
def test_a_mistake_gets_one_message_and_leaves_nothing(leaves, refused, mistake, message):
    assert message in refused(FIT, leaves, mistake)
    assert not Path("runs").exists()


def test_without_a_hub_the_message_names_the_remedy(leaves):
    done = in_new_process(FIT, leaves, "--model.pretrained true", status=1)
    assert "--model.weights" in done.stderr and "Traceback" not in done.stderr


def test_other_data_is_scored_whole_by_name_and_without_the_trained_images(leaves, refused):
    own = unsplit_copy(leaves)
    run(FIT, own, "--run_dir run")
    assert results("run")["test"]["count"] == 18
    other = unsplit_copy(leaves, "other")
    shutil.rmtree(other / "Lancea_dentata")  # The first class: every other label now has another number.
    run("test run --data.root other --output scored")
    assert (results("scored")["test"]["count"], results("scored")["test"]["left_out"]) == (17, 85)
    first = {row["path"]: (row["truth"], row["label"]) for row in read_csv(Path("run/predictions.csv"))}
    assert all(first[row["path"]] == (row["truth"], row["label"]) for row in read_csv(Path("scored/predictions.csv")))
    run("test --ckpt_path run/checkpoints/last.ckpt --data.root other --output bare")
    assert results("bare")["test"] == results("scored")["test"]
    (other / "Lobia_dentata").rename(other / "Nova")
    (other / "Lobia_integra").rename(other / "lobia integra")
    run("test run other --output mixed")
    scores, rows = results("mixed")["test"], read_csv(Path("mixed/predictions.csv"))
    assert (scores["count"], scores["new_classes"]["count"], scores["new_classes"]["names"]) == (16, 1, ["Nova"])
    assert scores["accuracy"] == pytest.approx(sum(row["label"] == row["truth"] for row in rows) / 16)
    assert len(rows) == 17 and scores["new_classes"]["verdicts"] == {"uncertain": 1} and "part_of" not in scores
    run("report mixed")
    shutil.copytree(other / "Nova", "strangers/Nova")
    run("test run strangers --output all-new")
    scores = results("all-new")["test"]
    assert (scores["new_classes"]["count"], scores["count"], scores["accuracy"], scores["top5"]) == (1, 0, None, None)
    run("report all-new")
    assert "0.00%" not in Path("all-new/report.html").read_text()


def test_the_stored_split_outlives_additions_and_notices_changes(leaves, refused):
    own = unsplit_copy(leaves)
    run(FIT, own, "--data.val_share 0.4 --run_dir run")
    shutil.copytree(own / "Lobia_dentata", own / "Added")
    run("test run --output again")
    assert read_csv(Path("again/predictions.csv")) == read_csv(Path("run/predictions.csv"))
    run("validate run --output val")
    assert results("val")["val"]["accuracy"] == results("run")["val"]["accuracy"]
    assert results("run")["calibration"]["calibrated"]
    changed, source = (row["path"] for row in read_csv(Path("run/predictions.csv"))[:2])
    shutil.copy(own / source, own / changed)
    assert changed in refused("test run")


def test_all_train_means_no_score_and_overlap_is_reported(leaves, capsys, refused):
    rows = [row | {"path": str(leaves / row["path"])} for row in read_csv(leaves / "labels.csv")]
    write_csv(Path("all.csv"), [row | {"split": "train"} for row in rows])
    run(FIT, "all.csv --run_dir all")
    assert "test" not in results("all") and "no score" in capsys.readouterr().out
    assert "has no val images" in refused("validate all")
    write_csv(Path("leaky.csv"), [*rows, rows[0] | {"split": "test"}])
    run(FIT, "leaky.csv --run_dir leaky")
    assert "1 of 55 test images are copies" in results("leaky")["warnings"][0]


def test_validation_and_a_test_curve_change_nothing_in_training(leaves, pel_run):
    run(FIT, leaves, "--test_curve true --run_dir curve")
    assert_close(state_of(Path("curve")), state_of(pel_run), rtol=0, atol=0)
    assert float(read_csv(Path("curve/metrics.csv"))[-1]["test_curve/accuracy"]) == results(pel_run)["test"]["accuracy"]
    assert results("curve")["best_test_epoch"]["accuracy"] >= results("curve")["test"]["accuracy"]


@pytest.mark.parametrize("data", ["--data.val_share 0.3 --data.root", "--data plugins.Noise"])
def test_a_resumed_run_equals_an_unbroken_one(leaves, monkeypatch, data):
    command = [
        "fit --model.backbone test_resnet --model.pretrained false --model.criterion plugins.CentreLoss",
        "--trainer.max_epochs 3 --trainer.callbacks plugins.Crash --model.scheduler.milestones [1,2]",
        *([data, leaves, "--data.image_size 32"] if "root" in data else [data]),
    ]
    run(*command, "--run_dir whole")
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setenv("CRASH", "raise")
        run(*command, "--run_dir broken")
    run(*command, "--run_dir broken")
    assert_close(state_of(Path("broken")), state_of(Path("whole")), rtol=0, atol=0)
    assert state_of(Path("whole"))["criterion.centres"].any()
    assert read_csv(Path("broken/metrics.csv")) == read_csv(Path("whole/metrics.csv"))


def test_nan_stops_the_run_and_keeps_the_last_good_epoch_which_changed_data_cannot_resume(leaves, refused):
    own = unsplit_copy(leaves)
    command = FIT, own, "--data.batch_size 10 --model.criterion plugins.TurnsNaN --run_dir run"
    assert "NaN" in refused(*command)
    assert all(tensor.isfinite().all() for tensor in state_of(Path("run")).values())
    (own / "Lobia_dentata/synthetic_0.png").unlink()
    assert "data has changed (Lobia_dentata" in refused(*command)
    checkpoint = Path("run/checkpoints/last.ckpt")
    checkpoint.write_bytes(checkpoint.read_bytes()[:5000])
    assert "cut short" in refused(*command)


def test_the_bank_starts_from_class_means_and_moves_once_a_step(leaves):
    data = LeafDataModule(leaves, image_size=32)
    model = LeafClassifier("test_resnet", pretrained=False, criterion=PELLoss())
    Trainer(max_epochs=0, enable_checkpointing=False, **QUIET).fit(model, data)
    images, labels = (torch.cat(part) for part in zip(*data.prototype_dataloader(), strict=True))
    unit = torch.nn.functional.normalize(model.network.eval()(images)[1])
    means = torch.stack([unit[labels == label].mean(dim=0) for label in range(18)])
    assert_close(model.bank.prototypes, torch.nn.functional.normalize(means))

    updates, update = [], model.bank.update
    model.bank.update = lambda features, labels: (updates.append(len(labels)), update(features, labels))
    saver = ModelCheckpoint("steps", "{step}", every_n_train_steps=1, save_top_k=-1)
    trainer = Trainer(max_epochs=1, accumulate_grad_batches=3, callbacks=[saver], **QUIET)
    trainer.fit(model.train(), data)
    trainer.test(model, data, verbose=False)
    assert updates == [24, 24, 8]
    assert torch.equal(LeafClassifier.load_from_checkpoint("steps/step=3.ckpt").bank.prototypes, model.bank.prototypes)


def test_objects_plug_in_from_a_notebook_and_classes_match_by_name():
    model = LeafClassifier(
        "test_convnext",
        pretrained=False,
        criterion=CentreLoss(),
        optimizer=partial(torch.optim.AdamW, lr=0.01),
        scheduler=lambda optimizer: torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5),
    )
    trainer = Trainer(max_epochs=2, enable_checkpointing=False, **QUIET)
    trainer.fit(model, Noise())
    assert trainer.optimizers[0].param_groups[0]["lr"] == 0.0025
    trainer.save_checkpoint("model.ckpt")
    expected = trainer.test(model, Noise(), verbose=False)
    loaded = LeafClassifier.load_from_checkpoint("model.ckpt", weights_only=True)
    assert Trainer(**QUIET).test(loaded, Noise("cab"), verbose=False) == expected
    assert Trainer(**QUIET).test(LeafClassifier(), Noise("bca"), "model.ckpt", verbose=False) == expected
    with pytest.raises(LeafnetError, match="does not know these classes: x"):
        Trainer(**QUIET).test(loaded, Noise("abx"))
    with pytest.raises(LeafnetError, match="other classes"):
        Trainer(**QUIET).fit(LeafClassifier("test_convnext"), Noise("cab"), ckpt_path="model.ckpt")


def test_a_model_refuses_images_prepared_another_way(pel_run, leaves):
    model = LeafClassifier.load_from_checkpoint(pel_run / "checkpoints/last.ckpt")
    with pytest.raises(LeafnetError, match="image_size"):
        Trainer(**QUIET).test(model, LeafDataModule(leaves, image_size=48))


def test_a_step_never_reads_a_value_back_from_the_device(leaves):
    class Watch(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            called.add(function.__name__)
            return function(*args, **kwargs or {})

    called = set()
    run(FIT, leaves, "--trainer.max_epochs 0 --run_dir run")
    model = LeafClassifier.load_from_checkpoint("run/checkpoints/last.ckpt", criterion=TaxonomicLoss(base=PELLoss()))
    Trainer(max_epochs=0, enable_checkpointing=False, **QUIET).fit(model, LeafDataModule(leaves, image_size=32))
    model.on_train_start()
    batch = next(iter(LeafDataModule(leaves, image_size=32).train_dataloader()))
    with Watch():
        model.training_step(batch, 0)
        model.bank.update(torch.ones(8, model.network.width), batch[1])
    assert "conv2d" in called
    assert not called & {
        "item",
        "tolist",
        "cpu",
        "numpy",
        "nonzero",
        "unique",
        "bincount",
        "__bool__",
        "__float__",
        "__int__",
    }


def test_bf16_trains_and_keeps_the_bank_in_float32(leaves):
    run(FIT, leaves, "--trainer.precision bf16-mixed --trainer.max_epochs 1 --run_dir run")
    prototypes = state_of(Path("run"))["network.bank.prototypes"]
    assert_close(prototypes.norm(dim=1), torch.ones(18))


def test_a_sweeps_flags_are_understood(capsys):
    sweep = yaml.safe_load((FOLDER / "sweeps/pel.yaml").read_text())
    flags = [f"--{name}={options['values'][-1]}" for name, options in sweep["parameters"].items()]
    config = printed_config(capsys, " ".join([*sweep["command"][2:-1], *flags]))
    assert config["model.criterion.beta"] == 10 and config["data.val_share"] > 0
    assert sweep["metric"]["name"].startswith("val/")


def test_training_on_from_a_checkpoint_never_scores_what_the_first_run_learnt(leaves):
    own = unsplit_copy(leaves)
    run(FIT, own, "--run_dir first")
    run(FIT, own, "--data.split_seed 1 --trainer.max_epochs 3 --ckpt_path first/checkpoints/last.ckpt --run_dir second")
    held = [
        {row["path"] for row in read_csv(Path(name, "split.csv")) if row["split"] == "test"}
        for name in ("first", "second")
    ]
    assert {row["path"] for row in read_csv(Path("second/predictions.csv"))} == held[0] & held[1]
    run("test second --output again")
    assert results("again")["test"] == results("second")["test"]


def test_a_backbone_can_be_unfrozen_part_way():
    def thaw(trainer, model):
        model.network.backbone.requires_grad_(trainer.current_epoch > 0)
        stems.append(next(model.network.backbone.parameters()).clone())

    stems = []
    trainer = Trainer(
        max_epochs=3, enable_checkpointing=False, callbacks=[LambdaCallback(on_train_epoch_start=thaw)], **QUIET
    )
    trainer.fit(LeafClassifier("test_resnet", pretrained=False), Noise())
    assert torch.equal(stems[0], stems[1]) and not torch.equal(stems[1], stems[2])


def test_training_on_from_a_finished_run_equals_one_longer_run(pel_run, leaves):
    run(FIT, leaves, "--trainer.max_epochs 3 --run_dir long")
    run(FIT, leaves, "--trainer.max_epochs 3 --run_dir continued --ckpt_path", pel_run / "checkpoints/last.ckpt")
    assert_close(state_of(Path("continued")), state_of(Path("long")), rtol=0, atol=0)
