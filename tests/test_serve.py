"""The web page, from a real server on this machine, in a real browser. Set LEAFNET_SCREENSHOTS to keep pictures."""

import base64
import csv
import io
import os
import platform
import shutil
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import urlsplit

import openpyxl
import psutil
import pytest
import requests
from conftest import TINY_FROZEN, run
from PIL import Image, ImageDraw
from playwright.sync_api import expect, sync_playwright

from leafnet import Identifier, Taxonomy
from leafnet.data.datamodule import LeafDataModule
from leafnet.data.readers.collection import read_collection
from leafnet.errors import LeafnetError
from leafnet.inference.inputs import Picture
from leafnet.inference.references import WHOLE_PHOTOS, References
from leafnet.inference.torch_engine import TorchEngine
from leafnet.leaves.finder import find_leaves
from leafnet.report.answers import answer_card
from leafnet.serve import server as serving
from leafnet.serve.app import create_app
from leafnet.serve.plants import TakingTurns, Upload
from leafnet.serve.saving import SavedPlants
from leafnet.setups import CUES
from leafnet.tables import read_csv, write_csv

SCRIPT = "<script>alert(1)</script>"
COLOURS = {SCRIPT: (40, 130, 40), "=1+1": (150, 40, 30), "Müller": (190, 170, 30)}
PHONE = {"viewport": {"width": 360, "height": 740}, "is_mobile": True, "has_touch": True}
LAPTOP = {"viewport": {"width": 1280, "height": 800}}


def draw_sheet(file, name, number, leaves=1):
    """Oval leaves on white paper, with a colour and a width for each class."""
    sheet, width = Image.new("RGB", (220 * leaves + 80, 320), "white"), 70 + 30 * list(COLOURS).index(name)
    colour = tuple(value + 2 * number for value in COLOURS[name])
    for left in range(80, 220 * leaves, 220):
        ImageDraw.Draw(sheet).ellipse((left, 50, left + width + number, 250 + 2 * number), colour)
    sheet.save(file)
    return Path(file)


def draw_collection(folder, each):
    folder.mkdir()
    rows = [
        f"{draw_sheet(folder / f'{kind}-{number}.png', name, number).name},{name}"
        for kind, name in enumerate(COLOURS)
        for number in range(0, 2 * each, 2)
    ]
    (folder / "labels.csv").write_text("\n".join(["path,label", *rows]), encoding="utf-8")
    return folder


def only_on(screen):
    return pytest.mark.parametrize("page", [screen], ids=["phone" if screen is PHONE else "laptop"], indirect=True)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """A run whose training images have gone, as on a technician's laptop."""
    folder = tmp_path_factory.mktemp("serve")
    draw_collection(folder / "photos", 8)
    run("fit", folder / "photos", TINY_FROZEN, "--run_dir", folder / "vines")
    shutil.rmtree(folder / "photos")
    return folder / "vines"


@pytest.fixture(scope="module")
def server(model, tmp_path_factory):
    """The command itself, with folders of its own so that anything it keeps will show."""
    home = tmp_path_factory.mktemp("server")
    command = [sys.executable, "-m", "leafnet", "serve", model, "--port", "0"]
    environment = os.environ | {"LEAFNET_CACHE": str(home), "TMPDIR": str(home)}
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, cwd=home, env=environment) as process:
        try:
            process.stdout.readline()
            process.address, process.home = process.stdout.readline().strip(), home
            yield process
        finally:
            process.terminate()


@pytest.fixture(scope="module")
def browser():
    program = os.environ.get("LEAFNET_BROWSER") or shutil.which("chromium")
    if not program:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs chromium on the PATH, or LEAFNET_BROWSER")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=["--disable-gpu", "--disable-quic"])


@pytest.fixture(params=[PHONE, LAPTOP], ids=["phone", "laptop"])
def page(browser, request):
    """Afterwards: no script ran or failed, nothing was asked of another host, and nothing is wider than the screen."""
    context, faults, asked = browser.new_context(**request.param), [], []
    page = context.new_page()
    expect.set_options(timeout=30_000)
    page.on("dialog", lambda dialog: (faults.append(dialog.message), dialog.dismiss()))
    page.on("pageerror", lambda error: faults.append(error))
    page.on("request", lambda sent: asked.append(sent.url))
    yield page
    picture(page, request.node.name)
    width = page.evaluate("document.documentElement.scrollWidth")
    context.close()
    assert not faults and width <= request.param["viewport"]["width"]
    assert all(url.startswith(("http://127.0.0.1:", "about:", "data:", "blob:", "file:")) for url in asked)


