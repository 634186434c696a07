"""Checks what E2B's Python SDK raises when a sandbox stops under a command, a terminal and a watch."""

import asyncio
import sys
from collections.abc import Awaitable, Callable

from e2b import AsyncSandbox, PtySize, Sandbox, SandboxNotRunningException


def check(error: BaseException | None, *texts: str) -> None:
    if not isinstance(error, SandboxNotRunningException) or not all(text in str(error) for text in texts):
        raise AssertionError(f"got {error!r}, want {texts}")


async def stop_under_streams(template: str, reason: str, stop: Callable[[AsyncSandbox], Awaitable[object]]) -> None:
    async with await AsyncSandbox.create(template) as sandbox:
        watch_ended: asyncio.Future[Exception | None] = asyncio.Future()
        await sandbox.files.watch_dir("/tmp", lambda _: None, on_exit=watch_ended.set_result, timeout=0)
        terminal = await sandbox.pty.create(PtySize(rows=24, cols=80), lambda _: None, timeout=0)
        command = await sandbox.commands.run("exec sleep 3600", background=True, timeout=0)
        await stop(sandbox)
        for result in await asyncio.gather(command.wait(), terminal.wait(), watch_ended, return_exceptions=True):
            assert isinstance(result, BaseException), result
            check(result, f"ended before the stream completed: {reason}", "while the request was in flight")
        print(result)


async def panic(sandbox: AsyncSandbox) -> None:
    await sandbox.commands.run("sleep 1; echo c > /proc/sysrq-trigger", user="root", background=True)


def stop_under_blocking_calls(template: str) -> None:
    sandbox = Sandbox.create(template)
    watch = sandbox.files.watch_dir("/tmp")
    # With this much output, the stream is likely to break in the middle of a frame.
    command = sandbox.commands.run("exec yes", background=True, timeout=0)
    next(iter(command))
    sandbox.kill()
    for call in command.wait, watch.get_new_events:
        try:
            call()
        except SandboxNotRunningException as error:
            check(error, "its owner deleted it")
        else:
            raise AssertionError(f"{call} succeeded")


async def main(template: str) -> None:
    await stop_under_streams(template, "it has ended (deleted)", lambda sandbox: sandbox.kill())
    await stop_under_streams(template, "it has ended (timeout)", lambda sandbox: sandbox.set_timeout(1))
    await stop_under_streams(template, "it was paused", lambda sandbox: sandbox.pause())
    await stop_under_streams(template, "it has ended (workload)", panic)
    stop_under_blocking_calls(template)
    print("done")


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1]))
