"""Inputs as people make them give the right index, a warning or a refusal. None is misread in silence."""

import os
import zipfile
from pathlib import Path

import openpyxl
import pytest
from PIL import Image
from test_readers import joined, read, table, touch

from leafnet import LeafnetError
from leafnet.data.readers.collection import read_collection
from leafnet.data.readers.folders import find_images
from leafnet.tables import open_table, read_csv


def index_of(header, *rows, **options):
    """Read a table with these columns after its paths."""
    lines = [f"path,{header}", *(f"{number}.png,{row}" for number, row in enumerate(rows))]
    return read_collection(Path(table("\n".join(lines))), **options)


def test_spellings_of_a_group_are_one_group():
    index = index_of("label,group", "a,Tree 1", "a,tree_1", "b,TREE1", "b,tree 11", "b,tree 1 1")
    assert index.groups == ["Tree 1"] * 3 + ["tree 11", "tree 1 1"] and "'Tree 1' and 'tree_1'" in index.warnings[0]
    touch("d/Gamay/Plant 1/a.png", "d/Gamay/plant1/b.png", "d/Syrah/plant1/a.png")
    assert read_collection(Path("d"), "Cultivar,Group").groups == ["Gamay/plant1"] * 2 + ["Syrah/plant1"]


def test_a_blank_group_is_warned_of():
    index = index_of("label,group", "a,x", "a,x", "a,", "b,y")
    assert index.groups == ["x", "x", "", "y"] and "empty on 1 rows of labels.csv, first on line 4" in index.warnings[0]
    assert index_of("label,group", "a,", "b,").warnings == []


def test_a_plant_column_is_the_group_within_its_class():
    rows = "a,1", "a,2", "b,1", "b,1"
    assert index_of("label,Plant", *rows).groups == ["a/1", "a/2", "b/1", "b/1"]
    assert index_of("label,plant", *rows, group_by="plant").groups == ["1", "2", "1", "1"]
    assert index_of("label,plant,group", "a,1,x", "a,2,x").groups == ["x", "x"]
    crops = index_of("label,plant", "rust,Maize", "rust,Maize", "scab,Apple")
    assert not any(crops.groups) and "not used as the group" in crops.warnings[0]


def test_a_set_column_is_the_split_if_it_names_splits():
    assert index_of("label,set", "a,Train", "a,test").splits.tolist() == ["train", "test"]
    assert not index_of("label,set", "a,1", "a,2").is_split


def test_the_group_is_never_the_class():
    index = index_of("cultivar,group", "a,1", "a,2", levels="Cultivar,Group")
    assert (index.taxonomy.classes, index.groups) == (("a",), ["1", "2"])
    assert "--data.group_by plant" in index_of("cultivar,plant", "a,1", "a,2", levels="cultivar,plant").warnings[0]
    with pytest.raises(LeafnetError, match="only the group"):
        index_of("cultivar,group", "a,1", levels="Group")


def test_a_variety_below_the_species_is_the_class():
    rows = "V vinifera,Gamay", "V vinifera,Merlot"
    assert index_of("species,variety", *rows).taxonomy.classes == ("Gamay", "Merlot")
    assert index_of("species,variety", *rows, levels="species").taxonomy.classes == ("V vinifera",)
    for other in ("V riparia,", "V riparia,Gamay"):
        index = index_of("species,variety", *rows, other)
        assert index.taxonomy.ranks == ("species",) and "'variety' of labels.csv is not used" in index.warnings[0]


@pytest.mark.parametrize("header", ["filename,variety", "Image,Accession", "file,genotype", "File name,class"])
def test_usual_headers(header):
    assert read(table(f"{header}\na.png,Gamay\n")) == [("a.png", "Gamay", "")]
    assert list(open_table(Path("labels.csv"), ["path"]).select(["path"])) == [(2, ["a.png"])]


