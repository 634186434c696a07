"""Uses the sandbox sessions of OpenAI's Agents SDK, and prints a line for each check."""

import asyncio
import io
import tempfile
import traceback
from pathlib import Path
from typing import Any

from agents.extensions.sandbox import E2BSandboxClient, E2BSandboxClientOptions
from agents.sandbox import LocalSnapshotSpec, Manifest
from agents.sandbox.entries import File
from agents.sandbox.errors import ExecTimeoutError
from e2b import AsyncSandbox

client = E2BSandboxClient()


async def create(snapshot: Any = None, **options: Any) -> Any:
    return await client.create(
        manifest=Manifest(entries={"given/task.txt": File(content=b"given")}),
        snapshot=snapshot,
        # The guests are emulated, and the SDK allows a small step only 10 s.
        options=E2BSandboxClientOptions("e2b", timeouts={"fast_op_s": 120, "keepalive_s": 120}, **options),
    )


async def output(session: Any, command: str) -> bytes:
    result = await session.exec(command)
    assert result.ok(), result
    return bytes(result.stdout).strip()


async def commands_and_files() -> None:
    async with await create(envs={"NAME": "Ada"}) as session:
        assert await output(session, "echo $PWD $NAME $(cat given/task.txt)") == b"/workspace Ada given"
        failed = await session.exec("echo why >&2; exit 3")
        assert (failed.exit_code, failed.stderr) == (3, b"why\n"), failed
        data = bytes(range(256)) * 4096
        await session.write(Path("data.bin"), io.BytesIO(data))
        assert (await session.read(Path("data.bin"))).read() == data


async def timeout() -> None:
    async with await create() as session:
        try:
            await session.exec("sleep 600", timeout=2)
        except ExecTimeoutError:
            return
        raise AssertionError("the command did not time out")


async def terminal() -> None:
    async with await create() as session:
        update = await session.pty_exec_start("read n; echo got $((n * 2)) on $(tty)", tty=True, yield_time_s=0.25)
        seen, typed = update.output, "21\n"
        while b"got 42 on /dev/pts/" not in seen:
            assert update.process_id is not None, seen
            update = await session.pty_write_stdin(session_id=update.process_id, chars=typed, yield_time_s=0.25)
            seen, typed = seen + update.output, ""


async def no_internet() -> None:
    for allowed in (True, False):
        async with await create(allow_internet_access=allowed) as session:
            assert (await session.exec("curl -fsS --connect-timeout 3 http://198.51.100.10")).ok() == allowed


async def pause_keeps_memory() -> None:
    async with await create(pause_on_exit=True) as session:
        await output(session, "echo kept >/dev/shm/note")
    paused = session.state.sandbox_id
    try:
        assert (await AsyncSandbox.get_info(paused)).state == "paused"
        async with await client.resume(session.state) as resumed:
            assert await output(resumed, "cat /dev/shm/note") == b"kept"
    finally:
        await AsyncSandbox.kill(paused)


async def work_outlives_its_sandbox(persistence: str) -> None:
    with tempfile.TemporaryDirectory() as saved:
        snapshot = LocalSnapshotSpec(base_path=Path(saved))
        async with await create(snapshot, workspace_persistence=persistence) as session:
            await output(session, "echo done >work.txt; echo kept >/dev/shm/note")
        ended = session.state.sandbox_id
        async with await client.resume(session.state) as resumed:
            assert resumed.state.sandbox_id != ended
            assert await output(resumed, "cat work.txt") == b"done"
            assert (await resumed.exec("test -e /dev/shm/note")).ok() == (persistence == "snapshot")


async def tar_keeps_files() -> None:
    await work_outlives_its_sandbox("tar")


async def snapshot_keeps_memory() -> None:
    await work_outlives_its_sandbox("snapshot")


async def main() -> None:
    checks = commands_and_files, timeout, terminal, no_internet, pause_keeps_memory, tar_keeps_files
    for check in (*checks, snapshot_keeps_memory):
        try:
            await asyncio.wait_for(check(), 300)
            print(check.__name__, "ok")
        except Exception:
            print(check.__name__, repr(traceback.format_exc()))


asyncio.run(main())
