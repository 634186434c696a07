"""Forks PostgreSQL while two clients write to it, and checks each copy.

It needs only the variables that `warren env` prints.
"""

import queue
import threading
from contextlib import ExitStack, suppress

from e2b import CommandExitException, Sandbox

HOUR = 3600
WRITERS = 2
FORKS = 2
ROWS_BETWEEN_FORKS = 300

SCHEMA = """
CREATE EXTENSION amcheck;
CREATE TABLE events (id bigserial PRIMARY KEY, body text NOT NULL);
CREATE INDEX ON events (body);
"""
# Each statement is a transaction, and psql prints its ID once it has committed.
INSERT = "INSERT INTO events SELECT n, repeat(md5(n::text), 8) FROM nextval('events_id_seq') n RETURNING id;"
INTACT = "SELECT id FROM events WHERE body = repeat(md5(id::text), 8)"


def run(sandbox: Sandbox, command: str, sql: str = "") -> str:
    return sandbox.commands.run(command, envs={"SQL": sql}, timeout=HOUR).stdout


class Writer:
    """Inserts rows until it is killed, and reports the ID of each that has committed."""

    def __init__(self, sandbox: Sandbox, committed: queue.Queue[int]) -> None:
        self._committed = committed
        self._partial_line = ""
        self._command = sandbox.commands.run('yes "$SQL" | psql -Atq', envs={"SQL": INSERT}, background=True, timeout=0)
        self.pid = self._command.pid
        threading.Thread(target=self._follow, daemon=True).start()

    def _follow(self) -> None:
        with suppress(CommandExitException):
            self._command.wait(on_stdout=self._report)

    def _report(self, text: str) -> None:
        *lines, self._partial_line = (self._partial_line + text).split("\n")
        for line in lines:
            self._committed.put(int(line))


def stop(sandbox: Sandbox, writers: list[Writer]) -> None:
    for writer in writers:
        if not sandbox.commands.kill(writer.pid):
            raise SystemExit(f"a writer was not running in {sandbox.sandbox_id}")


def crash(sandbox: Sandbox) -> None:
    """Leaves PostgreSQL nothing but the disk to recover from."""
    run(sandbox, "pg_ctl stop --mode immediate --timeout 600 && sync && sudo sysctl -q vm.drop_caches=1")
    run(sandbox, "pg_ctl start --timeout 600 --log postgres.log")


def check(sandbox: Sandbox, committed: set[int]) -> None:
    run(sandbox, "pg_amcheck --heapallindexed --parent-check")
    rows = {int(line) for line in run(sandbox, 'psql -Atc "$SQL"', INTACT).split()}
    if lost := committed - rows:
        raise SystemExit(f"{sandbox.sandbox_id} has lost {len(lost)} rows, such as {min(lost)}")
    print(f"{sandbox.sandbox_id} passes pg_amcheck; its {len(rows)} rows include the {len(committed)} from before")


def main() -> None:
    with ExitStack() as cleanup:
        parent = cleanup.enter_context(Sandbox.create("postgres", timeout=HOUR))
        run(parent, 'psql -c "$SQL"', SCHEMA)
        reports: queue.Queue[int] = queue.Queue()
        writers = [Writer(parent, reports) for _ in range(WRITERS)]

        committed: set[int] = set()
        children: list[tuple[Sandbox, set[int]]] = []
        for _ in range(FORKS):
            for _ in range(reports.qsize() + ROWS_BETWEEN_FORKS):
                committed.add(reports.get(timeout=300))
            while not reports.empty():
                committed.add(reports.get())
            for child in parent.fork(count=2, timeout=HOUR):
                if isinstance(child, Exception):
                    raise child
                children.append((cleanup.enter_context(child), set(committed)))
                stop(child, writers)  # they were forked too, under the same PIDs
        stop(parent, writers)

        for i, (child, before) in enumerate(children):
            if i % 2:
                crash(child)
            check(child, before)


if __name__ == "__main__":
    main()
