"""Runs Harbor's tasks on Warren: `harbor run -e warren_harbor:WarrenEnvironment`."""

from .environment import WarrenEnvironment

__all__ = ["WarrenEnvironment"]
