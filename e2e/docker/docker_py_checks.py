"""Uses docker-py as harnesses do. The argument is the name of a BusyBox image."""

import io
import os
import sys
import tarfile
import time
import unittest
import urllib.request

import docker

IMAGE = sys.argv.pop()
client = docker.from_env(timeout=600)


class Checks(unittest.TestCase):
    def test_a_missing_image_has_its_own_error(self) -> None:
        for call in (client.images.get, client.images.pull, client.containers.run):
            with self.assertRaises(docker.errors.ImageNotFound):
                call(IMAGE + "-absent")

    def test_a_run_gives_its_output_and_exit_code(self) -> None:
        self.assertEqual(client.containers.run(IMAGE, "echo hello", remove=True), b"hello\n")
        with self.assertRaises(docker.errors.ContainerError) as caught:
            client.containers.run(IMAGE, ["sh", "-c", "echo out; echo why >&2; exit 3"], remove=True)
        self.assertEqual((caught.exception.exit_status, caught.exception.stderr), (3, b"why\n"))

    def test_a_container_through_its_life(self) -> None:
        box = client.containers.run(
            IMAGE, "httpd -f -h /srv", detach=True, working_dir="/srv", labels={"job": "a"}, ports={"80/tcp": None}
        )
        self.addCleanup(box.remove, force=True)
        self.assertEqual(client.containers.list(filters={"label": "job=a"}), [box])
        self.assertIn(box.image, client.images.list(all=True))

        # docker-py loses output that arrives together with the reply's header.
        for i in range(20):
            result = box.exec_run(["sh", "-c", f"echo {i}; echo no >&2; exit {i}"], demux=True)
            self.assertEqual(tuple(result), (i, (b"%d\n" % i, b"no\n")))

        # SWE-bench ends a command that takes too long in this way.
        slow = client.api.exec_create(box.id, ["sh", "-c", "echo begun; exec sleep 600"])
        output = client.api.exec_start(slow, stream=True)
        self.assertEqual(next(output), b"begun\n")
        box.exec_run(f"kill -TERM {client.api.exec_inspect(slow)['Pid']}", detach=True)
        self.assertEqual((list(output), client.api.exec_inspect(slow)["ExitCode"]), ([], 143))

        # The detach keys close the connection, and leave the command running.
        shell = client.api.exec_create(box.id, "cat", stdin=True, tty=True)
        with client.api.exec_start(shell, tty=True, socket=True) as terminal:
            os.write(terminal.fileno(), b"\x10\x11")
            self.assertEqual(terminal.read(1), b"")
        self.assertTrue(client.api.exec_inspect(shell)["Running"])

        page, archive = bytes(range(256)), io.BytesIO()
        with tarfile.open(fileobj=archive, mode="w") as tar:
            entry = tarfile.TarInfo("index.html")
            entry.size = len(page)
            tar.addfile(entry, io.BytesIO(page))
        self.assertTrue(box.put_archive("/srv", archive.getvalue()))
        box.reload()
        self.assertEqual(fetch(f"http://127.0.0.1:{box.ports['80/tcp'][0]['HostPort']}/"), page)

        box.kill()
        self.assertEqual(box.wait()["StatusCode"], 137)
        chunks, stat = box.get_archive("/srv/index.html")
        self.assertEqual(stat["size"], len(page))
        self.assertIn(page, b"".join(chunks))


def fetch(url: str) -> bytes:
    """Waits until the server listens."""
    deadline = time.monotonic() + 120
    while True:
        try:
            with urllib.request.urlopen(url) as reply:
                return bytes(reply.read())
        except OSError:
            if time.monotonic() > deadline:
                raise
            time.sleep(0.1)


unittest.main()
