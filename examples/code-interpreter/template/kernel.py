"""One context's IPython: kernel.py REQUESTS EVENTS [CODE]

REQUESTS and EVENTS are descriptors that carry JSON lines. CODE is run before the kernel says that it is
idle, and leaves no variables. What cells print goes to the process's own stdout and stderr.
"""

import base64
import contextlib
import io
import json
import os
import queue
import random
import signal
import sys
import threading
import traceback
from collections.abc import Iterator
from typing import Any

from IPython.core.displayhook import DisplayHook
from IPython.core.displaypub import DisplayPublisher
from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config

FORMATS = {
    "text/plain": "text",
    "text/html": "html",
    "text/markdown": "markdown",
    "text/latex": "latex",
    "image/svg+xml": "svg",
    "image/png": "png",
    "image/jpeg": "jpeg",
    "application/pdf": "pdf",
    "application/json": "json",
    "application/javascript": "javascript",
}

# A thread writes the events, since an interrupt in the main one could cut a line in two.
events: queue.SimpleQueue[str] = queue.SimpleQueue()


def write_events(descriptor: int) -> None:
    with open(descriptor, "w", buffering=1) as pipe:
        while True:
            pipe.write(events.get())


def emit(kind: str, **fields: object) -> None:
    for stream in (sys.__stdout__, sys.__stderr__):
        with contextlib.suppress(ValueError):  # a cell has closed it
            if stream:
                stream.flush()
    line = json.dumps({"type": kind, **fields}, allow_nan=False, default=lambda data: base64.b64encode(data).decode())
    events.put(line + "\n")


def emit_result(bundle: dict[str, Any], is_main: bool) -> None:
    known = {FORMATS[mime]: data for mime, data in bundle.items() if mime in FORMATS}
    extra = {mime: data for mime, data in bundle.items() if mime not in FORMATS}
    emit("result", is_main_result=is_main, extra=extra, **known)


class LastValue(DisplayHook):  # type: ignore[misc]
    def write_output_prompt(self) -> None:
        pass

    def compute_format_data(self, result: object) -> Any:
        bundle, metadata = super().compute_format_data(result)
        if isinstance(result, str):
            bundle["text/plain"] = result  # the SDKs' users expect no quotes
        elif isinstance(result, dict | list):
            with contextlib.suppress(TypeError, ValueError, RecursionError):
                json.dumps(result, allow_nan=False)
                bundle.setdefault("application/json", result)
        return bundle, metadata

    def write_format_data(self, format_dict: dict[str, Any], md_dict: object = None) -> None:
        emit_result(format_dict, is_main=True)


class Displayed(DisplayPublisher):  # type: ignore[misc]
    def publish(self, data: dict[str, Any], *_: object, **__: object) -> None:
        emit_result(data, is_main=False)

    def clear_output(self, wait: bool = False) -> None:
        pass


class Shell(InteractiveShell):  # type: ignore[misc]
    system = InteractiveShell.system_raw  # `!command` needs no terminal

    def enable_gui(self, gui: object = None) -> None:
        """Lets `%matplotlib inline` succeed."""

    def ask_exit(self) -> None:
        raise SystemExit

    def _showtraceback(self, etype: type[BaseException], evalue: BaseException, stb: list[str]) -> None:
        emit("error", name=etype.__name__, value=str(evalue), traceback="\n".join(stb))

    def show_usage_error(self, exc: BaseException) -> None:
        self._showtraceback(type(exc), exc, traceback.format_exception_only(exc))


def change_environment(changes: dict[str, str | None]) -> None:
    for name, value in changes.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


@contextlib.contextmanager
def environment(variables: dict[str, str | None]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in variables}
    change_environment(variables)
    try:
        yield
    finally:
        change_environment(before)


def reseed() -> None:
    """Every sandbox starts with a copy of this process, and so with the same random numbers."""
    random.seed()
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()


def run_cell(shell: Shell, code: str) -> None:
    """Runs a cell, during which SIGINT raises KeyboardInterrupt."""
    try:
        try:
            signal.signal(signal.SIGINT, signal.default_int_handler)
            emit("number_of_executions", execution_count=shell.execution_count)
            shell.run_cell(code, store_history=True)
        finally:
            signal.signal(signal.SIGINT, lambda *_: None)
    except KeyboardInterrupt:  # it came just before or after the cell's own code
        signal.signal(signal.SIGINT, lambda *_: None)


def main() -> None:
    requests, replies = int(sys.argv[1]), int(sys.argv[2])
    for descriptor in (requests, replies):
        os.set_inheritable(descriptor, False)
    threading.Thread(target=write_events, args=(replies,), daemon=True).start()
    signal.signal(signal.SIGINT, lambda *_: None)
    assert isinstance(sys.stdout, io.TextIOWrapper)
    sys.stdout.reconfigure(line_buffering=True)

    os.environ["MPLBACKEND"] = "module://matplotlib_inline.backend_inline"
    shell = Shell.instance(
        config=Config(HistoryManager={"enabled": False}),
        colors="NoColor",
        xmode="Plain",
        displayhook_class=LastValue,
        display_pub_class=Displayed,
    )
    exec("\n".join(sys.argv[3:]), {})
    sys.argv, sys.path[0] = [""], ""
    emit("idle")

    inherited: dict[str, str] = {}
    with open(requests) as pipe:
        for count, line in enumerate(pipe):
            request = json.loads(line)
            if count == 0:
                reseed()
            # Only the differences, so that a variable which a cell has set stays as it is.
            current = request["sandbox_env"]
            change_environment({k: current.get(k) for k in inherited | current if inherited.get(k) != current.get(k)})
            inherited = current
            with environment(request["env"]):
                run_cell(shell, request["code"])
            emit("idle")


if __name__ == "__main__":
    main()
