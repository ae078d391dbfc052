"""Folders, tables and taxonomies as people really keep them."""

import csv
import unicodedata
from pathlib import Path

import openpyxl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from leafnet import LeafnetError, Taxonomy
from leafnet.data.readers.collection import read_collection
from leafnet.data.readers.lookup import join_taxonomy
from leafnet.tables import read_csv, write_csv
from leafnet.taxonomy import clean_name

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=60)


def touch(*paths):
    for path in map(Path, paths):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()


def read(root="d", **options):
    index = read_collection(Path(root), **options)
    names = [index.taxonomy.classes[label] for label in index.labels]
    return list(zip(index.paths, names, index.splits.tolist(), strict=True))


def table(text, name="labels.csv", encoding="utf-8"):
    Path(name).write_bytes(text.encode(encoding))
    return name


def test_clutter_is_ignored_and_names_stay_as_typed():
    touch("d/001/a b.JPG", "d/NA/b.jpeg", "d/001/.DS_Store", "d/001/._a.jpg", "d/001/Thumbs.db", "d/__MACOSX/001/a.jpg")
    touch("d/.ipynb_checkpoints/x.png", "d/NA/.ipynb_checkpoints/b-checkpoint.jpeg")
    assert read() == [("001/a b.JPG", "001", ""), ("NA/b.jpeg", "NA", "")]
    assert read_collection(Path("d")).warnings == []
    touch("d/NA/raw.cr2")
    assert "NA/raw.cr2" in read_collection(Path("d")).warnings[0]


def test_split_folders_with_valid_a_missing_class_and_either_unicode_form():
    decomposed = unicodedata.normalize("NFD", "Müller")
    touch("d/Train/Müller/a.png", "d/Train/b/a.png", f"d/valid/{decomposed}/a.png", "d/test/b/a.png")
    assert [row[1:] for row in read()] == [("b", "test"), ("b", "train"), ("Müller", "train"), ("Müller", "val")]
    touch("d/extra/b/a.png")
    with pytest.raises(LeafnetError, match="mixes split folders"):
        read()


def test_links_are_followed_and_loops_are_not():
    touch("elsewhere/a.png", "d/b/a.png")
    Path("d/a").symlink_to(Path("elsewhere").resolve())
    Path("d/b/loop").symlink_to(Path("d").resolve())
    assert [row[0] for row in read()] == ["a/a.png", "b/a.png"]


def test_nested_folders_need_their_levels():
    touch("d/Gamay/plant1/a.png", "d/Syrah/plant1/a.png")
    with pytest.raises(LeafnetError, match=r"--data\.levels"):
        read()
    assert read_collection(Path("d"), "cultivar,group").groups == ["Gamay/plant1", "Syrah/plant1"]
    with pytest.raises(LeafnetError, match="species 'plant1' has two parents"):
        read(levels="genus,species")


CLEAN = [("a/1.png", "NA", "train"), ("b/2.png", "001", "val")]


@pytest.mark.parametrize(
    "text",
    [
        "path,cultivar,split\na/1.png,NA,train\nb/2.png,001,val\n",
        "\ufeffPath ; Cultivar ;SPLIT\r\na\\1.png; NA ;Train\r\n\r\n;;\r\nb\\2.png;001;valid",
        "Trial of 2024, field 3\n\npath\tcultivar\tsplit\t\na/1.png\tNA\ttrain\t\nb/2.png\t001\tval\t\n",
        'sep=,\r"split","path","label",notes\r"train","a/1.png","NA","two\nlines"\rval,b/2.png,001\r',
        '"path";"cultivar";"split"\n"a/1.png";"NA";"train"\n"a/1.png";"NA";"train"\n"b/2.png";"001";"val"\n',
    ],
)
def test_ordinary_tables_read_as_the_clean_one(text):
    assert read(table(text)) == read(".") == CLEAN


def test_a_pasted_name_is_the_typed_one():
    found = read(table("path,label\na.png,Pinot noir\nb.png,Pinot\xa0noir\u200b\n"))
    assert [row[1] for row in found] == ["Pinot noir"] * 2


def test_xlsx():
    book = openpyxl.Workbook()
    for row in (["Trial"], [], ["File", "Clone"], ["a.png", "001"], [], ["b.png", 7], ["c.png", "NA"]):
        book.active.append(row)
    book.save("labels.xlsx")
    assert [row[1] for row in read(".", path_column="file", levels="clone")] == ["001", "7", "NA"]


def test_a_merged_cell_counts_on_each_of_its_rows():
    book = openpyxl.Workbook()
    for row in (["path", "label", "group"], ["a.png", "Gamay", "vine 1"], ["b.png"], ["c.png", None, "vine 2"]):
        book.active.append(row)
    for merged in ("B2:B4", "C2:C3"):
        book.active.merge_cells(merged)
    book.save("labels.xlsx")
    assert read_collection(Path()).groups == ["vine 1", "vine 1", "vine 2"]


