"""The `tasks` section."""

from typing import Literal

from xcrossnet_rec.config.base import Settings


class TasksConfig(Settings):
    sharing: Literal["shared", "mmoe", "ple"] = "shared"
    """How several tasks share the model."""
