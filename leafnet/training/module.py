"""The one LightningModule."""

import os
import warnings
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
import torch
from lightning.pytorch import Callback, LightningModule
from lightning.pytorch.callbacks import BaseFinetuning
from lightning.pytorch.cli import LRSchedulerCallable, OptimizerCallable
from lightning.pytorch.utilities import rank_zero_warn
from torch import Tensor, nn

from leafnet.card import ModelCard
from leafnet.checkpoint import (
    CARD_KEY,
    Network,
    build_network,
    card_of,
    card_tensor,
    held_out_of,
    migrate,
    network_state,
    set_held_out,
    weights_checksum,
)
from leafnet.data.copies import Fingerprints
from leafnet.data.datamodule import LeafDataModule
from leafnet.data.loader import Batch
from leafnet.data.selection import squares_of
from leafnet.data.source import DataSource, adapt
from leafnet.decision.calibration import Calibration
from leafnet.decision.held_out import HeldOut
from leafnet.errors import LeafnetError, listing
from leafnet.fewshot.fit import FrozenPrototypes
from leafnet.inference.torch_engine import Scorer
from leafnet.leaves.finder import FINDER_VERSION
from leafnet.nn.architectures import check_backbone_name, name_of, resolve
from leafnet.nn.backbones import Backbone
from leafnet.nn.devices import exact_float32
from leafnet.nn.losses.criterion import loss_terms, set_up_criterion
from leafnet.nn.methods.method import Method, Step, set_up_method
from leafnet.nn.metrics import RankAccuracy, RankRule, loggable
from leafnet.nn.network import LinearNetwork
from leafnet.nn.prototypes import PrototypeBank
from leafnet.preprocessing import Finding
from leafnet.settings import to_plain
from leafnet.taxonomy import Taxonomy
from leafnet.training import restoring, transfer
from leafnet.training.callbacks import fit as fit_callbacks
from leafnet.training.callbacks.frozen import FitFrozen
from leafnet.training.callbacks.speed import FastTraining
from leafnet.training.cuda_graphs import TrainingPass
from leafnet.training.evaluation import Evaluation, Evaluator, Keep, score_batch
from leafnet.training.frozen import CrossValidation
from leafnet.training.internals import given_data
from leafnet.training.loss_means import LossMeans
from leafnet.training.optimization import DEFAULT_OPTIMIZER, DEFAULT_SCHEDULER, Optimization
from leafnet.training.support import callbacks_of, refuse_ignored_options

METHOD_DRAWS = 1  # Ends a method's seed, which would otherwise equal the sampler's in an epoch's first batch.


