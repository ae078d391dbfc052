"""Collectives that also work, unchanged, in a single process."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from leafnet.errors import LeafnetError


def world_size() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def is_distributed() -> bool:
    return world_size() > 1


def process_rank() -> int:
    return dist.get_rank() if world_size() > 1 else 0


def gather_rows(rows: Tensor) -> Tensor:
    """Join every process's `[n, ...]` rows, rank by rank, into `[world * n, ...]`. All must hold equally many."""
    if not is_distributed():
        return rows
    parts = [torch.empty_like(rows) for _ in range(world_size())]
    dist.all_gather(parts, rows.contiguous())
    return torch.cat(parts)


def join_batch(rows: Tensor) -> Tensor:
    """Every process's `[n, ...]` rows in the order of one process's batch, which the samplers deal out in turn.

    Gradients flow back to the process that made each row.
    """
    return _JoinBatch.apply(rows) if is_distributed() else rows


def own_share(joined: Tensor) -> Tensor:
    """This process's rows of a joined batch."""
    return joined[process_rank() :: world_size()]


class _JoinBatch(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, rows: Tensor) -> Tensor:
        return torch.stack(gather_rows(rows).chunk(world_size()), dim=1).flatten(0, 1)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> Tensor:
        return own_share(sum_across_processes(gradients[0].clone(memory_format=torch.contiguous_format)))


def gather_items(items: list[Any]) -> list[Any]:
    """Join every process's list, rank by rank. The lists may differ in length."""
    if not is_distributed():
        return items
    parts: list[Any] = [None] * world_size()
    dist.all_gather_object(parts, items)
    return [item for part in parts for item in part]


def sum_across_processes(value: Tensor) -> Tensor:
    """Add up a tensor over all processes, in place, whatever its device."""
    if not is_distributed():
        return value
    if value.is_cpu and "cpu:" not in dist.get_backend_config():  # NCCL takes only CUDA tensors.
        return value.copy_(sum_across_processes(value.cuda()))
    dist.all_reduce(value)
    return value


@contextmanager
def explained_failures() -> Iterator[None]:
    """Turn the loss of another process into a message. Gloo reports it as a plain RuntimeError."""
    try:
        yield
    except RuntimeError as error:
        if not isinstance(error, dist.DistError) and "gloo/transport" not in str(error).replace("\\", "/"):
            raise
        raise LeafnetError(
            "Another process of this run died or cannot be reached; its own output says why. The last checkpoint "
            "is saved: give the same command the run's --run_dir to resume."
        ) from error
