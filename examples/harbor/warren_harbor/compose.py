"""Runs a task's Compose project on the dockerd in its sandbox."""

import os
import re
import shlex
import shutil
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING

from harbor.environments import docker
from harbor.environments.base import ExecResult
from harbor.environments.definition import COMPOSE_FILE_NAME
from harbor.environments.dind_compose import DinDComposeOps
from harbor.environments.docker.compose_env import ComposeInfraEnvVars, legacy_log_mount_env_vars, merge_compose_env
from harbor.environments.e2b import E2BEnvironment

if TYPE_CHECKING:
    from .environment import WarrenEnvironment

# These are in the sandbox. They hold the task's directory, and the Compose files that Harbor adds.
PROJECT_DIR = "/harbor/environment"
OVERRIDES_DIR = "/harbor/compose"

# dockerd gives up on a containerd of its own after 15 s, which a busy host can need.
START_DOCKER = (
    "containerd & until [ -S /run/containerd/containerd.sock ]; do sleep 0.1; done; "
    "exec dockerd --containerd /run/containerd/containerd.sock"
)


class Compose(DinDComposeOps):
    """Harbor's operations on services, given the ways to reach the sandbox around them."""

    _env: "WarrenEnvironment"
    _SELF_BIND_LOG_DIRS = True
    _MAIN_LOGIN_SHELL = False  # as in Harbor's Docker environment
    _CP_FILE_TIMEOUT_SEC = _CP_DIR_TIMEOUT_SEC = 600

    def __init__(self, env: "WarrenEnvironment", prebuilt: bool) -> None:
        self._env, self._prebuilt = env, prebuilt
        self._files: list[str] = []
        self._variables = self._interpolated_variables()

    async def create(self) -> None:
        """Pull and build the images, and make the containers without starting them."""
        await self._stage_dir_to_host(self._env.environment_dir, PROJECT_DIR)
        with tempfile.TemporaryDirectory() as overrides:
            self._files = self._write_overrides(Path(overrides))
            await self._stage_dir_to_host(overrides, OVERRIDES_DIR)
        if log_dirs := shlex.join(self._env._mount_targets()):
            await self._host_exec(f"mkdir -p {log_dirs} && chmod 777 {log_dirs}")
        result = await self._compose_exec(["create", "--build"])
        if result.return_code != 0:
            raise RuntimeError(f"docker compose create failed: {result.stdout}{result.stderr}")

    async def start(self) -> None:
        """Start the containers, and wait until they are healthy. This needs no network."""
        result = await self._compose_exec(["up", "--detach", "--wait", "--no-build", "--no-recreate", "--pull=never"])
        if result.return_code != 0:
            raise RuntimeError(f"docker compose up failed: {result.stdout}{result.stderr}")

    def _write_overrides(self, directory: Path) -> list[str]:
        """Return the paths in the sandbox of all Compose files, in the order of Harbor's Docker environment."""
        env = self._env
        docker.write_resources_compose_file(
            directory / "resources.json", cpu_limit=env._effective_cpus, memory_limit_mb=env._effective_memory_mb
        )
        main = docker.COMPOSE_PREBUILT_PATH if self._prebuilt else docker.COMPOSE_BUILD_PATH
        shutil.copy(main, directory / "main.yaml")
        extras = [f"extra-{i}.yaml" for i in range(len(env.extra_docker_compose_paths))]
        for source, name in zip(env.extra_docker_compose_paths, extras, strict=True):
            shutil.copy(source, directory / name)
        docker.write_env_compose_file(directory / "variables.json", env._startup_env())
        docker.write_mounts_compose_file(directory / "mounts.json", [docker.self_bind_mount(m) for m in env._mounts])

        names = ["resources.json", "main.yaml", *extras, "variables.json", "mounts.json"]
        files = [f"{OVERRIDES_DIR}/{name}" for name in names]
        if (env.environment_dir / COMPOSE_FILE_NAME).exists():
            files.insert(2, f"{PROJECT_DIR}/{COMPOSE_FILE_NAME}")
        return files

    def _interpolated_variables(self) -> dict[str, str]:
        """Return what Compose files can name: Harbor's variables, the task's, and those of this process."""
        env = self._env
        text = "\n".join(path.read_text() for path in env.compose_files)
        variables: dict[str, str] = merge_compose_env(
            base_env={name: os.environ[name] for name in re.findall(r"\$\{?(\w+)", text) if name in os.environ},
            user_env=env._startup_env(),
            infra_env=ComposeInfraEnvVars(
                main_image_name="harbor-main",
                context_dir=PROJECT_DIR,
                prebuilt_image_name=env.task_env_config.docker_image if self._prebuilt else None,
                cpus=env._effective_cpus,
                memory=f"{env._effective_memory_mb}M" if env._effective_memory_mb else None,
            ).to_env_dict()
            | legacy_log_mount_env_vars(env._mounts, host_value="target"),
            logger=env.logger,
        )
        # These would keep the sandbox's `docker` from finding itself or its daemon.
        return {name: value for name, value in variables.items() if name not in ("PATH", "HOME", "DOCKER_HOST")}

    async def _compose_exec(self, subcommand: list[str], timeout_sec: int | None = None) -> ExecResult:
        files = [f"--file={path}" for path in self._files]
        argv = ["docker", "compose", "--project-name=harbor", f"--project-directory={PROJECT_DIR}", *files, *subcommand]
        return await self._env.run_in_sandbox(shlex.join(argv), self._variables, timeout_sec)

    async def _host_exec(self, command: str, timeout_sec: int | None = None) -> ExecResult:
        return await self._env.run_in_sandbox(command, None, timeout_sec)

    async def _stage_file_to_host(self, source_path: Path | str, host_path: str) -> None:
        await E2BEnvironment.upload_file(self._env, source_path, host_path)

    async def _stage_dir_to_host(self, source_dir: Path | str, host_dir: str) -> None:
        await E2BEnvironment.upload_dir(self._env, source_dir, host_dir)

    async def _fetch_file_from_host(self, host_path: str, target_path: Path | str) -> None:
        await E2BEnvironment.download_file(self._env, host_path, target_path)

    async def _fetch_dir_from_host(self, host_dir: str, target_dir: Path | str) -> None:
        await E2BEnvironment.download_dir(self._env, host_dir, target_dir)