def test_epithets_that_two_genera_share_are_completed():
    index = index_of("genus,species", "Quercus,alba", "Populus,alba", "Acer,rubrum", "Ilex,Ilex mitis")
    assert index.taxonomy.classes == ("Acer rubrum", "Ilex mitis", "Populus alba", "Quercus alba")
    assert index_of("genus,species", "Quercus,alba", "Acer,rubrum").taxonomy.classes == ("alba", "rubrum")
    assert joined("family,genus,species\nS,Acer,mono\nA,Ilex,mitis\n").names("family") == ("S", "A")


def test_numbers_are_names():
    assert len(index_of("label", "1.1", "1.10", "1", "01", "2.0").taxonomy) == 5


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        (["label,group", "a,tree 1", "a,", "b,tree 1", "b,"], "line 3: 'group' is empty below 'tree 1'"),
        (["label,plant", "a,1", "a,", "a,2"], "line 3: 'plant' is empty below '1'"),
        (["label,group", "a,tree 1", "a,ditto"], "line 3: 'group' holds ditto"),
        (["label", "a", "#N/A"], "line 3: 'label' holds #N/A"),
        (["label,group", "a,#REF!"], "line 2: 'group' holds #REF!"),
        (["label", "1", "1.0"], "both '1' and '1.0'"),
        (["label,set", "a,train", "a,"], "line 3: the split is ''"),
        (["label,set,subset", "a,train,test"], "set or subset.*--data.split_column"),
        (["variety,accession", "a,b"], "it has path, variety, accession.*--data.levels"),
        (["class,genus", "Magnoliopsida,Acer"], "--data.levels"),
    ],
)
def test_what_has_two_readings_is_refused(lines, message):
    with pytest.raises(LeafnetError, match=message):
        index_of(*lines)


def test_two_columns_that_could_hold_the_images():
    with pytest.raises(LeafnetError, match=r"file or photo.*--data\.path_column"):
        read(table("file,photo,label\na.png,7,a\n"))
    assert read(table("photo,path,label\n7,a.png,a\n")) == [("a.png", "a", "")]


def test_a_name_without_folder_or_extension_is_found_if_one_file_fits():
    touch("img/a/1.JPG", "img/a/2.png", "img/b/2.png", "img/b/3.1.png")
    found = read(table("path,label\n1,a\na/2,a\nb\\2.png,b\n3.1,b\nc/1,c\n"))
    assert [row[0] for row in found] == ["img/a/1.JPG", "img/a/2.png", "img/b/2.png", "img/b/3.1.png", "c/1"]
    with pytest.raises(LeafnetError, match=r"several images.*img/a/2\.png, img/b/2\.png"):
        read(table("path,label\n2.png,a\n"))


def test_images_that_labels_csv_does_not_list_are_named():
    touch("a/1.png", "a/2.png", "a/3.png")
    text = f"path,label\na/1.png,a\n./a/2.png,a\n{Path('a/3.png').resolve()},a\n"
    assert read_collection(Path(table(text))).warnings == []
    touch("b/1.png")
    (warning,) = read_collection(Path()).warnings
    assert "1 of the images" in warning and "b/1.png" in warning
    assert read_collection(Path(table(text, "part.csv"))).warnings == []


def test_images_in_a_folder_are_known_by_their_contents():
    for name in ("a.JPE", "b", "c.jpg.1"):
        Image.new("RGB", (9, 9)).save(name, "JPEG")
    Image.new("RGB", (9, 9)).save("preview.nef", "TIFF", tiffinfo={254: 1})
    touch("damaged.jpg", "notes.pdf")
    if hasattr(os, "mkfifo"):
        os.mkfifo("queue")
    images, (warning,) = find_images(Path())
    assert images == ["a.JPE", "b", "c.jpg.1", "damaged.jpg"] and "notes.pdf, preview.nef" in warning


