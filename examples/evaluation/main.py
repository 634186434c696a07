"""Grades an agent on tasks that each have their own OCI image.

It needs only the variables that `warren env` prints.
"""

import argparse
import json
from collections import Counter
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Literal, TypeVar

from e2b import CommandExitException, Sandbox

COMMAND_SECONDS = 600
SANDBOX_SECONDS = 3 * COMMAND_SECONDS + 300
# The first use of an image converts and boots it. Until then Warren answers 429, which the SDK retries.
CREATE_SECONDS = 1800
CREATE_RETRIES = 1000

T = TypeVar("T")


@dataclass(frozen=True)
class Task:
    id: str
    image: str
    setup: str
    attempt: str
    test: str


@dataclass(frozen=True)
class Result:
    id: str
    outcome: Literal["pass", "fail", "error"]
    detail: str = ""


def agent(sandbox: Sandbox, task: Task) -> None:
    """Stands in for your agent: it runs the attempt that the task file records."""
    with suppress(CommandExitException):  # only the test decides
        sandbox.commands.run(task.attempt, timeout=COMMAND_SECONDS)


def grade(sandbox: Sandbox, task: Task) -> Result:
    try:
        sandbox.commands.run(task.test, timeout=COMMAND_SECONDS)
    except CommandExitException as failure:
        return Result(task.id, "fail", f"exit code {failure.exit_code}: {failure.stderr[-500:]}".rstrip(": \n"))
    return Result(task.id, "pass")


def evaluate(task: Task) -> Result:
    try:
        with Sandbox.create(
            task.image,
            timeout=SANDBOX_SECONDS,
            metadata={"task": task.id},
            allow_internet_access=False,
            request_timeout=CREATE_SECONDS,
            retries=CREATE_RETRIES,
        ) as sandbox:
            sandbox.commands.run(task.setup, timeout=COMMAND_SECONDS)
            agent(sandbox, task)
            return grade(sandbox, task)
    except Exception as error:  # a missing image or a lost sandbox says nothing about the agent
        return Result(task.id, "error", f"{type(error).__name__}: {error}")


def read_lines(path: Path, kind: type[T]) -> list[T]:
    records = []
    for number, line in enumerate(path.read_text(encoding="utf-8-sig").split("\n"), start=1):
        if line.strip():
            try:
                records.append(kind(**json.loads(line)))
            except (TypeError, ValueError) as error:
                raise SystemExit(f"{path}, line {number}: {error}") from None
    return records


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", type=Path, help="a file with one task a line")
    parser.add_argument("--results", type=Path, default=Path("results.jsonl"), help="grades here are not made again")
    parser.add_argument("--parallel", type=int, default=4, help="sandboxes at a time")
    args = parser.parse_args()

    tasks = read_lines(args.tasks, Task)
    if repeated := [name for name, count in Counter(task.id for task in tasks).items() if count > 1]:
        raise SystemExit(f"{args.tasks} has several tasks with the ID {repeated[0]}")
    args.results.touch()
    outcomes = {result.id: result.outcome for result in read_lines(args.results, Result)}
    left = [task for task in tasks if outcomes.get(task.id) not in ("pass", "fail")]

    pool = ThreadPoolExecutor(args.parallel)
    try:
        with args.results.open("a", buffering=1) as log:
            for future in as_completed([pool.submit(evaluate, task) for task in left]):
                result = future.result()
                outcomes[result.id] = result.outcome
                log.write(json.dumps(asdict(result)) + "\n")
                print(f"{result.outcome:5} {result.id} {result.detail}".rstrip(), flush=True)
    finally:
        pool.shutdown(cancel_futures=True)  # after Ctrl-C, start no more

    counts = Counter(outcomes[task.id] for task in tasks)
    print(f"{counts['pass']} passed, {counts['fail']} failed, {counts['error']} not graded")
    raise SystemExit(1 if counts["error"] else 0)


if __name__ == "__main__":
    main()
