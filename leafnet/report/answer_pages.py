"""The pages that `predict` and `verify` write: cards with pictures, and a table with a row for each plant."""

import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import takewhile
from pathlib import Path, PurePath
from typing import Any

from leafnet.inference.answers import Answer
from leafnet.inference.inputs import Picture
from leafnet.inference.outputs import carried_cells, carried_names
from leafnet.inference.references import References
from leafnet.inference.verify import SEPARATOR, TagCheck, count_outcomes, joined_columns
from leafnet.report.answers import Card, answer_card, check_card
from leafnet.report.page import name_of, write_page

MOST_CARDS = 100  # A page with more would be slow to open. Its table still has every row.
Photos = list[tuple[Picture, Answer]]


def write_answers_page(
    output: Path, model: str, answered: Iterable[tuple[Picture, Answer]], references: References, notes: list[str]
) -> None:
    """A row for each answer, which is a plant's where photos were pooled, and cards of the first."""
    by_key, shown = dict[object, Photos](), set[object]()
    for number, (picture, answer) in enumerate(answered):
        key = picture.pool.key if picture.pool and answer.leaf is None else number
        if len(shown) < MOST_CARDS:
            shown.add(key)
        by_key.setdefault(key, []).append((picture, answer if key in shown else replace(answer, outlines=[])))
    plants, facts = _described(list(by_key.values()))
    rows, cards = [], list[Card]()
    for photos in plants:
        picture, answer = min(photos, key=lambda photo: (photo[1].label is None, photo[1].verdict == "error"))
        name = picture.pool.name if picture.pool else picture.name
        if answer.leaf:
            name = f"{picture.name}, leaf {answer.leaf}"
        row = {facts["unit"]: name, "verdict": answer.verdict, "best name": answer.label or ""}
        rows.append(_with_photos(row | {"confidence": answer.to_brief_row()["confidence"]}, photos))
        if len(cards) < MOST_CARDS:
            cards.append(answer_card(name, photos, references))
    counts = dict(Counter(row["verdict"] for row in rows).most_common())
    values = {"counts": counts, "rows": rows, "cards": cards, "is_cut": len(cards) < len(rows), "notes": notes}
    write_page("answers.html", output, "Answers", name_of(model), **values, **facts)


def write_checks_page(
    output: Path, model: str | Path, source: str, checks: Sequence[TagCheck], references: References, notes: list[str]
) -> None:
    """A row for each plant, the worst first, and cards of those that are doubtful or have a photo that was no use."""
    plants, facts = _described([check.photos for check in checks])
    rows, doubtful = [], []
    for check in (replace(check, photos=photos) for check, photos in zip(checks, plants, strict=True)):
        row = {facts["unit"]: check.name, "outcome": check.outcome, "on the tag": check.claim}
        rows.append(_with_photos(row | {"best match": check.label or ""}, check.photos))
        if check.outcome != "agrees" or any(answer.error or answer.verdict == "unknown" for _, answer in check.photos):
            doubtful.append(check)
    cards, counts = [check_card(check, references) for check in doubtful[:MOST_CARDS]], count_outcomes(checks)
    values = {"counts": counts, "rows": rows, "cards": cards, "is_cut": len(cards) < len(doubtful), "notes": notes}
    write_page("answers.html", output, f"Tag checks of {source}", name_of(model), **values, **facts)


def _described(plants: list[Photos]) -> tuple[list[Photos], dict[str, Any]]:
    """The photos, named from the folder that holds them all; and that folder, what a row is, and the unreadable."""
    every = [photo for photos in plants for photo in photos]
    by_depth = zip(*(PurePath(picture.name).parts[:-1] for picture, _ in every), strict=False)
    shared = PurePath(*(names[0] for names in takewhile(lambda names: len(set(names)) == 1, by_depth)))
    folder = str(shared).rstrip(os.sep) + os.sep if shared.parts else ""
    unit = "plant" if any(picture.pool for picture, _ in every) else "photo"
    facts = {
        "folder": folder,
        "unit": "leaf" if any(answer.leaf for _, answer in every) else unit,
        "unreadable": sum(bool(answer.error) for _, answer in every),
    }
    renamed = [[(each._replace(name=each.name.removeprefix(folder)), said) for each, said in one] for one in plants]
    return renamed, facts


def _with_photos(row: dict[str, str], photos: Photos) -> dict[str, str]:
    """The row, then a plant's files, what is wrong with any of them, and the user's own columns."""
    files = defaultdict(list)  # By what is wrong with them.
    for picture, answer in photos:
        files[answer.error or answer.photo_note].append(picture.name)
    own = joined_columns(picture for picture, _ in photos)
    if "plant" in row:
        row["photos"] = ", ".join(picture.name for picture, _ in photos)
        row["photo note"] = SEPARATOR.join(f"{', '.join(names)}: {fault}" for fault, names in files.items() if fault)
        own = {heading: text for heading, text in own.items() if (heading.lower(), text) != ("plant", row["plant"])}
    else:
        row["photo note"] = SEPARATOR.join(files)
    return {**row, **carried_cells(own.items(), carried_names(own, row))}
