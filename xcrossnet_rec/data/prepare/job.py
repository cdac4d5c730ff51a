"""From raw files to a cache entry: join, read, derive, split, fit, encode.

Any number of processes may prepare the same entry at once. They share out each stage's tasks
through the cache folder, and one that starts after a crash finds the finished tasks done.
"""

import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from tempfile import TemporaryDirectory
from typing import Any

from xcrossnet_rec.checksums import sha256
from xcrossnet_rec.config import Config, ConfigSource, Overrides, load_config
from xcrossnet_rec.config.defaults import encoding_defaults
from xcrossnet_rec.config.stored import as_child
from xcrossnet_rec.data.derive.joining import Parser, write_join
from xcrossnet_rec.data.encoder import (
    SPEC_FILE,
    EncoderSpec,
    is_part,
    open_side_table,
    part_name,
    write_side_table,
)
from xcrossnet_rec.data.executors.base import Executor, Report
from xcrossnet_rec.data.executors.engines import open_executor
from xcrossnet_rec.data.executors.workspace import Workspace
from xcrossnet_rec.data.prepare.baseline import fit_popularity
from xcrossnet_rec.data.prepare.counting import Counting
from xcrossnet_rec.data.prepare.features import vocabulary_columns
from xcrossnet_rec.data.prepare.fingerprint import (
    contents_of,
    fingerprint,
)
from xcrossnet_rec.data.prepare.fitting import StoredVocabularies, fit_encoder
from xcrossnet_rec.data.prepare.held_back import HeldBack
from xcrossnet_rec.data.prepare.inputs import InputFiles
from xcrossnet_rec.data.prepare.leaks import refuse_leaks, store_leaks
from xcrossnet_rec.data.prepare.splitting import Splitter, assign_splits, suits_time_split
from xcrossnet_rec.data.prepare.staging import Chunk, Staged, Staging
from xcrossnet_rec.data.prepare.statistics import describe_columns, describe_drift
from xcrossnet_rec.data.prepare.writing import Writing
from xcrossnet_rec.data.row_parser import RowParser
from xcrossnet_rec.data.store.cache import Lease, add_alias, digest, find_entry, open_cache
from xcrossnet_rec.data.store.dataset import (
    FORMAT,
    LEAKS_FILE,
    MANIFEST_FILE,
    PARENT_VALID,
    DatasetManifest,
    JoinStatistics,
    Prepared,
    StateStatistics,
    Statistics,
    read_leaks,
)
from xcrossnet_rec.errors import UserError
from xcrossnet_rec.locks import locked
from xcrossnet_rec.tasks.outcomes import Outcomes

_WORK = "work/3"  # another release's unfinished stages are not this one's
_ITEMS_A_ROW = 16  # of derived histories, take as much memory as the rest of it


def prepare(
    config: ConfigSource, overrides: Overrides = (), *, report: Report | None = None
) -> Prepared:
    """Fit the encoder and encode every split, or find that done in `data.cache`.

    With `train.init_from`, continue that run's encoder. `report(stage, done, total)` is told of
    the progress, from any thread.
    """
    return prepare_inputs(list_inputs(load_config(config, overrides)), report)


def list_inputs(config: Config) -> InputFiles:
    """Find the files that `config` names at this moment."""
    config = as_child(config)
    return InputFiles(config.data, config.train.init_from)


def prepare_inputs(inputs: InputFiles, report: Report | None = None) -> Prepared:
    """Prepare these very files, whatever has been added beside them since they were listed."""
    data = inputs.data
    cache = open_cache(data.cache, data.local_cache)
    inputs.note_stamps()
    try:
        contents = contents_of(inputs.files, inputs.columns, cache.folder)
        entry = find_entry(cache, fingerprint(data, contents, inputs.undecided), MANIFEST_FILE)
        lease = Lease(entry.folder, create=not (entry.folder / MANIFEST_FILE).exists())
        if not _is_finished(entry):
            with locked(entry.folder / "work.lock", shared=True):
                if not _is_finished(entry):
                    _build(_Job(inputs, contents, cache, entry), report)
        if (entry.folder / "work").exists():
            _tidy(entry)
        refuse_leaks(inputs, entry)
        prepared = Prepared(entry)
    except OSError as error:
        raise UserError(
            f"Cannot write to the cache {cache.folder}: {error.strerror or error}. Make room "
            "there, or set data.cache to another folder. What was finished is kept."
        ) from error
    lease.release()
    return prepared


def find_leaks(config: Config) -> dict[str, str]:
    """What `prepare` would stop on, with nothing left in the cache."""
    inputs = list_inputs(config)
    inputs.note_stamps()
    with TemporaryDirectory() as folder:
        entry = Workspace(folder)
        with open_executor("local", entry / _WORK, inputs.data.workers, None) as executor:
            _, staged = _Job(inputs, {}, entry, entry).stage(executor)
            store_leaks(executor, inputs, staged.chunks, entry)
        return read_leaks(entry)


def _is_finished(entry: Workspace) -> bool:
    return entry.exists(MANIFEST_FILE) and entry.exists(LEAKS_FILE)


