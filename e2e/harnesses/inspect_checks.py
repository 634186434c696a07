"""Runs Inspect's checks for sandbox providers in one sandbox, and prints a line for each."""

import asyncio

from inspect_ai.util._sandbox import self_check
from inspect_sandboxes.e2b._e2b import E2BSandboxEnvironment as Provider

# Three checks allow adduser 10 s. Debian's is a Perl program, which can need more in an emulated guest.
QUICK_ADDUSER = """printf '#!/bin/sh\\n[ "$1" = --help ] || useradd --create-home "$4"\\n' >$0 && chmod +x $0"""


async def main() -> None:
    await Provider.task_init("checks", None)
    try:
        sandboxes = await Provider.sample_init("checks", None, {})
        assert (await sandboxes["default"].exec(["sh", "-c", QUICK_ADDUSER, "/usr/local/sbin/adduser"])).success
        for name in self_check.__all__:
            try:
                await getattr(self_check, name)(sandboxes["default"])
                print(name, "ok")
            except Exception as error:
                print(name, repr(error)[:500])
    finally:
        await Provider.task_cleanup("checks", None, cleanup=True)


asyncio.run(main())
