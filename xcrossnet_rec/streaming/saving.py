"""Keep a stream's checkpoints, each with the encoder folder of its round."""

import time
from contextlib import suppress
from typing import Any

from xcrossnet_rec.cluster.world import World
from xcrossnet_rec.config import Config
from xcrossnet_rec.errors import DamagedFile, UserError
from xcrossnet_rec.runs.checkpoint.manager import CheckpointManager
from xcrossnet_rec.runs.checkpoint.stored import StoredCheckpoint
from xcrossnet_rec.runs.dead_letters import DeadLetters
from xcrossnet_rec.runs.folder import RunFolder
from xcrossnet_rec.runs.progress import Progress
from xcrossnet_rec.runs.training_log import TrainingLog
from xcrossnet_rec.settings import seconds
from xcrossnet_rec.storage import (
    exchange_folders,
    finish_exchange,
    flush_to_disk,
    link_folder,
    remove_folder,
    write_json,
)
from xcrossnet_rec.streaming.position import Position
from xcrossnet_rec.streaming.rounds import round_folder
from xcrossnet_rec.training.loop import StepLoop


def position_of(progress: Progress) -> Position:
    if progress.source["format_version"] > Position().format_version:
        raise UserError("A later release wrote this stream's checkpoint. Upgrade xcrossnet-rec.")
    return Position.parse(progress.source)


class StreamCheckpoints:
    """Call its methods on every rank. As of the newest checkpoint, the run is an ordinary one."""

    def __init__(self, config: Config, run: RunFolder, world: World, log: TrainingLog) -> None:
        self._run, self._world, self._log = run, world, log
        self._manager = CheckpointManager(run, config.checkpoint.keep, world)
        self.saved: Position | None = None
        self._saved_at, self._every = time.monotonic(), seconds(config.stream.checkpoint_every)
        self._needed: set[int] = set()  # the rounds whose folders the checkpoints have

    def is_due(self) -> bool:
        return time.monotonic() - self._saved_at >= self._every

    def newest(self) -> StoredCheckpoint:
        if (checkpoint := self._manager.newest(self._log.warn)) is None:
            message = f"{self._run.checkpoints} is empty. Choose another --out."
            raise self._world.once(UserError(message))
        return checkpoint

    def restore(self, loop: StepLoop, checkpoint: StoredCheckpoint) -> Position:
        """Go back to a checkpoint, and remove what came after it."""
        loop.engine.restore(checkpoint)
        loop.progress = StoredCheckpoint(checkpoint.path).progress
        self.saved = position = position_of(loop.progress)

        def tidy() -> None:
            for aside in self._run.rounds.glob(".*.aside"):
                finish_exchange(aside.with_name(aside.name.split(".")[1]))
            DeadLetters(self._run.path).drop_after(position.round)
            self._present(loop, position)

        self._world.first(tidy)
        return position

    def save(self, loop: StepLoop, position: Position) -> None:
        if position == self.saved:
            return
        progress, folder = loop.progress, round_folder(self._run, position.encoder)
        progress.best_step, progress.source = progress.step, position.model_dump(mode="json")
        self._world.first(
            lambda: [flush_to_disk(x) for x in (*folder.glob("*/"), folder, folder.parent)]
        )
        with loop.engine.store.reading():
            self._manager.save(loop.engine.state(), progress)
        self._world.first(lambda: self._present(loop, position))
        self.saved, self._saved_at = position, time.monotonic()

    def drop_old_rounds(self, position: Position) -> None:
        """Call it on the first rank."""
        for folder in self._run.rounds.glob("[0-9]*"):
            if int(folder.name) not in {*self._needed, position.encoder}:
                remove_folder(folder)

    def _present(self, loop: StepLoop, position: Position) -> None:
        """Give the run the encoder and the metrics of its newest checkpoint."""
        run, staged = self._run, self._run.scratch / "encoder"
        remove_folder(staged)
        link_folder(round_folder(run, position.encoder), staged)
        run.metrics_file.unlink(missing_ok=True)  # so that nothing reads the two half changed
        finish_exchange(run.encoder)
        exchange_folders(staged, run.encoder)
        remove_folder(staged)
        if "valid" in position.results:
            write_json(run.metrics_file, results_of(loop, position))
        self._needed = set()
        for step in run.saved_steps():
            with suppress(DamagedFile):
                self._needed.add(
                    position_of(StoredCheckpoint(run.checkpoint(step)).progress).encoder
                )
        self.drop_old_rounds(position)


def results_of(loop: StepLoop, position: Position) -> dict[str, Any]:
    """Return what `metrics.json` holds."""
    counts = position.model_dump(include={"round", "read", "rows", "dead", "refused"})
    return (
        position.results | loop.statistics() | {"best_step": loop.progress.step, "stream": counts}
    )
