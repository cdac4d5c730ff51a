"""Modules that belong to a user's columns and tasks."""

import re
from collections.abc import Mapping

from torch import nn


class ByName(nn.ModuleDict):
    """Stores weights by name, so that they keep their keys when a column or task is added."""

    def __init__(self, modules: Mapping[str, nn.Module]) -> None:
        super().__init__({_key(name): module for name, module in modules.items()})
        self.names = tuple(modules)

    def pairs(self) -> list[tuple[str, nn.Module]]:
        return list(zip(self.names, self.values(), strict=True))


def _key(name: str) -> str:
    """A name may be any text, and a module's must be a plain word that is no attribute."""
    return "of_" + re.sub("[^A-Za-z0-9_]", lambda found: f"_{ord(found[0]):x}_", name)
