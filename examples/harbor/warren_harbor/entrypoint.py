"""Notices an entrypoint that has failed, which under Docker would have stopped the task's container."""

import os
from typing import Any

import httpx

from . import api

AGENT_PORT = 49983
TIMEOUT_SEC = 30


async def check_entrypoint(sandbox: dict[str, Any]) -> None:
    """Raise if the entrypoint of a sandbox, as its create returned it, has exited with an error.

    An end by a signal does not count. Under Docker the entrypoint is PID 1, which `pkill sleep` leaves running.
    """
    url = f"{os.environ['E2B_SANDBOX_URL'].rstrip('/')}/warren.Entrypoint/Status"
    headers = {
        "E2b-Sandbox-Id": sandbox["id"],
        "E2b-Sandbox-Port": str(AGENT_PORT),
        "X-Access-Token": sandbox["access_token"],
    }
    try:
        async with httpx.AsyncClient(headers=headers, timeout=TIMEOUT_SEC, verify=api.tls()) as client:
            reply = (await client.post(url, json={})).raise_for_status()
    except httpx.HTTPError:
        return  # the command that follows reports a sandbox that is out of reach
    if 0 < (code := reply.json().get("exit_code", 0)) < 128:
        raise RuntimeError(f"The task's ENTRYPOINT exited with code {code}, so its environment is not as it should be.")
