"""Stand-ins for a frozen backbone's linear layers, which take four fifths of its time."""

import copy
from collections.abc import Callable
from functools import cache, lru_cache, partial
from typing import Any

import torch
from timm.layers import Mlp
from torch import Tensor, nn

from leafnet.nn.devices import cpu_has_bf16

POINTWISE = [0, 0], [1, 1], [1, 1], 1  # A 1 x 1 convolution's padding, stride, dilation and groups.


def has_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    # oneDNN has the last word, since ONEDNN_MAX_CPU_ISA may keep it from what the processor has.
    return _has_onednn(device) and cpu_has_bf16() and torch.ops.mkldnn._is_mkldnn_bf16_supported()


def _has_onednn(device: torch.device) -> bool:
    is_x86 = torch.backends.cpu.get_cpu_capability().startswith("AVX")
    return device.type == "cpu" and is_x86 and torch.backends.mkldnn.is_available() and _private_operators_work()


@cache
def _private_operators_work() -> bool:
    """torch does not promise to keep those that this module uses. Without them, `FastLinear` falls back on `linear`."""
    try:
        torch.ops.mkldnn._is_mkldnn_bf16_supported()
        products = [kind(2 * torch.eye(2), None) for kind in (_onednn_linear, _onednn_convolution)]
        return all(product(torch.ones(1, 2)).tolist() == [[2, 2]] for product in products)
    except AttributeError, RuntimeError, TypeError:
        return False


def _onednn_linear(matrix: Tensor, bias: Tensor | None) -> Callable[[Tensor], Tensor]:
    packed = torch.ops.mkldnn._reorder_linear_weight(matrix, 512)
    return lambda features: torch.ops.mkldnn._linear_pointwise(features, packed, bias, "none", [], "")


def _onednn_convolution(matrix: Tensor, bias: Tensor | None) -> Callable[[Tensor], Tensor]:
    """A linear layer as a 1 x 1 convolution. In float32 with AVX2, oneDNN runs that a tenth faster."""

    @lru_cache(maxsize=4)
    def packed(shape: torch.Size, threads: int) -> Tensor:
        """oneDNN chooses a layout by these two. Given another, it converts it at every call, which is very slow."""
        return torch.ops.mkldnn._reorder_convolution_weight(matrix[:, :, None, None], *POINTWISE, shape)

    def product(features: Tensor) -> Tensor:
        picture = features.contiguous().view(1, -1, 1, features.shape[-1]).permute(0, 3, 1, 2)
        kernel = packed(picture.shape, torch.get_num_threads())
        picture = torch.ops.mkldnn._convolution_pointwise(picture, kernel, bias, *POINTWISE, "none", [], "")
        return picture.permute(0, 2, 3, 1).reshape(*features.shape[:-1], -1)

    return product


class FastLinear(nn.Module):
    """A linear layer for inference, in `dtype`. On x86 it uses oneDNN, which is up to twice as fast as MKL there."""

    def __init__(self, layer: nn.Linear, dtype: torch.dtype, output_dtype: torch.dtype) -> None:
        super().__init__()
        # Some networks read a layer's tensors without calling it.
        self.weight, self.bias, self.dtype, self.output_dtype = layer.weight, layer.bias, dtype, output_dtype
        matrix, bias = layer.weight.detach().to(dtype), None if layer.bias is None else layer.bias.detach().to(dtype)
        self.product: Callable[[Tensor], Tensor] = partial(nn.functional.linear, weight=matrix, bias=bias)
        if _has_onednn(matrix.device):
            self.product = _onednn_convolution(matrix, bias) if dtype == torch.float32 else _onednn_linear(matrix, bias)

    def forward(self, features: Tensor) -> Tensor:
        return self.product(features.to(self.dtype)).to(self.output_dtype)


def with_fast_layers(backbones: nn.Module, dtype: torch.dtype) -> Any:
    """A copy that shares the weights. Only the products are in `dtype`: a whitening magnifies any other rounding."""
    fast = copy.deepcopy(backbones, {id(tensor): tensor for tensor in backbones.state_dict(keep_vars=True).values()})
    for parent in list(fast.modules()):
        for name, layer in list(parent.named_children()):
            if type(layer) is nn.Linear:
                feeds_next = type(parent) is Mlp and name == "fc1" and isinstance(parent.norm, nn.Identity)
                setattr(parent, name, FastLinear(layer, dtype, dtype if feeds_next else torch.float32))
    return fast
