"""Train the leaf finder from a random start, on one CPU core, and write it as ONNX.

    python bench/finder/train.py DATA --output leafnet/leaves/finder.onnx

DATA holds masks, leafsnap15, trees103, grapevine60, leaves100, coca16 and flowers102. Raise `FINDER_VERSION` with
any new weights.
"""

import argparse
import itertools
import time
from pathlib import Path

import cv2
import numpy as np
import onnx
import torch
from network import FinderNetwork
from painting import chance, pick, pick_weighted, reseed
from scenes import Scenes
from sources import flower_photos, masked_photos
from torch import nn
from torch.nn import functional

from leafnet.leaves.network import ground_colour

# Height, width and batch size, by frequency. Small pictures teach most for their cost.
SHAPES = {(128, 128, 22): 2, (128, 160, 18): 2.5, (96, 192, 18): 1, (160, 160, 15): 1.5}
SHAPES |= {(192, 192, 11): 1.5, (160, 224, 11): 1, (224, 288, 7): 2, (256, 256, 7): 0.7}
CLOSE_SHARE, MOST_CLOSE_PIXELS = 0.55, 160 * 160
STAGES = (0, 10_750, 21_000, 24_000)  # The steps between them. Each has its own seed, pictures and optimizers.
MUON_RATE, ADAM_RATE, WEIGHT_DECAY = 0.003, 0.003, 0.05
WARM_UP, COOL_DOWN, FIXED_STATISTICS_FROM = 210, 18_900, 15_750  # In steps.
CONTACT_WEIGHT, SCENE_WEIGHT = 15, 0.2


def batch(scenes):
    """The network's two inputs; targets `[n, 4, h, w]` with their weights `[n, 1, h, w]`; and the facts `[n, 2]`."""
    *shape, count = pick_weighted(SHAPES)
    shape = tuple(pick([shape, shape[::-1]]))
    # Close looks are small. They share their batches with whole photos, so that BatchNorm cannot tell them apart.
    close_share = CLOSE_SHARE if shape[0] * shape[1] <= MOST_CLOSE_PIXELS else 0
    drawn = [scenes.close(shape) if chance(close_share) else scenes.whole(shape) for _ in range(count)]
    pixels = torch.from_numpy(np.stack([scene.pixels for scene in drawn])).permute(0, 3, 1, 2)
    targets = torch.from_numpy(np.stack([scene.targets() for scene in drawn]))
    weights = torch.from_numpy(np.stack([scene.weights() for scene in drawn]))
    facts = torch.tensor([[scene.is_plain, scene.is_plant] for scene in drawn], dtype=torch.float32)
    ground = torch.from_numpy(np.stack([ground_colour(scene.pixels) for scene in drawn]))
    return (pixels.float(), ground), targets / 255, weights[:, None], facts


def map_loss(logits, targets, weights):
    """Weighted cross-entropy, and a Dice loss for each picture, which makes a small target count as much as a large."""
    logits = logits.float().contiguous()
    entropy = (weights * (functional.softplus(logits) - targets * logits)).mean()
    shares = logits.sigmoid()
    overlap = (shares - targets).square().sum((2, 3)) / ((shares.square() + targets.square()).sum((2, 3)) + 20)
    return entropy + overlap.mean()


def loss_of(tissue, instances, scene, targets, weights, facts):
    coarse, coarse_weights = functional.avg_pool2d(targets[:, 1:], 2), functional.avg_pool2d(weights, 2)
    # Contacts are a tiny share of the pixels, and one that is missed joins two leaves.
    coarse_weights = coarse_weights + torch.tensor([0, CONTACT_WEIGHT, 0])[:, None, None] * coarse[:, 1:2]
    scene_loss = functional.binary_cross_entropy_with_logits(scene.float(), facts)
    maps_loss = map_loss(tissue, targets[:, :1], weights) + 2 * map_loss(instances, coarse, coarse_weights)
    return maps_loss + SCENE_WEIGHT * scene_loss


def as_matrix(kernel):
    """A channels-last kernel as `[outputs, the rest]`, in the same memory."""
    return kernel.detach().permute(0, 2, 3, 1).flatten(1)


