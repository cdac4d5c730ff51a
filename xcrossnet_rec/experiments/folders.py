"""The JSON files that experiments store, and the folders that hold them."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from xcrossnet_rec.errors import DamagedFile, Interrupted, UserError
from xcrossnet_rec.locks import locked
from xcrossnet_rec.storage import StoredFormat


@dataclass(frozen=True)
class Record:
    file: str
    command: str  # which writes it
    keys: tuple[str, ...]
    format: StoredFormat

    def is_in(self, folder: Path) -> bool:
        return (folder / self.file).exists()

    def read(self, folder: Path) -> dict[str, Any]:
        content = self.format.read(folder / self.file)
        if missing := [key for key in self.keys if key not in content]:
            raise DamagedFile(f"{folder / self.file} is damaged: it lacks '{missing[0]}'.")
        return content

    def write(self, folder: Path, **content: Any) -> dict[str, Any]:
        self.format.write(folder / self.file, content)
        return {"format_version": self.format.version, **content}


def _results_from_v1(results: dict[str, Any]) -> dict[str, Any]:
    for facts in results["datasets"].values():
        facts["metrics"] = ["auc", "logloss"]
    return results


def _search_from_v1(search: dict[str, Any]) -> dict[str, Any]:
    return search | {"higher_is_better": search["metric"] == "auc"}


def _explanation_from_v1(found: dict[str, Any]) -> dict[str, Any]:
    found["row"]["histories"] = {}
    task = {"task": None, "output": "probability", "error": "logloss", "ordering": "auc"}
    return found | task | {"is_blended": False}


RESULTS = Record(
    "results.json",
    "compare",
    ("title", "complete", "datasets", "table", "trials"),
    StoredFormat(_results_from_v1),
)
SEARCH = Record(
    "search.json",
    "tune",
    ("identity", "metric", "space", "trials", "best"),
    StoredFormat(_search_from_v1),
)
EXPLANATION = Record(
    "explanation.json",
    "explain",
    ("step", "importance", "interactions", "row"),
    StoredFormat(_explanation_from_v1),
)


@contextmanager
def claimed(folder: Path, record: Record) -> Iterator[None]:
    """Hold `folder` for one command, refusing one that holds anything else of ours."""
    for other in {"run.json", RESULTS.file, SEARCH.file} - {record.file}:
        if (folder / other).exists():
            raise UserError(
                f"{folder} holds {other}, so it is not a folder of `xcrossnet {record.command}`. "
                "Choose another --out."
            )
    if record.is_in(folder):
        try:
            record.read(folder)
        except DamagedFile as error:  # it may be another program's file of the same name
            raise DamagedFile(f"{error} Remove it, or choose another --out.") from None
    folder.mkdir(parents=True, exist_ok=True)
    with locked(folder / ".lock", wait=False) as lock:
        if lock is None:
            raise UserError(
                f"Another command is writing to {folder}. Stop it, or choose another --out."
            )
        try:
            yield
        except KeyboardInterrupt:
            raise Interrupted("Stopped. Run the same command again to go on.") from None
