"""Define the `tasks` section of a config."""

from typing import Annotated, Literal

from pydantic import Field, PositiveInt

from xcrossnet_rec.settings import Settings


class TasksConfig(Settings):
    """Says how much of the model several tasks have in common."""

    sharing: Literal["shared", "mmoe", "ple", "tables"] = "shared"
    """`shared` gives each task a tower on the last hidden layer. `mmoe` and `ple` put gated experts
    below the towers. `tables` gives each task a whole dense network. Unset: `tables`."""
    tower_hidden: tuple[PositiveInt, ...] = (32,)
    """The hidden layers of each task's tower."""
    experts: PositiveInt = 4
    """The experts that all tasks share, in `mmoe` and at each level of `ple`."""
    expert_hidden: Annotated[tuple[PositiveInt, ...], Field(min_length=1)] = (64,)
    """Each expert's layers."""
    own_experts: PositiveInt = 1
    """The experts that each task has to itself at each level of `ple`."""
    levels: PositiveInt = 2
    """The levels of experts in `ple`."""