def train(network, scenes, first, last):
    """Muon for the inner 3 x 3 kernels, which it takes as matrices, and AdamW for the rest."""
    kernels = [weight for weight in network.parameters() if weight.shape[2:] == (3, 3)]
    matrices = [as_matrix(kernel) for kernel in kernels]
    others = [weight for weight in network.parameters() if weight.shape[2:] != (3, 3)]
    optimizers = [
        torch.optim.Muon(matrices, MUON_RATE, WEIGHT_DECAY, ns_steps=4, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(others, ADAM_RATE, betas=(0.9, 0.98), weight_decay=0.01, fused=True),
    ]

    def rate(step):
        """It falls to 0 over the first two stages together, and at the same slope over the third."""
        return min((step + 1) / WARM_UP, 1, (max(last, STAGES[2]) - first - step) / COOL_DOWN)

    schedules = [torch.optim.lr_scheduler.LambdaLR(optimizer, rate) for optimizer in optimizers]
    network.train(first < FIXED_STATISTICS_FROM)
    started, losses = time.process_time(), []
    for step in range(first + 1, last + 1):
        if step == FIXED_STATISTICS_FROM:
            fix_statistics(network, scenes)
        inputs, *truth = batch(scenes)
        with torch.autocast("cpu", torch.bfloat16):
            outputs = network(*inputs)
        loss = loss_of(*outputs, *truth)
        network.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(network.parameters(), 4, foreach=True)
        for matrix, kernel in zip(matrices, kernels, strict=True):
            matrix.grad = as_matrix(kernel.grad)
        for each in (*optimizers, *schedules):
            each.step()
        losses.append(loss.item())
        if step % 250 == 0:
            minutes = (time.process_time() - started) / 60
            print(f"step {step}, {minutes:.1f} core-minutes: loss {np.mean(losses[-250:]):.4f}", flush=True)


def fix_statistics(network, scenes):
    """BatchNorm's statistics depend on a batch's size of picture, so the network ends by learning with fixed ones."""
    norms = [module for module in network.modules() if isinstance(module, nn.BatchNorm2d)]
    for norm in norms:
        norm.reset_running_stats()
        norm.momentum = None  # The plain mean of all batches.
    with torch.no_grad():
        for _ in range(100):
            network(*batch(scenes)[0])
    network.eval()


class Served(nn.Module):
    """`[h, w, 3]` uint8 pixels and the ground's colour `[3]`, to `[3, h, w]` and `[2]` probabilities."""

    def __init__(self, network):
        super().__init__()
        self.network = network

    def forward(self, pixels, ground):
        tissue, instances, scene = self.network(pixels.permute(2, 0, 1)[None].float(), ground[None])
        maps = torch.cat([tissue, functional.interpolate(instances[:, :2], scale_factor=2.0, mode="bilinear")], 1)
        return maps[0].sigmoid(), scene[0].sigmoid()


def export(network, file):
    """Weights are stored as float16, which halves the file, and are computed with as float32."""
    sides = {axis: 32 * torch.export.Dim(name, min=2, max=64) for axis, name in enumerate(("rows", "columns"))}
    example = torch.zeros(192, 256, 3, dtype=torch.uint8), torch.zeros(3)
    program = torch.onnx.export(Served(network).eval(), example, dynamic_shapes=(sides, None), opset_version=18)
    model = program.model_proto
    for tensor in model.graph.initializer:
        if tensor.data_type == onnx.TensorProto.FLOAT and len(tensor.dims) == 4:
            name, half = tensor.name, onnx.numpy_helper.to_array(tensor).astype(np.float16)
            tensor.CopyFrom(onnx.numpy_helper.from_array(half, f"{name}.half"))
            model.graph.node.insert(0, onnx.helper.make_node("Cast", [tensor.name], [name], to=onnx.TensorProto.FLOAT))
    # The exporter's notes hold the paths of the machine that it ran on.
    for part in (model.graph, *model.graph.node, *model.graph.input, *model.graph.output, *model.graph.initializer):
        del part.metadata_props[:]
    del model.graph.value_info[:]
    onnx.save(model, file)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--output", type=Path, required=True)
    parser.add_argument("--work", type=Path, default=Path("runs/finder"), help="for the masks and checkpoints")
    options = parser.parse_args()
    torch.manual_seed(0)
    torch.set_num_threads(1)
    cv2.setNumThreads(1)
    photos, flowers = masked_photos(options.data, options.work / "masks"), flower_photos(options.data)
    network = FinderNetwork().to(memory_format=torch.channels_last)
    for stage, (first, last) in enumerate(itertools.pairwise(STAGES)):
        if not (checkpoint := options.work / f"step-{last}.pt").exists():
            reseed(first)
            train(network, Scenes(photos, flowers, stage), first, last)
            torch.save(network.state_dict(), checkpoint)
        network.load_state_dict(torch.load(checkpoint))
    export(network, options.output)
