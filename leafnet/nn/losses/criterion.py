"""How leafnet calls a criterion, whether its own, torch's or a researcher's."""

import inspect
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from leafnet.taxonomy import Taxonomy


@cache
def _parameters(forward: Callable[..., Any]) -> tuple[frozenset[str], bool]:
    parameters = inspect.signature(forward).parameters
    return frozenset(parameters), any(each.kind is each.VAR_KEYWORD for each in parameters.values())


def call_criterion(criterion: nn.Module, logits: Tensor, labels: Tensor, **extras: Any) -> Tensor:
    """Give a criterion what its `forward` names among `logits`, `labels`, `features`, `bank` and `taxonomy`.

    One that calls the first two something else, as torch's losses do, gets them by position.
    """
    names, takes_all = _parameters(type(criterion).forward)
    wanted = {name: value for name, value in extras.items() if takes_all or name in names}
    if {"logits", "labels"} <= names:
        return criterion(logits=logits, labels=labels, **wanted)
    return criterion(logits, labels, **wanted)


def set_up_criterion(criterion: nn.Module, taxonomy: Taxonomy, width: int) -> None:
    """Let a criterion size its parameters, in an optional `setup(taxonomy, width)`, before the optimiser exists."""
    if callable(setup := getattr(criterion, "setup", None)):
        setup(taxonomy, width)


def full_precision(values: Tensor) -> Tensor:
    """Half precision is too coarse for a softmax over thousands of classes; float64 is left as it is."""
    return values.to(torch.promote_types(values.dtype, torch.float32))
