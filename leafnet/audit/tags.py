"""Checking a collection's tags, from a table or folder to a table or page."""

import os
import warnings
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path

from leafnet.data.readers.naming import PLANT_HEADERS
from leafnet.decision.verdicts import ERROR_RATE
from leafnet.errors import listing
from leafnet.inference.claims import read_claims
from leafnet.inference.identifier import Identifier
from leafnet.inference.inputs import Picture, PoolBy
from leafnet.inference.outputs import write_table
from leafnet.inference.references import References
from leafnet.inference.verify import TagCheck, check_tags
from leafnet.report.answer_pages import write_checks_page
from leafnet.report.answers import check_output, is_page
from leafnet.tables import column_key, columns_of
from leafnet.taxonomy import loose_name


def verify(
    model: str | Path,
    photos: str | os.PathLike[str],
    pool_by: PoolBy = None,
    output: str | Path | None = None,
    claim_column: str | None = None,
    error_rate: float = ERROR_RATE,
    path_column: str = "path",
    encoding: str = "utf-8-sig",
    device: str | None = None,
    on_note: Callable[[str], object] = warnings.warn,
) -> list[TagCheck]:
    """What `leafnet verify` does: test each plant's tag against its leaves. The worst come first.

    Args:
        model: A run folder, a checkpoint or an exported file.
        photos: A table of photos and tags, a folder with labels.csv, or folders that are named as the tags.
        pool_by: What makes photos one plant: `folder`, or a table's columns. Without it, each photo is checked alone.
        output: A .csv, .xlsx, .html or .json file to write.
        claim_column: The table's column of tags. By default, its class column.
        error_rate: How often a true tag may be contradicted.
        on_note: Takes each note on the model and the inputs. By default they are warnings.

    Example:
        for check in verify("runs/vines", "orchard.xlsx", pool_by="plant", output="checks.html"):
            print(check.name, check.claim, check.outcome, check.reason)
    """
    output = Path(output).expanduser() if output else None
    if output:
        check_output(output, [photos])
    identifier = Identifier(model, device)
    pictures, claims, notes = read_claims(photos, identifier.taxonomy, pool_by, claim_column, path_column, encoding)
    notes = [*identifier.notes, *notes]
    checks = check_tags(identifier, pictures, claims, error_rate, notes.append)
    notes += _pooling_notes(pictures, claims, pool_by)
    if any(check.outcome == "contradicts" for check in checks):
        notes.append(
            f"Leaves suggest, and do not prove: up to {100 * error_rate:g}% of true tags are contradicted by chance. "
            "Look at a plant before you change its tag."
        )
    if output and is_page(output):
        write_checks_page(output, model, Path(photos).name, checks, References.open(model, identifier.engine), notes)
    elif output:
        rows = [check.to_row() for check in checks]
        write_table(output, rows, columns_of(rows))
    for note in notes:
        on_note(note)
    return checks


def _pooling_notes(pictures: Sequence[Picture], claims: Sequence[str], pool_by: PoolBy) -> list[str]:
    if not pool_by:
        plants = [heading for heading, _ in pictures[0].cells if column_key(heading) in ("group", *PLANT_HEADERS)]
        advice = "Each photo was checked alone. To use all the leaves of a plant together, add --pool_by '{}'."
        return [advice.format(heading) for heading in plants[:1]]
    tags = defaultdict(set)
    for picture, claim in zip(pictures, claims, strict=True):
        if picture.pool:
            tags[picture.pool.name].add(loose_name(claim))
    if mixed := [name for name, found in tags.items() if len(found) > 1]:
        return [f"These plants have rows with different tags, and each tag was taken as a plant: {listing(mixed)}."]
    return []
