"""`leafnet compare`: a comparison's rows laid out as a paper's tables."""

import argparse
import sys
from typing import Any

from leafnet.cli.printing import Bold, latex_table, markdown_table, printable, text_table, wrapped
from leafnet.report.compare import DISTANCE, IN_RANKS, TOP_1, Comparison, Row, column
from leafnet.tables import csv_text

# Figures that stand beside a method's score, where it has them.
BESIDE = ("best test epoch (optimistic)", "published")
BY_FREQUENCY = ("rare classes", "common classes")


def compare(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(
        "leafnet compare", description="Make a table of methods by data sets, and set each method against a baseline."
    )
    parser.add_argument("runs", nargs="+", metavar="RUN", help="a run, or a folder with runs at any depth")
    parser.add_argument("--baseline", metavar="METHOD", help="a name from the table; by default, the first")
    parser.add_argument(
        "--best_on_val",
        metavar="OPTION",
        action="extend",
        type=lambda text: text.split(","),
        default=[],
        help="a tuned option, such as model.optimizer.lr: each method keeps its best value on validation images",
    )
    parser.add_argument("--ranks", action="store_true", help="test each coarser rank and the mistakes' severity too")
    parser.add_argument("--format", choices=["text", "markdown", "latex", "csv"], default="text")
    options = parser.parse_intermixed_args(arguments)

    comparison = Comparison.of(options.runs, options.best_on_val, options.baseline, options.ranks)
    if options.format == "csv":
        print(csv_text(comparison.rows).replace("\r\n", "\n"), end="")
        print(*map(printable, comparison.notes), sep="\n", file=sys.stderr)
        return
    scores = score_table(comparison, options.ranks)
    tables = list(filter(None, [scores, difference_table(comparison)]))
    notes = [*legend(comparison), *comparison.notes]
    if options.format == "latex":
        print(*map(latex_table, tables), "\n".join(f"% {printable(note)}" for note in notes), sep="\n\n")
    elif options.format == "markdown":
        print(*map(markdown_table, [*tables, [{"notes": note} for note in notes]]), sep="\n\n")
    else:
        for row in scores:
            row |= {name: f"{cell} *" for name, cell in row.items() if isinstance(cell, Bold)}
        print(*map(text_table, tables), "\n".join(map(wrapped, notes)), sep="\n\n")


def _figure(measure: str, value: float, sign: str = "") -> str:
    return f"{value:{sign}.{3 if measure in IN_RANKS else 2}f}"


def score_table(comparison: Comparison, by_frequency: bool) -> list[Row]:
    """A row for each method, baseline first, and a column for each data set and measure. Its best is `Bold`."""
    methods = [row[key] for key in ("baseline", "method") for row in comparison.rows if key in row]
    table: dict[str, dict[str, Any]] = {method: {"method": method} for method in methods}
    for data in dict.fromkeys(row["data"] for row in comparison.rows):
        for measure in (*comparison.measures, *(BY_FREQUENCY if by_frequency else ()), *BESIDE):
            rows = [row for row in comparison.rows if row["data"] == data and row.get(measure) is not None]
            if not rows:
                continue
            heading = data if measure == TOP_1 else f"{data}, {measure}"
            for line in table.values():
                line[heading] = ""
            best = (min if measure in IN_RANKS else max)(row[measure] for row in rows)
            for row in rows:
                figures = [value for value in (row[measure], row.get(column(measure, "sd"))) if value is not None]
                cell = " ± ".join(_figure(measure, value) for value in figures)
                is_best = row[measure] == best and len(rows) > 1 and measure not in BESIDE
                table[row["method"]][heading] = Bold(cell) if is_best else cell
    return list(table.values())


def difference_table(comparison: Comparison) -> list[Row]:
    """A row for each method, data set and measure that has a baseline."""
    table = []
    for row in sorted(comparison.rows, key=lambda row: [each["data"] for each in comparison.rows].index(row["data"])):
        for measure in (measure for measure in comparison.measures if column(measure, "outcome") in row):
            line = {"data": row["data"], "method": row["method"], "against": row["baseline"]}
            if len(comparison.measures) > 1:
                line["measure"] = measure
            if column(measure, "difference") in row:
                keys = (column(measure, f"difference{end}") for end in ("", " low", " high"))
                mean, low, high = (_figure(measure, row[key], "+") for key in keys)
                line |= {"difference": mean, "95% interval": f"{low} to {high}"}
            table.append(line | {"outcome": row[column(measure, "outcome")]})
    return table


def legend(comparison: Comparison) -> list[str]:
    rows, notes = comparison.rows, ["Figures are percentages: the mean and standard deviation of the runs."]
    if any("baseline" in row for row in rows):
        notes.append("The best is marked. A difference is paired by image, and its interval allows for the runs too.")
    if DISTANCE in comparison.measures:
        notes.append(
            "Taxonomic distance is the mean number of ranks at which an answer is wrong, and mistake severity the "
            "same over the mistakes alone. They are not percentages, and lower is better."
        )
    for data in dict.fromkeys(row["data"] for row in rows):
        images, runs = (sorted({row[key] for row in rows if row["data"] == data}) for key in ("images", "runs"))
        notes.append(
            f"{data}: {' or '.join(map('{:,}'.format, images))} images scored, and {' or '.join(map(str, runs))} "
            f"run{'s' * (runs != [1])} of each method."
        )
    return notes
