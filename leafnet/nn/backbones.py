"""Pretrained networks without their classifiers, each with its own normalisation."""

import inspect
import sys
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import timm
import torch
from timm.layers import HybridEmbed, PatchEmbed
from torch import Tensor, nn

from leafnet.errors import LeafnetError, listing
from leafnet.nn.architectures import MODULE, BackboneSource, checked_for_saving, resolve
from leafnet.nn.devices import HAS_CHANNELS_LAST_FAULTS, PaddedPoolingProbe, evaluation_mode, exact_float32
from leafnet.nn.open_clip import tower_weights


class Backbone(nn.Module):
    """Images in, pooled features out. It starts with random weights; `load_weights` brings pretrained ones.

    Images are `[batch, 3, size, size]`, uint8 or floats from 0 to 1, and are normalised here.

    Args:
        name: A timm name, `torchvision/NAME`, or a timm or open_clip model as `hf-hub:OWNER/MODEL` or
            `local-dir:FOLDER`. Or a module that maps normalised images to `[batch, width]`, with the weights that it
            has; or the name of such a class, as `mine.Net`, once it is imported. Or another backbone's `spec`.
        image_size: The side of the input.
        options: Arguments for that class or `timm.create_model`, such as `drop_path_rate`; and `mean` and `std`.

    >>> Backbone("resnet18.tv_in1k", image_size=64)(torch.rand(2, 3, 64, 64)).shape
    torch.Size([2, 512])
    """

    mean: Tensor
    std: Tensor

    def __init__(self, name: BackboneSource, image_size: int, options: Mapping[str, Any] | None = None) -> None:
        super().__init__()
        self.architecture = checked_for_saving(resolve(name, options), image_size)
        self.name, self.image_size = self.architecture.name, image_size
        self.body = self.architecture.build(image_size)
        mean, std = self.architecture.normalisation(self.body)
        self.register_buffer("mean", torch.tensor(mean, dtype=torch.float32).view(1, 3, 1, 1))
        self.register_buffer("std", torch.tensor(std, dtype=torch.float32).view(1, 3, 1, 1))

    @property
    def spec(self) -> str | dict[str, Any]:
        """Plain values from which `Backbone(spec, image_size)` is built again, with no hub."""
        return self.architecture.spec()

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
        if file is not None:
            self.load_body(self._file_weights(Path(file).expanduser()), file)
            self.architecture.check_normalisation(self.body, Path(file).expanduser())
        elif not self.name.startswith(MODULE):
            self.load_body(self._published_weights(), f"The download of {self.name}")

    def load_body(self, state: dict[str, Tensor], source: object) -> None:
        """Load every weight of `body`, from a state dict that may be of another image size. `source` names it."""
        own = self.body.state_dict()
        if any(key not in state or state[key].shape != value.shape for key, value in own.items()):
            # timm's own filter renames other libraries' keys, and resizes a transformer's position table.
            adapt = getattr(sys.modules.get(type(self.body).__module__), "checkpoint_filter_fn", lambda state, _: state)
            try:
                state = adapt(tower_weights(state), self.body)
            except Exception as error:  # Each filter fails in its own way on another network's weights.
                raise LeafnetError(f"{source} is not a {self.name} ({error!r}). Check the backbone.") from error
        try:
            missing = self.body.load_state_dict(state, strict=False).missing_keys
        except RuntimeError as error:
            raise LeafnetError(f"{source} is not a {self.name}: its tensors have other shapes.") from error
        if missing:
            raise LeafnetError(
                f"{source} is not a whole {self.name}: it lacks {listing(missing, 3)}. Check the backbone."
            )

    def _published_weights(self) -> dict[str, Tensor]:
        try:
            return self.architecture.published_weights(self.image_size)
        except Exception as error:  # The hub clients raise many types.
            cause = str(error).partition("\n")[0]
            raise LeafnetError(
                f"The pretrained weights of {self.name} could not be fetched ({cause}). Connect "
                "once, and they are kept; or give a local file with --model.weights. That serves --model.backbone "
                "alone: leave out a frozen recipe's others with --model.frozen.extra_backbones []."
            ) from error

    def _file_weights(self, file: Path) -> dict[str, Tensor]:
        try:
            state = timm.models.load_state_dict(str(file), weights_only=True)
            return {key: value for key, value in state.items() if isinstance(value, Tensor)}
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

    def forward(self, images: Tensor, stages: int = 1) -> Tensor:
        """`[batch, width]`: what the network's own classifier would have been given.

        With more `stages`, up to 4, the means of the earlier stages' maps come first, where timm gives such maps.
        """
        return self._features(self.normalise(images), stages)

    def with_maps(self, images: Tensor, stages: int = 1) -> tuple[Tensor, list[Tensor], Tensor | None]:
        """The features, and from the same pass the stages' maps and a plain transformer's last tokens."""
        return self._with_maps(self.normalise(images), stages, kept=4)

    def _features(self, normalised: Tensor, stages: int) -> Tensor:
        return self.body(normalised) if stages == 1 else self._with_maps(normalised, stages, kept=stages)[0]

    def _with_maps(self, normalised: Tensor, stages: int, kept: int) -> tuple[Tensor, list[Tensor], Tensor | None]:
        body: Any = self.body
        if not hasattr(body, "forward_intermediates"):
            return body(normalised), [], None
        last, maps = body.forward_intermediates(normalised, indices=self._stage_indices[-kept:])
        means = [stage.mean(dim=(2, 3)) for stage in maps[-stages:-1]]
        features = torch.cat([*means, body.forward_head(last, pre_logits=True)], dim=1)
        return features, maps, last if isinstance(last, Tensor) and last.ndim == 3 else None

    def measure_width(self, stages: int = 1) -> int:
        """The feature width, found by running: timm's `num_features` is not always it."""
        features = self._trial_run(stages)
        if not isinstance(features, Tensor) or features.ndim != 2:
            found = list(features.shape) if isinstance(features, Tensor) else type(features).__name__
            raise LeafnetError(
                f"A backbone must give [batch, width] features, but {self.name} gives {found}. Pool them."
            )
        return features.shape[1]

    def _trial_run(self, stages: int = 1) -> Tensor:
        try:
            with evaluation_mode(self):
                return self._features(self.mean.new_zeros(1, 3, self.image_size, self.image_size), stages)
        except (RuntimeError, AssertionError) as error:
            self.check_whole_patches()  # If that is the cause, its message names the sizes that work.
            raise self._wrong_size(error) from error

    @property
    def has_users_code(self) -> bool:
        """Whether its name, options and weights may leave open what it computes."""
        return self.name.startswith(MODULE) or not type(self.body).__module__.startswith(("timm.", "torchvision."))

    def fingerprint(self) -> bytes:
        """Its `stages` of one fixed picture, which tell apart networks that differ only in their code."""
        picture = torch.rand(1, 3, self.image_size, self.image_size, generator=torch.Generator().manual_seed(0))
        with evaluation_mode(self), exact_float32(self.mean.device):
            maps, tokens = self.stages(picture.to(self.mean.device))
        return b"".join(stage.float().cpu().numpy().tobytes() for stage in maps + tokens)

    def stages(self, images: Tensor) -> tuple[list[Tensor], list[Tensor]]:
        """Four `[batch, channels, height, width]` maps from shallow to deep, and a transformer's class tokens."""
        body: Any = self.body
        if not hasattr(body, "forward_intermediates"):
            return [self(images)[:, :, None, None]], []
        options: dict[str, Any] = {"indices": self._stage_indices, "intermediates_only": True}
        normalised = self.normalise(images)
        if not self._has_class_token:
            return body.forward_intermediates(normalised, **options), []
        if "return_prefix_tokens" in inspect.signature(body.forward_intermediates).parameters:
            found: Any = body.forward_intermediates(normalised, norm=True, return_prefix_tokens=True, **options)
            return [patches for patches, _ in found], [prefix[:, 0] for _, prefix in found]
        # timm gives only the last class token of CaiT, XCiT and their like, most of which add it in the last blocks.
        last, maps = body.forward_intermediates(normalised, indices=self._stage_indices)
        return maps, [body.forward_head(last, pre_logits=True)]

    @property
    def _stage_indices(self) -> list[int]:
        """A convolutional network lists its stages; a plain transformer lists every block."""
        body: Any = self.body
        depth = len(body.feature_info)
        return [depth * quarter // 4 - 1 for quarter in (1, 2, 3, 4)] if depth >= 8 else list(range(depth))[-4:]

    @cached_property
    def _has_class_token(self) -> bool:
        if isinstance(self.body, timm.models.VisionTransformer):
            return bool(self.body.num_prefix_tokens)
        if self.architecture.vit_tokens_only:
            return False
        return any("cls_token" in name for name, _ in self.body.named_parameters())