def download(page, button):
    with page.expect_download() as started:
        page.get_by_role("button", name=button).click()
    return io.BytesIO(Path(started.value.path()).read_bytes())


def table(page):
    return list(csv.DictReader(io.TextIOWrapper(download(page, "Download CSV"), "utf-8-sig")))


def tap(page, name):
    page.get_by_role("button", name=name).first.click()


def new_plant(page, name, *photos):
    tap(page, "New plant")
    expect(page.locator("#message")).to_contain_text("Lay the leaves")
    page.fill("#name", name)
    page.set_input_files("#choose", photos)
    expect(page.locator("#photos > div")).to_have_count(len(photos))


def picture(page, name):
    if folder := os.environ.get("LEAFNET_SCREENSHOTS"):
        page.evaluate("scrollTo(0, 0)")
        page.screenshot(path=Path(folder, f"{name}.png"), full_page=True)


def saved_names(folder="saved"):
    return sorted((row["plant"], row["label"]) for row in read_csv(Path(folder, "labels.csv")))


@pytest.fixture
def start(model, monkeypatch):
    """Starts a server in this process, in place of the one before and on its port. With no model, it only stops."""
    monkeypatch.setattr(serving, "EVERY_INTERFACE", "127.0.0.1")  # A test opens nothing to the real network.
    monkeypatch.setattr(serving, "ELSEWHERE", "127.0.0.1")
    running, port = [], 0

    def restart(served=model, **options):
        nonlocal port
        for server, thread in running:
            server.close()
            thread.join()
        running.clear()
        if served:
            server = serving.Server(served, port, **options)
            running.append((server, threading.Thread(target=server.run, daemon=True)))
            running[0][1].start()
            port = urlsplit(server.addresses[-1]).port
            return server.addresses[-1]

    yield restart
    restart(None)


def test_a_plant_is_named_beside_its_outlines_and_reference_leaves(page, server):
    Path("broken.jpg").write_text("words")
    Image.new("RGB", (300, 300), "white").save("empty.png")
    page.goto(server.address)
    new_plant(page, "<b>row 1", draw_sheet("<i>a.png", SCRIPT, 5, leaves=2), "broken.jpg", "empty.png")
    expect(page.locator("h3")).to_have_text(f"This is {SCRIPT}.")
    references = page.get_by_alt_text(f"A reference leaf of {SCRIPT}")
    assert references.count() == 3 and references.first.evaluate("image => image.naturalWidth") > 100
    # The second leaf is drawn from x = 300 to 375 of 520.
    photo, outline = page.locator(".photo img").first.bounding_box(), page.locator("polygon").last.bounding_box()
    assert (outline["x"] + outline["width"] / 2 - photo["x"]) / photo["width"] == pytest.approx(337 / 520, abs=0.02)
    broken, empty = page.locator("#photos .warning").all_inner_texts()
    assert "not an image" in broken and "no leaf was found" in empty
    assert page.locator("b, i").count() == 0 and page.locator("#naming").is_hidden()

    new_plant(page, "", draw_sheet("b.png", "=1+1", 7))
    expect(page.locator("h3")).to_contain_text("=1+1")
    rows = table(page)
    assert [list(row.values())[:4] for row in rows] == [
        ["identified", "<b>row 1", "", SCRIPT],
        ["identified", "Plant 2", "", "'=1+1"],
    ]
    assert rows[0]["leaves"] == "2" and rows[0]["error"].startswith("photo 2: not an image")
    cells = [cell for row in openpyxl.load_workbook(download(page, "Excel")).active.iter_rows() for cell in row]
    assert "=1+1" in [cell.value for cell in cells] and "f" not in {cell.data_type for cell in cells}


