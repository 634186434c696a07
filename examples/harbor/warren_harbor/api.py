"""Calls Warren's own API, for what E2B's lacks. It has the same address and key."""

import asyncio
import functools
import os
import random
import ssl
from collections.abc import AsyncIterator, Callable
from typing import Any

import httpx

# Warren holds a call for up to 40 s. A large upload is answered only once it is stored.
TIMEOUT_SEC = 600


class WarrenError(Exception):
    """Warren refused a call."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(f"{status}: {message}")
        self.status = status


@functools.cache
def tls() -> ssl.SSLContext:
    """Return one context for all calls, since making it is slow."""
    return httpx.create_ssl_context()


async def call(
    method: str, path: str, json: object = None, *, stream: Callable[[], AsyncIterator[bytes]] | None = None
) -> Any:
    """Return the reply to a call below /warren/v1. `stream` makes a body that is not JSON.

    It waits for as long as Warren says that it did nothing and that the call can be repeated, as for
    a full quota. Harbor's timeout for starting an environment ends that wait.
    """
    url = f"{os.environ['E2B_API_URL'].rstrip('/')}/warren/v1/{path}"
    headers = {"X-API-Key": os.environ["E2B_API_KEY"]}
    async with httpx.AsyncClient(headers=headers, timeout=TIMEOUT_SEC, verify=tls()) as client:
        while True:
            reply = await client.request(method, url, json=json, content=stream() if stream else None)
            if reply.is_success:
                return reply.json() if reply.content else None
            try:
                error = reply.json()
            except ValueError:  # a proxy answered
                error = {}
            if reply.status_code != 429 and error.get("error_code") != "no_leader":
                raise WarrenError(reply.status_code, error.get("message", reply.text))
            await asyncio.sleep(float(reply.headers.get("Retry-After", 1)) * random.uniform(1, 2))


async def find(path: str) -> Any:
    """Return what is at a path, or None if nothing is."""
    try:
        return await call("GET", path)
    except WarrenError as error:
        if error.status != 404:
            raise
        return None
