"""Miniatures of each benchmark's real layout, with its quirks. Every one has three classes."""

import json
import zlib

import numpy as np
from PIL import Image

SPECIES = [
    ("Fagaceae", "Quercus", "Quercus robur L."),
    ("Fagaceae", "Fagus", "Fagus sylvatica L."),
    ("Rosaceae", "Rosa", "Rosa bella Rehder & E.H.Wilson"),
]


def write(file, text=None):
    file.parent.mkdir(parents=True, exist_ok=True)
    if text is not None:
        file.write_text(text, encoding="utf-8")
    else:
        random = np.random.default_rng(zlib.crc32("/".join(file.parts[-4:]).encode()))
        Image.fromarray(random.integers(256, size=(12, 16, 3), dtype=np.uint8)).save(file)


def ufg(folder, stem, annotated=True):
    lists = {"train": "", "test": ""}
    for label in (1, 2, 3):
        for number, split in enumerate(["train", "train", "test"]):
            name = f"{stem.format(label)}_{number}_{split}.png"
            write(folder / "images" / name if annotated else folder / name)
            lists[split] += f"{name} {label}\n"
    for split, text in (lists | {"val": lists["test"]}).items() if annotated else ():
        write(folder / "anno" / f"{split}.txt", text)


def xml(file, label, organ, observation):
    family, genus, species = SPECIES[label]
    write(file.with_suffix(".jpg"))
    write(
        file.with_suffix(".xml"),
        f'<?xml version="1.0" encoding="UTF-8"?>\n<Image><ObservationId>{observation}</ObservationId><Vote/>'
        f"<Content>{organ}</Content><ClassId>{700 * label + 5}</ClassId><Family>{family}</Family><Genus>{genus}</Genus>"
        f"<Species>{species}</Species><Date>0-0-0</Date></Image>",
    )


def observations():
    """Number, label, split and organ: each class has two training images and one each for val and test."""
    kinds = [("train", "leaf"), ("train", "flower"), ("val", "leaf"), ("test", "leaf")]
    return [(4 * label + place, label, *kind) for label in range(3) for place, kind in enumerate(kinds)]


def plantnet_v2(root):
    species = "".join(f"{label},{name},x,{genus},{family}\n" for label, (family, genus, name) in enumerate(SPECIES))
    write(root / "species_metadata.csv", "species_id,full_species,species,genus,family\n" + species)
    rows = "species_id,PN_observation_id,organ,author,license,split,PN_hash\n"
    for number, label, split, organ in observations():
        write(root / f"images/{split}/{label:04}/h{number}.jpg")
        rows += f"{label},{number},{organ},,cc-by,{split},h{number}\n"
    write(root / "plantnet300K_metadata.csv", rows)


def all_benchmarks(root):
    """Everything side by side, as in one ./data folder."""
    ufg(root / "Cotton80/COTTON", "{}")
    ufg(root / "soybean200", "{}")
    ufg(root / "SoyGlobal", "{}", annotated=False)
    ufg(root / "soybean_gene", "GDC00{}-1--001")
    for stage in ("R1", "R3", "R4", "R5", "R6"):
        ufg(root / "SoyAgeing" / stage, "yd01{}_" + stage)
    for label in (1, 2, 3):
        for name in (f"{part}_{leaf:02}" for part in "LMU" for leaf in (1, 5, 6)):
            write(root / f"SoyCultivar200_dataset/00{label}/00{label}FZ_{name}.jpg")
        for number in range(3 + label):
            write(root / f"cherry/yd0{label}7/{number}.jpg")
    table = "image_name;organ;species_id;obs_id;author;species;genus;family;learn_tag\n"
    metadata = {}
    for number, label, split, organ in observations():
        family, genus, species = SPECIES[label]
        if split != "val":
            folder = "PlantCLEF2015TrainingData/train" if split == "train" else "PlantCLEF2015TestDataWithAnnotations"
            xml(root / folder / str(number), label, organ.title(), number)
            taxon = (
                f"0{label}_Plantae_Tracheophyta_Magnoliopsida_{family[:3]}ales_{family}_{genus}_{species.split()[1]}"
            )
            write(root / ("train_mini" if split == "train" else "val") / taxon / f"{number}.jpg")
        xml(root / f"PlantCLEF2017Train1EOL/data/{700 * label + 5}/{number}", label, "", "")
        write(root / f"PlantCLEF2024/{split}/{135 + label}/{number}.jpg")
        table += f'{number}.jpg;{organ};{135 + label};{number};"A; B";{species};{genus};{family};{split}\n'
        write(root / f"plantnet_300K/images/{split}/{135 + label}/{number}.jpg")
        metadata[number] = {"species_id": str(135 + label), "obs_id": number, "organ": organ, "split": split}
    write(root / "train_mini/99_Animalia_Chordata_Aves_Passeriformes_Corvidae_Pica_pica/0.jpg")
    write(root / "PlantCLEF2024singleplanttrainingdata.csv", table)
    names = {135 + label: lineage[2] for label, lineage in enumerate(SPECIES)}
    write(root / "plantnet_300K/plantnet300K_species_id_2_name.json", json.dumps(names))
    write(root / "plantnet_300K/plantnet300K_metadata.json", json.dumps(metadata))
    return root
