"""The page and its requests. The browser keeps the plants, and the server only those that it is told to save."""

import io
import mimetypes
from pathlib import Path
from typing import Any

from flask import Flask, Response, abort, request
from werkzeug.exceptions import HTTPException, RequestEntityTooLarge

from leafnet.errors import LeafnetError
from leafnet.files import as_written
from leafnet.images import SUFFIXES
from leafnet.report.page import templates
from leafnet.serve.guard import protect
from leafnet.serve.plants import Lanes, ServedModel, Upload
from leafnet.serve.saving import SavedPlants
from leafnet.tables import csv_text, write_workbook

MOST_BYTES = 100_000_000
MOST_PHOTOS = 50
FORM_BYTES = 100_000  # Room for the names and headers around the photos.
WORKBOOK_TYPE = "application/vnd.openxmlformats-officedocument.spreadsheetml.sheet"


def create_app(
    model: str | Path,
    secret: str | None = None,
    device: str | None = None,
    most_bytes: int = MOST_BYTES,
    save: str | Path | None = None,
) -> Flask:
    """A WSGI application that answers with one model.

    Args:
        model: A run folder, a checkpoint or an exported file.
        secret: What a browser must show to be let in. Without one, only requests to a loopback name are answered.
        most_bytes: The most that one plant's photos may hold.
        save: A folder for the plants whose names a person confirms or corrects. Without one, nothing is kept.

    Example:
        waitress.serve(create_app("runs/vines"), host="127.0.0.1", port=8000)
    """
    served, lanes = ServedModel(model, device), Lanes()
    taxonomy, finds_leaves = served.identifier.taxonomy, served.identifier.card.preprocessing.find_leaves
    saved = None if save is None else SavedPlants(Path(save).expanduser(), taxonomy, finds_leaves)
    mimetypes.add_type("text/javascript", ".js")  # The Windows registry may call it text, which a browser will not run.
    app = Flask(__name__)
    app.config["MAX_CONTENT_LENGTH"] = most_bytes + FORM_BYTES
    app.json.sort_keys = False  # type: ignore[attr-defined]
    protect(app, secret)

    @app.get("/")
    def page() -> str:
        limits = {"most_bytes": most_bytes, "most_photos": MOST_PHOTOS, "suffixes": sorted(SUFFIXES)}
        return as_written(templates().get_template("serve.html").render(limits, title=served.name))

    @app.get("/model")
    def describe_model() -> dict[str, Any]:
        """The page asks every few seconds, and is sent the classes only when it has those of another model."""
        brief = {"digest": served.digest, "name": served.name, "saves": saved is not None}
        if request.args.get("known") == served.digest:
            return brief
        return brief | {"classes": taxonomy.classes, "ranks": taxonomy.ranks, "notes": served.identifier.notes}

    @app.post("/answer")
    def answer() -> dict[str, Any]:
        uploads = _uploads()
        with lanes.of(uploads):
            return served.answer(uploads, request.form.get("tag", ""))

    @app.route("/saved/<key>", methods=["PUT", "DELETE"])
    def save_plant(key: str) -> dict[str, Any]:
        if saved is None:
            abort(409, "This server saves nothing. Start it with --save and a folder.")
        if request.method == "DELETE":
            saved.remove(key)
            return {}
        uploads = _uploads()
        with lanes.of(uploads):
            saved.put(key, request.form.get("plant") or key, request.form.getlist("lineage"), uploads)
        return {}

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

    @app.errorhandler(LeafnetError)
    def as_refusal(error: LeafnetError) -> Response:
        return Response(as_written(str(error)), 422, mimetype="text/plain")

    return app


def _uploads() -> list[Upload]:
    """The request's `photos`. Each may have a `left_out` field, such as "0 2"."""
    files = request.files.getlist("photos")
    if not 1 <= len(files) <= MOST_PHOTOS:
        abort(400, f"Send from 1 to {MOST_PHOTOS} photos of a plant.")
    try:
        left_out = [frozenset(map(int, text.split())) for text in request.form.getlist("left_out") or [""] * len(files)]
        return [Upload(file.filename or "", file.stream, leaves) for file, leaves in zip(files, left_out, strict=True)]
    except ValueError:
        abort(400, "Give the numbers of the leaves to leave out, once for each photo.")


def _is_row(row: object) -> bool:
    return isinstance(row, dict) and all(isinstance(cell, str | int | float | None) for cell in row.values())
