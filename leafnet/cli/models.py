"""`leafnet predict`, `verify`, `enroll` and `export`."""

import argparse
import sys
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING

from leafnet.cli.printing import printable, text_lines, text_table
from leafnet.errors import listing

if TYPE_CHECKING:
    import numpy as np

    from leafnet.inference.answers import Answer
    from leafnet.inference.inputs import Picture


def _parser(name: str, description: str, reads_tables: bool = True) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(f"leafnet {name}", description=description)
    parser.add_argument("model", help="a run folder, a checkpoint or an exported .onnx file")
    if reads_tables:
        parser.add_argument("--path_column", default="path", help="a table's column of image paths")
        parser.add_argument("--encoding", default="utf-8-sig", help="a table's text encoding")
    return parser


def predict(arguments: list[str]) -> int:
    parser = _parser("predict", "Name the plant in each image. The exit status is 1 if any image could not be read.")
    parser.add_argument("paths", nargs="+", metavar="PATH", help="an image, a folder or a table")
    parser.add_argument("--output", type=Path, help="a .csv, .xlsx, .html or .json file for the full answers")
    parser.add_argument("--top_k", type=int, default=5, help="names to give at each rank")
    parser.add_argument(
        "--only", action="append", help="a taxon to limit answers to, or a file of them; may be repeated"
    )
    parser.add_argument(
        "--pool_by", help="one answer for the leaves of a plant: 'folder', 'all' or columns, such as cultivar,plant"
    )
    parser.add_argument("--per_leaf", action="store_true", help="a row for each leaf, instead of each photo")
    parser.add_argument(
        "--precision", type=float, default=0.95, help="how often an `identified` answer must be right (default: 0.95)"
    )
    parser.add_argument("--embeddings", type=Path, help="a .npy file for the features, a row for each image")
    parser.add_argument("--device", help="a torch device; by default, a GPU if there is one")
    options = parser.parse_intermixed_args(arguments)

    from leafnet.decision.verdicts import ERROR_RATE
    from leafnet.inference import outputs
    from leafnet.inference.identifier import Identifier
    from leafnet.inference.inputs import expand, read_taxa
    from leafnet.inference.references import References
    from leafnet.report.answer_pages import write_answers_page
    from leafnet.report.answers import check_output, is_page

    if options.output:
        check_output(options.output, [*options.paths, *(options.only or [])])
    if options.embeddings:
        outputs.check_embeddings_file(options.embeddings)
    identifier = Identifier(options.model, options.device)
    taxonomy = identifier.taxonomy
    only = options.only and [name for entry in options.only for name in read_taxa(entry, options.encoding)]
    pictures, notes = expand(options.paths, options.pool_by, options.path_column, options.encoding, taxonomy.ranks[-1:])
    notes = [*identifier.notes, *notes]
    answers = identifier.stream(
        pictures,
        options.top_k,
        only,
        embeddings=options.embeddings is not None,
        per_leaf=options.per_leaf,
        precision=options.precision,
    )
    tally = _Tally()
    answered = (tally.add(picture, answer) for picture, answer in outputs.with_pictures(pictures, answers))
    if not options.output:
        for line in text_lines(answer.to_brief_row() for _, answer in answered):
            print(line)
    elif is_page(options.output):
        references = References.open(options.model, identifier.engine)
        write_answers_page(options.output, options.model, answered, references, notes)
    else:
        columns = outputs.answer_columns(taxonomy, options.top_k, any(each.pool for each in pictures), options.per_leaf)
        outputs.write_answers(options.output, pictures, answered, columns)
    if options.output:
        counts = ", ".join(f"{count:,} {name}" for name, count in tally.verdicts.most_common())
        print(f"{options.output}: {counts}{' (counting plants)' if tally.pooled else ''}")
    if options.embeddings:
        outputs.write_embeddings(options.embeddings, tally.embeddings)

    if unknown := identifier.unknown_names(only or []):
        notes.append(f"These names in --only are not in the model: {listing(unknown)}.")
    if tally.verdicts["uncertain"] and identifier.card.calibration.is_fitted:
        notes.append(f"A short list is set to hold the truth at least {1 - ERROR_RATE:.0%} of the time.")
    return _finish(notes, tally.failed, len(pictures))


