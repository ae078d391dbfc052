"""Who may use the page. Any web site that the user visits can make her browser call a server on her own machine."""

import hashlib
import hmac
from urllib.parse import urlsplit

from flask import Flask, abort, redirect, request
from werkzeug import Response

LOOPBACK_NAMES = ("localhost", "127.0.0.1", "::1")
COOKIE_SECONDS = 30 * 24 * 3600
NEW_KEY = (
    "Scan the code that leafnet serve shows, or open the whole address that it printed. Its key changes at each start. "
    "The plants in this browser are kept."
)
HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; connect-src 'self'; img-src data: blob:; "
    "style-src 'self' 'unsafe-inline'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    "Cache-Control": "no-store",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}


def protect(app: Flask, secret: str | None) -> None:
    """Refuse posts from other sites, and either every name but a loopback one or every browser without `secret`."""

    @app.before_request
    def admit() -> Response | None:
        # A browser names the site that made a post. Other programs name none.
        if (origin := request.headers.get("Origin")) and origin.partition("://")[2] != request.host:
            abort(403, "Requests from other sites are refused.")
        if secret:
            return _admit_by_secret(secret)
        # A site can point its own name at 127.0.0.1 (DNS rebinding), but the browser still sends that name.
        if _host_name() not in LOOPBACK_NAMES:
            abort(403, "Open this page at 127.0.0.1. To use it from another device, start it with --network.")
        return None

    @app.after_request
    def add_headers(response: Response) -> Response:
        response.headers.update(HEADERS)
        return response


def _host_name() -> str | None:
    try:
        return urlsplit(f"//{request.host}").hostname
    except ValueError:
        return None


def _admit_by_secret(secret: str) -> Response | None:
    """The secret comes once in the address, and then in a cookie, so that it does not stay on the screen."""
    # Cookies ignore ports, so two servers on one machine need two names.
    cookie = f"leafnet-{hashlib.sha256(secret.encode()).hexdigest()[:8]}"

    def is_secret(text: str) -> bool:
        return hmac.compare_digest(text.encode(errors="replace"), secret.encode())

    if request.method == "GET" and is_secret(request.args.get("key", "")):
        response = redirect(".")
        response.set_cookie(cookie, secret, COOKIE_SECONDS, httponly=True, samesite="Lax")
        return response
    if not is_secret(request.cookies.get(cookie, "")):
        abort(403, NEW_KEY)
    return None