@only_on(LAPTOP)
def test_a_tag_is_checked_on_dropped_photos_and_a_huge_file_is_refused(page, server):
    page.goto(server.address)
    page.select_option("#tag", SCRIPT)
    contents = [base64.b64encode(draw_sheet("a.png", "Müller", number).read_bytes()).decode() for number in (3, 5)]
    page.evaluate(
        """contents => {
            const dataTransfer = new DataTransfer();
            dataTransfer.items.add(new File([new Uint8Array(101e6)], "huge.jpg"));
            contents.forEach(text => dataTransfer.items.add(
                new File([Uint8Array.from(atob(text), letter => letter.charCodeAt(0))], "image.jpg")));
            document.body.dispatchEvent(new DragEvent("drop", {dataTransfer, bubbles: true}));
        }""",
        contents,
    )
    expect(page.locator("polygon")).to_have_count(2)
    expect(page.locator("h3")).to_have_text(f"The leaves contradict the tag {SCRIPT}.")
    assert "Best match: Müller" in page.inner_text("#comparison") and "limit of 100 MB" in page.inner_text("#notice")
    page.select_option("#tag", "Müller")
    expect(page.locator("h3")).to_have_text("The leaves agree with the tag Müller.")
    assert [(row["verdict"], row["tag"], row["photos"]) for row in table(page)] == [("agrees", "Müller", "2")]


@only_on(PHONE)
def test_a_days_work_outlasts_a_reload_and_a_restart_and_ends_in_a_refit(page, start):
    page.goto(start(network=True, save="saved"))
    headline, named = page.locator("h3"), page.locator("#named")

    # A leaf of another plant lies on the sheet. It is left out of the answer, and of what is saved.
    sheet = Image.open(draw_sheet("image.png", "Müller", 3, leaves=2))
    sheet.paste(Image.open(draw_sheet("stray.png", "=1+1", 5)).crop((60, 0, 300, 320)), (280, 0))
    sheet.save("image.png")
    new_plant(page, "A1", "image.png")
    expect(headline).to_have_text("These leaves seem to be of different plants.")
    page.locator("polygon").last.tap()
    expect(headline).to_have_text("This is Müller.")
    tap(page, "It is Müller")
    expect(named).to_contain_text("It is saved.")
    picture(page, "day-named")

    # A wrong name is taken back, and a wrong photo removed. The right name is new to the model.
    new_plant(page, "A2", draw_sheet("image.png", SCRIPT, 3), "stray.png")
    expect(page.locator("polygon")).to_have_count(2)
    tap(page, "It is =1+1")
    expect(named).to_contain_text("It is saved.")
    assert saved_names() == [("A1", "Müller"), ("A2", "=1+1"), ("A2", "=1+1")]
    tap(page, "Take the name back")
    tap(page, "Remove photo 2")
    expect(headline).to_have_text(f"This is {SCRIPT}.")
    page.fill("#label", "Gamay")
    tap(page, "Save")
    expect(page.locator("#ranks")).to_contain_text("has no class Gamay")
    picture(page, "day-new-class")
    tap(page, "Save")
    expect(named).to_contain_text("Gamay. It is saved.")
    page.reload()
    expect(headline).to_have_text(f"This is {SCRIPT}.")

    # She goes on without the server, and then closes the page.
    start(None)
    new_plant(page, "", draw_sheet("image.png", "=1+1", 9))
    new_plant(page, "A4", draw_sheet("image.png", "=1+1", 11))
    page.set_input_files("#take", draw_sheet("image.png", "=1+1", 13))
    page.fill("#label", "=1+1")
    tap(page, "Save")
    expect(named).to_contain_text("not saved yet")
    expect(page.locator("#photos img")).to_have_count(2)
    expect(page.locator("#connection")).to_contain_text("does not answer")
    expect(page.locator("#count")).to_have_text("4 plants, 2 unanswered")
    picture(page, "day-no-server")
    address = start(network=True, save="saved")
    expect(page.locator("#connection")).to_contain_text("Scan the code")
    page.goto("about:blank")
    page.goto(address)
    expect(page.locator("#count")).to_have_text("4 plants")
    expect(named).to_contain_text("It is saved.")

    # Removing a plant takes it out of the folder too, and can be undone.
    tap(page, "Remove this plant")
    expect(page.locator("#count")).to_have_text("3 plants")
    expect(page.locator("#name")).to_have_attribute("placeholder", "Plant 5")
    tap(page, "Undo")
    expect(page.locator("#list")).to_contain_text("A4")
    expect(page.locator("#list")).not_to_contain_text("not saved")
    new_plant(page, "A5", draw_sheet("image.png", "Müller", 9))
    tap(page, "It is Müller")
    expect(named).to_contain_text("It is saved.")
    with page.expect_response(lambda response: response.request.method == "DELETE"):
        tap(page, "Remove this plant")
    expect(page.locator("#notice")).to_contain_text("A5 was removed")
    page.fill("#name", "A6")
    expect(page.locator("#list")).to_contain_text("no photo yet")
    assert [(row["verdict"], row["plant"], row["your_name"]) for row in table(page)] == [
        *[("identified", "A1", "Müller"), ("identified", "A2", "Gamay"), ("identified", "Plant 3", "")],
        *[("identified", "A4", "'=1+1"), ("unanswered", "A6", "")],
    ]

    assert saved_names() == [("A1", "Müller"), ("A2", "Gamay"), ("A4", "=1+1"), ("A4", "=1+1")]
    assert [len(find_leaves(file).leaves) for file in Path("saved/photos").iterdir()] == [1, 1, 1, 1]
    run("fit", draw_collection(Path("photos"), 3), "saved", TINY_FROZEN, "--run_dir vines-2")
    refitted = Identifier("vines-2")
    assert len(refitted.card.trained_labels) == 9 + 4 and "Gamay" in refitted.taxonomy.classes

    page.goto(start("vines-2", network=True))
    expect(page.locator("#changed")).to_contain_text("since it answered 4 plants")
    picture(page, "day-new-model")
    tap(page, "Answer again")
    expect(page.locator("#changed")).to_be_hidden()
    expect(page.locator("#count")).to_have_text("5 plants, 1 unanswered")
    assert {row["model"] for row in table(page)} == {"vines-2", ""}


