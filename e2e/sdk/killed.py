"""Waits for a command in the sandbox that it is given, and prints how E2B's Python SDK reports its VM's death."""

import sys

from e2b import Sandbox, SandboxException

command = Sandbox.connect(sys.argv[1]).commands.run("exec sleep 3600", background=True, timeout=0)
print("started", flush=True)
try:
    command.wait()
except SandboxException as error:
    print(f"{type(error).__name__}: {error}", flush=True)
