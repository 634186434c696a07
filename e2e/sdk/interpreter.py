"""Checks the template of examples/code-interpreter against E2B's code-interpreter SDK."""

from e2b import NotFoundException, SandboxException, TimeoutException
from e2b_code_interpreter import Sandbox
from tour import HOUR, equal, raises

ODD = "a b \"50%\" 'é' $(true)\n\u2028"
DRAW = "import random, numpy; (random.random(), numpy.random.rand())"


def value(sandbox: Sandbox, code: str) -> object:
    execution = sandbox.run_code(code)
    equal(execution.error, None)
    return execution.text


def failure(sandbox: Sandbox, code: str) -> str:
    error = sandbox.run_code(code).error
    return f"{error.name}: {error.value}" if error else "no error"


def output(sandbox: Sandbox) -> None:
    execution = sandbox.run_code(f"import os, sys\nprint({ODD!r})\nos.system('echo child >&2')\nprint(end='end')")
    equal(("".join(execution.logs.stdout), execution.logs.stderr), (ODD + "\nend", ["child\n"]))
    equal((execution.results, execution.execution_count), ([], 2))
    equal("".join(sandbox.run_code("print('é' * 500_000)").logs.stdout), "é" * 500_000 + "\n")
    equal("".join(sandbox.run_code("!echo shell").logs.stdout).strip(), "shell")

    # The cell cannot end until its first line has arrived, so output must be streamed.
    code = "import time\nprint('ready')\nwhile not os.path.exists('go'): time.sleep(0.1)"
    equal(sandbox.run_code(code, on_stdout=lambda _: sandbox.files.write("go", "")).error, None)


def results(sandbox: Sandbox) -> None:
    equal(value(sandbox, repr(ODD)), ODD)
    equal(value(sandbox, "import asyncio; await asyncio.sleep(0, 42)"), "42")
    equal(sandbox.run_code("{'a': [1, None]}").results[0].json, {"a": [1, None]})
    equal(value(sandbox, "[float('nan')]"), "[nan]")
    shown, last = sandbox.run_code("from IPython.display import *\ndisplay(HTML('<b>'))\nMarkdown('# a')").results
    equal((shown.html, shown.is_main_result, last.markdown, last.is_main_result), ("<b>", False, "# a", True))
    equal(sandbox.run_code("display({'text/csv': 'a,b'}, raw=True)").results[0].extra, {"text/csv": "a,b"})
    unshown = sandbox.run_code("%matplotlib inline\nimport matplotlib.pyplot as plt\nplt.bar(['a'], [1]);")
    equal([result.formats() for result in unshown.results], [["text", "png"]])


def errors(sandbox: Sandbox) -> None:
    error = sandbox.run_code("kept = 1\ndef f(): return 1 / 0\nf()").error
    equal(error and (error.name, "return 1 / 0" in error.traceback), ("ZeroDivisionError", True))
    equal(failure(sandbox, "def").split(":")[0], "SyntaxError")
    equal(failure(sandbox, "%nonesuch").split(":")[0], "UsageError")
    equal(failure(sandbox, "sys.exit(3)"), "SystemExit: 3")
    with raises(TimeoutException):
        sandbox.run_code("print('begun')\nwhile True: time.sleep(0.1)", timeout=5)
    equal(value(sandbox, "kept"), "1")
    with raises(SandboxException):
        sandbox.run_code("1", language="cobol")
    with raises(SandboxException):
        sandbox.run_code("1", envs={"A=B": ""})


def variables(sandbox: Sandbox) -> None:
    read = "os.environ['A'] + os.environ.get('B', '-')"
    equal(sandbox.run_code(read, envs={"A": "1", "B": "2"}).text, "12")
    equal(value(sandbox, read), ODD + "-")

    (child,) = sandbox.fork(timeout=HOUR)
    if isinstance(child, Exception):
        raise child
    with child:
        equal(value(child, "f\"{kept} {os.environ['E2B_SANDBOX_ID']}\""), f"1 {child.sandbox_id}")

    ask = (
        "python3 -S -c 'import _socket as s; c = s.socket(s.AF_UNIX); c.connect(\"/run/warren/env\"); print(c.recv(1))'"
    )
    equal([sandbox.commands.run(ask, user=user).stdout for user in ("root", "nobody")], ["b'{'\n", "b''\n"])


def contexts(sandbox: Sandbox) -> None:
    context = sandbox.create_code_context(cwd="/tmp", request_timeout=HOUR)
    equal([(c.language, c.cwd) for c in sandbox.list_code_contexts()], [("python", "/home/user"), ("python", "/tmp")])
    equal(sandbox.run_code("import os; x = 1; (os.getcwd(), 'kept' in dir())", context=context).text, "('/tmp', False)")
    Sandbox.connect(sandbox.sandbox_id, request_timeout=HOUR).restart_code_context(context)
    equal(sandbox.run_code("'x' in dir()", context=context).text, "False")

    error = sandbox.run_code("import os; os._exit(9)", context=context).error
    equal(error and (error.name, "status 9" in error.value), ("KernelDied", True))
    equal(sandbox.run_code("1 + 1", context=context).text, "2")
    sandbox.remove_code_context(context)
    with raises(NotFoundException):
        sandbox.run_code("1", context=context)
    with raises(SandboxException):
        sandbox.create_code_context(cwd="/nonesuch")
    equal(value(sandbox, "kept"), "1")


def main() -> None:
    with Sandbox.create(timeout=HOUR, envs={"A": ODD}) as sandbox:
        with Sandbox.create(timeout=HOUR) as sibling:
            draws = [number for s in (sandbox, sibling) for number in str(value(s, DRAW)).split()]
            equal(len(set(draws)), 4)
        for step in (output, results, errors, variables, contexts):
            step(sandbox)
            print(step.__name__, "ok", flush=True)
    print("done")


if __name__ == "__main__":
    main()
