"""What differs between devices, so that a network gives the same result on each."""

import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from leafnet.errors import LeafnetError

HAS_CHANNELS_LAST_FAULTS = torch.__version__ < "2.14"
UNUSABLE_GPU = (
    f"torch {torch.__version__} was not built for this GPU or its driver. To use the GPU, install another build from "
    "https://pytorch.org/get-started/locally/."
)


def usable_gpus() -> list[int]:
    """The CUDA devices that the installed torch can run on. Trying a kernel would take memory on each of them."""
    try:
        capabilities = [torch.cuda.get_device_capability(index) for index in range(torch.cuda.device_count())]
    except RuntimeError:  # The driver is too old for this torch.
        return []
    builds = re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(torch.cuda.get_arch_list()))  # ROCm has other names.

    def has_kernels(capability: tuple[int, int]) -> bool:
        # Machine code runs within its major version. PTX (`compute`) is compiled for any later device.
        return any(
            (int(major), int(minor)) <= capability and (kind == "compute" or int(major) == capability[0])
            for kind, major, minor in builds
        )

    return [index for index, capability in enumerate(capabilities) if not builds or has_kernels(capability)]


def default_device() -> torch.device:
    """A GPU if there is one that torch can run on."""
    if not torch.cuda.is_available():
        return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    if usable := usable_gpus():
        return torch.device("cuda") if len(usable) == torch.cuda.device_count() else torch.device("cuda", usable[0])
    warnings.warn(f"The CPU is used. {UNUSABLE_GPU}", stacklevel=1)
    return torch.device("cpu")


def find_device(name: str | None = None) -> torch.device:
    """The named device, once it has been seen to work. By default, `default_device`."""
    if name is None:
        return default_device()
    try:
        torch.ones(1, device=name).cpu()
    except Exception as error:  # Each missing backend raises its own type.
        if name.startswith("cuda") and torch.cuda.is_available() and not usable_gpus():
            raise LeafnetError(UNUSABLE_GPU) from error
        accelerator = torch.accelerator.current_accelerator(check_available=True)
        count = torch.accelerator.device_count() if accelerator else 0
        present = ", ".join(["cpu", *(f"{accelerator}:{number}" for number in range(count))])
        raise LeafnetError(f"There is no device '{name}' here. Give --device one of: {present}.") from error
    return torch.device(name)


@contextmanager
def exact_float32(device: torch.device) -> Iterator[None]:
    """No autocast, and no TF32, which CUDA convolutions use by default and whose rounding a whitening magnifies."""
    backends: list[Any] = [torch.backends.cudnn.conv, torch.backends.cuda.matmul] if device.type == "cuda" else []  # type: ignore[attr-defined]
    earlier = [backend.fp32_precision for backend in backends]
    searches_algorithms = torch.backends.cudnn.benchmark
    try:
        for backend in backends:
            backend.fp32_precision = "ieee"
        torch.backends.cudnn.benchmark = False  # The search takes longer than one pass over a small data set.
        with torch.autocast(device.type, enabled=False):
            yield
    finally:
        torch.backends.cudnn.benchmark = searches_algorithms
        for backend, precision in zip(backends, earlier, strict=True):
            backend.fp32_precision = precision


@contextmanager
def evaluation_mode(network: nn.Module) -> Iterator[None]:
    """`eval()` without gradients. Afterwards every layer is in its own earlier mode again."""
    modes = [(module, module.training) for module in network.modules()]
    network.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        for module, mode in modes:
            module.training = mode


class PaddedPoolingProbe(torch.overrides.TorchFunctionMode):
    """Notes whether the code run inside it calls `avg_pool2d` with padding."""

    found = False

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function is nn.functional.avg_pool2d:
            padding = args[3] if len(args) > 3 else kwargs.get("padding", 0)
            self.found |= bool(torch.tensor(padding).any())
        return function(*args, **kwargs)


def cpu_has_bf16() -> bool:
    """Whether the processor multiplies bf16 itself. Emulated, it is slower than float32."""
    capabilities: dict[str, object] = getattr(torch.cpu, "get_capabilities", dict)()
    return bool(capabilities.get("avx512_bf16") or capabilities.get("amx_bf16"))