class LeafClassifier(LightningModule):
    """Trains a backbone with any criterion, or fits prototypes to a frozen one.

    The classes and the image size come from the data, so the network is built when a fit starts: after the
    DataModule's `setup`, and before any callback's.

    Args:
        backbone: A timm name, `torchvision/NAME`, or a timm or open_clip model as `hf-hub:OWNER/MODEL` or
            `local-dir:FOLDER`. From Python, also a module that maps normalised images to `[batch, width]` features.
        pretrained: Start from the backbone's published weights.
        weights: Start instead from the backbone of this run or checkpoint, which takes the place of `backbone`; or
            from this file of the backbone's weights.
        criterion: The loss; by default, cross-entropy. Its `forward` is given those of `logits`, `labels`, `features`,
            `bank` and `taxonomy` that it names. It returns the loss, or named terms with the total under `loss`.
        optimizer: Makes the optimiser from the parameters, the criterion's and the method's included.
        scheduler: Makes the learning rate scheduler from the optimiser.
        scheduler_interval: Whether the scheduler steps after each epoch or each optimiser step.
        bank_old_weight: The share of the old prototype that each update of the bank keeps.
        rank_rule: A coarser rank's answer is the top class's `ancestor`, or the taxon with the greatest `sum`.
        frozen: Take no gradient step, and classify by whitened prototypes.
        compile: Train through `torch.compile`. By default, only a long run on one CUDA device is.
        cuda_graphs: On one CUDA device, record the network's kernels once and replay them.
        backbone_options: Arguments for `timm.create_model`, such as `drop_path_rate`; and the input's `mean` and `std`.
        layer_decay: Each of the backbone's layers learns at this share of the next one's rate. Biases and
            normalisation layers then have no weight decay.
        stages: The classifier reads this many of the backbone's last stages, joined and standardised, instead of the
            backbone's own features.
        head_init: `prototypes` starts the classifier from the whitened class means, instead of at random.
        method: What a step does around the criterion, such as `CutMix` or `SecondView`. By default, one plain pass.

    Example:
        model = LeafClassifier("resnet18.tv_in1k", criterion=PELLoss(), optimizer=partial(torch.optim.AdamW, lr=1e-4))
        trainer = Trainer(max_epochs=30)
        trainer.fit(model, data := LeafDataModule("photos", image_size=224))
        print(trainer.test(model, data)[0]["test/accuracy"])
    """

    network: Network
    # DDP would copy the whole bank before every step, though all processes already hold the same one.
    _ddp_params_and_buffers_to_ignore = ("network.bank.prototypes",)

    def __init__(
        self,
        backbone: str | nn.Module = "resnet50.tv_in1k",
        pretrained: bool = True,
        weights: str | Path | None = None,
        criterion: nn.Module | None = None,
        optimizer: OptimizerCallable = DEFAULT_OPTIMIZER,
        scheduler: LRSchedulerCallable | None = DEFAULT_SCHEDULER,
        scheduler_interval: Literal["epoch", "step"] = "epoch",
        bank_old_weight: float = 0.9,
        rank_rule: RankRule = "ancestor",
        frozen: FrozenPrototypes | None = None,
        compile: bool | None = None,
        cuda_graphs: bool = False,
        backbone_options: dict[str, Any] | None = None,
        layer_decay: float | None = None,
        stages: Literal[1, 2, 3, 4] | None = None,
        head_init: Literal["prototypes"] | None = None,
        method: Method | None = None,
    ) -> None:
        super().__init__()
        check_backbone_name(name_of(backbone))
        # Inside an Architecture, so that the module's weights are not registered a second time.
        self._own_backbone = resolve(backbone, backbone_options) if isinstance(backbone, nn.Module) else None
        if isinstance(backbone, str):
            backbone = transfer.earlier_backbone_name(weights) or backbone
        if not 0 <= bank_old_weight <= 1:
            raise LeafnetError(f"bank_old_weight is {bank_old_weight}; it must be from 0 to 1.")
        if stages not in (None, 1, 2, 3, 4) or head_init not in (None, "prototypes"):
            raise LeafnetError(
                f"stages ({stages}) must be from 1 to 4, and head_init ({head_init}) 'prototypes'; or None."
            )
        # `load_from_checkpoint` passes the plain values that are saved below, and these calls make objects of them.
        criterion = nn.CrossEntropyLoss() if criterion is None else criterion
        self.criterion: nn.Module = restoring.part_from("criterion", criterion, nn.Module)
        self.method: nn.Module | None = restoring.part_from("method", method, Method)
        self.optimization = Optimization(optimizer, scheduler, scheduler_interval, layer_decay)
        self.frozen = FrozenPrototypes(**frozen) if isinstance(frozen, dict) else frozen
        self.rank_rule = rank_rule
        settings = {
            "backbone": name_of(backbone),
            "pretrained": pretrained,
            "weights": weights,
            **restoring.describe_parts(self._parts),
            **self.optimization.settings,
            "bank_old_weight": bank_old_weight,
            "rank_rule": rank_rule,
            "frozen": frozen,
            "compile": compile,
            "cuda_graphs": cuda_graphs,
            "backbone_options": backbone_options,
            "stages": stages,
            "head_init": head_init,
        }
        self.save_hyperparameters(to_plain(settings), logger=False)
        if frozen:
            refuse_ignored_options(self.hparams)
        self.lr: float | None = None  # Lightning's Tuner sets it. It then takes the place of the optimiser's rate.
        self.card: ModelCard | None = None
        self.evaluation: Evaluation | None = None
        self.cross_validation: CrossValidation | None = None
        self.training_pass: TrainingPass | None = None
        self.held_out: HeldOut | None = None
        self.backbone_hashes: Fingerprints = {}  # The images that the run in `weights` was trained on.
        self._evaluator: Evaluator | None = None
        self._scorer: Scorer | None = None
        self._calibrated_weights: int | None = None
        self._weights_error: LeafnetError | None = None
        self._epoch_rate: dict[str, float] = {}
        self._pending: list[tuple[Tensor, Tensor]] = []
        self._batch_is_counted = False
        self.seed = 0  # Of a method's draws. A fit sets it to the caller's seed.

    @property
    def _parts(self) -> restoring.Parts:
        return {"criterion": self.criterion, "method": self.method}

    @property
    def _card(self) -> ModelCard:
        if self.card is None:
            raise LeafnetError("This LeafClassifier has no network yet. Fit it, or load a checkpoint.")
        return self.card

    @property
    def taxonomy(self) -> Taxonomy:
        return self._card.taxonomy

    @property
    def backbone(self) -> Backbone:
        return self.network.backbones[0]

    @property
    def bank(self) -> PrototypeBank:
        return self.network.bank

    def data_source(self) -> DataSource:
        """The DataModule or the loader that the Trainer's present call was given."""
        return adapt(given_data(self.trainer), self.card)

    def forward(self, images: Tensor, traits: Tensor | None = None) -> Tensor:
        """`[batch, classes]` logits for `[batch, 3, size, size]` images, uint8 or floats from 0 to 1.

        Only a frozen network reads `traits`, the leaves' measurements in a batch's `squares`.
        """
        if isinstance(self.network, LinearNetwork):
            return self.network(images)[0]
        return self.network(images, traits)[0]

    # Building

    def configure_callbacks(self) -> list[Callback]:
        fit_callbacks.detach(self.trainer)
        if self.trainer.state.fn != "fit":
            return []
        fit_callbacks.attach_builder(self.trainer)
        if self.frozen:
            return [FitFrozen(), fit_callbacks.LogSettings()]
        speed = FastTraining(self.hparams["compile"], self.hparams["cuda_graphs"])
        return [*fit_callbacks.for_training(), speed]

    def setup(self, stage: str) -> None:
        self._match_data()

    def _match_data(self) -> None:
        """Have the DataModule cut out leaves, or use photos whole, as this model was fitted to."""
        is_running = self._trainer is not None and self.trainer.state.status == "running"
        if is_running and self.card and isinstance(data := given_data(self.trainer), LeafDataModule):
            data.use_leaves(self.card.preprocessing.find_leaves, self.card.preprocessing.blades)

    def teardown(self, stage: str) -> None:
        fit_callbacks.detach(self.trainer)

    def build(self, data: DataSource) -> None:
        """Make the network for this data, with its pretrained weights. One that exists is kept."""
        if self.card is not None:
            return
        # A fit from a checkpoint needs no hub and no earlier run, and keeps its size. Lightning says only later if
        # this is one, so errors about weights wait until `configure_optimizers`.
        earlier = None
        try:
            earlier = transfer.earlier_backbone(self.hparams["weights"])
        except LeafnetError as error:
            self._weights_error = error
        source = earlier.architecture if earlier else self.hparams["backbone"]
        backbone: Any = self._own_backbone or resolve(source, self.hparams["backbone_options"])
        size = data.preprocessing.image_size
        linear = {"kind": "linear", "backbone": backbone, "image_size": size, "stages": self.hparams["stages"]}
        spec = self.frozen.network_spec(backbone, size) if self.frozen else linear
        self._make_network(ModelCard(data.taxonomy, data.preprocessing, spec))
        try:
            self._load_weights(earlier)
        except LeafnetError as error:
            self._weights_error = self._weights_error or error

    def _load_weights(self, earlier: transfer.EarlierBackbone | None) -> None:
        for backbone in self.network.backbones:
            backbone.check_whole_patches()
        weights = self.hparams["weights"]
        if earlier:
            self.backbone.load_body(earlier.state, weights)
            # The backbone has seen these images, so they are never scored.
            self.backbone_hashes = self._card.trained_hashes = earlier.card.trained_hashes
            if self._trainer is None or self.trainer.is_global_zero:
                print(f"Backbone: {self.backbone.name}, from {weights}")
        elif weights or self.hparams["pretrained"]:
            self.backbone.load_weights(weights)
        if self.hparams["pretrained"]:
            for backbone in self.network.backbones[1:]:
                backbone.load_weights()

    def _make_network(self, card: ModelCard) -> None:
        spec = transfer.with_first_backbone(card.network, self._own_backbone) if self._own_backbone else card.network
        self.network = build_network(len(card.taxonomy), **spec)
        self.bank.old_weight = self.hparams["bank_old_weight"]
        self.card = replace(card, network=self.network.spec())
        set_up_criterion(self.criterion, card.taxonomy, self.network.width)
        if isinstance(self.network, LinearNetwork):
            set_up_method(self.method, card.taxonomy, self.network)
        self.train_accuracy = RankAccuracy(card.taxonomy, self.rank_rule)

    def configure_optimizers(self) -> Any:
        if self._weights_error:
            self.card, error, self._weights_error = None, self._weights_error, None
            raise error
        # A fine-tuning callback adds its frozen layers to the optimiser itself, with their own rate.
        adds_layers = callbacks_of(self.trainer, BaseFinetuning)
        parameters = [weight for weight in self.parameters() if weight.requires_grad or not adds_layers]
        self.hparams.update(parts := restoring.describe_parts(self._parts))
        configured = self.optimization.configure(parameters, self.backbone.body, self.lr, parts, self.trainer)
        self.hparams.update(self.optimization.settings)
        return configured

    # Saving and loading

    @classmethod
    def load_from_checkpoint(cls, checkpoint_path: Any, *args: Any, **kwargs: Any) -> Self:  # type: ignore[override]
        """As Lightning's. The criterion, the optimiser and the scheduler come back too, unless others are given."""
        settings = restoring.saved_settings(checkpoint_path)
        return super().load_from_checkpoint(checkpoint_path, *args, **settings | kwargs)

    def get_extra_state(self) -> Tensor:
        return card_tensor(self._card_for(self.network.state_dict()))

    def set_extra_state(self, state: Tensor) -> None:
        card = card_of({CARD_KEY: state})
        self._check_same_classes(card.taxonomy)
        self.card, self._calibrated_weights, self._weights_error = card, None, None
        if "views" in card.network:
            self.network.views = card.network["views"]
        self._match_data()

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False) -> Any:
        if self.card is None:  # After `ddp_spawn` or `ddp_notebook`, this process gets the weights of its children.
            self._make_network(card_of(state_dict))
        return super().load_state_dict(state_dict, strict, assign)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        is_running = self._trainer is not None and self.trainer.state.status == "running"
        if is_running and self.card and restoring.is_stray(checkpoint, self.trainer):
            checkpoint.update(state_dict=self.state_dict(), callbacks=None)
            return
        if is_running and self.trainer.ckpt_path:
            migrate(checkpoint, Path(self.trainer.ckpt_path))
        card, self.held_out = card_of(checkpoint["state_dict"]), held_out_of(checkpoint)
        if is_running and self.trainer.state.fn == "fit":
            self._check_same_classes(card.taxonomy)
            restoring.check_same_network(card, self._card)
            if card.network.get("blades") is False:  # A frozen run of format 3 or 4 keeps the blocks that it had.
                self._make_network(card)
            self.optimization.restoring = checkpoint, checkpoint.get("hyper_parameters", {})
        else:
            self._make_network(card)
            self.to(self.device)
            checkpoint.pop("current_model_state", None)  # An averaging callback would load these unaveraged weights.
        restoring.match_parts(checkpoint["state_dict"], self._parts)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        # Callbacks save before this module's `on_train_batch_end`. The update is in place, so the checkpoint gets it.
        self._update_bank()
        # An averaging callback saves other weights than this module's, with the card that it copied at the start.
        state = checkpoint["state_dict"]
        state[CARD_KEY] = card_tensor(self._card_for(network_state(state)))
        set_held_out(checkpoint, self.held_out)
        checkpoint["slurm_job"] = os.environ.get("SLURM_JOB_ID")

    def _card_for(self, weights: Mapping[str, Tensor]) -> ModelCard:
        """The card, without its calibration if that was measured on other weights."""
        if self._calibrated_weights is None or self._calibrated_weights == weights_checksum(weights):
            return self._card
        return replace(self._card, calibration=Calibration())

    def _check_same_classes(self, taxonomy: Taxonomy) -> None:
        if taxonomy != self.taxonomy:
            odd = listing(sorted(set(taxonomy.classes) ^ set(self.taxonomy.classes))) or "another order or tree"
            raise LeafnetError(f"Training cannot go on with other classes ({odd}). Start a new run.")

    # Training

    def note_training_data(self, data: DataSource) -> None:
        """Check that the network suits the data, and add its images to those that must never be scored."""
        self._check_same_classes(data.taxonomy)
        self._card.check_preprocessing(data.preprocessing)
        self._card.note_training(data.training_hashes)
        self._card.data_fingerprint = data.fingerprint
        self._card.finder_version = FINDER_VERSION if data.preprocessing.find_leaves else None
        self.optimization.restoring = self.evaluation = None

    def on_train_start(self) -> None:
        fit_callbacks.start_bank(self)  # The Tuner trains before `on_fit_start`, and without callbacks.
        if self._card.calibration.count and self._calibrated_weights is None:
            self._calibrated_weights = weights_checksum(self.network.state_dict())
        self._bank_step = self.global_step
        self._pending.clear()
        self.loss_means, self._batch_is_counted = LossMeans(), False
        self.train_accuracy.reset()

    def on_train_epoch_start(self) -> None:
        self._epoch_rate = {"train/lr": float(self.trainer.optimizers[0].param_groups[0]["lr"])}

    def training_step(self, batch: Any, batch_index: int) -> Tensor:
        """To change what a step does, write a `Method`. An override must call this, which feeds the bank."""
        assert isinstance(self.network, LinearNetwork)
        images, labels = batch[:2]
        fast_pass = self.training_pass if self.method is None or getattr(self.method, "single_pass", False) else None
        seed = (self.seed, self.current_epoch, batch_index, METHOD_DRAWS)
        step = Step(images, labels, self.network, self.criterion, self.taxonomy, seed, fast_pass)
        if self.method is None:
            terms = {"loss": step.criterion(step.run(step.images), labels)}
        else:
            terms = loss_terms(self.method(step), self.method)
            if not step.used_criterion:
                rank_zero_warn("The method did not call step.criterion, so the run records a criterion that is unused.")
        if not self._pending or self._pending[-1][1] is not labels:  # L-BFGS takes one batch several times.
            output = step.unaltered()
            self._pending.append((output.features.detach(), labels))
            self.train_accuracy.update(output.logits, labels)
            self.loss_means.add(step.criterion_terms() | terms)
        self._batch_is_counted = True
        return terms["loss"]

    def on_train_batch_end(self, outputs: Any, batch: Any, batch_index: int) -> None:
        was_skipped = self.automatic_optimization and not outputs
        if not (self._batch_is_counted or was_skipped):
            raise LeafnetError(
                f"{type(self).__name__}.training_step does not call LeafClassifier's, so the bank of prototypes would "
                "stand still, and the run would record a criterion that it may not use. Write the step as a "
                "leafnet.Method, and pass that as `method`."
            )
        self._batch_is_counted = False
        self._update_bank()

    def _update_bank(self) -> None:
        """Once for each optimiser step, from all the batches that went into it."""
        if self._pending and self.global_step != self._bank_step:
            features, labels = (torch.cat(parts) for parts in zip(*self._pending, strict=True))
            self.bank.update(features, labels)
            self._pending.clear()
            self._bank_step = self.global_step

    def on_train_epoch_end(self) -> None:
        if losses := {f"train/{name}": mean for name, mean in self.loss_means.compute().items()}:
            own = self._epoch_rate | loggable("train", self.train_accuracy.compute())
            if taken := sorted(losses.keys() & own.keys()):
                raise LeafnetError(f"leafnet logs {listing(taken)} itself. Give that loss term another name.")
            self.record(losses | own)
        self.train_accuracy.reset()
        self.loss_means = LossMeans()

    def on_train_end(self) -> None:
        self.card = self._card_for(self.network.state_dict())

    def record(self, values: dict[str, float], monitorable: bool = True) -> None:
        """Log now. Lightning would log after the checkpoint, and a kill between the two would lose the row."""
        # The values are already those of all processes. Syncing again would hang: only the first draws the bar.
        warnings.filterwarnings("ignore", r"It is recommended to use `self.log\('(train|val|test|bank)/")
        # `validate` and `test` return only what Lightning itself passes to the loggers.
        by_lightning = monitorable and self.trainer.state.fn != "fit"
        if monitorable:
            for name, value in values.items():
                exact, shown = torch.tensor(value, dtype=torch.float64), name in ("train/loss", "val/accuracy")
                self.log(name, exact, logger=None if by_lightning else False, prog_bar=shown)
        if not by_lightning:
            for logger in self.loggers:
                logger.log_metrics({"epoch": self.current_epoch, **values}, self.global_step)

    # Scoring

    def evaluator(self, loader: Any, keep: Keep, data: DataSource | None = None) -> Evaluator:
        return Evaluator(self.network, self._card, data or self.data_source(), loader, self.rank_rule, keep)

    def current_evaluation(self) -> Evaluation | None:
        """The last evaluation, unless the weights have changed since."""
        if self.evaluation and self.evaluation.weights == weights_checksum(self.network.state_dict()):
            return self.evaluation
        return None

    def calibrate(self, validation: Evaluation) -> None:
        """Take the calibration that these validation scores give, for the weights that made them."""
        self._card.calibration = Calibration.fit(validation.held_out, self.data_source().overlap("val"))
        self._calibrated_weights = validation.weights

    def on_validation_epoch_start(self) -> None:
        keep: Keep = "scores" if self.trainer.state.fn == "fit" else "rows"
        self._evaluator = self.evaluator(self.trainer.val_dataloaders, keep)

    def on_test_epoch_start(self) -> None:
        self._evaluator = self.evaluator(self.trainer.test_dataloaders, "rows")

    def validation_step(self, batch: Any, batch_index: int) -> None:
        assert self._evaluator is not None
        self._evaluator.add(batch)

    test_step = validation_step

    def on_validation_epoch_end(self) -> None:
        self._end_evaluation("val")

    def on_test_epoch_end(self) -> None:
        self._end_evaluation("test")

    def _end_evaluation(self, stage: str) -> None:
        assert self._evaluator is not None
        evaluation, self._evaluator = self._evaluator.finish(), None
        if self.trainer.sanity_checking:
            return
        self.evaluation = evaluation
        if self.trainer.state.fn == "fit":
            self.calibrate(evaluation)
        self.record(evaluation.loggable(stage))

    def on_predict_start(self) -> None:
        self._scorer = Scorer(self.network)

    def on_predict_end(self) -> None:
        self._scorer = None

    def predict_step(self, batch: Any, batch_index: int, dataloader_idx: int = 0) -> Tensor:
        """`[batch, classes]` logits, in the order of `taxonomy.classes`. `Identifier` gives names and verdicts."""
        if isinstance(batch, Batch) and batch.squares and self._scorer:  # A photo's leaves are pooled.
            squares = squares_of(batch, np.arange(len(batch.labels)))
            photos = score_batch(self._card, self._scorer, squares, [Finding(count) for count in squares.counts])
            logits = np.concatenate([photo.evidence.pooled().logits for photo in photos])
            return torch.tensor(logits, dtype=torch.float32, device=self.device)
        with exact_float32(self.device):
            return self(batch if isinstance(batch, Tensor) else batch[0]).float()
