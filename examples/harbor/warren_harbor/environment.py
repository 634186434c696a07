"""Harbor's E2B environment, with templates and sandboxes that come from Warren's own API."""

import asyncio
import json
import os
import shlex
from pathlib import Path
from typing import Any

from e2b import AsyncSandbox
from harbor.environments.base import ExecResult
from harbor.environments.capabilities import EnvironmentCapabilities
from harbor.environments.compose_service_ops import ComposeServiceOpsMixin
from harbor.environments.definition import COMPOSE_FILE_NAME, should_use_prebuilt_docker_image
from harbor.environments.e2b import E2BEnvironment, E2BOptions, _build_slots, _BuildLockRegistry
from harbor.models.task.config import NetworkMode

from . import api
from .compose import START_DOCKER, Compose
from .entrypoint import check_entrypoint
from .template import Context, Template

DEFAULT_CPUS = 2
DEFAULT_MEMORY_MB = 4096
SMALLEST_DISK_MB = 8192

# Under Docker, Harbor starts in / if the image has no WORKDIR, and gives the ENTRYPOINT this command.
DOCKERFILE_END = '\nWORKDIR .\nCMD ["sh", "-c", "sleep infinity"]\n'

# --force-build builds a template once for each job. These are the pairs of job and template so far.
_rebuilt: set[tuple[str, str]] = set()


class WarrenOptions(E2BOptions):
    """What `--ek NAME=VALUE` sets, beyond the options of Harbor's E2B environment."""

    dind_image: str = "docker:28-dind"
    sidecar_memory_mb: int = 2048


