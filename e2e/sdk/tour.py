"""Checks the everyday calls of E2B's Python SDK against a running Warren."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

from e2b import (
    AuthenticationException,
    CommandExitException,
    NotFoundException,
    Sandbox,
    SandboxException,
    SandboxQuery,
    SandboxState,
    Template,
    TemplateNotFoundException,
    TimeoutException,
)

HOUR = 3600


def equal(got: object, want: object) -> None:
    if got != want:
        raise AssertionError(f"got {got!r:.200}, want {want!r:.200}")


@contextmanager
def raises(kind: type[Exception]) -> Iterator[None]:
    try:
        yield
    except kind:
        return
    raise AssertionError(f"{kind.__name__} was not raised")


def listed(query: SandboxQuery) -> list[str]:
    pages = Sandbox.list(query=query, limit=1)
    ids: list[str] = []
    while pages.has_next:
        ids += [info.sandbox_id for info in pages.next_items()]
    return ids


def commands(sandbox: Sandbox) -> None:
    result = sandbox.commands.run("echo $A $B $E2B_SANDBOX_ID $USER $PWD", envs={"B": "2"})
    equal(result.stdout, f"1 2 {sandbox.sandbox_id} user /home/user\n")

    try:
        sandbox.commands.run("echo oops >&2; exit 3")
        raise AssertionError("a failed command did not raise")
    except CommandExitException as failure:
        equal((failure.exit_code, failure.stderr), (3, "oops\n"))

    # The command cannot end until its first line has arrived, so output must be streamed.
    handle = sandbox.commands.run("echo ready; read x; echo got $x", background=True, stdin=True)

    def answer(text: str) -> None:
        if "ready" in text:
            sandbox.commands.send_stdin(handle.pid, "it\n")

    equal(handle.wait(on_stdout=answer).stdout, "ready\ngot it\n")

    with raises(TimeoutException):
        sandbox.commands.run("sleep 600", timeout=1)


def files(sandbox: Sandbox) -> None:
    written = sandbox.files.write("dir/a b.txt", "héllo")
    equal(written.path, "/home/user/dir/a b.txt")
    equal(sandbox.files.read("dir/a b.txt"), "héllo")
    data = random.Random(1).randbytes(300_000)
    sandbox.files.write("dir/blob", data)
    equal(bytes(sandbox.files.read("dir/blob", format="bytes")), data)
    equal(sandbox.files.get_info("dir/blob").size, len(data))
    equal([entry.name for entry in sandbox.files.list("dir")], ["a b.txt", "blob"])
    sandbox.files.remove("dir")
    equal(sandbox.files.exists("dir/blob"), False)
    with raises(NotFoundException):
        sandbox.files.read("dir/blob")


def lifecycle(sandbox: Sandbox) -> None:
    equal(listed(SandboxQuery(metadata={"a b": "c&d"})), [sandbox.sandbox_id])
    equal(listed(SandboxQuery(metadata={"a b": "other"})), [])
    before = sandbox.get_info().end_at
    sandbox.set_timeout(3 * HOUR)
    extended = sandbox.get_info().end_at
    equal(extended - before > timedelta(hours=1), True)
    again = Sandbox.connect(sandbox.sandbox_id, timeout=60)
    equal(again.get_info().end_at, extended)
    equal(again.files.exists("/etc/passwd"), True)


def captures(sandbox: Sandbox) -> None:
    sleeper = sandbox.commands.run("exec sleep 3600", background=True, timeout=0)
    sleeper.disconnect()
    sandbox.files.write("/dev/shm/note", "before")

    equal(sandbox.pause(), True)
    equal(listed(SandboxQuery(state=[SandboxState.PAUSED])), [sandbox.sandbox_id])
    equal(sandbox.is_running(), False)
    sandbox.set_paused_retention(2 * HOUR)
    info = sandbox.get_info()
    equal(((info.paused_expires_at or info.end_at) - info.end_at) // timedelta(hours=1), 2)
    sandbox.set_paused_retention(None)
    equal(sandbox.get_info().paused_expires_at, None)
    sandbox.connect(timeout=HOUR)

    snapshot = sandbox.create_snapshot()
    sandbox.files.write("/dev/shm/note", "after")
    copies = [(sandbox, "after"), (Sandbox.create(snapshot.snapshot_id, timeout=HOUR), "before")]
    for child in sandbox.fork(count=2, timeout=HOUR):
        if isinstance(child, Exception):
            raise child
        copies.append((child, "after"))
    equal(sorted(listed(SandboxQuery())), sorted(copy.sandbox_id for copy, _ in copies))
    equal(Sandbox.delete_snapshot(snapshot.snapshot_id), True)

    for copy, note in copies:
        script = f"kill -0 {sleeper.pid} && echo $E2B_SANDBOX_ID $(</dev/shm/note)"
        equal(copy.commands.run(script).stdout, f"{copy.sandbox_id} {note}\n")
    for copy, _ in copies[1:]:
        equal(copy.kill(), True)


def main() -> None:
    with raises(AuthenticationException):
        Sandbox.create(api_key="e2b_" + "0" * 40)
    with raises(SandboxException):
        Sandbox.create("nonesuch")

    with raises(TemplateNotFoundException):
        Template.get_info("nonesuch")
    (build,) = Template.list_builds("base", tags=["default"]).next_items()
    base = Template.get_info("base").default_build
    equal(base and base.build_id, build.build_id)

    sandbox = Sandbox.create(
        f"base:{build.build_id}",
        timeout=HOUR,
        envs={"A": "1"},
        metadata={"a b": "c&d"},
        lifecycle={"on_timeout": "kill", "paused_retention": HOUR},
    )
    for step in (commands, files, lifecycle, captures):
        step(sandbox)
        print(step.__name__, "ok", flush=True)

    equal(sandbox.kill(), True)
    equal(sandbox.kill(), False)
    equal(sandbox.is_running(), False)
    with raises(NotFoundException):
        Sandbox.connect(sandbox.sandbox_id)
    print("done")


if __name__ == "__main__":
    main()