@only_on(LAPTOP)
def test_a_folder_opens_at_its_most_doubtful_photo_and_two_tabs_share_the_list(page, start, model):
    Path("new").mkdir()
    Path("new/notes.txt").touch()
    files = [draw_sheet(f"new/{number}.png", name, 5) for number, name in enumerate(COLOURS)]
    between = Image.new("RGB", (300, 320), "white")
    ImageDraw.Draw(between).ellipse((80, 50, 200, 260), (175, 110, 35))
    between.save("new/3.png")
    address = start(save="saved")
    page.goto(address)
    expect(page.locator("#name")).to_be_visible()
    page.set_input_files("#folder", "new")
    expect(page.locator("#name")).to_have_value("new/3.png")
    confidence = {row["plant"]: float(row["confidence"]) for row in table(page)}
    shown = page.locator("#list strong").all_inner_texts()
    assert len(shown) == len(files) + 1 and [confidence[name] for name in shown] == sorted(confidence.values())
    picture(page, "folder")
    page.locator("#names button").first.click()
    expect(page.locator("#named")).to_contain_text("It is saved.")
    tap(page, "Next most doubtful")
    expect(page.locator("#name")).to_have_value(shown[1])
    page.set_input_files("#folder", "new")
    expect(page.locator("#notice")).to_contain_text("no new photos")

    other = page.context.new_page()
    other.goto(address)
    other.on("dialog", lambda dialog: dialog.accept())
    expect(other.locator("#count")).to_have_text("4 plants")
    tap(other, "Clear the list")
    expect(page.locator("#count")).to_have_text("0 plants")
    assert [plant for plant, _ in saved_names()] == ["new/3.png"]


def test_the_saved_folder_keeps_ranks_and_corrections_and_takes_no_other_folder():
    taxonomy = Taxonomy(["genus", "species"], [("Acer", "Acer mono"), ("Ilex", "Ilex mitis")])
    uploads = [Upload("../image.jpg", io.BytesIO(draw_sheet("a.png", "Müller", size).read_bytes())) for size in (3, 5)]
    saved = SavedPlants(Path("saved"), taxonomy)
    saved.put("one", "1", ["acer_MONO"], [uploads[0], Upload("broken.jpg", io.BytesIO(b"words"))])
    write_csv(saved.table, [row | {"species": "Acer rubrum", "bed": "north"} for row in read_csv(saved.table)])
    saved.table.write_text(saved.table.read_text().replace(",", ";").replace("genus", "Genus") + ";;;\n")
    with pytest.raises(LeafnetError, match="genus, species"):
        saved.put("two", "2", ["Taxus baccata"], uploads[1:])
    SavedPlants(Path("saved"), taxonomy).put("two", "2", ["Taxus", "Taxus baccata"], uploads[1:])
    assert list(read_collection(Path("saved")).taxonomy.lineages) == [
        ("Acer", "Acer rubrum"),
        ("Taxus", "Taxus baccata"),
    ]
    saved.put("three", "3", ["Ilex mitis"], uploads[1:])  # The same photo takes its latest name.
    assert [(row["genus"], row["bed"]) for row in read_csv(saved.table)] == [("Acer", "north"), ("Ilex", "")]
    assert read_collection(Path("saved")).groups[-1] == "Ilex mitis/3"
    saved.remove("three")
    assert len(list(Path("saved").rglob("*.jpg"))) == 1
    saved.remove("one")
    assert SavedPlants(Path("saved"), taxonomy).table.read_text().startswith("path,genus,species")
    for folder in (Path(), draw_collection(Path("photos"), 1)):
        with pytest.raises(LeafnetError, match="Give --save a new folder"):
            SavedPlants(folder, taxonomy)