class _Tally:
    """What `predict` remembers of the answers that stream past."""

    def __init__(self) -> None:
        self.alone: Counter[str] = Counter()
        self.pooled: dict[object, str] = {}
        self.failed: list[str] = []
        self.embeddings: list[np.ndarray | None] = []

    def add(self, picture: Picture, answer: Answer) -> tuple[Picture, Answer]:
        if picture.pool is None:
            self.alone[answer.verdict] += 1
        elif answer.label or self.pooled.get(picture.pool.key, "error") == "error":
            # An empty or unreadable photo has its own verdict, which is its plant's only if no photo was any use.
            self.pooled[picture.pool.key] = answer.verdict
        self.embeddings.append(answer.embedding)
        if answer.verdict == "error":
            self.failed.append(f"{answer.path} ({answer.error})")
        return picture, answer

    @property
    def verdicts(self) -> Counter[str]:
        return self.alone + Counter(self.pooled.values())


def verify(arguments: list[str]) -> int:
    parser = _parser(
        "verify",
        "Check that each plant is what its tag says, and list the worst first. The exit status is 1 if any image "
        "could not be read.",
    )
    parser.add_argument("photos", metavar="TABLE|DIR", help="a table of photos and tags, or a folder for each tag")
    parser.add_argument("--pool_by", help="what makes photos one plant: 'folder', or columns such as row,plant")
    parser.add_argument("--claim_column", help="the table's column of tags; by default, its class column")
    parser.add_argument(
        "--error_rate", type=float, default=0.03, help="how often a true tag may be contradicted (default: 0.03)"
    )
    parser.add_argument("--output", type=Path, help="a .csv, .xlsx, .html or .json file for every plant")
    parser.add_argument("--device", help="a torch device; by default, a GPU if there is one")
    options = parser.parse_args(arguments)

    from leafnet.audit.tags import verify
    from leafnet.inference.verify import count_outcomes

    notes: list[str] = []
    checks = verify(**vars(options), on_note=notes.append)
    if not options.output:
        rows = [
            {"plant": each.name, "tag": each.claim, "outcome": each.outcome, "best match": each.label}
            for each in checks
        ]
        print(text_table(rows), end="\n\n")
    counts = ", ".join(f"{outcome}: {count:,}" for outcome, count in count_outcomes(checks).items())
    print(f"Checked {len(checks):,} {'plants' if options.pool_by else 'photos'} ({counts}).")
    if options.output:
        print(f"Saved in {options.output}.")
    answers = [answer for check in checks for _, answer in check.photos]
    return _finish(notes, [f"{each.path} ({each.error})" for each in answers if each.error], len(answers))


def _finish(notes: list[str], failed: list[str], images: int) -> int:
    """Print the notes and the unreadable images, and return the exit status."""
    for note in notes:
        print(f"Note: {printable(note)}", file=sys.stderr)
    if failed:
        print(
            f"leafnet: {len(failed)} of {images} images could not be read: {printable(listing(failed))}",
            file=sys.stderr,
        )
    return 1 if failed else 0


def enroll(arguments: list[str]) -> None:
    parser = _parser("enroll", "Add classes, or more photos of known ones, without retraining or the old images.")
    parser.add_argument("images", metavar="DIR", help="class folders, a folder with labels.csv, or a table")
    parser.add_argument("--output", required=True, help="a new folder or .ckpt file")
    parser.add_argument("--levels", help="the nested folders or rank columns, such as family,genus,species")
    parser.add_argument("--label_pattern", help="a regular expression that finds the class in a file's name")
    parser.add_argument("--taxonomy", help="a table of coarser ranks, joined on species or genus")
    options = parser.parse_args(arguments)

    from leafnet.inference.enroll import enroll

    done = enroll(**vars(options))
    print(f"Enrolled {done.added:,} images. New classes: {printable(listing(done.new_classes, 20)) or 'none'}.")
    if done.repeated or done.held_out:
        print(f"Left out: {done.repeated:,} that the model has already, and {done.held_out:,} val or test images.")
    for warning in done.warnings:
        print(f"Warning: {printable(warning)}")
    print(f"Saved in {options.output}.")


def export(arguments: list[str]) -> None:
    parser = _parser("export", "Write one ONNX file with names, preprocessing and calibration.", reads_tables=False)
    parser.add_argument("--output", required=True, help="the .onnx file")
    parser.add_argument("--references", action="store_true", help="include a few of your leaves, for pages to show")
    options = parser.parse_args(arguments)

    from leafnet.inference.export import export

    difference = export(options.model, options.output, options.references)
    print(f"Wrote {options.output}. Its scores are within {difference:.0e} of the checkpoint's.")
