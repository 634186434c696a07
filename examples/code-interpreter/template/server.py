"""Serves the HTTP protocol of E2B's code-interpreter SDKs."""

import contextlib
import json
import os
import threading
import uuid
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

from context import Context, event

PORT = 49999
HOME = os.path.expanduser("~")
MAX_REQUEST_BYTES = 16 << 20
MAX_CONTEXTS = 32
DEFAULT = "default"
# This runs once, in the build. Every sandbox's default context then has matplotlib loaded.
PRELOAD = """
import io, matplotlib.pyplot as plt
plt.plot([0, 1])
plt.savefig(io.BytesIO())
plt.close()
"""

contexts: dict[str, Context] = {}
creating = threading.Lock()


class Refusal(Exception):
    def __init__(self, message: str, status: HTTPStatus = HTTPStatus.BAD_REQUEST) -> None:
        super().__init__(message)
        self.status = status


def find(context_id: str) -> Context:
    if context := contexts.get(context_id):
        return context
    raise Refusal(f"there is no context {context_id!r:.100}", HTTPStatus.NOT_FOUND)


def text(body: dict[str, Any], field: str, default: str | None = None) -> str:
    value = default if body.get(field) is None else body[field]
    if not isinstance(value, str):
        raise Refusal(f"{field} must be a string")
    return value


def check_language(body: dict[str, Any]) -> None:
    if (language := text(body, "language", "python")).lower() != "python":
        raise Refusal(f"this template runs only Python, not {language!r:.100}")


def variables(body: dict[str, Any]) -> dict[str, str]:
    env = body.get("env_vars") or {}
    if not isinstance(env, dict):
        raise Refusal("env_vars must be an object")
    for name, value in env.items():
        if not name or "=" in name or not isinstance(value, str) or "\0" in name + value:
            raise Refusal(f"the variable {name!r:.100} needs a name without '=', a string as its value, and no NUL")
    return env


def create(body: dict[str, Any]) -> Context:
    check_language(body)
    if not os.path.isdir(cwd := os.path.join(HOME, text(body, "cwd", HOME))):
        raise Refusal(f"{cwd!r:.200} is not a directory")
    with creating:
        if len(contexts) >= MAX_CONTEXTS:
            raise Refusal(f"a sandbox can have {MAX_CONTEXTS} contexts")
        context_id = str(uuid.uuid4())
        contexts[context_id] = context = Context(context_id, cwd)
    return context


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def route(self) -> None:
        try:
            body = self.read_body()
            match self.command, *self.path.strip("/").split("/"):
                case "POST", "execute":
                    self.execute(body)
                case "POST", "contexts":
                    self.reply(json.dumps(create(body).description))
                case "GET", "contexts":
                    self.reply(json.dumps([context.description for context in list(contexts.values())]))
                case "POST", "contexts", context_id, "restart":
                    find(context_id).restart()
                    self.reply("{}")
                case "DELETE", "contexts", context_id:
                    if context_id == DEFAULT:
                        raise Refusal("the default context can be restarted, but not removed")
                    find(context_id).close()
                    contexts.pop(context_id, None)
                    self.reply("{}")
                case _:
                    raise Refusal(f"there is no route {self.command} {self.path:.100}", HTTPStatus.NOT_FOUND)
        except Refusal as refusal:
            self.reply(str(refusal), refusal.status)
        except OSError as error:
            with contextlib.suppress(OSError):
                self.reply(str(error), HTTPStatus.INTERNAL_SERVER_ERROR)

    do_GET = do_POST = do_DELETE = route

    def read_body(self) -> dict[str, Any]:
        length = self.headers.get("Content-Length", "0")
        if "Transfer-Encoding" in self.headers or not length.isdecimal():
            raise Refusal("the request needs a Content-Length", HTTPStatus.LENGTH_REQUIRED)
        if int(length) > MAX_REQUEST_BYTES:
            raise Refusal(f"a request can have {MAX_REQUEST_BYTES} bytes", HTTPStatus.REQUEST_ENTITY_TOO_LARGE)
        try:
            body = json.loads(self.rfile.read(int(length)) or b"{}")
        except (ValueError, RecursionError) as error:
            raise Refusal(f"the request is not JSON: {error}") from error
        if not isinstance(body, dict):
            raise Refusal("the request must be a JSON object")
        return body

    def begin(self, status: HTTPStatus, headers: dict[str, str]) -> None:
        self.send_response_only(status)
        for name, value in {**headers, "Connection": "close"}.items():
            self.send_header(name, value)
        self.end_headers()

    def reply(self, body: str, status: HTTPStatus = HTTPStatus.OK) -> None:
        data = body.encode(errors="replace")
        kind = "application/json" if status == HTTPStatus.OK else "text/plain; charset=utf-8"
        self.begin(status, {"Content-Type": kind, "Content-Length": str(len(data))})
        self.wfile.write(data)

    def execute(self, body: dict[str, Any]) -> None:
        check_language(body)
        code, env, context = text(body, "code"), variables(body), find(text(body, "context_id", DEFAULT))
        self.begin(HTTPStatus.OK, {"Content-Type": "application/x-ndjson", "Transfer-Encoding": "chunked"})
        try:
            context.run(code, env, self.send_chunk, self.connection)
        except (OSError, ValueError) as error:
            self.send_chunk(event("error", name="ServerError", value=str(error), traceback=""))
        self.send_chunk(b"")

    def send_chunk(self, data: bytes) -> None:
        with contextlib.suppress(OSError):  # the context notices a client that has left
            self.wfile.write(b"%x\r\n%s\r\n" % (len(data), data))


class Server(ThreadingHTTPServer):
    request_queue_size = 128


if __name__ == "__main__":
    contexts[DEFAULT] = Context(DEFAULT, HOME, PRELOAD)
    Server(("", PORT), Handler).serve_forever()
