"""Running a frozen network's backbones as fast as the hardware allows, and only on what is not in the cache."""

import json
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import timm
import torch
import xxhash
from torch import Tensor, nn

from leafnet.fewshot.cache import FeatureCache
from leafnet.fewshot.fast_layers import has_bf16, with_fast_layers
from leafnet.fewshot.network import PrototypeNetwork, view_of
from leafnet.fewshot.pooling import coverage_of
from leafnet.images import in_parallel
from leafnet.nn.devices import exact_float32

POOLING_VERSION = 4  # Part of cache keys: raise it whenever a feature, or the form of a cached row, changes.
GPU_BATCH, CPU_BATCH = 128, 1  # Alone, an image gives the same bits whichever others are in the cache.


def round_to_bf16(backbones: nn.Module) -> None:
    """Round the linear layers in place. They then give nearly the same in bf16, and an export is half the size."""
    for weight in _linear_weights(backbones):
        weight.copy_(weight.bfloat16())


def _linear_weights(backbones: nn.Module) -> list[Tensor]:
    layers = [layer for layer in backbones.modules() if isinstance(layer, nn.Linear)]
    return [weight.detach() for layer in layers for weight in layer.parameters()]


class Extractor:
    """Gives what `PrototypeNetwork.pooled` gives.

    A cached row is found by the very pixels and mask that entered its backbone, by the weights, the pooling and the
    arithmetic, and by what a user's own module makes of a fixed picture. No change to a file, the leaf finder or a
    setting can therefore bring back a stale one.

    Args:
        for_fitting: Use bf16 if the hardware has it and the weights were rounded for it. Answers are always worked out
            in float32, so that every machine and the export give the same.
    """

    def __init__(self, network: PrototypeNetwork, cache: FeatureCache | None = None, for_fitting: bool = False) -> None:
        self.network, self.cache, self.device = network, cache, network.block_weights.device
        self.dtype = torch.float32
        may_round = for_fitting and has_bf16(self.device)
        if may_round and all(torch.equal(w, w.bfloat16().float()) for w in _linear_weights(network.backbones)):
            self.dtype = torch.bfloat16

    @cached_property
    def _fast_backbones(self) -> Any:
        return with_fast_layers(self.network.backbones, self.dtype)

    @cached_property
    def _settings_digests(self) -> list[Any]:
        """One for each backbone, so that networks that share a backbone share its features."""
        network, digests = self.network, []
        shared = [POOLING_VERSION, network.class_tokens, network.leaf_pooling, network.blades, str(self.dtype)]
        shared += [self.device.type, torch.__version__, timm.__version__]
        for place, backbone in enumerate(network.backbones):
            settings = [*shared, place, backbone.spec, backbone.image_size]
            digest = xxhash.xxh3_128(json.dumps(settings, sort_keys=True, default=repr).encode())
            for tensor in backbone.state_dict().values():
                digest.update(tensor.cpu().contiguous().numpy().reshape(-1).data)
            if backbone.has_users_code:
                digest.update(backbone.fingerprint())
            digests.append(digest)
        return digests

    @torch.no_grad()
    def __call__(self, images: Tensor, traits: Tensor | None = None, views: int | None = None) -> Tensor:
        """`[batch, views, width]` for `[batch, 3, size, size]` images."""
        traits, views = self.network.traits_or_zeros(images, traits), views or self.network.views
        places = range(len(self.network.backbones))
        features = torch.cat([self._features(images, coverage_of(traits), views, place) for place in places], dim=1)
        return self.network.with_outline(features.unflatten(0, (len(images), views)), traits)

    def _features(self, images: Tensor, coverage: Tensor, views: int, place: int) -> Tensor:
        """`[batch * views, width]` from one backbone."""
        jobs = [(row, view) for row in range(len(images)) for view in range(views)]

        def extract(chunk: Sequence[tuple[int, int]]) -> Tensor:
            posed, masks = (
                torch.stack([view_of(part[row], view) for row, view in chunk]) for part in (images, coverage)
            )
            with torch.no_grad():
                return self.network.backbone_features(posed, masks, place, self._fast_backbones)

        if self.cache is None:
            return self._run(extract, jobs)
        squares = zip(images.permute(0, 2, 3, 1).cpu().numpy(), coverage.cpu().numpy(), strict=True)
        digests = [self._digest(pixels, mask, place) for pixels, mask in squares]
        keys = [digests[row] + bytes([view]) for row, view in jobs]
        rows = self.cache.read(keys)
        if missing := {key: job for key, job in zip(keys, jobs, strict=True) if key not in rows}:
            fresh = dict(zip(missing, self._run(extract, list(missing.values())).cpu().numpy(), strict=True))
            self.cache.write(fresh)
            rows |= fresh
        return torch.from_numpy(np.stack([rows[key] for key in keys])).to(self.device)

    def _digest(self, pixels: np.ndarray, coverage: np.ndarray, place: int) -> bytes:
        digest = self._settings_digests[place].copy()
        digest.update(f"{pixels.dtype}{pixels.shape}".encode() + pixels.tobytes() + coverage.tobytes())
        return digest.digest()

    def _run(self, extract: Callable[[Sequence[Any]], Tensor], jobs: list[Any]) -> Tensor:
        size, threads = CPU_BATCH if self.device.type == "cpu" else GPU_BATCH, torch.get_num_threads()
        chunks = [jobs[start : start + size] for start in range(0, len(jobs), size)]
        _ = self._fast_backbones  # Made once, before the threads ask for it.
        if self.device.type != "cpu" or not 1 < threads <= len(chunks):
            with exact_float32(self.device):
                return torch.cat([extract(chunk) for chunk in chunks])

        def extract_alone(chunk: Sequence[Any]) -> Tensor:
            torch.set_num_threads(1)
            return extract(chunk)

        # Each core takes its own images. Cores that share an image wait for each other after every layer, which is
        # slower, and far slower while another program holds one of them.
        try:
            return torch.cat(list(in_parallel(extract_alone, chunks, threads)))
        finally:
            torch.set_num_threads(threads)
