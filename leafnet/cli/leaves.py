"""`leafnet leaves`."""

import argparse
import sys
from pathlib import Path

from leafnet.cli.printing import printable

MOST_NOTES = 15


def leaves(arguments: list[str]) -> int:
    description = "Find, crop and measure the leaves in photos. The exit status is 1 if a photo cannot be read."
    parser = argparse.ArgumentParser("leafnet leaves", description=description)
    parser.add_argument("inputs", nargs="+", metavar="PATH", help="images, folders or tables")
    parser.add_argument("--output", type=Path, required=True, metavar="DIR", help="a new or empty folder")
    parser.add_argument("--px_per_cm", type=float, metavar="N", help="the scale; by default, a scanner's own")
    parser.add_argument("--path_column", default="path", help="a table's column of image paths")
    parser.add_argument("--encoding", default="utf-8-sig", help="a table's text encoding")
    options = parser.parse_intermixed_args(arguments)

    from leafnet.data.readers.crops import PAGE, TABLE
    from leafnet.report.leaf_folder import crop_leaves

    folder = crop_leaves(**vars(options))
    notes = [f"{sheet.source}: {'; '.join(sheet.notes)}." for sheet in folder.sheets if sheet.notes]
    if len(notes) > MOST_NOTES:
        notes[MOST_NOTES:] = [f"The page has notes on {len(notes) - MOST_NOTES:,} more."]
    places = [f"Measurements: {folder.path / TABLE}", f"Outlines: {folder.path / PAGE}"]
    for line in [*folder.warnings, *notes, *folder.summary(), *places]:
        print(printable(line))
    failed = [sheet for sheet in folder.sheets if sheet.error]
    for sheet in failed:
        print(printable(f"leafnet: {sheet.source} could not be read: {sheet.error}"), file=sys.stderr)
    return 1 if failed else 0
