"""How leafnet calls a criterion, whether its own, torch's or a researcher's."""

import inspect
from annotationlib import Format
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from leafnet.errors import LeafnetError
from leafnet.taxonomy import Taxonomy

Loss = Tensor | Mapping[str, Tensor]
EXTRAS = ("features", "bank", "taxonomy")


@cache
def _arguments(forward: Callable[..., Any], owner: str) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """What a criterion's `forward` takes by position, and what by name."""
    signature = inspect.signature(forward, annotation_format=Format.FORWARDREF)  # A type may not be imported.
    names = signature.parameters
    takes_all = any(each.kind is each.VAR_KEYWORD for each in names.values())
    extras = tuple(name for name in EXTRAS if takes_all or name in names)
    named = tuple(name for name in ("logits", "labels") if name in names)
    ways = [((), named + extras), (("logits", "labels"), extras)]
    for by_position, by_name in ways if len(named) == 2 else reversed(ways):
        with suppress(TypeError):
            signature.bind("self", *by_position, **dict.fromkeys(by_name))
            return by_position, by_name
    raise LeafnetError(
        f"{owner}.forward({', '.join(names)}) asks for what a criterion is not given. It may name any of "
        "logits, labels, features, bank and taxonomy. For the images, other views or feature maps, write a "
        "leafnet.Method."
    )


def call_criterion(criterion: nn.Module, logits: Tensor, labels: Tensor, **extras: Any) -> Any:
    """Give a criterion what its `forward` names among `logits`, `labels`, `features`, `bank` and `taxonomy`.

    One that calls the first two something else, as torch's losses do, gets them by position.
    """
    by_position, by_name = _arguments(type(criterion).forward, type(criterion).__name__)
    given = {"logits": logits, "labels": labels, **extras}
    return criterion(*(given[name] for name in by_position), **{name: given[name] for name in by_name if name in given})


def loss_terms(loss: Loss, source: nn.Module) -> dict[str, Tensor]:
    """What a criterion or a method returned, as named numbers with the total under `loss`."""
    terms = dict(loss) if isinstance(loss, Mapping) else {"loss": loss}
    if "loss" in terms and all(isinstance(term, Tensor) and term.numel() == 1 for term in terms.values()):
        return {name: term.squeeze() if term.ndim else term for name, term in terms.items()}
    found = (
        f"{n}: {list(term.shape) if isinstance(term, Tensor) else type(term).__name__}" for n, term in terms.items()
    )
    raise LeafnetError(
        f"{type(source).__name__} must return a tensor of one number, or a dictionary of them with the total under "
        f"'loss'. It returned {{{', '.join(found)}}}."
    )


def set_up_criterion(criterion: nn.Module, taxonomy: Taxonomy, width: int) -> None:
    """Check a criterion's signature, and let it size its parameters in an optional `setup(taxonomy, width)`."""
    _arguments(type(criterion).forward, type(criterion).__name__)
    if callable(setup := getattr(criterion, "setup", None)):
        setup(taxonomy, width)


def full_precision(values: Tensor) -> Tensor:
    """Half precision is too coarse for a softmax over thousands of classes; float64 is left as it is."""
    return values.to(torch.promote_types(values.dtype, torch.float32))