class WarrenEnvironment(ComposeServiceOpsMixin, E2BEnvironment):
    """A task's container is a sandbox. For a Compose task, the sandbox runs Docker instead."""

    options_model = WarrenOptions
    options: WarrenOptions

    @staticmethod
    def type() -> str:  # type: ignore[override]
        return "warren"

    @classmethod
    def preflight(cls, kwargs: dict[str, Any] | None = None) -> None:
        super().preflight(kwargs)
        for name in ("E2B_API_URL", "E2B_SANDBOX_URL"):
            if not os.environ.get(name):
                raise SystemExit(f"Set {name} to Warren's URL. Without it, your key would go to E2B's service.")
        for name in ("restore_login_path", "max_api_reads_per_sec"):
            if name in (kwargs or {}):
                raise SystemExit(f"The option {name} applies only to `-e e2b`.")

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if self._host_mounts:
            raise ValueError("A sandbox cannot mount a path of this machine. Put the files in the task's environment.")
        if self._uses_compose and (self.options.prebuilt_template_id or self.options.image_user):
            raise ValueError("The options prebuilt_template_id and image_user do not apply to a Compose task.")
        self._workdir = None  # Warren applies the image's
        self._compose: Compose | None = None
        self._with_entrypoint: dict[str, Any] | None = None  # the sandbox, if it runs one
        self._template = self.options.prebuilt_template_id or ""

    @property
    def capabilities(self) -> EnvironmentCapabilities:
        capabilities = super().capabilities
        capabilities.docker_compose = capabilities.network_allowlist_ipv4_cidrs = True
        return capabilities

    @property
    def compose_files(self) -> list[Path]:
        """The Compose files of the task and of the command line."""
        own = self.environment_dir / COMPOSE_FILE_NAME
        return ([own] if own.exists() else []) + self.extra_docker_compose_paths

    @property
    def _uses_compose(self) -> bool:
        return bool(self.compose_files)

    @property
    def template_ref(self) -> str:
        return self._template

    @property
    def default_exec_user(self) -> str:
        return self._image_user or ""  # which makes Warren use the image's

    async def _launch_from_built_template(self, force_build: bool) -> None:
        image = self.task_env_config.docker_image
        prebuilt = should_use_prebuilt_docker_image(self.environment_dir, docker_image=image, force_build=force_build)
        if self._uses_compose:
            self._compose = Compose(self, prebuilt)
        template = await asyncio.to_thread(self._describe_template, prebuilt)
        async with _BuildLockRegistry.hold(template.name), _build_slots(self._max_concurrent_builds):
            build = (self._job().get("harbor.job_id", self.session_id), template.name)
            await template.ensure(rebuild=force_build and build not in _rebuilt)
            if force_build:
                _rebuilt.add(build)
        self._template = template.name
        await self._create_sandbox()

    def _describe_template(self, prebuilt: bool) -> Template:
        memory_mb = self._effective_memory_mb or DEFAULT_MEMORY_MB
        size = {
            "cpu_count": self._cpu_count or DEFAULT_CPUS,
            "memory_mb": memory_mb + (self.options.sidecar_memory_mb if self._compose else 0),
            "disk_mb": max(self._effective_storage_mb or 0, SMALLEST_DISK_MB),
        }
        if self._compose:
            docker = {
                "image": self.options.dind_image,
                "start_command": START_DOCKER,
                "ready_command": "docker version",
            }
            return Template({**size, **docker})
        if prebuilt:
            return Template({**size, "dockerfile": f"FROM {self.task_env_config.docker_image}{DOCKERFILE_END}"})
        dockerfile = self._environment_definition_path.read_text("utf-8")
        return Template({**size, "dockerfile": dockerfile + DOCKERFILE_END}, Context(self.environment_dir))

    def _job(self) -> dict[str, str]:
        """Return the metadata that names the trial's job, if it has one. Harbor records that only on disk."""
        config = self.trial_paths.config_path
        job_id = json.loads(config.read_text("utf-8")).get("job_id") if config.exists() else None
        return {"harbor.job_id": job_id, "harbor.job_name": config.parent.parent.name} if job_id else {}

    async def _create_sandbox(self) -> None:
        request: dict[str, Any] = {
            "template": self._template,
            "metadata": {
                **self._job(),
                "harbor.trial_name": self.trial_paths.trial_dir.name,
                "environment_name": self.environment_name,
                "session_id": self.session_id,
            },
            "private_traffic": True,
            # Connecting extends this. If the trial is cancelled before that, the sandbox ends soon.
            "timeout_seconds": min(self._sandbox_timeout_sec, 300),
        }
        if not self._compose:
            request |= {"env": self._startup_env(), "egress": self._egress()}
            request["entrypoint"] = self.options.prebuilt_template_id is None
        created = await api.call("POST", "sandboxes", request)
        self._with_entrypoint = created if request.get("entrypoint") else None
        self._sandbox = await AsyncSandbox.connect(created["id"], timeout=self._sandbox_timeout_sec)

    def _egress(self) -> dict[str, Any]:
        if self.network_policy.network_mode == NetworkMode.PUBLIC:
            return {}
        return {"no_internet": True, "allow_out": list(self.network_policy.allowed_hosts)}

    async def _prepare_sandbox(self) -> None:
        if self._allow_memory_overcommit:
            await self.run_in_sandbox("echo 1 > /proc/sys/vm/overcommit_memory")
        if self._compose:
            # The images need the network, so the task's rules begin just before its containers do.
            await self._compose.create()
            await self._apply_network_policy(self.network_policy)
            await self._compose.start()

    async def run_in_sandbox(
        self, command: str, env: dict[str, str] | None = None, timeout_sec: int | None = None
    ) -> ExecResult:
        """Run a command as root, outside any container."""
        handle = await self._dispatch_command(command, cwd="/", env=env, timeout_sec=timeout_sec, user="root")
        return await self._wait_reattaching(handle, timeout_sec)

    # In a Compose task, the rest address the main service.

    def _compose_service_transport(self, service: str | None) -> Compose:
        if not self._compose:
            raise self._compose_unsupported(service)
        return self._compose

    async def exec(
        self,
        command: str,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        timeout_sec: int | None = None,
        user: str | int | None = None,
    ) -> ExecResult:
        if self._with_entrypoint:
            await check_entrypoint(self._with_entrypoint)
        if not self._compose:
            return await super().exec(command, cwd, env, timeout_sec, user)
        cwd = cwd or self.task_env_config.workdir
        return await self._compose.exec(command, cwd, self._merge_env(env), timeout_sec, self._resolve_user(user))

    async def upload_file(self, source_path: Path | str, target_path: str) -> None:
        transfer = self._compose.upload_file if self._compose else super().upload_file
        await transfer(source_path, target_path)

    async def upload_dir(self, source_dir: Path | str, target_dir: str) -> None:
        transfer = self._compose.upload_dir if self._compose else super().upload_dir
        await transfer(source_dir, target_dir)

    async def download_file(self, source_path: str, target_path: Path | str) -> None:
        transfer = self._compose.download_file if self._compose else super().download_file
        await transfer(source_path, target_path)

    async def download_dir(self, source_dir: str, target_dir: Path | str) -> None:
        transfer = self._compose.download_dir if self._compose else super().download_dir
        await transfer(source_dir, target_dir)

    async def is_dir(self, path: str, user: str | int | None = None) -> bool:
        return (await self.exec(f"test -d {shlex.quote(path)}", cwd="/", user=user or "root")).return_code == 0

    async def is_file(self, path: str, user: str | int | None = None) -> bool:
        return (await self.exec(f"test -f {shlex.quote(path)}", cwd="/", user=user or "root")).return_code == 0
