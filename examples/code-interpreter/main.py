"""Runs Python with state, an error and a plot, through E2B's own code-interpreter SDK.

It needs only the variables that `warren env` prints.
"""

import base64
from pathlib import Path

from e2b_code_interpreter import Sandbox

PLOT = """
import matplotlib.pyplot as plt
plt.plot(squares)
plt.show()
"""


def main() -> None:
    # The server checks no token of its own, so the gateway must.
    with Sandbox.create(timeout=3600, network={"allow_public_traffic": False}) as sandbox:
        sandbox.run_code("squares = [n * n for n in range(10)]")
        print("sum:", sandbox.run_code("sum(squares)").text)

        if error := sandbox.run_code("squares[10]").error:
            print(f"{error.name}: {error.value}")

        for result in sandbox.run_code(PLOT).results:
            if result.png:
                Path("squares.png").write_bytes(base64.b64decode(result.png))
                print("wrote squares.png")


if __name__ == "__main__":
    main()
