"""The sentences that open a report: what a curator would tell someone who must rely on the model."""

import math
from typing import Any

from leafnet.decision.verdicts import PRECISION
from leafnet.errors import listing
from leafnet.report.numbers import RunNumbers
from leafnet.results import count_verdicts

KINDS = {"test": "test", "val": "validation", "cross_validation": "cross-validated"}
FEW_IMAGES = 5  # The guide asks for this many of each class.


def summary(numbers: RunNumbers) -> dict[str, str]:
    """A paragraph for each question, by its heading."""
    classes = numbers.per_class()
    scored = [row for row in classes if row["scored"]]
    weakest = sorted(scored, key=lambda row: (row["right"] / row["scored"], -row["scored"]))
    failing = [row for row in weakest if 2 * row["right"] < row["scored"]]
    if not scored:
        answers = {
            "How often it is right": "This model has no test score. To get one, run leafnet test with --output on "
            "images of its classes that it has not learnt, and report that folder."
        }
    else:
        answers = {
            "How often it is right": _accuracy(numbers),
            "What can be accepted": _accepted(numbers),
            "What it cannot name": _weak_classes(weakest, failing, len(classes)),
        }
    return answers | {"What to photograph next": _next_photos(numbers, classes, failing)}


def _accuracy(numbers: RunNumbers) -> str:
    results, scores, part = numbers.results, numbers.scores, numbers.part
    text = f"{scores['accuracy']:.0%} of {scores['count']:,} {KINDS[part]} images were named rightly. "
    if part == "cross_validation":
        unseen = "sitting" if results["data"].get("sittings") else "plant" if scores.get("grouped") else "image"
        text += f"There was no separate test: each training {unseen} was hidden in turn, and named from the others. "
    elif not _is_flattered(numbers):
        text += "The model had not learnt them. "
    if _is_flattered(numbers):
        text += "That flatters it, for the reason that is given below."
    else:
        text += "On more images like them, expect {:.0%} to {:.0%}.".format(*scores["interval"])
    if part == "test" and "cross_validation" in results and not _is_flattered(numbers):
        text += f" Cross-validation within the training images gave {results['cross_validation']['accuracy']:.0%}"
        text += {
            1: ". Rely on the test: its images seem to differ from those, as they would on another day or camera.",
            0: ", which agrees with the test.",
            -1: ". It can fall short of the test, since it learns from only some of the plants at a time.",
        }[_cross_validation_gap(numbers)]
    return text


def _is_flattered(numbers: RunNumbers) -> bool:
    """Whether the scored images share pictures, plants or sittings with those that were learnt."""
    overlaps = (each for each in numbers.results["warnings"] if each.startswith("Overlap"))
    return bool(numbers.scores.get("optimistic")) or any(f" {numbers.part} images " in each for each in overlaps)


def _cross_validation_gap(numbers: RunNumbers) -> int:
    """1 if the cross-validated accuracy is above the headline's by more than chance, -1 if below, and else 0."""
    if not numbers.predictions or "cross_validation" not in numbers.results:
        return 0
    scores, within = numbers.scores, numbers.results["cross_validation"]
    return int(_exceeds(within, scores)) - int(_exceeds(scores, within))


def _exceeds(first: dict[str, Any], second: dict[str, Any]) -> bool:
    """Whether Newcombe's 95% interval for the difference of two accuracies is above 0."""
    margin = math.hypot(first["accuracy"] - first["interval"][0], second["interval"][1] - second["accuracy"])
    return first["accuracy"] - second["accuracy"] > margin


def _accepted(numbers: RunNumbers) -> str:
    total, identified = len(numbers.predictions), count_verdicts(numbers.predictions)["identified"]
    count, right = identified["count"], identified["right"]
    if new := numbers.scores.get("new_classes"):  # These have no accuracy, but any name that one was given is wrong.
        total, count = total + new["count"], count + new["verdicts"].get("identified", 0)
    if not count:
        return "No answer was sure enough for the verdict “identified”, so each one needs a check by eye."
    text = f"Counting {new['count']:,} images of classes that the model lacks, " if new else ""
    text += f"{count:,} of the {total:,} answers ({count / total:.0%}) had the verdict “identified”, "
    if right < PRECISION * count:
        return text + f"but only {right:,} of those were right, short of the {PRECISION:.0%} intended. Check them too."
    if _is_flattered(numbers):
        return text + f"and {right:,} of those were right. That is flattered too: test on other photos to rely on it."
    text += f"and can be accepted as they are: {right:,} of {count:,} had the right name."
    return text + (" The others need more leaves of the plant, or a check by eye." if count < total else "")


def _weak_classes(weakest: list[dict[str, Any]], failing: list[dict[str, Any]], classes: int) -> str:
    def described(row: dict[str, Any]) -> str:
        taken = f", most often taken for {row['taken_for']}" if row["taken_for"] else ""
        return f"{row['name']} ({row['right']} of {row['scored']} right{taken})"

    if failing:
        text = f"It was wrong more often than right for {len(failing):,} of the {classes:,} classes: "
        text += f"{listing(map(described, failing), 3)}."
    elif weakest[0]["right"] < weakest[0]["scored"]:
        text = (
            f"Each class that was scored was right at least half of the time. The weakest is {described(weakest[0])}."
        )
    else:
        text = "It made no mistake in any class that was scored."
    if unscored := classes - len(weakest):
        text += f" Nothing is known of {unscored:,} of the classes, for which no image was scored."
    return text


def _next_photos(numbers: RunNumbers, classes: list[dict[str, Any]], failing: list[dict[str, Any]]) -> str:
    """The two most pressing things."""
    wanted = []
    if _cross_validation_gap(numbers) > 0:
        wanted.append("Add images of every class that are taken as the test images were, and fit again.")
    if failing:
        names = dict.fromkeys(name for row in failing[:3] for name in (row["name"], row["taken_for"]) if name)
        wanted.append(f"Photograph more plants of {listing(names, 6)}.")
    if few := [row["name"] for row in sorted(classes, key=lambda row: row["trained"]) if row["trained"] < FEW_IMAGES]:
        names_text = "every class" if len(few) == len(classes) else listing(few)
        wanted.append(f"Bring {names_text} up to at least {FEW_IMAGES} training images.")
    return " ".join(wanted[:2]) or "Photograph other plants on another day, and test the model on them."
