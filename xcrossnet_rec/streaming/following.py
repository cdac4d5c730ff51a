"""Follow a stream: learn each round, go back from those that the gate refuses, and publish."""

import math
import time
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from threading import Event
from typing import NamedTuple

from xcrossnet_rec.bundle.ledger import Ledger
from xcrossnet_rec.bundle.replacement import writing
from xcrossnet_rec.cluster.world import World
from xcrossnet_rec.config import Config
from xcrossnet_rec.data.encoder import EncoderSpec
from xcrossnet_rec.data.forgotten import Forgotten
from xcrossnet_rec.errors import Interrupted, UserError
from xcrossnet_rec.export.forgetting_runs import forget_in_run
from xcrossnet_rec.runs.dead_letters import Letter
from xcrossnet_rec.runs.folder import RunFolder
from xcrossnet_rec.runs.training_log import TrainingLog
from xcrossnet_rec.settings import seconds
from xcrossnet_rec.signals import stop_requests
from xcrossnet_rec.storage import StoredFormat
from xcrossnet_rec.streaming import gate
from xcrossnet_rec.streaming.feed import POLL_SECONDS, Arrival, Feed, pause
from xcrossnet_rec.streaming.gate import Finding, Scores
from xcrossnet_rec.streaming.lessons import RankerLesson
from xcrossnet_rec.streaming.position import Position, Suspect
from xcrossnet_rec.streaming.publishing import StreamPublisher
from xcrossnet_rec.streaming.rounds import Round, round_folder
from xcrossnet_rec.streaming.saving import StreamCheckpoints, results_of
from xcrossnet_rec.tasks.base import Metrics
from xcrossnet_rec.tasks.metric import flat, headline
from xcrossnet_rec.training.loop import StepLoop
from xcrossnet_rec.training.warm_start_tables import fade_sums, reset_rows

PUBLISHED_FILE, PUBLISHED_FORMAT = "published.json", StoredFormat()
# Adagrad's sums lose a tenth every so many steps, or a frequent id would in the end stop learning.
_FADING_STEPS, _KEPT_SHARE = 2000, 0.9


@dataclass(frozen=True)
class StreamSummary:
    """Counts are of the run's whole life."""

    read: int
    learnt: int
    dead_letters: int
    refused: int
    """Rows that the gate did not let the model learn."""
    version: int | None
    """The bundle's, as last published."""
    metrics: Metrics | None
    """The progressive metrics of the last round that had enough rows."""

    def __str__(self) -> str:
        counts = {"learnt": self.learnt, "dead letters": self.dead_letters, "refused": self.refused}
        parts = ", ".join(f"{count:,} {name}" for name, count in counts.items() if count)
        bundle = (
            f"The bundle is version {self.version}." if self.version else "Nothing is published."
        )
        return f"Caught up after {self.read:,} rows{': ' * bool(parts)}{parts}. {bundle}"


class _Published(NamedTuple):
    """It outlasts a crash, so that no older weights are published while they are learnt again."""

    read: int = -1
    encoder: int = -1
    version: int | None = None