@only_on(PHONE)
def test_a_name_covers_only_the_photos_that_it_was_given_for(page, start):
    page.goto(start(save="saved"))
    new_plant(page, "A1", draw_sheet("image.png", "Müller", 3))
    tap(page, "It is Müller")
    expect(page.locator("#named")).to_contain_text("It is saved.")
    page.set_input_files("#take", draw_sheet("image.png", "=1+1", 3))  # She forgot to tap New plant.
    expect(page.locator("polygon")).to_have_count(2)
    expect(page.locator("#named")).to_contain_text("It is saved.")
    assert saved_names() == [("A1", "Müller")]
    picture(page, "later-photo")
    tap(page, "Remove photo 2")
    expect(page.locator("#naming")).to_be_hidden()
    page.set_input_files("#take", draw_sheet("image.png", "Müller", 5))
    expect(page.locator("#named")).to_contain_text("Name it again to save 1 photo")
    tap(page, "It is Müller")
    expect(page.locator("#named span")).to_have_text("You named it Müller. It is saved.")
    assert saved_names() == [("A1", "Müller")] * 2

    Path("other").mkdir()
    page.set_input_files("#many", [Path("image.png"), draw_sheet("other/image.png", SCRIPT, 3)])
    expect(page.locator("#count")).to_have_text("3 plants")
    assert sorted(page.locator("#list strong").all_inner_texts()) == ["A1", "Plant 4", "image.png"]


def test_a_photo_with_no_leaf_left_is_not_saved_and_a_new_name_has_one_spelling():
    def upload(number, *left_out):
        return Upload("a.png", io.BytesIO(draw_sheet("a.png", "Müller", number).read_bytes()), frozenset(left_out))

    Image.new("RGB", (300, 300), "white").save("empty.png")
    saved = SavedPlants(Path("saved"), Taxonomy.flat(["Müller", "Syrah"]))
    saved.put("one", "1", ["Pinot noir"], [upload(3), Upload("empty.png", io.BytesIO(Path("empty.png").read_bytes()))])
    saved.put("two", "2", ["pinot  Noir"], [upload(5)])
    assert saved_names() == [("1", "Pinot noir"), ("2", "Pinot noir")]
    with pytest.raises(LeafnetError, match="nothing was saved"):
        saved.put("two", "2", ["Pinot noir"], [upload(5, 0)])
    assert saved_names() == [("1", "Pinot noir")] and len(list(Path("saved/photos").iterdir())) == 1


@pytest.mark.parametrize(
    ("layout", "options", "refit"),
    [
        ("{name}/1.png", {"taxonomy": "ranks.csv"}, None),
        ("{name}/1.png", {"taxonomy": "ranks.csv"}, {}),
        ("{name}/3/1.png", {"levels": "kind,tree", "group_by": "tree"}, None),
        ("{name}_1.png", {"label_pattern": "([^_]+)"}, None),
    ],
)
def test_the_saved_folder_joins_photos_however_they_were_read(layout, options, refit):
    Path("ranks.csv").write_text("family,genus\nSapindaceae,Acer\nAquifoliaceae,Ilex\n")
    for number, name in enumerate(["Acer mono", "Ilex mitis"]):
        file = Path("photos", layout.format(name=name))
        file.parent.mkdir(parents=True, exist_ok=True)
        draw_sheet(file, "Müller", number)
    upload = Upload("a.png", io.BytesIO(draw_sheet("a.png", "Müller", 5).read_bytes()))
    SavedPlants(Path("saved"), LeafDataModule("photos", **options).taxonomy).put("one", "7", ["Ilex mitis"], [upload])
    Path("saved/labels.csv").write_text("A title\n" + Path("saved/labels.csv").read_text().replace("page_", "Page "))
    options = options if refit is None else refit
    index = LeafDataModule("photos", more_roots=["saved"], **options).index
    assert index.taxonomy.lineages == LeafDataModule("photos", **options).taxonomy.lineages
    assert index.labels.tolist()[1:] == [index.taxonomy.find("Ilex mitis")] * 2 and index.groups[2] == "Ilex mitis/7"