def test_a_path_is_found_in_either_unicode_form():
    on_disk = unicodedata.normalize("NFD", "é.png")
    touch(on_disk)
    assert Path(read(table("path,label\né.png,a\n"))[0][0]).exists()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("leaf;label\na.png;a\n", "no column called path.*it has leaf, label.*--data.path_column"),
        ("path,name\na.png,a\n", "no column called label, cultivar or species"),
        ("path,label,Label\na.png,a,b\n", "two columns called"),
        ("path,label\na.png,a\nb.png,\n", "line 3: 'label' is empty"),
        ("path,label,split\na.png,a,tset\n", "line 2: the split is 'tset'"),
        ("path,label\na.png,Pinot, noir\n", "line 2, has 3 cells"),
        ('path,label\na.png,"a\nb.png,b\n', "line 2.*quotation"),
        ("path,label\na.png,a\na.png,b\n", "'a' on line 2 and 'b' on line 3"),
        ("path,genus,species\na.png,A,A x\nb.png,B,A x\n", "'A x' has two parents: the genus 'A' and 'B'"),
        ('"path" , "label"\n', "line 1.*quotation"),
        ("path,label\n", "No images"),
    ],
)
def test_an_ambiguous_table_names_the_cause(text, message):
    with pytest.raises(LeafnetError, match=message):
        read(table(text))


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_another_encoding_must_be_named(encoding):
    file = table("path,label\na.png,Müller\n", encoding=encoding)
    with pytest.raises(LeafnetError, match="`encoding` option"):
        read(file)
    assert read(file, encoding=encoding)[0][1] == "Müller"


def joined(text):
    touch("d/Acer_mono/a.png", "d/Ilex mitis/a.png")
    return join_taxonomy(read_collection(Path("d")), Path(table(text, "tree.csv"))).taxonomy


def test_a_taxonomy_joins_on_genus_or_species():
    expected = (("Sapindaceae", "Acer", "Acer_mono"), ("Aquifoliaceae", "Ilex", "Ilex mitis"))
    assert joined("genus,family\nAcer,Sapindaceae\nIlex,Aquifoliaceae\nX,A\nX,B\n").lineages == expected
    assert (
        joined("species,genus,family\nAcer mono,Acer,Sapindaceae\nIlex mitis,Ilex,Aquifoliaceae\n").lineages == expected
    )


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("Acer,S\n", "no row for the genus Ilex"),
        ("Acer,S\nIlex,A\nIlex,B\n", "'Ilex' has two parents"),
        ("Acer,S\nIlex,\n", "no family"),
    ],
)
def test_a_taxon_with_two_parents_or_none_is_named(rows, message):
    with pytest.raises(LeafnetError, match=message):
        joined("genus,family\n" + rows)


NAMES = st.text(st.characters(exclude_categories=["Cs", "Cc"]), min_size=1).map(clean_name).filter(bool)


@seeded
@given(st.lists(NAMES, min_size=1), st.sampled_from(",;\t"))
def test_any_names_come_back_from_a_table(names, delimiter):
    with Path("labels.csv").open("w", encoding="utf-8", newline="") as file:
        csv.writer(file, delimiter=delimiter).writerows(
            [["path", "label"], *([f"{n}.png", name] for n, name in enumerate(names))]
        )
    assert [row[1] for row in read("labels.csv")] == names


@seeded
@given(st.lists(st.text("='+-@\t a1ü,\"\n"), min_size=1))
def test_written_text_is_never_a_formula_and_reads_back(cells):
    rows = [{"n": "1", "name": cell} for cell in cells]
    write_csv(Path("out.csv"), rows)
    assert read_csv(Path("out.csv")) == rows
    with Path("out.csv").open(encoding="utf-8-sig", newline="") as file:
        assert not any(row[1].startswith(tuple("=+-@\t")) for row in csv.reader(file))


@seeded
@given(st.lists(st.integers(0, 200), min_size=1), st.randoms())
def test_a_taxonomy_is_the_same_tree_in_any_order(numbers, random):
    rows = [(f"f{n % 3}", f"g{n % 12}", f"s{n}") for n in numbers]
    tree = Taxonomy.from_lineages(["family", "genus", "species"], rows)
    assert tree == Taxonomy.from_lineages(tree.ranks, random.sample(rows, len(rows))) == Taxonomy(**tree.to_dict())
    for row in rows:
        (label,) = tree.positions([row[-1]])
        assert tuple(tree.names(rank)[tree.ancestors(rank)[label]] for rank in tree.ranks) == row
