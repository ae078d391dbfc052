"""`leafnet predict`, `enroll` and `export`."""

import argparse
import sys
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING

from leafnet.cli.printing import printable, text_lines
from leafnet.errors import LeafnetError, listing

if TYPE_CHECKING:
    import numpy as np

    from leafnet.inference.answers import Answer


def _parser(name: str, description: str, reads_tables: bool = True) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(f"leafnet {name}", description=description)
    parser.add_argument("model", help="a run folder, a checkpoint or an exported .onnx file")
    if reads_tables:
        parser.add_argument("--path_column", default="path", help="a table's column of image paths")
        parser.add_argument("--encoding", default="utf-8-sig", help="a table's text encoding")
    return parser


def _check_output(output: Path, inputs: list[str], holds_answers: bool = False) -> None:
    from leafnet.inference.outputs import check_table_file

    if any(Path(path).resolve() == output.resolve() for path in inputs):
        raise LeafnetError(f"{output} is an input. Give another --output.")
    check_table_file(output, holds_answers)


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
    parser.add_argument("--embeddings", type=Path, help="a .npy file for the features, a row for each image")
    parser.add_argument("--device", help="a torch device; by default, a GPU if there is one")
    options = parser.parse_intermixed_args(arguments)

    from leafnet.inference import outputs
    from leafnet.inference.identifier import Identifier
    from leafnet.inference.inputs import expand, read_taxa

    if options.output:
        _check_output(options.output, [*options.paths, *(options.only or [])], holds_answers=True)
    if options.embeddings:
        outputs.check_embeddings_file(options.embeddings)
    identifier = Identifier(options.model, options.device)
    taxonomy = identifier.taxonomy
    only = options.only and [name for entry in options.only for name in read_taxa(entry, options.encoding)]
    pictures, notes = expand(options.paths, options.pool_by, options.path_column, options.encoding, taxonomy.ranks[-1:])
    answers = identifier.predict(pictures, options.top_k, only, embeddings=options.embeddings is not None)
    tally = _Tally()
    answered = outputs.with_pictures(pictures, map(tally.add, answers))
    if options.output:
        columns = outputs.answer_columns(taxonomy, options.top_k, any(each.pool for each in pictures), False)
        outputs.write_answers(options.output, pictures, answered, columns)
        print(f"{options.output}: {_counts(tally.verdicts)}")
    else:
        for line in text_lines(answer.to_brief_row() for _, answer in answered):
            print(line)
    if options.embeddings:
        outputs.write_embeddings(options.embeddings, tally.embeddings)

    if unknown := identifier.unknown_names(only or []):
        notes.append(f"These names in --only are not in the model: {listing(unknown)}.")
    if tally.verdicts["uncertain"] and identifier.card.calibration:
        notes.append(f"A short list is set to hold the truth {identifier.card.calibration.coverage:.0%} of the time.")
    return _finish([*identifier.notes, *notes], tally.failed, len(pictures))


class _Tally:
    """What `predict` remembers of the answers that stream past."""

    def __init__(self) -> None:
        self.verdicts: Counter[str] = Counter()
        self.failed: list[str] = []
        self.embeddings: list[np.ndarray | None] = []

    def add(self, answer: "Answer") -> "Answer":
        self.verdicts[answer.verdict] += 1
        self.embeddings.append(answer.embedding)
        if answer.verdict == "error":
            self.failed.append(f"{answer.path} ({answer.error})")
        return answer


def _counts(counts: Counter[str]) -> str:
    return ", ".join(f"{count:,} {name}" for name, count in counts.most_common())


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
    options = parser.parse_args(arguments)

    from leafnet.inference.export import export

    difference = export(options.model, options.output)
    print(f"Wrote {options.output}. Its scores are within {difference:.0e} of the checkpoint's.")
