"""The web page, from a real server on this machine, in a real browser. Set LEAFNET_SCREENSHOTS to keep pictures."""

import base64
import csv
import io
import os
import shutil
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openpyxl
import psutil
import pytest
import requests
from conftest import TINY_FROZEN, run
from PIL import Image, ImageDraw
from playwright.sync_api import expect, sync_playwright

from leafnet import Identifier
from leafnet.serve import server as serving
from leafnet.serve.app import create_app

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


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """A run whose training images have gone, as on a technician's laptop."""
    folder = tmp_path_factory.mktemp("serve")
    (folder / "photos").mkdir()
    rows = [
        f"{draw_sheet(folder / f'photos/{kind}-{number}.png', name, number).name},{name}"
        for kind, name in enumerate(COLOURS)
        for number in range(0, 16, 2)
    ]
    (folder / "photos/labels.csv").write_text("\n".join(["path,label", *rows]), encoding="utf-8")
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
    if folder := os.environ.get("LEAFNET_SCREENSHOTS"):
        page.screenshot(path=Path(folder, f"{request.node.name}.png"), full_page=True)
    width = page.evaluate("document.documentElement.scrollWidth")
    context.close()
    assert not faults and width <= request.param["viewport"]["width"]
    assert all(url.startswith(("http://127.0.0.1:", "data:", "blob:", "file:")) for url in asked)


def download(page, button):
    with page.expect_download() as started:
        page.get_by_role("button", name=button).click()
    return io.BytesIO(Path(started.value.path()).read_bytes())


def test_photos_are_named_beside_their_outlines_and_reference_leaves(page, server):
    Path("broken.jpg").write_text("words")
    Image.new("RGB", (300, 300), "white").save("empty.png")
    page.goto(server.address)
    photos = [draw_sheet("a.png", SCRIPT, 5, leaves=2), "broken.jpg", "empty.png", draw_sheet("b.png", "=1+1", 7)]
    page.set_input_files("#choose", photos)
    expect(page.locator("article")).to_have_count(4)
    first, broken, empty, last = page.locator("article").all()
    assert first.locator("h3").inner_text() == f"This is {SCRIPT}." and first.locator("polygon").count() == 2
    references = first.get_by_alt_text(f"A reference leaf of {SCRIPT}")
    assert references.count() == 3 and references.first.evaluate("image => image.naturalWidth") > 100
    # The second leaf is drawn from x = 300 to 375 of 520.
    photo, outline = first.locator(".photo img").bounding_box(), first.locator("polygon").last.bounding_box()
    assert (outline["x"] + outline["width"] / 2 - photo["x"]) / photo["width"] == pytest.approx(337 / 520, abs=0.02)
    assert "not an image" in broken.inner_text() and "No leaf was found" in empty.inner_text()
    assert empty.locator(".warning").count() == 1 and "=1+1" in last.locator("h3").inner_text()

    rows = list(csv.DictReader(io.TextIOWrapper(download(page, "Download CSV"), "utf-8-sig")))
    assert [(row["path"], row["label"]) for row in rows] == [
        *[("a.png", SCRIPT), ("broken.jpg", ""), ("empty.png", ""), ("b.png", "'=1+1")]
    ]
    cells = [cell for row in openpyxl.load_workbook(download(page, "Excel")).active.iter_rows() for cell in row]
    assert "=1+1" in [cell.value for cell in cells] and "f" not in {cell.data_type for cell in cells}


def test_a_tag_is_checked_on_dropped_photos_of_one_plant(page, server):
    page.goto(server.address)
    page.select_option("#tag", SCRIPT)
    page.check("#together")
    contents = [base64.b64encode(draw_sheet("a.png", "Müller", number).read_bytes()).decode() for number in (3, 5)]
    page.evaluate(
        """contents => {
            const dataTransfer = new DataTransfer();
            contents.forEach((text, number) => dataTransfer.items.add(
                new File([Uint8Array.from(atob(text), letter => letter.charCodeAt(0))], `<b>${number}.png`)));
            document.body.dispatchEvent(new DragEvent("drop", {dataTransfer, bubbles: true}));
        }""",
        contents,
    )
    expect(page.locator("article h3")).to_have_text(f"The leaves contradict the tag {SCRIPT}.")
    assert "Best match: Müller" in page.inner_text("article") and page.inner_text(".name") == "<b>0.png, <b>1.png"
    page.set_input_files("article input", draw_sheet("more.png", "Müller", 7))
    expect(page.locator("article .photo")).to_have_count(3)

    page.select_option("#tag", "Müller")
    page.set_input_files("#take", "more.png")
    expect(page.locator("article h3").first).to_have_text("The leaves agree with the tag Müller.")
    rows = csv.DictReader(io.TextIOWrapper(download(page, "Download CSV"), "utf-8-sig"))
    assert [(row["outcome"], row["photos"]) for row in rows] == [("contradicts", "3"), ("agrees", "1")]


def test_a_file_that_is_too_large_gets_a_message_and_the_page_goes_on(page, server):
    with Path("huge.jpg").open("wb") as file:
        file.truncate(101_000_000)
    page.goto(server.address)
    page.set_input_files("#choose", ["huge.jpg", draw_sheet("a.png", "Müller", 5)])
    expect(page.locator("article h3")).to_contain_text("Müller")
    assert "limit of 100 MB" in page.inner_text(".plant .warning")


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
        return requests.post(f"{server.address}answer", files=sent, timeout=120).json()["rows"][0]

    with ThreadPoolExecutor(10) as pool:
        rows = list(pool.map(upload, files))
    expected = Identifier(model).predict(files)
    assert [(row["path"], row["label"]) for row in rows] == [(each.path, each.label) for each in expected]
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
    assert client.post("/table.xlsx", json=[{"a": []}]).status_code == 400


def test_the_network_needs_the_generated_secret(model, browser, monkeypatch):
    monkeypatch.setattr(serving, "EVERY_INTERFACE", "127.0.0.1")  # A test opens nothing to the real network.
    server = serving.Server(model, port=0, network=True)
    threading.Thread(target=server.run, daemon=True).start()
    address, _, secret = server.addresses[-1].partition("?key=")
    try:
        assert len(secret) >= 20
        for path in ("", "?key=", "?key=wröng", "static/page.js"):
            assert requests.get(address + path).status_code == 403
        assert requests.post(f"{address}answer").status_code == 403
        page = browser.new_page()
        page.goto(server.addresses[-1])
        page.set_input_files("#choose", draw_sheet("a.png", "Müller", 5))
        expect(page.locator("article h3")).to_contain_text("Müller", timeout=30_000)
        assert page.url == address
        page.close()
    finally:
        server.close()


def test_a_port_in_use_and_a_missing_extra_name_the_remedy(model, refused, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "--port 0" in refused("serve", model, f"--port {taken.getsockname()[1]}")
    monkeypatch.setitem(sys.modules, "flask", None)
    assert ".[serve]" in refused("serve", model)
