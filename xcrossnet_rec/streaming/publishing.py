"""Publish a stream's model as the bundle's next version."""

from collections.abc import Callable
from pathlib import Path

from xcrossnet_rec.bundle.replacement import writing
from xcrossnet_rec.cluster.world import World
from xcrossnet_rec.export.exporter import Export
from xcrossnet_rec.runs.folder import RunFolder
from xcrossnet_rec.tasks.base import Metrics
from xcrossnet_rec.training.engine import Engine


class StreamPublisher:
    """Call its methods on every rank."""

    def __init__(self, bundle: Path, run: RunFolder, engine: Engine, world: World) -> None:
        self._bundle, self._run, self._engine, self._world = bundle, run, engine, world

    def went_back(self) -> None:
        """Note that the engine has been restored from a checkpoint."""

    def publish(self, encoder: Path, metrics: Metrics, save: Callable[[], None]) -> int | None:
        """Publish the engine's weights with a round's `encoder`, and return the version's number.

        `save` brings the run's checkpoint, encoder and metrics up to them. None: not published.
        """
        save()
        return self._world.first(self._export)

    def _export(self) -> int:
        with writing(self._bundle, wait=True) as writer:
            return Export(writer, "stream").of_run(self._run.path).version
