"""Searches a maze whose moves cannot be undone: forks look ahead, and a rollback leaves a dead end.

It needs only the variables that `warren env` prints.
"""

import json
import os
import shlex
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from e2b import Sandbox

HOUR = 3600


@dataclass(frozen=True)
class Observation:
    path: list[str]
    reward: int
    actions: list[str]
    won: bool


def ask(sandbox: Sandbox, options: str = "") -> Observation:
    reply = sandbox.commands.run(f"curl -fsS {options} 127.0.0.1:8080", timeout=HOUR).stdout
    return Observation(**json.loads(reply))


def step(sandbox: Sandbox, action: str) -> Observation:
    return ask(sandbox, f"--data-raw {shlex.quote(action)}")


def rollback(sandbox: Sandbox, snapshot_id: str) -> None:
    """E2B has no such call, so this one is Warren's own. The sandbox keeps its ID, and its object stays valid."""
    request = urllib.request.Request(
        f"{os.environ['E2B_API_URL']}/warren/v1/sandboxes/{sandbox.sandbox_id}/rollback",
        data=json.dumps({"snapshot": snapshot_id}).encode(),
        headers={"X-API-Key": os.environ["E2B_API_KEY"], "Content-Type": "application/json"},
    )
    try:
        urllib.request.urlopen(request, timeout=300).close()
    except urllib.error.HTTPError as error:
        raise SystemExit(f"the rollback failed: {error.read().decode()}") from None


def look_ahead(sandbox: Sandbox, actions: list[str]) -> dict[str, Observation]:
    """Tries every action at once, each in a fork that is then thrown away."""
    with ExitStack() as cleanup:
        forks = sandbox.fork(count=len(actions), timeout=HOUR)
        children = [cleanup.enter_context(fork) for fork in forks if not isinstance(fork, Exception)]
        for fork in forks:
            if isinstance(fork, Exception):
                raise fork
        with ThreadPoolExecutor(len(children)) as pool:
            return dict(zip(actions, pool.map(step, children, actions), strict=True))


def search(sandbox: Sandbox, here: Observation) -> bool:
    """Leaves the sandbox at the treasure if there is a way, and otherwise where it was."""
    if here.won or not here.actions:
        return here.won
    ahead = look_ahead(sandbox, here.actions)
    print(f"{here.path[-1]}: forks see", ", ".join(seen.path[-1] for seen in ahead.values()))
    promising = sorted((a for a in ahead if ahead[a].reward >= 0), key=lambda a: -ahead[a].reward)
    if not promising:
        return False

    checkpoint = sandbox.create_snapshot().snapshot_id
    try:
        for action in promising:
            if search(sandbox, step(sandbox, action)):
                return True
            rollback(sandbox, checkpoint)
            print(f"rolled back to {ask(sandbox).path[-1]}")
        return False
    finally:
        Sandbox.delete_snapshot(checkpoint)


def main() -> None:
    with Sandbox.create(timeout=HOUR) as sandbox:
        sandbox.files.write("maze.py", Path(__file__).with_name("maze.py").read_text())
        sandbox.commands.run("python3 maze.py 2>maze.log", background=True, timeout=0).disconnect()
        if not search(sandbox, ask(sandbox, "--retry 120 --retry-delay 1 --retry-connrefused")):
            raise SystemExit("there is no way to the treasure")
        print("in memory:", *ask(sandbox).path)
        print("on disk:", *sandbox.files.read("journal").split())


if __name__ == "__main__":
    main()
