"""Prints every call of E2B's Python SDK, as CLASS.METHOD."""

import inspect
from dataclasses import is_dataclass
from enum import Enum
from importlib import import_module
from pathlib import Path

import e2b

# The generated clients and the transports are not for users.
INTERNAL = ("e2b.api", "e2b.envd", "e2b.volume.client", "e2b.retry", "e2b.io_utils")

root = Path(e2b.__file__).parent
for file in sorted(root.rglob("*.py")):
    module = ".".join(file.relative_to(root.parent).with_suffix("").parts).removesuffix(".__init__")
    if module.startswith(INTERNAL):
        continue
    for name, cls in inspect.getmembers(import_module(module), inspect.isclass):
        if cls.__module__ != module or is_dataclass(cls) or issubclass(cls, BaseException | Enum | dict | tuple):
            continue
        for method, value in vars(cls).items():
            if "_" not in (name[0], method[0]) and (callable(value) or inspect.ismethoddescriptor(value)):
                print(f"{name}.{method}")