def test_whole_photos_stay_out_of_an_export(model):
    references, exported = References.open(model), References()
    exported._unpack(base64.b64decode(references.to_property()))
    assert references.of(WHOLE_PHOTOS) and not exported.of(WHOLE_PHOTOS)
    assert exported.of("Müller") == references.of("Müller") != []


def test_a_card_speaks_of_the_set_up_only_in_doubt_and_then_shows_it(model):
    photo = Picture("a.png", draw_sheet("a.png", "Müller", 5))
    (answer,) = Identifier(model).predict([photo])
    answer.photo_note = "; ".join(cue.note for cue in CUES)
    sure = answer_card("a.png", [(photo, answer)], References.open(model))
    assert sure.status == "identified" and "unlike" not in sure.trust and not (sure.advice or sure.training_photos)
    answer.verdict = "uncertain"
    unsure = answer_card("a.png", [(photo, answer)], References.open(model))
    assert unsure.trust.count("unlike the training photos") == 1 and len(unsure.training_photos) == 3
    assert "unlike" not in answer_card("a.png", [(photo, answer)], References()).trust


def test_a_small_photo_is_answered_between_the_batches_of_a_large_sheet(model, monkeypatch):
    batches, has_begun, is_waiting = [], threading.Event(), threading.Event()
    score, take_turns = TorchEngine.__call__, TakingTurns.__call__

    def score_slowly(engine, pixels, traits):
        batches.append(len(pixels))
        has_begun.set()
        assert is_waiting.wait(60)
        time.sleep(0.05)
        return score(engine, pixels, traits)

    def note_waiting(turns, pixels, traits):
        if len(pixels) == 1:
            is_waiting.set()
        turns.batch_size = 2
        return take_turns(turns, pixels, traits)

    monkeypatch.setattr(TorchEngine, "__call__", score_slowly)
    monkeypatch.setattr(TakingTurns, "__call__", note_waiting)
    monkeypatch.setattr("leafnet.serve.plants.LARGE_PIXELS", 200_000)
    app = create_app(model)

    def upload(file):
        return app.test_client().post("/answer", data={"photos": (io.BytesIO(file.read_bytes()), file.name)}).json

    with ThreadPoolExecutor(1) as pool:
        large = pool.submit(upload, draw_sheet("large.png", "Müller", 5, leaves=6))
        assert has_begun.wait(60) and upload(draw_sheet("small.png", "=1+1", 5))["row"]["label"] == "=1+1"
    assert large.result()["row"]["leaves"] == 6 and batches.index(1) < 3 and sorted(batches) == [1, 2, 2, 2]


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="it tests settings of glibc's allocator")
def test_four_large_uploads_leave_little_memory_in_use(server):
    def upload(file):
        return requests.post(f"{server.address}answer", files={"photos": file.read_bytes()}, timeout=240).json()["row"]

    upload(draw_sheet("a.png", "Müller", 5))
    Image.open("a.png").resize((4500, 4800), Image.Resampling.NEAREST).save("scan.png", compress_level=1)
    before = psutil.Process(server.pid).memory_info().rss
    with ThreadPoolExecutor(4) as pool:
        assert [row["leaves"] for row in pool.map(upload, [Path("scan.png")] * 4)] == [1] * 4
    assert psutil.Process(server.pid).memory_info().rss - before < 60e6  # One of them decodes to 86 MB.


