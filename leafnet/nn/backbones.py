"""Pretrained networks without their classifiers, each with its own normalisation."""

import difflib
import sys
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import timm
import torch
import torchvision
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from timm.layers import HybridEmbed, PatchEmbed
from torch import Tensor, nn

from leafnet.errors import LeafnetError, listing
from leafnet.nn.devices import HAS_CHANNELS_LAST_FAULTS, PaddedPoolingProbe, evaluation_mode

# The taxonomic paper's networks that timm lacks, with the name of each one's classifier.
TORCHVISION = {
    "torchvision/googlenet": "fc",
    "torchvision/shufflenet_v2_x1_0": "fc",
    "torchvision/mobilenet_v2": "classifier.1",
}


def check_backbone_name(name: str) -> None:
    if name in TORCHVISION:
        return
    try:
        if timm.is_model(name):
            timm.get_pretrained_cfg(name)  # Raises on an unknown tag.
            return
    except RuntimeError:
        pass
    close = difflib.get_close_matches(name, [*timm.list_pretrained(), *TORCHVISION])
    raise LeafnetError(
        f"There is no backbone called '{name}'. Give a timm name or one of {', '.join(TORCHVISION)}."
        + (f" Close names: {listing(close)}." if close else "")
    )


class Backbone(nn.Module):
    """Images in, pooled features out. It starts with random weights; `load_weights` brings pretrained ones.

    Images are `[batch, 3, size, size]`, uint8 or floats from 0 to 1, and are normalised here.

    >>> Backbone("resnet18.tv_in1k", image_size=64)(torch.rand(2, 3, 64, 64)).shape
    torch.Size([2, 512])
    """

    mean: Tensor
    std: Tensor

    def __init__(self, name: str, image_size: int) -> None:
        super().__init__()
        check_backbone_name(name)
        self.name, self.image_size = name, image_size
        self.body, mean, std = self._torchvision() if name in TORCHVISION else self._timm(pretrained=False)
        self.register_buffer("mean", torch.tensor(mean).view(1, 3, 1, 1))
        self.register_buffer("std", torch.tensor(std).view(1, 3, 1, 1))

    def _timm(self, pretrained: bool) -> tuple[nn.Module, tuple[float, ...], tuple[float, ...]]:
        config = timm.get_pretrained_cfg(self.name)
        size: dict[str, Any] = {"img_size": self.image_size} if config and config.fixed_input_size else {}
        try:
            body: Any = timm.create_model(self.name, pretrained=pretrained, num_classes=0, **size)
        except (TypeError, AssertionError) as error:
            raise self._wrong_size(error) from error
        return body, body.pretrained_cfg["mean"], body.pretrained_cfg["std"]

    def _torchvision(self) -> tuple[nn.Module, tuple[float, ...], tuple[float, ...]]:
        is_googlenet = self.name.endswith("googlenet")
        options = {"aux_logits": False, "init_weights": True} if is_googlenet else {}
        body = torchvision.models.get_model(self.name.removeprefix("torchvision/"), **options)
        body.set_submodule(TORCHVISION[self.name], nn.Identity())
        # GoogLeNet's `transform_input`, which its state dict lacks, amounts to this normalisation.
        return (body, (0.5,) * 3, (0.5,) * 3) if is_googlenet else (body, IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD)

    def _wrong_size(self, error: Exception) -> LeafnetError:
        return LeafnetError(f"{self.name} cannot take {self.image_size} px images ({error}). Change the image size.")

    @property
    def patch_size(self) -> int:
        """The side in pixels of the patches that a transformer cuts an image into, or 1 if any size is seen whole."""
        for module in self.body.modules():
            if isinstance(module, PatchEmbed | HybridEmbed):
                return 1 if module.dynamic_img_pad else int(np.max(module.feat_ratio()))
        return 1

    def check_whole_patches(self) -> None:
        """Refuse a size that leaves part of a patch over. Building does not, so that any saved model loads."""
        patch = self.patch_size
        if edge := self.image_size % patch:
            below = self.image_size - edge
            sizes = " or ".join(str(size) for size in (below, below + patch) if size)
            raise LeafnetError(
                f"{self.name} cuts images into patches of {patch} px, so at {self.image_size} px it would not see the "
                f"last {edge} px of the right and bottom edges. Use {sizes}: in --data.image_size or, for an extra "
                f"backbone, as in {self.name}@{below or patch}."
            )

    def load_weights(self, file: str | None = None) -> None:
        """Load the published weights, or a local state dict of the same architecture (safetensors or torch)."""
        state = self._published_weights() if file is None else self._file_weights(Path(file))
        try:
            missing = self.body.load_state_dict(state, strict=False).missing_keys
        except RuntimeError as error:
            raise LeafnetError(f"{file} is not a {self.name}: its tensors have other shapes.") from error
        if missing:
            raise LeafnetError(
                f"{file} is not a whole {self.name}: it lacks {listing(missing, 3)}. Check the backbone."
            )

    def _published_weights(self) -> dict[str, Tensor]:
        try:
            if self.name in TORCHVISION:
                versions = torchvision.models.get_model_weights(self.name.removeprefix("torchvision/"))
                return versions["IMAGENET1K_V1"].get_state_dict(weights_only=True)
            return self._timm(pretrained=True)[0].state_dict()
        except Exception as error:  # The hub clients raise many types.
            raise LeafnetError(
                f"The pretrained weights of {self.name} could not be fetched ({str(error).splitlines()[0]}). Connect "
                "once, and they are kept; or give a local file with --model.weights. That serves --model.backbone "
                "alone: leave out a frozen recipe's others with --model.frozen.extra_backbones []."
            ) from error

    def _file_weights(self, file: Path) -> dict[str, Tensor]:
        # timm's own filter renames older keys, and resizes a transformer's position table.
        adapt = getattr(sys.modules[type(self.body).__module__], "checkpoint_filter_fn", lambda state, _: state)
        try:
            return adapt(timm.models.load_state_dict(str(file), weights_only=True), self.body)
        except Exception as error:
            raise LeafnetError(f"{file} is not a readable state dict of {self.name}. Check --model.weights.") from error

    def normalise(self, images: Tensor) -> Tensor:
        scaled = images.to(self.mean.dtype)
        if images.dtype == torch.uint8:
            scaled = scaled / 255
        return ((scaled - self.mean) / self.std).contiguous(memory_format=self.memory_format(images.device))

    def memory_format(self, device: torch.device) -> torch.memory_format:
        """Channels-last, which is faster, except where torch before 2.14 gets its gradients wrong.

        That is BatchNorm on MPS (pytorch issue 175189), and padded average pooling on CUDA (188344).
        """
        if HAS_CHANNELS_LAST_FAULTS and (device.type == "mps" or (device.type == "cuda" and self.pads_average_pooling)):
            return torch.contiguous_format
        return torch.channels_last

    @cached_property
    def pads_average_pooling(self) -> bool:
        """Found by running, since many networks pool with a function and not with a layer."""
        with PaddedPoolingProbe() as probe:
            self._trial_run()
        return probe.found

    def forward(self, images: Tensor) -> Tensor:
        """`[batch, width]`: what the network's own classifier would have been given."""
        return self.body(self.normalise(images))

    def measure_width(self) -> int:
        """The feature width, found by running: timm's `num_features` is not always it."""
        return self._trial_run().shape[1]

    def _trial_run(self) -> Tensor:
        try:
            with evaluation_mode(self):
                return self.body(self.mean.new_zeros(1, 3, self.image_size, self.image_size))
        except (RuntimeError, AssertionError) as error:
            self.check_whole_patches()  # If that is the cause, its message names the sizes that work.
            raise self._wrong_size(error) from error

    def stages(self, images: Tensor) -> tuple[list[Tensor], list[Tensor]]:
        """Four `[batch, channels, height, width]` maps from shallow to deep, and a transformer's class tokens."""
        body: Any = self.body
        if not hasattr(body, "forward_intermediates"):
            return [self(images)[:, :, None, None]], []
        depth = len(body.feature_info)
        # A convolutional network lists its stages; a plain transformer lists every block.
        chosen = [depth * quarter // 4 - 1 for quarter in (1, 2, 3, 4)] if depth >= 8 else list(range(depth))[-4:]
        options: dict[str, Any] = {"indices": chosen, "intermediates_only": True}
        if isinstance(body, timm.models.VisionTransformer) and body.num_prefix_tokens:
            found: Any = body.forward_intermediates(
                self.normalise(images), norm=True, return_prefix_tokens=True, **options
            )
            return [patches for patches, _ in found], [prefix[:, 0] for _, prefix in found]
        return body.forward_intermediates(self.normalise(images), **options), []
