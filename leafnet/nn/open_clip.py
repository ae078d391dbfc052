"""The image tower of an open_clip model, such as BioCLIP, described as a timm network. open_clip is not needed."""

from typing import Any

from timm.data import OPENAI_CLIP_MEAN, OPENAI_CLIP_STD
from torch import Tensor

from leafnet.errors import LeafnetError, listing

CONFIG_FILE = "open_clip_config.json"
WEIGHT_FILES = ("open_clip_model.safetensors", "open_clip_pytorch_model.bin")

# open_clip's defaults for the settings that timm's CLIP transformer can follow.
VIT_SETTINGS = {"layers": 12, "width": 768, "head_width": 64, "mlp_ratio": 4.0, "patch_size": 16}
# These change nothing in the features of a tower in evaluation mode.
IGNORED_SETTINGS = ("image_size", "patch_dropout", "output_tokens", "final_ln_after_pool")
STANDARD_VALUES = {"pool_type": "tok", "pos_embed_type": "learnable"}


def image_tower(config: dict[str, Any]) -> dict[str, Any]:
    """The fields of an `Architecture`, from the contents of open_clip_config.json.

    The tower ends before its projection into the space that it shares with text.

    >>> image_tower({"model_cfg": {"vision_cfg": {"width": 1024, "layers": 24, "patch_size": 14}}})["options"]
    {'embed_dim': 1024, 'depth': 24, 'num_heads': 16, 'mlp_ratio': 4.0, 'patch_size': 14}
    """
    vision, preprocessing = config["model_cfg"]["vision_cfg"], config.get("preprocess_cfg", {})
    normalisation = {
        "mean": list(preprocessing.get("mean", OPENAI_CLIP_MEAN)),
        "std": list(preprocessing.get("std", OPENAI_CLIP_STD)),
    }
    if model := vision.get("timm_model_name"):
        options = dict(vision.get("timm_model_kwargs") or {})
        if vision.get("timm_pool") in ("avg", "token", "map"):  # The others are layers of open_clip's own.
            options["global_pool"] = vision["timm_pool"]
        return {"model": model, "options": options, **normalisation}

    known = (*VIT_SETTINGS, *IGNORED_SETTINGS)
    unsupported = [
        key for key, value in vision.items() if key not in known and value and value != STANDARD_VALUES.get(key)
    ]
    vit = VIT_SETTINGS | vision
    if not isinstance(vit["layers"], int):
        unsupported.append("CLIP's modified ResNet")
    if unsupported:
        raise LeafnetError(
            f"This open_clip tower uses {listing(unsupported)}, which leafnet cannot build. From Python, load it "
            "with open_clip and give its `visual` module as the backbone."
        )
    options = {
        "embed_dim": vit["width"],
        "depth": vit["layers"],
        "num_heads": vit["width"] // vit["head_width"],
        "mlp_ratio": vit["mlp_ratio"],
        "patch_size": vit["patch_size"],
    }
    if config["model_cfg"].get("quick_gelu"):
        options["act_layer"] = "quick_gelu"
    return {"model": "vit_base_patch16_clip_224", "options": options, **normalisation}


def tower_weights(state: dict[str, Tensor]) -> dict[str, Tensor]:
    """A tower that is a timm network, under its own keys. timm renames those of open_clip's transformer itself."""
    prefix = "visual.trunk."
    return {key.removeprefix(prefix): value for key, value in state.items() if key.startswith(prefix)} or state
