"""What a day remembers in its run folder, so that running it twice ships it at most once."""

from typing import Any, Literal, Self

from xcrossnet_rec.config.base import Settings
from xcrossnet_rec.runs.folder import RunFolder
from xcrossnet_rec.storage import read_versioned, write_json

FORMAT_VERSION = 1
DAY_FILE = "day.json"


class Day(Settings):
    format_version: int = FORMAT_VERSION
    bundle: str
    """The folder that it ships to."""
    parent: str | None
    """The run that it continues. None: a cold start."""
    replaces: str | None
    """The `run_id` of the bundle that was there when the day began."""
    verdict: Literal["pending", "accepted", "refused"] = "pending"
    reason: str | None = None
    """Why it was refused."""
    new: dict[str, Any] | None = None
    """Its metrics on the rows that judged it."""
    baseline: dict[str, Any] | None = None
    """The former model's on the same rows, if there was one."""

    @classmethod
    def read(cls, run: RunFolder) -> Self | None:
        """None if `retrain` did not start the run."""
        path = run.path / DAY_FILE
        if not path.exists():
            return None
        return cls.parse(read_versioned(path, FORMAT_VERSION), f"{path} is damaged, at day")

    def write(self, run: RunFolder, **changes: Any) -> Self:
        day = self.model_copy(update=changes)
        write_json(run.path / DAY_FILE, day.model_dump(mode="json"))
        return day
