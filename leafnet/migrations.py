"""Bringing what an earlier release wrote up to the present format, once, when it is loaded.

No other code asks for a file's format. The names of files here are those of the releases that wrote them.
"""

import base64
import json
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from leafnet.decision.calibration import CONFIDENCES, Calibration
from leafnet.decision.evidence import Evidence
from leafnet.decision.held_out import HeldOut
from leafnet.decision.verdicts import PRECISION
from leafnet.errors import LeafnetError
from leafnet.files import as_written
from leafnet.tables import read_csv

FORMAT = 5
CONFIG_HEADER = "# leafnet run, format "
UNKNOWN = "(not recorded)"
RULE_BASED_FINDER = 5  # The version of the leaf finder that every model of format 3 was fitted with.
SIGNATURE_BYTES = 518


def check_format(found: object, what: object) -> None:
    if found not in range(1, FORMAT + 1):
        raise LeafnetError(f"{what} has format {found}, and this leafnet reads formats 1 to {FORMAT}. Upgrade leafnet.")


def migrate_card(card: dict[str, Any], source: object) -> None:
    """Rewrite a model card's JSON fields in place, one format at a time."""
    check_format(card.get("format"), source)
    for step in (_card_to_2, _card_to_3, _card_to_4, _card_to_5)[card["format"] - 1 :]:
        step(card)
    card["format"] = FORMAT


def _card_to_2(card: dict[str, Any]) -> None:
    if card["network"]["kind"] == "prototypes":
        card["network"]["class_tokens"] = False


def _card_to_3(card: dict[str, Any]) -> None:
    network = card["network"]
    card["preprocessing"]["find_leaves"] = False
    card.update(setup=None, trained_labels={}, held_out_hashes=[], trained_signatures="", training_views=0)
    if network["kind"] == "prototypes":
        # Only a plain ViT gave class tokens then.
        network["backbones"] = [[{"name": name, "vit_tokens_only": True}, size] for name, size in network["backbones"]]
    if calibration := card["calibration"]:
        # An answer was identified from a probability of 0.8, if no other class reached the short list's floor.
        precisions = np.where(CONFIDENCES >= 0.8, np.maximum(CONFIDENCES, PRECISION), 0).tolist()
        calibration.update(precisions=precisions, rival_limit=calibration["shortlist_floor"], leaf_correlation=1.0)


def _card_to_4(card: dict[str, Any]) -> None:
    preprocessing = card["preprocessing"]
    # A frozen model kept its set-up only if most of what it learnt were leaves that had been cut out.
    if card["network"]["kind"] == "prototypes" and card["setup"] is None:
        preprocessing["find_leaves"] = False
    card["finder_version"] = RULE_BASED_FINDER if preprocessing["find_leaves"] else None

    if card["network"]["kind"] == "prototypes" and not card["training_views"]:  # It was fitted before format 3.
        card["training_views"] = card["network"]["views"]
        card["trained_labels"] = {digest: card["trained_labels"].get(digest, []) for digest in card["trained_hashes"]}

    calibration = card["calibration"] = card["calibration"] or {}
    for name in ("coverage", "shortlist_floor"):
        calibration.pop(name, None)
    if calibration.get("leaf_correlation") != 1:  # Anything else was assumed, and not measured.
        calibration["leaf_correlation"] = None

    # Signatures were listed apart from the hashes, in the same order but without repeats.
    packed, hashes = base64.b64decode(card.pop("trained_signatures")), card["trained_hashes"]
    signatures = [packed[start : start + SIGNATURE_BYTES] for start in range(0, len(packed), SIGNATURE_BYTES)]
    owners = hashes if len(signatures) == len(hashes) else [f"picture {row}" for row in range(len(signatures))]
    signed = {owner: base64.b64encode(each).decode() for owner, each in zip(owners, signatures, strict=True)}
    card["trained_hashes"] = dict.fromkeys(hashes, "") | signed
    card["held_out_hashes"] = dict.fromkeys(card["held_out_hashes"], "")


def _card_to_5(card: dict[str, Any]) -> None:
    if card["preprocessing"]["find_leaves"]:
        card["preprocessing"].setdefault("blades", False)
    if card["network"].get("leaf_pooling"):
        card["network"].setdefault("blades", False)


