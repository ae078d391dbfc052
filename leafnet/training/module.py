"""The one LightningModule."""

import math
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.cli import LRSchedulerCallable, OptimizerCallable
from timm.layers import convert_sync_batchnorm
from torch import Tensor, nn

from leafnet import distributed
from leafnet.card import ModelCard
from leafnet.data.checks import overlap_warnings
from leafnet.data.datamodule import LeafDataModule, global_seed
from leafnet.errors import LeafnetError, some
from leafnet.images import Preprocessing
from leafnet.nn.backbones import check_backbone_name
from leafnet.nn.checkpoint import card_of, card_tensor
from leafnet.nn.losses.criterion import call_criterion, set_up_criterion
from leafnet.nn.network import Network, PrototypeNetwork, build_network
from leafnet.nn.prototypes import PrototypeBank
from leafnet.progress import progress
from leafnet.taxonomy import Taxonomy
from leafnet.training.compilation import CompiledPass, can_replay_graphs, pays_to_compile
from leafnet.training.evaluation import Evaluation, Keep
from leafnet.training.frozen import CrossValidation, FrozenPrototypes, fit_frozen
from leafnet.training.hardware import fuse_sgd
from leafnet.training.metrics import RankAccuracy, RankRule, loggable
from leafnet.training.shards import Shard

# The PEL paper's settings.
DEFAULT_OPTIMIZER = partial(torch.optim.SGD, lr=0.001, momentum=0.9, weight_decay=1e-4)
DEFAULT_SCHEDULER = partial(torch.optim.lr_scheduler.MultiStepLR, milestones=[60, 80, 100], gamma=0.5)

Batch = tuple[Tensor, Tensor]


