"""What every executor offers."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Protocol, TypeVar

Block = TypeVar("Block")
Result = TypeVar("Result")

Report = Callable[[str, int, int], None]
"""Told a stage's name, how many of its blocks are finished, and how many it has."""


class Executor(Protocol):
    """Applies a function to blocks. Both must pickle, and a block may be worked on twice."""

    def map(
        self, function: Callable[[Block], Any], blocks: Sequence[Block], *, stage: str
    ) -> list[Any]:
        """Each block's result, as JSON. It is kept under `stage`, for a later run to find."""

    def stream(
        self, function: Callable[[Block], Result], blocks: Iterable[Block]
    ) -> Iterator[Result]:
        """Each block's result, in order. Few blocks are drawn ahead, and nothing is kept."""