def migrate_checkpoint(
    card: dict[str, Any], settings: dict[str, Any], held_out: HeldOut | None, file: Path
) -> HeldOut | None:
    """Rewrite an earlier checkpoint's card and `LeafClassifier` settings in place, and return its held-out scores."""
    found = card["format"]
    migrate_card(card, file)
    if found <= 3:
        held_out = _read_run_folder(card, settings, file, found)
    # Up to format 4, only this caveat says that the backbone had learnt some of the photos, and not which.
    if held_out and any(text.startswith("The backbone comes from") for text in card["calibration"].get("caveats", [])):
        return held_out.without_hashes(set(held_out.hashes))
    return held_out


def _read_run_folder(card: dict[str, Any], settings: dict[str, Any], file: Path, found: int) -> HeldOut | None:
    """Formats 1 to 3 left some of all three to the run folder, which is read if the checkpoint is still in it."""
    run = file.resolve().parent.parent
    config = run / "config.yaml"
    is_in_run = config.is_file() and config.read_bytes().startswith(CONFIG_HEADER.encode())
    if "criterion" not in settings:
        settings.update(_earlier_settings(card["network"], read_config(config) if is_in_run else None) | settings)
    if not (is_in_run and card["trained_labels"] and (run / "split.csv").exists()):
        return None
    try:
        split = read_csv(run / "split.csv")
        training = [row for row in split if row["split"] == "train"]
        hashes = {row["path"]: row["hash"] for row in training}
    except LeafnetError, KeyError:
        return None  # A spreadsheet may have saved the table. The model itself is whole without it.
    if found < 3 and set(hashes.values()) == card["trained_labels"].keys():
        for row in training:
            card["trained_labels"][row["hash"]].append(row["label"])
        card["held_out_hashes"] = {row["hash"]: "" for row in split if row["hash"] not in card["trained_labels"]}
    if file.name == "last.ckpt" and (scores := run / "cross_validation.npz").exists():
        return _earlier_held_out(scores, hashes, card["calibration"])
    return None


def _earlier_settings(network: dict[str, Any], config: dict[str, Any] | None) -> dict[str, Any]:
    if config:
        return config["model"]
    if network["kind"] == "prototypes":
        return {"frozen": {"views": network["views"]}}
    return dict.fromkeys(["criterion", "optimizer", "scheduler"], UNKNOWN)


def _earlier_held_out(file: Path, hashes: dict[str, str], calibration: dict[str, Any]) -> HeldOut | None:
    try:
        with np.load(file) as arrays:
            evidence = Evidence.of(arrays["logits"], arrays["similarity"])
            digests = np.array([hashes[as_written(path)] for path in arrays["paths"].tolist()])
            held_out = HeldOut(evidence, arrays["labels"], arrays["paths"], digests, arrays["groups"])
    except ValueError, KeyError, EOFError, zipfile.BadZipFile:
        return None  # The model itself is whole without them.
    # The card's temperature was sharpened for the final model. The folds' scores are scaled to give their own.
    scale = calibration.get("temperature", 1.0) / Calibration.fit(held_out).temperature
    held_out.evidence = evidence._replace(logits=evidence.logits * scale)
    return held_out


def read_config(file: Path) -> dict[str, Any]:
    """A run's config.yaml."""
    text = file.read_text(encoding="utf-8")
    try:
        check_format(found := int(text.splitlines()[0].removeprefix(CONFIG_HEADER)), file.parent)
        config = yaml.safe_load(text)
    except (ValueError, yaml.YAMLError) as error:
        raise LeafnetError(f"{file} is damaged ({error}). Undo any edit to it.") from error
    if found == 1 and (frozen := config["model"].get("frozen")):
        frozen.update(class_tokens=False, view_budget=None, relighting=0.0)
    config.setdefault("parent", None)
    return config


def read_split(file: Path, config: Path) -> list[dict[str, str]]:
    """A run's split.csv. Up to format 3, a named sitting took the place of the plant in its `group` column."""
    rows = read_csv(file)
    if rows and "sitting" not in rows[0] and read_config(config)["data"].get("init_args", {}).get("sitting_by"):
        return [{name: cell for name, cell in row.items() if name != "group"} for row in rows]
    return rows


def read_results(file: Path) -> dict[str, Any]:
    """A run's results.json."""
    try:
        results = json.loads(file.read_bytes())
    except ValueError as error:
        raise LeafnetError(f"{file} is damaged. Delete it, and run `leafnet fit` again.") from error
    check_format(results.get("format"), file)
    if "val" in results:  # Formats 1 and 2 kept only the accuracy of the validation images.
        results["val"].setdefault("ranks", [])
    return results
