"""A run's correction of its predictions, fitted after training and stored beside its weights."""

from pathlib import Path
from typing import TYPE_CHECKING

from xcrossnet_rec.storage import read_json

if TYPE_CHECKING:
    from xcrossnet_rec.data.layout import Layout

FILE = "recalibration.json"


def recalibrated(layout: "Layout", run: Path) -> "Layout":
    """The layout whose tasks predict with the run's recalibration, if it has one."""
    if not (run / FILE).exists():
        return layout
    stored = read_json(run / FILE)["tasks"]
    tasks = [t.model_copy(update={"recalibration": tuple(stored[t.name])}) for t in layout.tasks]
    return layout.model_copy(update={"tasks": tuple(tasks)})
