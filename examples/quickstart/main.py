"""Uses more sandboxes than the pool in main.tf keeps warm, through E2B's own SDK.

It needs only the variables that `warren env` prints.
"""

import time
from contextlib import ExitStack

from e2b import Sandbox

SANDBOXES = 4


def main() -> None:
    with ExitStack() as cleanup:
        sandboxes: list[Sandbox] = []
        for _ in range(SANDBOXES):
            began = time.monotonic()
            sandbox = cleanup.enter_context(Sandbox.create("web"))
            print(f"created {sandbox.sandbox_id} in {(time.monotonic() - began) * 1000:.0f} ms")
            sandbox.files.write("/tmp/owner.txt", sandbox.sandbox_id)
            sandboxes.append(sandbox)

        # The web server was started once, when the template was built. Each sandbox has its own copy.
        for sandbox in sandboxes:
            served = sandbox.commands.run("curl -fs localhost:8080 localhost:8080/owner.txt").stdout.split()
            print(f"{sandbox.sandbox_id} serves {' '.join(served)}")
            if served != ["hello", sandbox.sandbox_id]:
                raise SystemExit("that is not what was written there")

    print(f"deleted {SANDBOXES} sandboxes")


if __name__ == "__main__":
    main()