def _build(job: "_Job", report: Report | None) -> None:
    data, entry = job.inputs.data, job.entry
    try:
        with open_executor(data.engine, entry / _WORK, data.workers, report) as executor:
            job.run(executor)
    except UserError:
        # An object store has no locks, so another machine may finish first and tidy up.
        if not (entry.is_remote and _is_finished(entry)):
            raise


def _tidy(entry: Workspace) -> None:
    """The last process to leave removes the staged rows, and what killed ones left half written."""
    with locked(entry.folder / "work.lock", wait=False) as alone:
        if alone:
            for scratch in () if entry.is_remote else entry.folder.glob("*/.*"):
                shutil.rmtree(scratch) if scratch.is_dir() else scratch.unlink()
            (entry / "work").remove()


@dataclass(frozen=True)
class _Job:
    inputs: InputFiles
    contents: dict[str, Any]
    cache: Workspace
    entry: Workspace

    def run(self, executor: Executor) -> None:
        inputs, entry, data = self.inputs, self.entry, self.inputs.data
        if entry.exists(MANIFEST_FILE) and not entry.exists(LEAKS_FILE):  # an earlier release's
            _, staged = replace(self, entry=entry / _WORK).stage(executor)
            store_leaks(executor, inputs, staged.chunks, entry)
            return
        parent, folder = self._parent(), entry / "encoder"
        (joined, joins_header), staged = self.stage(executor)
        store_leaks(executor, inputs, staged.chunks, entry)
        refuse_leaks(inputs, entry)

        derived, outcomes = [one.column.name for one in inputs.derivations], Outcomes(data.tasks)
        pending = (outcomes, max(x.last for x in staged.chunks)) if outcomes.has_delay else None
        chunks = [replace(chunk, derived=derived, pending=pending) for chunk in staged.chunks]
        decided = self._decide(executor, chunks, joined) if inputs.undecided else {}
        data = (inputs := inputs.decided(decided)).data
        splitter = Splitter.of(executor, chunks, inputs.cut)
        state = self._derive(executor, chunks, splitter, parent) if derived else None
        if parent:
            chunks += HeldBack(*parent, inputs.schema, chunks, splitter).stage(executor)

        sampling = data.negative_sampling
        if inputs.parent and inputs.parent.negative_keep < 1 and sampling.positive_rate:
            # The parent's weights hold the odds that its own share of negatives gave.
            same = {"keep": inputs.parent.negative_keep, "positive_rate": None}
            sampling = sampling.model_copy(update=same)
        training = assign_splits(executor, chunks, inputs.schema, splitter, sampling)

        counted = vocabulary_columns(inputs.features)
        tables = {x: counted[x] for x in (*(parent[0].vocabularies if parent else ()), *counted)}
        work = entry / f"{_WORK}/counts"
        Counting(data, tables, training.chunks, staged.distinct, entry, work, parent).run(executor)
        vocabularies = StoredVocabularies(folder, list(tables))
        sides = inputs.side_tables + inputs.state_tables
        earlier = (inputs.parent and inputs.parent.reading.log_columns) or ()
        schema = inputs.schema.with_log_columns([*staged.header, *joins_header, *earlier])
        join_keys = {x: inputs.joins[name].key for name in joined for x in joined[name]}
        spec = fit_encoder(
            executor, data, schema, training, vocabularies, inputs.parent, sides, join_keys
        )

        splits, counts = Writing(entry, spec, parent, data.split.seed, training.sizes).run(
            executor, chunks
        )
        if inputs.schema.item:
            fit = partial(fit_popularity, spec, chunks, parent)
            (scored,) = executor.map(fit, [folder], stage="popularity")
            scored[PARENT_VALID] = scored["valid"]
            splits = {
                x: s.model_copy(update={"popularity": scored.get(x)}) for x, s in splits.items()
            }
        rows = sum(chunk.rows for chunk in staged.chunks)
        statistics = Statistics(
            columns=describe_columns(spec, counts),
            skipped_rows=staged.skipped,
            first_skipped=staged.first_fault,
            negative_keep=training.negative_keep,
            drift=describe_drift(spec, folder, parent[0], counts) if parent else (),
            joins=tuple(
                JoinStatistics(
                    origin=inputs.files[name][0].name.rpartition("/")[2],
                    key=inputs.joins[name].key,
                    columns=columns,
                    match_rate=staged.matched[name] / rows,
                )
                for name, columns in joined.items()
            ),
            state=state,
            remarks=staged.remarks,
        )
        samples = [name for split in splits.values() for name in split.samples]
        manifest = DatasetManifest(
            fingerprint=fingerprint(data, self.contents),
            defaults=decided,
            splits=splits,
            statistics=statistics,
            checksums={name: sha256((entry / "samples").read(name)) for name in samples},
        )
        add_alias(self.cache, manifest.fingerprint, entry)
        with folder.write(SPEC_FILE) as path:
            spec.save(path, map(folder.read, filter(is_part, folder.names())))
        with entry.write(MANIFEST_FILE) as path:
            FORMAT.write(path, manifest.model_dump(mode="json"))

    def _decide(
        self, executor: Executor, chunks: Sequence[Chunk], joined: Mapping[str, Sequence[str]]
    ) -> dict[str, Any]:
        """Choose the keys of `data` that were left to the rows."""
        inputs = self.inputs
        by_time = inputs.cut.by == "time"
        if by_time and "split.by" in inputs.undecided and not inputs.derivations:
            # A side table's time, such as a release date, does not say when a row happened.
            time = inputs.row_parser("train").time
            is_joined = any(time and time.source in columns for columns in joined.values())
            is_foreign = is_joined and "split.time" in inputs.undecided
            by_time = not is_foreign and suits_time_split(executor, chunks, inputs.cut)
        rows = sum(chunk.rows for chunk in chunks if chunk.source == "train")
        return encoding_defaults(inputs.data, rows, by_time)

    def stage(self, executor: Executor) -> tuple[Any, Staged]:
        """What `_join` gives, and the parsed rows."""
        inputs, joined = self.inputs, self._join(executor)
        items = sum(one.items for one in inputs.derivations)
        block_bytes = max(1, int(inputs.data.chunk_mb * 2**20 / (1 + items / _ITEMS_A_ROW)))
        staging = Staging(
            self.entry / f"{_WORK}/chunks", self._row_parser, block_bytes, inputs.check_unchanged
        )
        return joined, staging.run(executor, inputs.sources)

    def _parent(self) -> tuple[EncoderSpec, Workspace] | None:
        """The encoder that is continued, where every machine can read it."""
        spec, source = self.inputs.parent, self.inputs.parent_folder
        if spec is None or source is None:
            return None
        own, shared = Workspace(str(source)), self.entry / f"{_WORK}/parent"
        if self.inputs.data.engine == "local":
            return spec, own
        for name in (name for name in own.names() if not shared.exists(name)):
            with shared.write(name) as path:
                shutil.copyfile(own.read(name), path)
        return spec, shared

    def _join(self, executor: Executor) -> tuple[dict[str, tuple[str, ...]], list[str]]:
        """Store the side tables. Returns the columns that each join supplies, and all they have."""
        inputs = self.inputs
        lacking = inputs.lacking_columns() if inputs.joins or inputs.derivations else {}
        if not inputs.side_tables:
            return {}, []
        found = executor.map(
            partial(self._store_side_table, lacking), inputs.side_tables, stage="join"
        )
        joined = {
            x: tuple(xs)
            for x, (xs, _) in zip(inputs.side_tables, found, strict=True)
            if x in inputs.joins
        }
        supplier: dict[str, int] = {}
        for at, columns in enumerate(joined.values()):
            for column in columns:
                if (other := supplier.setdefault(column, at)) != at:
                    raise UserError(
                        f"data.joins[{other}] and data.joins[{at}] both have the column "
                        f"'{column}'. Give one of them a `prefix`."
                    )
        return joined, [name for _, header in found for name in header]

    def _store_side_table(
        self, lacking: Mapping[str, Sequence[Parser]], name: str
    ) -> tuple[list[str], list[str]]:
        inputs, columns = self.inputs, (list[str](), list[str]())
        files = inputs.files[name] if name in inputs.joins else inputs.adapter_files[name]
        with (self.entry / "encoder").write(
            part_name("side", inputs.side_tables.index(name))
        ) as path:
            if join := inputs.joins.get(name):
                columns = write_join(path, join, files, inputs.format_of(join), lacking)
            else:
                from xcrossnet_rec.data.derive.adapting import read_side_table  # brings in Polars

                write_side_table(path, read_side_table(str(inputs.data.adapter), name, files))
            for file in files:
                inputs.check_unchanged(file)
        return columns

    def _row_parser(self, source: str) -> RowParser:
        paths = {
            name: (self.entry / "encoder").read(part_name("side", position))
            for position, name in enumerate(self.inputs.side_tables)
        }
        side = {name: open_side_table(path) for name, path in paths.items()}
        return replace(self.inputs.row_parser(source), side=side)

    def _derive(
        self,
        executor: Executor,
        chunks: Sequence[Chunk],
        splitter: Splitter,
        parent: tuple[EncoderSpec, Workspace] | None,
    ) -> StateStatistics:
        from xcrossnet_rec.data.prepare.deriving import derive_columns  # brings in Polars

        inputs, cache = self.inputs, self.entry.folder.parent
        files = [file for source in inputs.sources.values() for file in source]
        contents = [(digest(file, cache), *file.partitions.items()) for file in files]
        # A copy of an earlier file adds nothing to the counts.
        firsts = {content: at for at, content in reversed(list(enumerate(contents)))}
        return derive_columns(
            executor,
            inputs.derivations,
            chunks,
            counted_files=frozenset(firsts.values()),
            splitter=splitter,
            format=inputs.data.format,
            work=self.entry / f"{_WORK}/derived",
            encoder=self.entry / "encoder",
            first_position=len(inputs.side_tables),
            parent=parent,
        )
