"""Pauses and forks a sandbox of examples/quickstart's template, through E2B's own SDK."""

from e2b import Sandbox

HOUR = 3600


def state(sandbox: Sandbox) -> list[str]:
    """Returns a word kept in memory, a word kept on disk, and the web server's page and process."""
    script = "cat /dev/shm/word ~/word && curl -fs localhost:8080 && pgrep -of http.server"
    return sandbox.commands.run(script, timeout=HOUR).stdout.split()


def write(sandbox: Sandbox, word: str) -> None:
    sandbox.commands.run(f"echo {word} | tee /dev/shm/word > ~/word", timeout=HOUR)


with Sandbox.create("web", timeout=HOUR) as parent:
    write(parent, "parent")
    before = state(parent)
    assert before[:3] == ["parent", "parent", "hello"], before

    parent.pause()
    assert parent.get_info().state == "paused"
    parent.connect(timeout=HOUR)
    assert state(parent) == before

    (fork,) = parent.fork(count=1, timeout=HOUR)
    if isinstance(fork, Exception):
        raise fork
    with fork as child:
        assert state(child) == before
        write(child, "child")
        assert state(child) == ["child", "child", *before[2:]]
        assert state(parent) == before

print("done")
