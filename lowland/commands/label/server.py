"""The page's web server. It answers only a request that has the token and comes from the page itself."""

import logging
import secrets
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from flask import Flask, Response, abort, render_template, request
from pydantic import BaseModel, NonNegativeInt, ValidationError
from werkzeug.serving import BaseWSGIServer, make_server

from lowland.commands.label.session import Session
from lowland.utils.messages import InputError

LOOPBACK = "127.0.0.1"
SIDES = {"large": 1024, "small": 256}


class Decided(BaseModel):
    images: list[NonNegativeInt]
    label: str
    seen: dict[int, str] = {}
    """The labels that the page showed, of the images that had one."""


class Named(BaseModel):
    name: str
    old: str | None = None


@contextmanager
def listening(port: int) -> Iterator[BaseWSGIServer]:
    """Yields a server that has no page yet, so that a bad port is refused before the model loads."""
    try:
        listener = socket.create_server((LOOPBACK, port))
    except (OSError, OverflowError) as error:
        raise InputError(f"Cannot listen on port {port}: {error}. Choose another --port, or leave it out.") from error
    logging.getLogger("werkzeug").setLevel(logging.ERROR)  # its line for each request would show the token
    port = listener.getsockname()[1]
    with listener, make_server(LOOPBACK, port, Flask(__name__), threaded=True, fd=listener.fileno()) as server:
        yield server


def page_of(session: Session, token: str) -> Flask:
    app = Flask(__name__, static_folder=None, template_folder="page")
    app.config.update(TRUSTED_HOSTS=[LOOPBACK, "localhost"], MAX_CONTENT_LENGTH=2**20)
    nonce = secrets.token_urlsafe()

    def tab() -> str:
        return request.args.get("tab", "")

    def answer(notice: str = "") -> dict[str, Any]:
        return session.view(tab()) | {"notice": notice}

    @app.before_request
    def require_own_page() -> None:
        if not secrets.compare_digest(request.args.get("token", "").encode(), token.encode()):
            abort(403, "Open the whole address that `lowland label` printed, with its token.")
        is_own_origin = request.origin in (None, f"http://{request.host}")
        if not is_own_origin or request.headers.get("Sec-Fetch-Site") in ("cross-site", "same-site"):
            abort(403, "Another site cannot open this page. Paste its address into the address bar.")

    @app.after_request
    def lock_down(response: Response) -> Response:
        response.headers["Content-Security-Policy"] = (
            f"default-src 'none'; img-src 'self' data:; connect-src 'self'; script-src 'nonce-{nonce}'; "
            f"style-src 'nonce-{nonce}'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
        )
        response.headers["Referrer-Policy"] = "same-origin"
        response.headers["X-Content-Type-Options"] = "nosniff"
        response.headers.setdefault("Cache-Control", "no-store")
        return response

    @app.errorhandler(InputError)
    def refusal(error: InputError) -> tuple[dict[str, str], int]:
        return {"error": str(error)}, 400

    @app.errorhandler(ValidationError)
    def malformed(_: ValidationError) -> tuple[dict[str, str], int]:
        return {"error": "The request is malformed."}, 400

    @app.get("/")
    def page() -> str:
        return render_template("page.html", nonce=nonce)

    @app.get("/state")
    def state() -> dict[str, Any]:
        return answer()

    @app.get("/grid")
    def grid() -> dict[str, Any]:
        return session.grid(request.args["name"], request.args.get("labeled") == "true")

    @app.get("/image/<any(large, small):size>/<int:number>")
    def image(size: str, number: int) -> Response:
        if not (jpeg := session.picture(number, SIDES[size])):
            abort(404)
        return Response(jpeg, mimetype="image/jpeg", headers={"Cache-Control": "private, max-age=600"})

    @app.post("/label")
    def label() -> dict[str, Any]:
        decided = Decided.model_validate(request.json)
        return answer(session.decide(decided.images, decided.label, decided.seen, tab()))

    @app.post("/class")
    def name_class() -> dict[str, Any]:
        named = Named.model_validate(request.json)
        session.name_class(named.name, named.old, tab())
        return answer()

    @app.post("/undo")
    def undo() -> dict[str, Any]:
        return answer(session.undo(tab()))

    @app.post("/train")
    def train() -> dict[str, Any]:
        session.train()
        return answer()

    return app
