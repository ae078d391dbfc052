"""The adapter that runs the frozen method inside a Lightning fit, for the sake of DDP, loggers and checkpoints."""

from typing import Any

from lightning.pytorch import Trainer

from leafnet.training.callbacks.fit import ModelCallback
from leafnet.training.frozen import fit_and_calibrate


class FitFrozen(ModelCallback):
    """Fits and calibrates the network as the fit starts, and then ends the fit, whatever its `max_epochs`."""

    def on_fit_start(self, trainer: Trainer, model: Any) -> None:
        model.held_out, model.cross_validation, model.evaluation = fit_and_calibrate(
            model.network, model.card, model.frozen, model.data_source(), model.backbone_hashes, model.rank_rule
        )
        if model.evaluation:
            model.record(model.evaluation.loggable("val"), monitorable=False)
        trainer.should_stop = True