class Follower:
    """Every rank runs it. The first one's clock and source decide for all."""

    def __init__(
        self,
        config: Config,
        run: RunFolder,
        bundle: Path,
        world: World,
        log: TrainingLog,
        feed: Feed,
        loop: StepLoop,
        lesson: RankerLesson,
        checkpoints: StreamCheckpoints,
        position: Position,
    ) -> None:
        self._settings, self._run, self._bundle = config.stream, run, bundle
        self._world, self._log, self._feed = world, log, feed
        self._loop, self._lesson, self._checkpoints = loop, lesson, checkpoints
        self._position, self._forgotten = position, Forgotten()
        self._publisher = StreamPublisher(bundle, run, loop.engine, world, log)
        self._published, self._published_at = world.first(self._read_published), time.monotonic()
        self._changes = {"admitted": 0, "evicted": 0}  # in vocabularies, since the job began

    def follow(self) -> StreamSummary:
        world, watching = (
            self._world,
            self._log.watch(self._run.tensorboard, self._loop.progress, math.inf),
        )
        with watching, stop_requests(insistent=world.size == 1) as stop:
            while not any(world.each(stop.is_set)):
                self._forget()
                began = time.monotonic()
                arrival = self._next()
                is_kept = arrival.round is None or self._take(arrival, arrival.round)
                has_caught_up = arrival.is_last and is_kept
                is_over = has_caught_up and self._feed.until_idle and not arrival.is_settling
                self._publish(has_caught_up, is_over)
                if is_over or world.first(self._checkpoints.is_due):
                    self._checkpoints.save(self._loop, self._position)
                if is_over:
                    return self._summary()
                if has_caught_up:
                    world.first(partial(self._rest, began, arrival, stop))
            self._checkpoints.save(self._loop, self._position)
            if not self._publisher.is_saved:
                self._publish(False, True)
        message = f"Stopped by a signal, and saved after {self._position.read:,} rows."
        raise world.once(Interrupted(f"{message} Run it again to resume."))

    def _next(self) -> Arrival:
        try:
            return self._world.first(partial(self._feed.next, self._position, self._forgotten))
        except UserError:  # which all ranks meet. The rounds before it need not be learnt again
            with suppress(UserError):
                self._checkpoints.save(self._loop, self._position)
            raise

    def _rest(self, began: float, arrival: Arrival, stop: Event) -> None:
        """Let rows gather until the next version is due. Looking for them stays a small load."""
        now = time.monotonic()
        due = self._published_at + seconds(self._settings.publish_every) * (
            not self._feed.until_idle
        )
        until = max(due, now + max(POLL_SECONDS, 4 * (now - began)) * (arrival.round is None))
        while time.monotonic() < until and not stop.is_set():
            pause(min(0.1, POLL_SECONDS))

    def _take(self, arrival: Arrival, round: Round) -> bool:
        """Learn a round or pass over it. Return False if its rows have to be read again."""
        position, lesson, scores = self._position, self._lesson, None
        suspect, figures = position.suspect, gate.round_figures(round.missing_rates, round.rows)

        def judged(scores: Scores) -> Finding:
            return gate.judge(scores, figures, position.usual, self._settings)

        if suspect and not suspect.size:
            return self._refuse(arrival, round, suspect.cause)
        if round.rows and (suspect or position.is_in_spell or not lesson.scores_as_it_learns):
            scores = lesson.score(round)
        if scores and (finding := judged(scores)).faults:
            is_small = round.after.read - position.read < 2 * self._feed.min_rows
            if suspect or finding.is_throughout or is_small:
                return self._refuse(arrival, round, finding.faults[0])
            self._position = position.moved(suspects=self._suspects(round, finding))
            self._world.first(partial(self._feed.letters.drop_after, position.round))
            return False
        if round.rows:
            self._reset_reused_rows(round)
            steps = self._loop.progress.step
            scores = lesson.learn(round) or scores
            assert scores is not None
            if lesson.scores_as_it_learns and (finding := judged(scores)).faults:
                self._go_back(round, finding)
                return False
            if periods := self._loop.progress.step // _FADING_STEPS - steps // _FADING_STEPS:
                fade_sums(self._loop.engine.store, _KEPT_SHARE**periods)
        self._keep(arrival, round, scores)
        return True

    def _suspects(self, round: Round, finding: Finding) -> tuple[Suspect, ...]:
        """Add a round to them. One that failed only as it was learnt, twice, is never learnt."""
        position, saved = self._position, self._checkpoints.saved
        rows = round.after.read - position.read
        size = 0 if position.suspect else max(self._feed.min_rows, int(rows * finding.share))
        earlier = (x for x in position.suspects if saved is None or x.end > saved.read)
        return *earlier, Suspect(position.read, round.after.read, size, finding.faults[0])

    def _go_back(self, round: Round, finding: Finding) -> None:
        suspects = self._suspects(round, finding)
        position = self._checkpoints.restore(self._loop, self._checkpoints.newest())
        self._position, self._forgotten = position.moved(suspects=suspects), Forgotten()
        self._publisher.went_back()
        self._log.warn(
            f"The gate refuses a round: {finding.faults[0]}. Training goes back to step "
            f"{self._loop.progress.step:,}, and judges those rows again in parts."
        )

    def _refuse(self, arrival: Arrival, round: Round, cause: str) -> bool:
        """Move past its rows. Its folder is dropped, so they never enter the counters."""
        position, after = self._position, round.after
        rows = after.read - position.read - (after.dead - position.dead)
        kept = after.model_dump(include={"offsets", "round", "read", "dead"})
        self._position = position.moved(**kept, refused=position.refused + rows, is_in_spell=True)
        text = f"{arrival.span}: the gate refused these {rows:,} rows, since {cause}."
        self._world.first(partial(self._feed.letters.add, after.round, [Letter(text)], Forgotten()))
        self._log.warn(text)
        self._report(arrival, None)
        return True

    def _keep(self, arrival: Arrival, round: Round, scores: Scores | None) -> None:
        position, least = (
            round.after.moved(rows=self._position.rows + round.rows),
            self._feed.min_rows,
        )
        if scores and scores.size:
            figures = [
                *scores.figures(slice(None)),
                *gate.round_figures(round.missing_rates, round.rows),
            ]
            usual = gate.with_round(position.usual, figures, least)
            is_telling = round.rows >= least / 2 or "valid" not in position.results
            results = position.results | ({"valid": scores.metrics} if is_telling else {})
            position = position.moved(usual=usual, results=results, is_in_spell=False)
        self._position = position
        for warning in round.warnings:
            self._log.warn(warning)
        self._report(arrival, scores)

    def _reset_reused_rows(self, round: Round) -> None:
        self._changes["admitted"] += round.admitted
        self._changes["evicted"] += sum(map(len, round.reused_rows.values()))
        if any(map(len, round.reused_rows.values())):
            self._world.agree(lambda: reset_rows(self._loop.engine.store, round.reused_in))

    def _report(self, arrival: Arrival, scores: Scores | None) -> None:
        position, step = self._position, self._loop.progress.step
        self._world.first(partial(self._checkpoints.drop_old_rounds, position))
        lag = max(0.0, time.time() - arrival.arrived) if arrival.arrived else 0.0
        counts = position.model_dump(include={"read", "rows", "dead", "refused"})
        maps = self._loop.engine.store.id_maps.statistics().values()
        counts |= {x: count + sum(one[x] for one in maps) for x, count in self._changes.items()}
        self._log.plot("stream", step, counts | {"lag_seconds": lag, "backlog": arrival.backlog})
        if scores and scores.size:
            self._log.plot("progressive", step, flat(scores.metrics))
            self._log.say(
                f"step {step:,}  {position.rows:,} rows  progressive {headline(scores.metrics)}  "
                f"lag {lag:,.0f} s, {arrival.backlog:,} {self._feed.unit}  "
                f"ids +{counts['admitted']:,} -{counts['evicted']:,}"
            )

    def _publish(self, has_caught_up: bool, is_over: bool) -> None:
        position, last, world = self._position, self._published, self._world
        is_new = position.encoder != last.encoder and (has_caught_up or position.read > last.read)
        is_new |= is_over and not self._publisher.is_saved
        is_first = has_caught_up and last.version is None
        every = 0 if is_over or is_first else seconds(self._settings.publish_every)
        is_due = world.first(lambda: time.monotonic() - self._published_at >= every)
        if not (is_new and is_due and "valid" in position.results):
            return
        self._forget()
        folder, save = (
            round_folder(self._run, position.encoder),
            partial(self._checkpoints.save, self._loop, position),
        )
        version = self._publisher.publish(folder, results_of(self._loop, position), save, is_over)
        self._published_at = time.monotonic()
        if version is not None:
            self._published = now = _Published(position.read, position.encoder, version)
            world.first(
                lambda: PUBLISHED_FORMAT.write(self._run.path / PUBLISHED_FILE, now._asdict())
            )
            self._log.say(f"Published version {version}, after {position.rows:,} rows.")
            self._log.plot("stream", self._loop.progress.step, {"version": version})

    def _read_published(self) -> _Published:
        if not ((path := self._run.path / PUBLISHED_FILE).exists() and self._bundle.exists()):
            return _Published()
        stored = PUBLISHED_FORMAT.read(path)
        return _Published(*(stored[name] for name in _Published._fields))

    def _forget(self) -> None:
        """Clear the run of newly forgotten ids, since `forget` leaves a running job's alone."""
        ids = self._world.first(lambda: Ledger.read(self._bundle).forgotten_ids())
        if not ids - self._forgotten:
            return
        self._forgotten, folder = ids, round_folder(self._run, self._position.encoder)
        schema = self._world.agree(lambda: EncoderSpec.load(folder)).reading
        self._loop.engine.store.id_maps.forget(ids.dynamic_keys(schema))

        def clear() -> None:
            forget_in_run(self._run, ids)
            with writing(self._bundle, wait=True) as writer:
                if entry := writer.ledger.run(self._run.path.resolve()):
                    entry.forgotten = len(ids)
                    writer.save()

        self._world.first(clear)

    def _summary(self) -> StreamSummary:
        at = self._position
        return StreamSummary(
            at.read, at.rows, at.dead, at.refused, self._published.version, at.results.get("valid")
        )
