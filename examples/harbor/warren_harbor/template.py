"""Builds a template once for all the trials that need it."""

import asyncio
import hashlib
import json
import os
import tarfile
import tempfile
from collections.abc import AsyncIterator
from pathlib import Path
from typing import IO, Any

from e2b_dockerfile_utils import PatternMatcher
from harbor.environments.base import SandboxBuildFailedError

from . import api


class Context:
    """A Dockerfile's directory, less what its ignore file names."""

    def __init__(self, directory: Path) -> None:
        ignore_files = [p for name in ("Dockerfile.dockerignore", ".dockerignore") if (p := directory / name).exists()]
        ignored = PatternMatcher(ignore_files[0].read_text("utf-8-sig").splitlines() if ignore_files else [])
        self._directory = directory
        names = (path.relative_to(directory).as_posix() for path in directory.rglob("*"))
        self._names = sorted(name for name in names if not ignored.matches(name))
        self.digest = self._hash()

    def _hash(self) -> str:
        """Hash the files' names, modes and contents. Harbor's own hash leaves out modes and links."""
        digest = hashlib.sha256()
        for name in self._names:
            path, content = self._directory / name, ""
            if path.is_symlink():
                content = os.readlink(path)
            elif path.is_file():
                with path.open("rb") as file:
                    content = hashlib.file_digest(file, "sha256").hexdigest()
            digest.update(json.dumps([name, path.lstat().st_mode, content]).encode())
        return digest.hexdigest()

    def _pack(self, file: IO[bytes]) -> None:
        with tarfile.open(fileobj=file, mode="w") as archive:
            for name in self._names:
                archive.add(self._directory / name, name, recursive=False)

    async def upload(self) -> None:
        with tempfile.TemporaryFile() as file:
            await asyncio.to_thread(self._pack, file)

            async def chunks() -> AsyncIterator[bytes]:
                file.seek(0)
                while chunk := file.read(1 << 20):
                    yield chunk

            await api.call("PUT", f"uploads/{self.digest}", stream=chunks)


class Template:
    """A template whose name is a hash of all that goes into it."""

    def __init__(self, spec: dict[str, Any], context: Context | None = None) -> None:
        if context:
            spec = {**spec, "context": context.digest}
        self.name = "warren-harbor-" + hashlib.sha256(json.dumps(spec, sort_keys=True).encode()).hexdigest()[:32]
        self._spec, self._context = {**spec, "name": self.name}, context

    async def ensure(self, rebuild: bool) -> None:
        """Return once sandboxes can start from the template. Only building it needs the role `operator`."""
        found = await api.find(f"templates/{self.name}")
        if found and found.get("active_build_id") and not rebuild:
            return
        if not found or found["build"]["status"] != "building":
            await self._start_build()
        # Another process can replace the build with its own, so follow whichever is the latest.
        while (build := (await api.call("GET", f"templates/{self.name}"))["build"])["status"] == "building":
            await api.find(f"templates/{self.name}/builds/{build['build_id']}?wait=30")
        if build["status"] != "ready":
            raise SandboxBuildFailedError(f"{build.get('failure')}\n`warren template logs {self.name}` shows the log.")

    async def _start_build(self) -> None:
        if self._context:
            await self._context.upload()
        try:
            await api.call("POST", "builds", {"spec": self._spec})
        except api.WarrenError as error:
            if error.status == 400:
                raise SandboxBuildFailedError(str(error)) from error
            if error.status != 409:  # another process has just made the template
                raise
