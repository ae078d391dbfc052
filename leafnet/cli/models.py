"""`leafnet predict`, `enroll` and `export`."""

import argparse
import sys
from collections import Counter
from pathlib import Path

from leafnet.cli.printing import printable, text_table
from leafnet.errors import LeafnetError, listing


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
    parser.add_argument("--output", type=Path, help="a .csv or .json file for the full answers")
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
    from leafnet.inference.inputs import read_taxa

    if options.output:
        if any(Path(path).resolve() == options.output.resolve() for path in [*options.paths, *(options.only or [])]):
            raise LeafnetError(f"{options.output} is an input. Give another --output.")
        outputs.check_answers_file(options.output)
    if options.embeddings:
        outputs.check_embeddings_file(options.embeddings)
    identifier = Identifier(options.model, options.device)
    only = options.only and [name for entry in options.only for name in read_taxa(entry, options.encoding)]
    notes = list(identifier.notes)
    answers = identifier.predict(
        options.paths,
        options.top_k,
        only,
        options.pool_by,
        options.path_column,
        options.encoding,
        options.embeddings is not None,
        on_note=notes.append,
    )
    if options.embeddings:
        outputs.write_embeddings(options.embeddings, answers)
    if not options.output:
        print(text_table([each.to_brief_row() for each in answers]))
    else:
        outputs.write_answers(options.output, answers)
        verdicts = Counter(each.verdict for each in answers)
        print(f"{options.output}: {', '.join(f'{count:,} {verdict}' for verdict, count in verdicts.most_common())}")

    if unknown := identifier.unknown_names(only or []):
        notes.append(f"These names in --only are not in the model: {listing(unknown)}.")
    if any(each.verdict == "uncertain" for each in answers) and identifier.card.calibration:
        notes.append(f"A short list is set to hold the truth {identifier.card.calibration.coverage:.0%} of the time.")
    failed = [f"{each.path} ({each.error})" for each in answers if each.verdict == "error"]
    for note in notes:
        print(f"Note: {printable(note)}", file=sys.stderr)
    if failed:
        print(
            f"leafnet: {len(failed)} of {len(answers)} images could not be read: {printable(listing(failed))}",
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
