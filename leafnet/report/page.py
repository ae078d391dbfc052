"""Self-contained HTML pages. Nothing here needs torch."""

from datetime import date
from functools import cache
from pathlib import Path
from typing import Any

import jinja2

from leafnet.inference.references import model_folder
from leafnet.overwrite import write_output
from leafnet.report.pictures import data_url
from leafnet.tables import columns_of


def chance(probability: float | None) -> str:
    """A probability as a percentage that never rounds to certainty.

    >>> chance(0.9991), chance(0.42), chance(0.001)
    ('over 99%', '42%', 'under 1%')
    """
    if probability is None:
        return ""
    return "over 99%" if probability > 0.99 else "under 1%" if probability < 0.01 else f"{probability:.0%}"


@cache
def templates() -> jinja2.Environment:
    """The templates of every page. Each value that fills one is escaped."""
    pages = jinja2.Environment(
        loader=jinja2.PackageLoader("leafnet.report"),
        autoescape=True,
        trim_blocks=True,
        undefined=jinja2.StrictUndefined,
    )
    pages.filters["percent"] = lambda share: "" if share is None else f"{share:.1%}"
    pages.filters["chance"] = chance
    pages.filters["columns"] = columns_of
    pages.filters["url"] = lambda picture: None if picture is None else data_url(picture)
    return pages


def name_of(model: str | Path) -> str:
    """What a page calls a model: its run folder, or else its file."""
    return f"the model “{model_folder(model).path.resolve().name}”"


def render(template: str, title: str, made_with: str, **values: Any) -> str:
    """A page, headed with what it was `made_with` and today's date."""
    return templates().get_template(template).render(values, title=title, made_with=made_with, day=date.today())


def write_page(template: str, output: Path, title: str, made_with: str, **values: Any) -> Path:
    write_output(output, render(template, title, made_with, **values))
    return output
