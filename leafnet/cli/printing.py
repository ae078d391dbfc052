"""Tables and results for the terminal."""

import itertools
import re
import shutil
import sys
import textwrap
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

LATEX_ESCAPES = str.maketrans(
    {sign: rf"\{sign}" for sign in "&%$#_{}"}
    | {sign: f"{{{sign}}}" for sign in "[]*"}  # At the start of a row, they would be arguments of the line break.
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": "$<$", ">": "$>$", "|": "$|$", "±": r"$\pm$"}
)


class Bold(str):
    """A cell that Markdown and LaTeX tables set in bold."""


def printable(cell: object) -> str:
    """Text as it is, except that a name cannot send control codes to the terminal."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f]", lambda code: repr(code[0])[1:-1], "" if cell is None else str(cell))


def wrapped(text: str, indent: str = "") -> str:
    """A sentence broken between words for a terminal. In a log file it stays on one line, to be searched for."""
    if not sys.stdout.isatty():
        return indent + printable(text)
    width = min(shutil.get_terminal_size().columns - 1, 100)
    lines = textwrap.wrap(printable(text), width - len(indent) - 2, break_long_words=False, break_on_hyphens=False)
    return indent + f"\n{indent}  ".join(lines)


def text_table(rows: Sequence[Mapping[str, Any]], indent: str = "") -> str:
    lines = [list(map(printable, line)) for line in _lines(rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join(indent + "  ".join(map(str.ljust, line, widths, strict=True)).rstrip() for line in lines)


def text_lines(rows: Iterable[Mapping[str, Any]], block: int = 200) -> Iterator[str]:
    """`text_table` for rows that are still coming. Each block of them is lined up, under the one heading."""
    rest, is_first = iter(rows), True
    while some := list(itertools.islice(rest, block)):
        yield from text_table(some).split("\n")[0 if is_first else 1 :]
        is_first = False


def markdown_table(rows: Sequence[Mapping[str, Any]]) -> str:
    def cell(value: object) -> str:
        text = re.sub(r"([\\|<>*`\[\]])", r"\\\1", printable(value))
        return f"**{text}**" if isinstance(value, Bold) else text

    head, *body = ("| " + " | ".join(map(cell, line)) + " |" for line in _lines(rows))
    return "\n".join([head, "|---" * len(_lines(rows)[0]) + "|", *body])


def latex_table(rows: Sequence[Mapping[str, Any]]) -> str:
    """A `tabular` for the booktabs package, with the first column on the left and the others on the right."""

    def cell(value: object) -> str:
        text = re.sub(r"(?<!\S)-(?=\d)", "$-$", printable(value).translate(LATEX_ESCAPES))
        return rf"\textbf{{{text}}}" if isinstance(value, Bold) else text

    head, *body = (" & ".join(map(cell, line)) + r" \\" for line in _lines(rows))
    begin = rf"\begin{{tabular}}{{l{'r' * (len(_lines(rows)[0]) - 1)}}}"
    return "\n".join([begin, r"\toprule", head, r"\midrule", *body, r"\bottomrule", r"\end{tabular}"])


def _lines(rows: Sequence[Mapping[str, Any]]) -> list[list[Any]]:
    """The heading and each row, as cells."""
    names = list(dict.fromkeys(name for row in rows for name in row))
    return [names, *([row.get(name) for name in names] for row in rows)]


def print_results(results: Mapping[str, Any], is_experiment: bool = False) -> None:
    """An experiment gets the field's terms, and none of the notes on relying on the model, which its report has."""
    from leafnet.results import (
        PARTS,
        PLAIN_NAMES,
        TECHNICAL_NAMES,
        accuracy_rows,
        score_notes,
        sitting_note,
        verdict_rows,
    )

    for part, title in PARTS.items():
        if (scores := results.get(part)) is None:
            continue
        if not scores["ranks"]:
            print(f"{title}: {scores['accuracy']:.2%}")
            continue
        print(f"{title}, {scores['count']:,} images{' (optimistic)' if scores.get('optimistic') else ''}:")
        if scores["count"]:
            print(text_table(accuracy_rows(scores, TECHNICAL_NAMES if is_experiment else PLAIN_NAMES), indent="  "))
        for note in score_notes(results, part):
            print(wrapped(note, indent="  "))
    verdicts = results.get("verdicts", {})
    if not is_experiment and any(found["count"] for found in verdicts.values()):
        print("How sure the answers were:", text_table(verdict_rows(verdicts), indent="  "), sep="\n")
    if not results.keys() & PARTS.keys():
        print("No held-out image was scored, so there is no score.")
    if selected := results.get("selected"):
        print("The run's model is {file}: epoch {epoch}, which had the best {monitor}.".format(**selected))
    if best := results.get("best_test_epoch"):
        print(f"Best test epoch, optimistic and not the saved model: {best['accuracy']:.2%} in epoch {best['epoch']}")
    if not is_experiment and (note := sitting_note(results)):
        print(wrapped(f"Note: {note}"))
    for warning in results.get("warnings", []):
        print(wrapped(f"Warning: {warning}"))
    for note in [] if is_experiment else results.get("calibration", {}).get("notes", []):
        print(wrapped(f"Note: {note}"))
