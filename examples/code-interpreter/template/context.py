"""A context is a kernel process, which runs one cell at a time and is replaced if it dies."""

import codecs
import contextlib
import functools
import json
import os
import select
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path

Send = Callable[[bytes], None]

# Warren's agent writes the sandbox's variables to whoever connects. This process has only those of the build.
ENV_SOCKET = "/run/warren/env"
READ_BYTES = 1 << 20  # no less than a pipe holds
BEGUN, IDLE = b'{"type": "number_of_executions"', b'{"type": "idle"'


def event(kind: str, **fields: object) -> bytes:
    return json.dumps({"type": kind, **fields}).encode() + b"\n"


def sandbox_env() -> object:
    with socket.socket(socket.AF_UNIX) as agent:
        agent.connect(ENV_SOCKET)
        with agent.makefile("rb") as reply:
            return json.load(reply)


class Kernel:
    """A running kernel.py. What it prints between cells is dropped."""

    def __init__(self, cwd: str, preload: str) -> None:
        its_requests, requests = os.pipe()
        events, its_events = os.pipe()
        self._requests, self._events = open(requests, "wb", buffering=0), open(events, "rb", buffering=0)
        program = Path(__file__).with_name("kernel.py")
        try:
            self._process = subprocess.Popen(
                [sys.executable, program, str(its_requests), str(its_events), preload],
                cwd=cwd,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                pass_fds=(its_requests, its_events),
                start_new_session=True,
            )
        finally:
            os.close(its_requests)
            os.close(its_events)
        self._ended = False
        self._begun = threading.Event()
        # One byte is sent for each time that the kernel is idle. The pump's end is closed when it has died.
        self._idle, self._pump_idle = socket.socketpair()
        startup: list[bytes] = []
        self._send: Send | None = startup.append
        threading.Thread(target=self._pump, daemon=True).start()
        if not self._idle.recv(1):
            raise OSError(f"the kernel did not start: {b''.join(startup).decode()}")

    def run(self, request: object, send: Send, client: socket.socket) -> bool:
        """Runs a cell, and says whether the kernel lives on. A client that leaves, as on a timeout, interrupts it."""
        self._begun.clear()
        self._send = send
        if self._ended:
            self._begun.set()
        with contextlib.suppress(BrokenPipeError):  # the pump reports the death
            self._requests.write(json.dumps(request).encode() + b"\n")
        if self._idle not in select.select([self._idle, client], [], [])[0]:
            self._begun.wait()
            self.signal(signal.SIGINT)
        if self._idle.recv(1):
            return True
        status = self._process.returncode
        how = f"exited with status {status}" if status >= 0 else f"was killed by signal {-status}"
        hint = ", perhaps for lack of memory" if status == -signal.SIGKILL else ""
        value = f"the kernel {how}{hint}, and the context's variables are lost"
        send(event("error", name="KernelDied", value=value, traceback=""))
        return False

    def signal(self, number: int) -> None:
        """Signals the kernel and the programs that it has started."""
        if not self._ended:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, number)

    def _pump(self) -> None:
        assert self._process.stdout and self._process.stderr
        outputs = {self._process.stdout.fileno(): "stdout", self._process.stderr.fileno(): "stderr"}
        decoders = {descriptor: codecs.getincrementaldecoder("utf-8")("replace") for descriptor in outputs}
        exited, events, pending = os.pidfd_open(self._process.pid), self._events.fileno(), bytearray()
        while True:
            ready = select.select([exited, events, *outputs], [], [])[0]
            data = os.read(events, READ_BYTES) if events in ready else b""
            # Whatever was printed before those events is in its pipe by now.
            for descriptor in select.select(list(outputs), [], [], 0)[0]:
                if not (printed := os.read(descriptor, READ_BYTES)):
                    del outputs[descriptor]
                elif text := decoders[descriptor].decode(printed):
                    self._forward(event(outputs[descriptor], text=text, timestamp=time.time_ns()))
            if not data and (exited in ready or events in ready):
                break
            pending += data
            if b"\n" in data:
                *lines, pending = pending.split(b"\n")
                for line in lines:
                    self._handle(bytes(line))
        self.signal(signal.SIGKILL)
        self._ended = True
        self._process.wait()
        self._begun.set()
        for file in (self._process.stdout, self._process.stderr, self._events, self._pump_idle):
            file.close()
        os.close(exited)

    def _handle(self, line: bytes) -> None:
        if line.startswith(IDLE):
            self._send = None
            self._begun.set()
            self._pump_idle.send(b".")
            return
        if line.startswith(BEGUN):
            self._begun.set()
        self._forward(line + b"\n")

    def _forward(self, line: bytes) -> None:
        if send := self._send:
            send(line)


class Context:
    def __init__(self, context_id: str, cwd: str, preload: str = "") -> None:
        self.description = {"id": context_id, "language": "python", "cwd": cwd}
        self._start = functools.partial(Kernel, cwd, preload)
        self._kernel = self._start()
        self._turn = threading.Lock()
        self._loss_is_known = False
        self._closed = False

    def run(self, code: str, env: dict[str, str], send: Send, client: socket.socket) -> None:
        with self._turn:
            if select.select([client], [], [], 0)[0]:
                return  # it left while an earlier cell ran
            if self._loss_is_known and not self._closed:
                self._kernel = self._start()
            # A kernel that died between cells fails this one, so no cell runs without its variables unawares.
            request = {"code": code, "env": env, "sandbox_env": sandbox_env()}
            self._loss_is_known = not self._kernel.run(request, send, client)

    def restart(self) -> None:
        self._kernel.signal(signal.SIGKILL)
        with self._turn:
            self._kernel.signal(signal.SIGKILL)  # a waiting cell may have started another
            self._kernel, self._loss_is_known = self._start(), False

    def close(self) -> None:
        self._closed = True
        self._kernel.signal(signal.SIGKILL)