class LeafClassifier(LightningModule):
    """Trains a backbone with any criterion, or fits prototypes to a frozen one.

    The classes and the image size come from the DataModule, so the network is built when fitting starts.

    Args:
        backbone: A timm name, or torchvision/googlenet, torchvision/shufflenet_v2_x1_0 or torchvision/mobilenet_v2.
        pretrained: Start from the backbone's published weights.
        weights: A local file of the backbone's weights, used instead.
        criterion: The loss; by default, cross-entropy. Its `forward` is given those of `logits`, `labels`, `features`,
            `bank` and `taxonomy` that it names.
        optimizer: Makes the optimiser from the parameters, the criterion's included.
        scheduler: Makes the learning rate scheduler from the optimiser.
        scheduler_interval: Whether the scheduler steps after each epoch or each optimiser step.
        bank_old_weight: The share of the old prototype that each update of the bank keeps.
        rank_rule: A coarser rank's answer is the top class's `ancestor`, or the taxon with the greatest `sum`.
        frozen: Take no gradient step, and classify by whitened prototypes.
        compile: Train through `torch.compile`. By default, only a long run on one CUDA device is.
    """

    network: Network
    # DDP would copy the whole bank before every step, though all processes already hold the same one.
    _ddp_params_and_buffers_to_ignore = ("network.bank.prototypes",)

    def __init__(
        self,
        backbone: str = "resnet50.tv_in1k",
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
    ) -> None:
        super().__init__()
        check_backbone_name(backbone)
        if not 0 <= bank_old_weight <= 1:
            raise LeafnetError(f"bank_old_weight is {bank_old_weight}; it must be from 0 to 1.")
        self.backbone_name, self.pretrained, self.weights_file = backbone, pretrained, weights and str(weights)
        self.criterion = nn.CrossEntropyLoss() if criterion is None else criterion
        self.make_optimizer, self.make_scheduler, self.scheduler_interval = optimizer, scheduler, scheduler_interval
        self.bank_old_weight, self.rank_rule, self.frozen = bank_old_weight, rank_rule, frozen
        self.wants_compiling = compile
        self._compiled: CompiledPass | None = None
        # Plain values only, or the checkpoint could not be loaded weights-only.
        self.save_hyperparameters({"backbone": backbone, "bank_old_weight": bank_old_weight, "rank_rule": rank_rule})
        self.card: ModelCard | None = None
        self.evaluation: Evaluation | None = None
        self.cross_validation: CrossValidation | None = None
        self._is_started = False
        self._first_epoch = self._banked_step = 0
        self._unbanked: list[Batch] = []

    @property
    def bank(self) -> PrototypeBank:
        return self.network.bank

    @property
    def taxonomy(self) -> Taxonomy:
        return self._card.taxonomy

    @property
    def _card(self) -> ModelCard:
        if self.card is None:
            raise LeafnetError("This LeafClassifier has no network yet. Fit it, or load a checkpoint.")
        return self.card

    @property
    def _data(self) -> Any:
        data = getattr(self.trainer, "datamodule", None)
        if not isinstance(getattr(data, "taxonomy", None), Taxonomy) or not hasattr(data, "preprocessing"):
            raise LeafnetError(
                "LeafClassifier needs a DataModule with a `taxonomy` (leafnet.Taxonomy) and a `preprocessing` "
                "(leafnet.Preprocessing). Set both by the end of its `setup`, or subclass LeafDataModule."
            )
        return data

    def forward(self, images: Tensor) -> Tensor:
        """`[batch, classes]` logits for `[batch, 3, size, size]` images, uint8 or floats from 0 to 1."""
        return self.network(images)[0]

    # Building, saving and loading

    def _build(self, taxonomy: Taxonomy, preprocessing: Preprocessing, spec: dict[str, Any]) -> None:
        self.network = build_network(len(taxonomy), **spec).to(self.device)
        self.bank.old_weight = self.bank_old_weight
        self.card = ModelCard(taxonomy, preprocessing, self.network.spec())
        set_up_criterion(self.criterion, taxonomy, self.network.width)
        self.train_accuracy = RankAccuracy(taxonomy, self.rank_rule)

    def setup(self, stage: str) -> None:
        if stage != "fit":
            return
        data = self._data
        if self.card is None:
            size = data.preprocessing.image_size
            linear = {"kind": "linear", "backbone": self.backbone_name, "image_size": size}
            spec = self.frozen.network_spec(self.backbone_name, size) if self.frozen else linear
            self._build(data.taxonomy, data.preprocessing, spec)
        if isinstance(self.network, PrototypeNetwork):
            if not isinstance(data, LeafDataModule):
                raise LeafnetError("Frozen prototypes cross-validate on a LeafDataModule. Subclass it.")
            self.trainer.limit_train_batches = 0
        elif self.trainer.world_size > 1 and self.trainer.strategy.root_device.type == "cuda":
            self.synchronise_batch_norm()

    def synchronise_batch_norm(self) -> None:
        """With timm's conversion. Lightning's would drop the activations that timm fuses into its BatchNorm layers."""
        self.trainer.strategy._layer_sync = None  # type: ignore[attr-defined]
        self.network = convert_sync_batchnorm(self.network)

    def get_extra_state(self) -> Tensor:
        return card_tensor(self._card)

    def set_extra_state(self, state: Tensor) -> None:
        """`load_state_dict` has read the card already, since the network is built from it."""

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False) -> Any:
        card = card_of(state_dict)
        is_fitting = self._trainer is not None and self.trainer.state.fn == "fit" and self.card is not None
        if not is_fitting:
            self._build(card.taxonomy, card.preprocessing, card.network)
            # Outside training the criterion is not needed, and the one that made the file may be absent.
            own = self.criterion.state_dict(prefix="criterion.")
            state_dict = own | {k: v for k, v in state_dict.items() if k in own or not k.startswith("criterion.")}
        elif {**card.network, "views": 0} != {**self._card.network, "views": 0}:
            raise LeafnetError(f"The checkpoint's network is {card.network}, not {self._card.network}. Use its config.")
        else:
            self._check_same_classes(card)
        self.card, self._is_started = card, True
        return super().load_state_dict(state_dict, strict, assign)

    def _check_same_classes(self, card: ModelCard) -> None:
        theirs, ours = card.taxonomy, self._data.taxonomy
        if theirs != ours:
            odd = sorted(set(theirs.classes) ^ set(ours.classes))
            raise LeafnetError(
                f"Training cannot go on with other classes ({some(odd) or 'another order or tree'}). Start a new run."
            )

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        loop = checkpoint.get("loops", {}).get("fit_loop")
        self._first_epoch = loop["epoch_progress"]["current"]["processed"] if loop else 0

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        # Callbacks save before this module's `on_train_batch_end`. The update is in place, so the checkpoint gets it.
        self._update_bank()

    def configure_optimizers(self) -> Any:
        try:
            optimizer = self.make_optimizer(self.parameters())
            scheduler = self.make_scheduler(optimizer) if self.make_scheduler else None
        except (ValueError, TypeError) as error:
            raise LeafnetError(f"Check the options of --model.optimizer and --model.scheduler: {error}") from error
        if self.device.type in ("cpu", "cuda") and self.trainer.limit_train_batches:
            fuse_sgd(optimizer)
        if scheduler is None:
            return optimizer
        config: dict[str, Any] = {"scheduler": scheduler, "interval": self.scheduler_interval}
        if isinstance(scheduler, torch.optim.lr_scheduler.ReduceLROnPlateau):
            config["monitor"] = getattr(scheduler, "monitor", "train/loss")
        return {"optimizer": optimizer, "lr_scheduler": config}

    # Training

    def on_fit_start(self) -> None:
        data, card = self._data, self._card
        self._check_same_classes(card)
        self._check_preprocessing()
        if not self._is_started:
            for place, backbone in enumerate(self.network.backbones):
                file = self.weights_file if place == 0 else None
                if file or self.pretrained:
                    backbone.load_weights(file or None)
        if isinstance(data, LeafDataModule):
            hashes = (data.store.hashes[row] for row in data.rows("train"))
            card.trained_hashes = list(dict.fromkeys([*card.trained_hashes, *hashes]))
            card.data_fingerprint = data.fingerprint
        if isinstance(self.network, PrototypeNetwork):
            settings = self.frozen or FrozenPrototypes(self.network.views)  # type: ignore[arg-type]
            self.cross_validation = fit_frozen(self.network, card, data, settings, self.rank_rule)
            if "val" in data.splits:
                validated = self.evaluate("val", data.val_dataloader(), "scores")
                if card.calibration is None or card.calibration.caveats:
                    card.calibration = validated.calibration(self._val_caveats()) or card.calibration
        elif not self._is_started:
            loader = getattr(data, "prototype_dataloader", data.train_dataloader)()
            with self._evaluating():
                self.bank.initialise(self._features(loader))
        self._is_started = True
        self._seed_epoch(max(self._first_epoch, self.current_epoch))

    def _features(self, loader: Any) -> Iterator[Batch]:
        shard = Shard(loader)
        for step, batch in enumerate(progress(loader, "Starting the prototypes", unit="batch")):
            images, labels = self.trainer.strategy.batch_to_device(batch)[:2]
            if step == 0 and images.is_floating_point() and not -0.01 <= images.min() <= images.max() <= 1.01:
                raise LeafnetError("Images must be uint8, or floats from 0 to 1. The network normalises them itself.")
            # A shuffled loader that is not sharded deals each process its own order, so each takes all of it.
            mine = shard.take(len(labels))[0] if shard.is_sharded else slice(None)
            yield self.network(images)[1][mine], labels[mine]

    @contextmanager
    def _evaluating(self) -> Iterator[None]:
        """Evaluation mode in float32, as prediction runs, with every submodule's mode put back afterwards."""
        modes = [(module, module.training) for module in self.network.modules()]
        self.network.eval()
        try:
            with torch.no_grad(), torch.autocast(self.device.type, enabled=False):
                yield
        finally:
            for module, mode in modes:
                module.training = mode

    def _seed_epoch(self, epoch: int) -> None:
        """Make dropout, and a foreign loader's shuffling, depend on the seed, the epoch and the rank alone."""
        torch.manual_seed(int(np.random.SeedSequence([global_seed(), epoch, self.global_rank]).generate_state(1)[0]))

    def on_train_start(self) -> None:
        self._compile_if_wanted()
        self._banked_step = self.global_step
        self._unbanked.clear()
        self._loss_sum, self._loss_count = torch.zeros((), device=self.device), 0

    def _compile_if_wanted(self) -> None:
        trainer, wanted = self.trainer, self.wants_compiling
        if wanted is None:
            steps = trainer.estimated_stepping_batches * trainer.accumulate_grad_batches
            wanted = pays_to_compile(self.device.type, trainer.world_size, steps)
        self._compiled = CompiledPass(self.network, can_replay_graphs(trainer)) if wanted else None
        if wanted:
            self.print("Compiling the network, which can take a few minutes. --model.compile false skips it.")

    def teardown(self, stage: str) -> None:
        self._compiled = None  # It cannot be pickled or copied.

    def training_step(self, batch: Batch, batch_index: int) -> Tensor:
        images, labels = batch[:2]
        logits, features = (self._compiled or self.network)(images)
        loss = call_criterion(self.criterion, logits, labels, features=features, bank=self.bank, taxonomy=self.taxonomy)
        if not self._unbanked or self._unbanked[-1][1] is not labels:  # L-BFGS takes one batch several times.
            self._unbanked.append((features.detach().clone(), labels))  # A CUDA graph reuses its outputs.
            self.train_accuracy.update(logits, labels)
            self._loss_sum += loss.detach()
            self._loss_count += 1
        self._card.calibration = None  # It belonged to weights that are about to change.
        return loss

    def on_train_batch_end(self, outputs: Any, batch: Any, batch_index: int) -> None:
        self._update_bank()

    def _update_bank(self) -> None:
        """Once for each optimiser step, from all the batches that went into it."""
        if self._unbanked and self.global_step != self._banked_step:
            features, labels = (torch.cat(parts) for parts in zip(*self._unbanked, strict=True))
            self.bank.update(features, labels)
            self._unbanked.clear()
            self._banked_step = self.global_step

    def on_train_epoch_start(self) -> None:
        self._epoch_rate = float(self.trainer.optimizers[0].param_groups[0]["lr"])

    def on_train_epoch_end(self) -> None:
        if self._loss_count:
            self._close_epoch()
        self._seed_epoch(self.current_epoch + 1)

    def _close_epoch(self) -> None:
        loss = float(distributed.sum_across_processes(self._loss_sum)) / self._loss_count / distributed.world_size()
        # Checked here, ahead of the checkpoint, so that a step never waits for the device.
        if not math.isfinite(loss + float(torch.nn.utils.get_total_norm([p.detach() for p in self.parameters()]))):
            raise LeafnetError(
                f"The loss or the weights turned NaN or infinite in epoch {self.current_epoch}, which was not saved. "
                "Lower the learning rate (--model.optimizer.lr), or check the criterion."
            )
        rate = {"train/lr": self._epoch_rate} if hasattr(self, "_epoch_rate") else {}
        self.record({"train/loss": loss, **rate, **loggable("train", self.train_accuracy.compute())})
        self.train_accuracy.reset()
        self._loss_sum.zero_()
        self._loss_count = 0

    def record(self, values: dict[str, float], monitorable: bool = True) -> None:
        """Log now. Lightning would log after the checkpoint, and a kill between the two would lose the row."""
        # The values are already those of all processes. Syncing again would hang: only the first draws the bar.
        warnings.filterwarnings("ignore", r"It is recommended to use `self.log\('(train|val|test|bank)/")
        for name, value in values.items() if monitorable else ():
            self.log(name, value, logger=False, prog_bar=name in ("train/loss", "val/accuracy"))
        for logger in self.loggers:
            logger.log_metrics({"epoch": self.current_epoch, **values}, self.global_step)

    # Validation and testing

    def _check_preprocessing(self) -> None:
        if self._data.preprocessing != self._card.preprocessing:
            raise LeafnetError(
                f"The model takes {self._card.preprocessing}, but the data gives {self._data.preprocessing}. "
                "Give the DataModule the model's image_size, framing and crop_share."
            )

    def _begin_evaluation(self, loader: Any, keep: Keep) -> Evaluation:
        self._check_preprocessing()
        if isinstance(loader, list | tuple):
            if len(loader) != 1:
                raise LeafnetError("LeafClassifier scores one loader at a time. Return a single DataLoader.")
            loader = loader[0]
        return Evaluation(self.network, self._card, self._data.taxonomy, loader, self.rank_rule, keep)

    def evaluate(self, stage: str, loader: Any, keep: Keep = "nothing") -> Evaluation:
        """Score a loader outside Lightning's loops. The scores are logged, but no callback can monitor them."""
        evaluation = self._begin_evaluation(loader, keep)
        with self._evaluating():
            for batch in progress(loader, "Scoring", unit="batch"):
                evaluation.add(*self.trainer.strategy.batch_to_device(batch)[:2])
        evaluation.finish()
        self.record(loggable(stage, evaluation.by_rank), monitorable=False)
        return evaluation

    def _val_caveats(self) -> list[str]:
        data = self._data
        is_ours = isinstance(data, LeafDataModule)
        return overlap_warnings(data.index, data.store.hashes, data.splits, "val") if is_ours else []

    def on_validation_epoch_start(self) -> None:
        calibrates = self.trainer.state.fn == "fit" and not self.trainer.sanity_checking
        keep: Keep = "scores" if calibrates else "nothing" if self.trainer.sanity_checking else "rows"
        self.evaluation = self._begin_evaluation(self.trainer.val_dataloaders, keep)

    def on_test_epoch_start(self) -> None:
        self.evaluation = self._begin_evaluation(self.trainer.test_dataloaders, "rows")

    def validation_step(self, batch: Batch, batch_index: int) -> None:
        assert self.evaluation is not None
        self.evaluation.add(*batch[:2])

    test_step = validation_step

    def on_validation_epoch_end(self) -> None:
        self._end_evaluation("val")

    def on_test_epoch_end(self) -> None:
        self._end_evaluation("test")

    def _end_evaluation(self, stage: str) -> None:
        assert self.evaluation is not None
        self.evaluation.finish()
        if self.evaluation.keep == "scores":
            self._card.calibration = self.evaluation.calibration(self._val_caveats())
        if not self.trainer.sanity_checking:
            self.record({f"{stage}/loss": self.evaluation.loss, **loggable(stage, self.evaluation.by_rank)})
