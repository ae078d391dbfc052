"""`leafnet inspect`, `report`, `synonyms` and `recipes`."""

import argparse
import sys
from pathlib import Path
from typing import Any

from leafnet.cli.printing import printable, text_table, wrapped
from leafnet.errors import LeafnetError


def recipes(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser("leafnet recipes", description="List the shipped recipes, or print one.")
    parser.add_argument("name", nargs="?", help="a recipe to print")
    name = parser.parse_args(arguments).name

    from leafnet.recipes import find_config, shipped

    if name:
        print(find_config(name).read_text(encoding="utf-8"), end="")
    else:
        print(text_table([{"recipe": name, "what it is": summary} for name, summary in shipped().items()]))


def report(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser("leafnet report", description="Write one self-contained HTML page about a model.")
    parser.add_argument("run", type=Path, help="a finished run's folder, or the --output folder of test or enroll")
    parser.add_argument("--output", type=Path, help="the page; by default, report.html in that folder")
    options = parser.parse_args(arguments)

    from leafnet.report.run_report import write_report
    from leafnet.runs import RunFolder

    print(f"Report: {write_report(RunFolder(options.run.expanduser()), options.output)}")


def synonyms(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(
        "leafnet synonyms",
        description="List the pairs of classes that their leaves do not tell apart, and the training plants that do "
        "not fit their own class. `leafnet report` shows both with pictures.",
    )
    parser.add_argument("run", help="a run of quick.yaml or best.yaml, or a model from `leafnet enroll`")
    parser.add_argument("--output", type=Path, help="a .csv, .xlsx or .json file for the pairs")
    parser.add_argument("--off_types", type=Path, help="a .csv, .xlsx or .json file for the plants")
    options = parser.parse_args(arguments)

    from leafnet.inference.outputs import check_table_file, write_table
    from leafnet.inference.synonyms import CAUTION, SCALE, OffType, Pair, synonyms

    if options.output and options.off_types and options.output.resolve() == options.off_types.resolve():
        raise LeafnetError("--output and --off_types are two tables. Give each its own file.")
    for option in ("output", "off_types"):
        if file := getattr(options, option):
            check_table_file(file, option=f"--{option}")
    found = synonyms(options.run)
    pairs, plants = [pair.to_row() for pair in found.pairs], [plant.to_row() for plant in found.off_types]
    _print_some(
        "The closest pairs of classes", pairs, ["first", "second", "finding", "separation", "low", "high", "note"]
    )
    print(wrapped(SCALE, indent="  "))
    _print_some("Plants that do not fit their class", plants, ["plant", "label", "finding"])
    for note in [*found.notes, CAUTION]:
        print(wrapped(f"Note: {note}"))
    for file, rows, columns in ((options.output, pairs, Pair.COLUMNS), (options.off_types, plants, OffType.COLUMNS)):
        if file:
            write_table(file, rows, columns)
            print(f"Saved in {file}.")


def _print_some(title: str, rows: list[dict[str, Any]], columns: list[str], most: int = 15) -> None:
    shown = [{name: row[name] for name in columns if row[name] != ""} for row in rows[:most]]
    print(f"{title}:", text_table(shown, indent="  ") if shown else "  None were found.", sep="\n")
    if len(rows) > most:
        print(f"  and {len(rows) - most:,} more")


def inspect(arguments: list[str]) -> int:
    description = "Look for faults in a data set. It is only read. The exit status is 1 if `fit` would refuse it."
    parser = argparse.ArgumentParser("leafnet inspect", description=description)
    parser.add_argument("root", metavar="DIR", type=Path, help="class folders, a folder with labels.csv, or a table")
    for name, meaning in {
        "levels": "the nested folders or rank columns, coarsest first",
        "group_by": "the column or folder level that names a plant or photo",
        "sitting_by": "the column or folder level that names the day or camera",
        "path_column": "the table's column of image paths",
        "split_column": "the table's column of train, val and test",
        "label_pattern": "a regular expression that finds the class in a file's name",
        "encoding": "the table's text encoding",
    }.items():
        parser.add_argument(f"--{name}", f"--data.{name}", help=meaning, default=argparse.SUPPRESS)
    parser.add_argument("--backbone", default="convnext_tiny.fb_in22k", help="finds wrong labels; 'none' skips that")
    parser.add_argument("--weights", help="a local file of the backbone's weights")
    parser.add_argument("--output", type=Path, help="a .html page (default: in runs/), or a .json file of everything")
    options = vars(parser.parse_args(arguments))
    output, backbone = options.pop("output"), options.pop("backbone")
    if output and output.suffix.lower() not in (".html", ".json"):
        raise LeafnetError(f"--output {output} should end in .html or .json.")

    from leafnet.audit.inspection import REMEDIES, inspect_data
    from leafnet.overwrite import check_overwrite
    from leafnet.runs import RunFolder

    if output:
        check_overwrite(output)
    found = inspect_data(backbone=None if backbone == "none" else backbone, **options)
    for line in found.summary():
        print(printable(line))
    for heading, lines in found.problems().items():
        more = [f"and {len(lines) - 15} more"] if len(lines) > 15 else []
        print(f"\n{heading}:", *map(printable, lines[:15] + more), f"What to do: {REMEDIES[heading]}", sep="\n  ")
    print(f"\n{found.verdict()}", file=sys.stdout if found.can_be_fitted else sys.stderr)
    print(f"In full: {found.write(output or RunFolder.fresh('inspect').path / 'inspection.html')}")
    return 0 if found.can_be_fitted else 1
