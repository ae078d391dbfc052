"""Bringing what an earlier release wrote up to the present format, once, when it is loaded."""

from typing import Any

from leafnet.errors import LeafnetError

FORMAT = 4
RULE_BASED_FINDER = 5  # The version of the leaf finder that every model of format 3 was fitted with.


def check_format(found: object, what: object) -> None:
    if found not in range(1, FORMAT + 1):
        raise LeafnetError(f"{what} has format {found}, and this leafnet reads formats 1 to {FORMAT}. Upgrade leafnet.")


def migrate_card(card: dict[str, Any], source: object) -> None:
    """Rewrite a model card's JSON fields in place, one format at a time."""
    check_format(found := card.pop("format", None), source)
    for step in (_card_to_2, _card_to_3, _card_to_4)[found - 1 :]:
        step(card)


def _card_to_2(card: dict[str, Any]) -> None:
    if card["network"]["kind"] == "prototypes":
        card["network"]["class_tokens"] = False


def _card_to_3(card: dict[str, Any]) -> None:
    network = card["network"]
    if network["kind"] == "prototypes":  # Only a plain ViT gave class tokens then.
        network["backbones"] = [[{"name": name, "vit_tokens_only": True}, size] for name, size in network["backbones"]]
    card["preprocessing"]["find_leaves"], card["setup"] = False, None


def _card_to_4(card: dict[str, Any]) -> None:
    preprocessing = card["preprocessing"]
    # A frozen model kept its set-up only if most of what it learnt were leaves that had been cut out.
    if card["network"]["kind"] == "prototypes" and card["setup"] is None:
        preprocessing["find_leaves"] = False
    card["finder_version"] = RULE_BASED_FINDER if preprocessing["find_leaves"] else None