def test_the_code_is_for_the_address_of_the_default_route(monkeypatch):
    assert serving._address_toward("127.0.0.1") == "127.0.0.1"
    adapters = {"virtual": "192.168.56.1", "loopback": "127.0.0.1", "wi-fi": "10.1.2.3"}
    found = {name: [SimpleNamespace(family=socket.AF_INET, address=each)] for name, each in adapters.items()}
    monkeypatch.setattr(psutil, "net_if_addrs", lambda: found)
    monkeypatch.setattr(serving, "_address_toward", lambda host: "10.1.2.3")
    assert serving._network_addresses() == ["10.1.2.3", "192.168.56.1"]


@pytest.mark.parametrize("command", ["predict", "verify", "report"])
def test_a_written_page_fits_the_screen_and_its_table_sorts(command, page, model):
    names = [draw_sheet(f"a_photo_with_a_long_name_{number}.png", "Müller", number) for number in (3, 5, 7)]
    rows = [f"{name},{tag},1" for name, tag in zip(names, COLOURS, strict=True)]
    Path("tags.csv").write_text("\n".join(["path,tag,<i>row</i>", *rows]), encoding="utf-8")
    run(command, model, "" if command == "report" else "tags.csv", "--output page.html")
    page.goto(Path("page.html").resolve().as_uri())
    table = page.locator("table").last
    assert SCRIPT in table.inner_text() and page.locator("i").count() == 0
    for _ in range(2):
        before = table.locator("td:first-child").all_inner_texts()
        table.locator("th button").first.click()
    assert table.locator("td:first-child").all_inner_texts() == before[::-1]


def test_ten_uploads_at_once_each_get_their_own_answer_and_none_is_kept(server, model):
    files = [draw_sheet(f"{number}.png", list(COLOURS)[number % 3], number) for number in range(10)]
    kept = {file for folder in (server.home, model) for file in folder.rglob("*") if file.is_file()}

    def upload(file):
        sent = {"photos": (file.name, file.read_bytes() + bytes(1_000_000))}  # Large enough to be spooled to the disk.
        return requests.post(f"{server.address}answer", files=sent, timeout=120).json()["row"]

    with ThreadPoolExecutor(10) as pool:
        rows = list(pool.map(upload, files))
    expected = Identifier(model).predict(files)
    assert [row["label"] for row in rows] == [each.label for each in expected]
    assert [row["novelty"] for row in rows] == pytest.approx([each.novelty for each in expected], abs=1e-3)
    assert kept == {file for folder in (server.home, model) for file in folder.rglob("*") if file.is_file()}


def test_the_server_is_for_this_machine_alone(server):
    sockets = psutil.Process(server.pid).net_connections()
    assert {each.laddr.ip for each in sockets} | {each.raddr.ip for each in sockets if each.raddr} == {"127.0.0.1"}
    assert requests.get(server.address, headers={"Host": "localhost:8000"}).ok
    assert requests.get(server.address, headers={"Host": "another.example"}).status_code == 403
    for origin in ("http://another.example", "http://127.0.0.1:1", "null"):
        assert requests.post(f"{server.address}table.csv", json=[], headers={"Origin": origin}).status_code == 403


def test_bad_requests_are_refused_in_words(model):
    client = create_app(model, most_bytes=1000).test_client()
    too_large = client.post("/answer", data={"photos": (io.BytesIO(bytes(200_000)), "a.png")})
    assert too_large.status_code == 413 and "limit of 0.001 MB" in too_large.text
    assert "Send from 1" in client.post("/answer").text
    assert "leaves to leave out" in client.post("/answer", data={"photos": (io.BytesIO(), "a"), "left_out": "x"}).text
    assert "--save" in client.put("/saved/a").text
    assert client.post("/table.xlsx", json=[{"a": []}]).status_code == 400


def test_the_network_needs_the_generated_secret(start):
    address, _, secret = start(network=True, save="saved").partition("?key=")
    assert len(secret) >= 20
    for path in ("", "?key=", "?key=wröng", "static/page.js", "model"):
        assert requests.get(address + path).status_code == 403
    assert requests.post(f"{address}answer").status_code == requests.delete(f"{address}saved/a").status_code == 403
    admitted = requests.get(f"{address}?key={secret}")
    assert admitted.ok and admitted.url == address


def test_a_port_in_use_and_a_missing_extra_name_the_remedy(model, refused, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "--port 0" in refused("serve", model, f"--port {taken.getsockname()[1]}")
    monkeypatch.setitem(sys.modules, "flask", None)
    assert ".[serve]" in refused("serve", model)
