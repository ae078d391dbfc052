"""The fastest safe settings for the machine at hand."""

import torch


def resolve_accelerator(accelerator: object) -> str:
    """`cuda`, `mps` or `cpu`, as Lightning will choose for `auto` and `gpu`."""
    if accelerator not in ("auto", "gpu"):
        return str(accelerator)
    return "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"


def has_fast_bf16(accelerator: str) -> bool:
    """Whether bf16 runs in hardware. Emulated, it is slower than float32."""
    if accelerator == "cuda":
        return torch.cuda.is_available() and torch.cuda.is_bf16_supported(including_emulation=False)
    return accelerator == "cpu" and (torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported())


def fuse_sgd(optimizer: torch.optim.Optimizer) -> None:
    """Have SGD pass over the weights once instead of four times, unless the user chose a kernel."""
    for group in optimizer.param_groups if type(optimizer) is torch.optim.SGD else ():
        if group["fused"] is None and group["foreach"] is None and not group["dampening"]:
            group["fused"] = True
            # The fused kernel fails on a weight whose first gradient comes late, as after unfreezing.
            for weight in group["params"] if group["momentum"] else ():
                optimizer.state[weight].setdefault("momentum_buffer", torch.zeros_like(weight))
