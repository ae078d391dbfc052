"""Every written page in a real browser: on a phone, and printed on A4. Set LEAFNET_SCREENSHOTS to keep pictures."""

import os
import re
import unicodedata
from datetime import date
from pathlib import Path

import lxml.html
import pypdfium2
import pytest
from conftest import run, words
from PIL import Image, ImageDraw
from test_serve import browser  # noqa: F401

from leafnet.cli.main import main
from leafnet.inference.answers import Answer
from leafnet.inference.inputs import Picture, Pool
from leafnet.inference.references import References
from leafnet.inference.verify import TagCheck
from leafnet.report.answer_pages import write_checks_page
from leafnet.tables import write_csv

PHONE_WIDTH, PRINTED_WIDTH = 360, 703  # A4 within its margins, in CSS pixels.
NUMBERS = {
    "height": ["1.5", "1.25", "-2", "10"],
    "Höhe": ["1,5", "1,25", "-2", "10"],
    "seeds": ["1,500", "999", "2", "12,000"],
}
MADE_WITH = {
    "report": "the model “run”",
    "trained": "the model “run”",
    "answers": "the model “run”",
    "checks": "the model “run”",
    "inspection": "no network",
    "leaves/leaves": "leaf finder",
}


@pytest.fixture(scope="module")
def pages(leaves, quick_run, pel_run, tmp_path_factory):
    """A folder of pages. Their table has four plants of two photos, one photo missing, and many columns."""
    folder, rows = tmp_path_factory.mktemp("pages"), []
    for number in range(8):
        name, plant = f"a_photo_with_quite_a_long_name_{number}.png", number // 2
        sheet = Image.new("RGB", (500, 300), "white")
        for left in (60, 290):
            ImageDraw.Draw(sheet).ellipse((left, 50, left + 90 + 5 * number + left // 30, 250), (40, 130, 40))
        if number != 3:
            sheet.save(folder / name)
        row = {"path": name, "tag": "Lobia dentata", "plant": f"P{plant}"}
        row |= {heading: cells[plant] for heading, cells in NUMBERS.items()}
        rows.append(row | {f"measurement_number_{column}": f"value{plant}x{column}" for column in range(14)})
    write_csv(table := folder / "tags.csv", rows)
    run("report", quick_run, "--output", folder / "report.html")
    run("report", pel_run, "--output", folder / "trained.html")
    run("inspect --backbone none", leaves, "--output", folder / "inspection.html")
    run("leaves --px_per_cm 20", *sorted(folder.glob("*.png"))[:2], "--output", folder / "leaves")
    for command, name in (("predict", "answers.html"), ("verify", "checks.html")):
        assert main(words(command, quick_run, table, "--pool_by plant --output", folder / name)) == 1
    return folder


@pytest.fixture(scope="module")
def tab(browser):  # noqa: F811
    return browser.new_page()


def plain(text):
    """Without what a line break may add or drop."""
    return re.sub(r"[^\w.,%]", "", unicodedata.normalize("NFKC", text))


@pytest.mark.parametrize("name", MADE_WITH)
def test_a_page_names_its_model_fits_a_phone_and_prints_every_cell(name, pages, tab):
    tab.set_viewport_size({"width": PHONE_WIDTH, "height": 740})
    tab.emulate_media(media="screen")
    tab.goto((pages / f"{name}.html").as_uri())
    assert re.match(f"Made on .* {date.today().year} with {MADE_WITH[name]}", tab.inner_text("h1 + p"))
    widest = "Math.max(...[...document.querySelectorAll('td, p, img')].map(each => each.getBoundingClientRect().right))"
    assert tab.evaluate(widest) <= PHONE_WIDTH and tab.evaluate("document.documentElement.scrollWidth") <= PHONE_WIDTH
    kept = os.environ.get("LEAFNET_SCREENSHOTS")
    if kept:
        tab.screenshot(path=Path(kept, f"{Path(name).name}-phone.png"), full_page=True)

    # The browser would shrink a page that is too wide, which would keep the cells and make them too small to read.
    tab.set_viewport_size({"width": PRINTED_WIDTH, "height": 1000})
    tab.emulate_media(media="print")
    assert tab.evaluate(widest) <= PRINTED_WIDTH + 1
    printed = pypdfium2.PdfDocument(
        tab.pdf(prefer_css_page_size=True, path=kept and Path(kept, f"{Path(name).name}.pdf"))
    )
    assert printed[0].get_size() == pytest.approx((595, 842), abs=1)
    text, place = plain("".join(sheet.get_textpage().get_text_bounded() for sheet in printed)), 0
    page = lxml.html.parse(pages / f"{name}.html")
    assert all(plain(heading.text_content()) in text for heading in page.xpath("//th"))
    assert len(page.xpath("//td")) > 20
    for cell in page.xpath("//td"):  # In order, so that one cell's text does not stand in for another's.
        wanted = plain(cell.text_content())
        place = text.find(wanted, place)
        assert place >= 0, f"{wanted} was not printed"
        place += len(wanted)


@pytest.mark.parametrize("heading", NUMBERS)
def test_numbers_sort_by_their_size(heading, pages, tab):
    tab.emulate_media(media="screen")
    tab.goto((pages / "answers.html").as_uri())
    rising = [NUMBERS[heading][place] for place in (2, 1, 0, 3)]
    for wanted in (rising, rising[::-1]):
        tab.get_by_role("button", name=heading).click()
        assert tab.locator(f"td[data-label='{heading}']").all_text_contents() == wanted


@pytest.mark.parametrize("name", ["answers", "checks"])
def test_a_pooled_page_counts_plants_and_names_their_photos(name, pages):
    page = lxml.html.parse(pages / f"{name}.html")
    assert page.xpath("//b/text()")[0] == "4 plants" and len(page.xpath("//tbody/tr")) == 4
    assert sum(int(text.split(": ")[1]) for text in page.xpath("//p[b]/span/text()")) == 4
    files, note = page.xpath("//tr[td[1]='P1']/td[@data-label='photos' or @data-label='photo note']/text()")
    assert files == "a_photo_with_quite_a_long_name_2.png, a_photo_with_quite_a_long_name_3.png"
    assert "name_3.png: " in note


def test_the_terminal_counts_plants_as_the_page_does(pages, quick_run, capsys):
    main(words("predict", quick_run, pages / "tags.csv", "--pool_by plant --output answers.csv"))
    line = next(line for line in capsys.readouterr().out.splitlines() if line.startswith("answers.csv"))
    assert sum(map(int, re.findall(r"\d+", line))) == 4 and "error" not in line


def test_a_plant_that_agrees_still_shows_its_missing_photo(quick_run):
    pool, good = Pool(("7",), "7"), Answer(label="Gamay", verdict="identified")
    Image.new("RGB", (40, 40)).save("a.png")
    photos = [(Picture("a.png", "a.png", pool), good), (Picture("b.png", "b.png", pool), Answer(error="no such file"))]
    checks = [TagCheck("Gamay", "agrees", "", photos=each) for each in (photos, photos[:1])]
    write_checks_page(Path("checks.html"), quick_run, "tags.csv", checks, References(), [])
    (card,) = lxml.html.parse("checks.html").xpath("//article")
    assert card.xpath(".//img/@alt") == ["a.png"] and re.search("b.png.*: no such file", card.text_content())
