"""Checks the asynchronous calls of E2B's Python SDK against a running Warren."""

import asyncio

from e2b import AsyncSandbox, FilesystemEvent, SandboxQuery

ODD = "a b \"50%\" 'é' $(true)"


async def main() -> None:
    sandbox = await AsyncSandbox.create(timeout=3600, metadata={ODD: ODD}, envs={"ODD": ODD})
    try:
        pages = AsyncSandbox.list(SandboxQuery(metadata={ODD: ODD}))
        assert [info.metadata for info in await pages.next_items()] == [{ODD: ODD}]

        events: asyncio.Queue[FilesystemEvent] = asyncio.Queue()
        watch = await sandbox.files.watch_dir("/home/user", on_event=events.put_nowait)
        await sandbox.files.write(ODD, "kept")
        assert (await events.get()).name == ODD
        await watch.stop()  # type: ignore[no-untyped-call]

        results = await asyncio.gather(*(sandbox.commands.run(f'echo {i} "$ODD"') for i in range(3)))
        assert [result.stdout for result in results] == [f"{i} {ODD}\n" for i in range(3)]
        assert (await sandbox.get_metrics())[-1].mem_used > 0

        await sandbox.pause()
        assert not await sandbox.is_running()
        await sandbox.connect()
        assert await sandbox.files.read(ODD) == "kept"
    finally:
        await sandbox.kill()
    print("done")


asyncio.run(main())
