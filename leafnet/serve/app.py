"""The page, and the two requests that it makes: for an answer, and for a table. The server remembers nothing."""

import io
import threading
from pathlib import Path
from typing import Any

from flask import Flask, Response, abort, request
from werkzeug.exceptions import HTTPException, RequestEntityTooLarge

from leafnet.files import as_written
from leafnet.images import SUFFIXES
from leafnet.inference.identifier import Identifier
from leafnet.inference.inputs import Picture, Pool
from leafnet.inference.references import References
from leafnet.inference.verify import check_tags
from leafnet.report.answers import answer_card, check_card
from leafnet.report.page import templates
from leafnet.serve.guard import protect
from leafnet.tables import csv_text, write_workbook

MOST_BYTES = 100_000_000
MOST_PHOTOS = 50
FORM_BYTES = 100_000  # Room for the names and headers around the photos.
WORKBOOK_TYPE = "application/vnd.openxmlformats-officedocument.spreadsheetml.sheet"


def create_app(
    model: str | Path, secret: str | None = None, device: str | None = None, most_bytes: int = MOST_BYTES
) -> Flask:
    """A WSGI application that answers with one model.

    Args:
        model: A run folder, a checkpoint or an exported file.
        secret: What a browser must show to be let in. Without one, only requests to a loopback name are answered.
        most_bytes: The most that one plant's photos may hold.

    Example:
        waitress.serve(create_app("runs/vines"), host="127.0.0.1", port=8000)
    """
    identifier = Identifier(model, device)
    references = References.open(model, identifier.engine)
    # One plant at a time: the network uses every core, and a large scan takes much memory.
    busy = threading.Lock()
    app = Flask(__name__)
    app.config["MAX_CONTENT_LENGTH"] = most_bytes + FORM_BYTES
    app.json.sort_keys = False  # type: ignore[attr-defined]
    protect(app, secret)

    @app.get("/")
    def page() -> str:
        values = {"taxonomy": identifier.taxonomy, "notes": identifier.notes, "suffixes": sorted(SUFFIXES)}
        title = Path(model).resolve().name.removesuffix(".onnx")
        return as_written(templates().get_template("serve.html").render(values, title=title, most_bytes=most_bytes))

    @app.post("/answer")
    def answer() -> dict[str, Any]:
        files, tag = request.files.getlist("photos"), request.form.get("tag", "")
        if not 1 <= len(files) <= MOST_PHOTOS:
            abort(400, f"Send from 1 to {MOST_PHOTOS} photos of a plant.")
        names = [file.filename or "photo" for file in files]
        pool = Pool(("upload",), ", ".join(names))
        pictures = [Picture(name, file.read(), pool) for name, file in zip(names, files, strict=True)]
        with busy:
            if tag:
                (check,) = check_tags(identifier, pictures, [tag] * len(pictures))
                card, rows = check_card(check, references), [check.to_row()]
            else:
                answers = list(identifier.stream(pictures))
                card = answer_card(pool.name, list(zip(pictures, answers, strict=True)), references)
                rows = [each.to_row() for each in answers]
        plant = request.form.get("plant", type=int)
        rows = [{"plant": plant, "path": row["path"]} | row for row in rows]
        for row in rows:
            row.pop("group", None)
        html = templates().from_string('{% import "card.html" as cards %}{{ cards.show(card) }}').render(card=card)
        return {"html": html, "rows": rows}

    @app.post("/table.<any(csv, xlsx):kind>")
    def table(kind: str) -> Response:
        rows = request.get_json()
        if not isinstance(rows, list) or not all(map(_is_row, rows)):
            abort(400, "A table is a list of rows, which hold text and numbers.")
        if kind == "csv":
            return Response("\ufeff" + as_written(csv_text(rows)), mimetype="text/csv")
        workbook = io.BytesIO()
        write_workbook(workbook, rows)
        return Response(workbook.getvalue(), mimetype=WORKBOOK_TYPE)

    @app.errorhandler(HTTPException)
    def in_plain_text(error: HTTPException) -> Response:
        """The page shows this text as it is."""
        if isinstance(error, RequestEntityTooLarge):
            text = f"This is more than the limit of {most_bytes / 1e6:g} MB. Send fewer or smaller photos."
        elif error.code == 500:
            text = "Something went wrong with this one. The window that runs leafnet serve says what. You can go on."
        else:
            text = error.description or error.name
        return Response(text, error.code, mimetype="text/plain")

    return app


def _is_row(row: object) -> bool:
    return isinstance(row, dict) and all(isinstance(cell, str | int | float | None) for cell in row.values())
