"""Full-size benchmarks without their images: indexing, and 10,000-class prototypes.

Empty files stand in for images. Each figure is taken in a fresh process. Linux and macOS only.
"""

import csv
import os
import resource
import tempfile
import time
from collections import Counter
from pathlib import Path

import numpy as np
from common import fresh, gigabytes, parser_for, show

import leafnet


def peak_gb():
    return gigabytes(resource.getrusage(resource.RUSAGE_SELF))


def time_index(name, root, options=None):
    module = getattr(leafnet, name)(root, **options or {})
    started = time.perf_counter()
    index = module.index
    splits = ", ".join(
        f"{count:,} {split or 'images'}" for split, count in Counter(index.splits.tolist()).most_common()
    )
    verdict = "as published" if module.is_as_published else module.differences
    return {
        "seconds": f"{time.perf_counter() - started:.1f}",
        "peak GB": f"{peak_gb():.2f}",
        "found": f"{index.taxonomy.summary()}; {splits}; {verdict}",
    }


def empty_files(files, scratch):
    """Hard links: they need no inode each."""
    for number, file in enumerate(files):
        if number % 30_000 == 0:
            (source := scratch / f".empty{number}").touch()
        try:
            os.link(source, file)
        except FileNotFoundError:
            Path(file).parent.mkdir(parents=True)
            os.link(source, file)


def built(root, build, *arguments):
    if not (root / ".done").exists():
        root.mkdir(parents=True)
        build(root, *arguments)
        (root / ".done").touch()
    return root


def build_ufg(root, lists, annotated):
    files = []
    for split, name in (("train", "train_val.csv"), ("test", "test.csv")):
        for row in csv.DictReader((lists / name).read_text().splitlines()):
            path = Path(row["dir"])
            folder = root / path.parent.parent
            files.append(folder / "images" / path.name if annotated else folder / path.name)
            if annotated:
                (folder / "anno").mkdir(parents=True, exist_ok=True)
                with (folder / "anno" / f"{split}.txt").open("a") as listing:
                    listing.write(f"{path.name} {int(row['class_id']) + 1}\n")
    empty_files(files, root)


def ufg(options):
    for name in ("Cotton80", "SoyLocal", "SoyGlobal", "SoyGene", "SoyAgeing"):
        lists = options.formats / "ufg" / name.lower().removesuffix("80")
        for layout in ("anno", "flat"):
            root = built(options.work / f"{name}-{layout}", build_ufg, lists, layout == "anno")
            for stage in [{"stage": s} for s in ("R1", "R3", "R4", "R5", "R6", "all")] if name == "SoyAgeing" else [{}]:
                yield {"what": f"{name} {stage.get('stage', '')} ({layout})", **time_index(name, root, stage)}


def build_2017(root, sizes):
    for number, row in enumerate(csv.DictReader(sizes.read_text().splitlines())):
        (folder := root / "data" / row["class_id"]).mkdir(parents=True)
        genus = number % 2991
        for image in range(int(row["num_images"]) // 2):
            (folder / f"{image}.xml").write_text(
                f"<Image><FileName>{image}.jpg</FileName><Species>Genus{genus} species{number} A & B</Species>"
                f"<Origin>eol</Origin><Author/><Content/><Genus>Genus{genus}</Genus>"
                f"<Family>Family{genus % 341}</Family>"
                f"<ObservationId>{number}{image}</ObservationId><MediaId>{image}</MediaId><YearInCLEF>PlantCLEF2017"
                f"</YearInCLEF><LearnTag>Train</LearnTag><ClassId>{row['class_id']}</ClassId></Image>"
            )
    empty_files([str(file)[:-3] + "jpg" for file in root.glob("data/*/*.xml")], root)


def plantclef2017(options):
    root = built(options.work / "2017", build_2017, options.formats / "plantclef2017_files_per_class.csv")
    os.environ["LEAFNET_CACHE"] = str(options.work / f"cache-{time.time_ns()}")
    for when in ("first", "again"):
        yield {"what": f"PlantCLEF 2017, {when}", **fresh(time_index, "PlantCLEF2017", root)}


def build_2024(root):
    header = "image_name;organ;species_id;obs_id;license;partner;author;altitude;latitude;longitude;gbif_species_id;"
    header += "species;genus;family;dataset;publisher;references;url;learn_tag;image_backup_url\n"
    files = []
    with (root / "PlantCLEF2024singleplanttrainingdata.csv").open("w") as table:
        table.write(header)
        for row in range(1_408_033):
            species, name, split = (
                row * 7806 // 1_408_033,
                f"{row:040x}.jpg",
                {0: "val", 1: "test"}.get(row % 28, "train"),
            )
            link = f"https://example.org/images/{name}"
            table.write(
                f"{name};leaf;{1355868 + species};{10**9 + row};cc-by-sa;;An Author;205.9;47.5;7.1;"
                f"{5284517 + species}.0;"
                f"Genus{species % 1446} species{species} L.;Genus{species % 1446};Family{species % 1446 % 181};"
                f"plantnet;plantnet;{link};{link};{split};{link}\n"
            )
            files.append(f"{root}/PlantCLEF2024/{1355868 + species}/{name}")
    empty_files(files, root)


def plantclef2024(options):
    root = fresh(built, options.work / "2024", build_2024)
    yield {"what": "PlantCLEF 2024", **fresh(time_index, "PlantCLEF2024", root)}


def time_prototypes():
    from leafnet import PrototypeClassifier
    from leafnet.files import unmap_pages

    widths = [192, 384, 384, 384, 768, 768, 768, 133, 102, 123]  # Those of quick.yaml in format 4.
    labels, random, started = np.arange(250_000) % 10_000, np.random.default_rng(0), time.perf_counter()
    means, noise = (random.standard_normal((rows, sum(widths)), np.float32) for rows in (10_000, 4096))
    with tempfile.TemporaryFile() as file:
        features = np.memmap(file, np.float32, "w+", shape=(len(labels), sum(widths)))
    for rows in np.array_split(np.arange(len(labels)), 1000):
        features[rows] = 0.1 * means[labels[rows]] + noise[random.integers(4096, size=(2, len(rows)))].mean(axis=0)
        unmap_pages(features)  # As `extract_features` does.
    model = PrototypeClassifier(widths).fit(features, labels)
    right = (model.held_out_.logits.argmax(axis=1) == labels[model.held_out_rows_]).mean()
    found = f"{right:.1%} right on {len(model.held_out_rows_)} cross-validated synthetic features"
    return {"seconds": f"{time.perf_counter() - started:.0f}", "peak GB": f"{peak_gb():.2f}", "found": found}


def prototypes(options):
    yield {"what": "quick.yaml's head: 250,000 features, 10,000 classes", **fresh(time_prototypes)}


def main():
    parts = {part.__name__: part for part in (ufg, plantclef2017, plantclef2024, prototypes)}
    parser = parser_for(__doc__, data=False)
    parser.add_argument("formats", type=Path, help="the folder of ufg/ and plantclef2017_files_per_class.csv")
    parser.add_argument("--only", nargs="+", default=parts, choices=parts)
    options = parser.parse_args()
    for name in options.only:
        show(list(parts[name](options)))


if __name__ == "__main__":
    main()