def test_labels_from_file_names():
    touch("d/Gamay_1_a.jpg", "d/more/Syrah_1_b.jpg")
    assert [row[1] for row in read(label_pattern="([^_]+)_")] == ["Gamay", "Syrah"]
    for options in (
        {"label_pattern": r"(?P<cultivar>[^_]+)_(?P<plant>\d+)"},
        {"label_pattern": r"([^_]+)_(\d+)", "levels": "cultivar,group"},
    ):
        index = read_collection(Path("d"), **options)
        assert (index.taxonomy.ranks, index.groups) == (("cultivar",), ["Gamay/1", "Syrah/1"])
    for pattern, message in {"(G.*)_": "Syrah_1_b.jpg does not fit", "(": "not a regular", ".*": "parentheses"}.items():
        with pytest.raises(LeafnetError, match=message):
            read(label_pattern=pattern)


def workbook(**sheets):
    book = openpyxl.Workbook()
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    return book


def test_one_visible_sheet_holds_the_table():
    header = ["path", "label"]
    book = workbook(notes=[["Trial"]], old=[header, ["a.png", "x"]], new=[header, ["a.png", "a"]])
    book.save("labels.xlsx")
    with pytest.raises(LeafnetError, match="sheets old, new"):
        read(".")
    book["old"].sheet_state = "hidden"
    book.save("labels.xlsx")
    assert read(".") == [("a.png", "a", "")]


def test_an_error_cell_is_not_a_blank_group():
    workbook(labels=[["path", "label", "group"], ["a.png", "a", "#N/A"]]).save("labels.xlsx")
    with pytest.raises(LeafnetError, match="line 2: 'group' holds #N/A"):
        read(".")


def test_a_far_cell_costs_no_memory():
    rows = [[], [], [None, "path", None, "label", "group"], [None, "a.png", None, "a", "x"], [None, "b.png", None, "a"]]
    book = workbook(labels=rows)
    book["labels"].merge_cells("E4:E5")
    book["labels"]["XFD2000"] = " "
    book.save("labels.xlsx")
    assert len(open_table(Path("labels.xlsx"), ["path"]).header) == 4
    assert read_collection(Path()).groups == ["x", "x"]
    book["labels"]["XFD2000"] = "note"
    book.save("labels.xlsx")
    with pytest.raises(LeafnetError, match="line 2000: 'label' is empty"):
        read(".")


def zipped(*names, encoding="ascii"):
    """A zip whose names are in `encoding`, without the flag for UTF-8."""
    stand_in = "#" * len("ü".encode(encoding, "replace"))
    with zipfile.ZipFile("d.zip", "w") as archive:
        for name in names:
            archive.writestr(name.replace("ü", stand_in), "")
    contents = Path("d.zip").read_bytes()
    Path("d.zip").write_bytes(contents.replace(f"M{stand_in}ller".encode(), "Müller".encode(encoding, "replace")))
    return "d.zip"


@pytest.mark.parametrize("slash", "/\\")
@pytest.mark.parametrize("encoding", ["utf-8", "cp437"])
def test_names_in_a_zip(encoding, slash):
    names = (name.replace("/", slash) for name in ("photos/", "photos/Gamay/1.png", "photos/Müller/1.png"))
    assert read(zipped(*names, encoding=encoding)) == [("Gamay/1.png", "Gamay", ""), ("Müller/1.png", "Müller", "")]


@pytest.mark.parametrize(("name", "levels"), [("Gamay/1.png", None), ("Gamay/vine 1/1.png", "cultivar,group")])
def test_a_zip_of_one_class_folder(name, levels):
    assert read(zipped(name), levels=levels) == [(name, "Gamay", "")]


@pytest.mark.parametrize(
    "contents",
    [b"path;label\r\na.png;a\r\n", b"path\tp\na.png\t0,5\n", b"path,p\na.png,0,5\n", b"path,label\na,\xfc\n"],
)
def test_a_runs_csv_that_was_saved_again_is_refused(contents):
    Path("split.csv").write_bytes(contents)
    with pytest.raises(LeafnetError, match=r"split\.csv is no longer as leafnet wrote it.*commas"):
        read_csv(Path("split.csv"))
