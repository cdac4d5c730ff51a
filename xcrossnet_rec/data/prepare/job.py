"""Turn raw files into a cache entry: join, parse, derive, split, fit and encode.

Any number of processes may prepare the same entry at once. They share out each stage's tasks
through the cache folder, and one that starts after a crash finds the finished tasks done.
"""

import shutil
from dataclasses import replace
from functools import partial
from tempfile import TemporaryDirectory
from typing import Any

from xcrossnet_rec.checksums import sha256
from xcrossnet_rec.config import Config, ConfigSource, Overrides, load_config
from xcrossnet_rec.config.stored import as_child
from xcrossnet_rec.data.encoder import SPEC_FILE, is_part, part_name
from xcrossnet_rec.data.executors.engines import Executor, Report, open_executor
from xcrossnet_rec.data.executors.workspace import Workspace
from xcrossnet_rec.data.prepare.baselines import fit_popularity
from xcrossnet_rec.data.prepare.encoding import ShardEncoding, describe
from xcrossnet_rec.data.prepare.fingerprint import contents_of, fingerprint
from xcrossnet_rec.data.prepare.fitting import fit_encoder, fit_vocabularies
from xcrossnet_rec.data.prepare.held_back import HeldBack
from xcrossnet_rec.data.prepare.inputs import InputFiles, StoredEncoder
from xcrossnet_rec.data.prepare.leaks import refuse_leaks, store_leaks
from xcrossnet_rec.data.prepare.sequences import write_sequences
from xcrossnet_rec.data.prepare.splitting import Splitter, assign_splits, decide_defaults
from xcrossnet_rec.data.prepare.staging import Staged, Staging
from xcrossnet_rec.data.store.cache import Lease, add_alias, find_entry, open_cache
from xcrossnet_rec.data.store.dataset import MANIFEST_FILE, PARENT_VALID, DatasetManifest, Prepared
from xcrossnet_rec.errors import UserError
from xcrossnet_rec.locks import locked
from xcrossnet_rec.migrations.prepared import FORMAT, LEAKS_FILE, read_leaks
from xcrossnet_rec.tasks.outcomes import Outcomes

_WORK = f"work/{FORMAT.version}"  # only this format's unfinished stages can be continued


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
                    _finish(inputs, contents, cache, entry, report)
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


def _finish(
    inputs: InputFiles, contents: Any, cache: Workspace, entry: Workspace, report: Report | None
) -> None:
    """Parse the rows, and write whichever of the entry's two results it lacks."""
    data, work = inputs.data, entry / _WORK
    try:
        with open_executor(data.engine, work, data.workers, report) as executor:
            staged = Staging(inputs, work).run(executor)
            if not entry.exists(LEAKS_FILE):
                store_leaks(executor, inputs, staged.chunks, entry)
            refuse_leaks(inputs, entry)
            if not entry.exists(MANIFEST_FILE):
                manifest = _build(executor, inputs, contents, staged, entry)
                add_alias(cache, manifest.fingerprint, entry)
                with entry.write(MANIFEST_FILE) as path:
                    FORMAT.write(path, manifest.model_dump(mode="json"))
    except UserError:
        # An object store has no locks, so another machine may finish first and tidy up.
        if not (entry.is_remote and _is_finished(entry)):
            raise


def _build(
    executor: Executor, inputs: InputFiles, contents: Any, staged: Staged, entry: Workspace
) -> DatasetManifest:
    """Run the stages that lead from parsed rows to an encoder and shards."""
    work, folder = entry / _WORK, entry / "encoder"
    parent = _shared_parent(inputs, work)
    if inputs.side_tables:
        names = [part_name("side", at) for at in range(len(inputs.side_tables))]
        executor.map(partial(staged.side_tables.copy_to, folder), names, stage="side tables")

    defaults = decide_defaults(executor, inputs, staged) if inputs.undecided else {}
    inputs = inputs.decided(defaults)
    derived, outcomes = [one.column.name for one in inputs.derivations], Outcomes(inputs.data.tasks)
    pending = (outcomes, max(x.last for x in staged.chunks)) if outcomes.has_delay else None
    chunks = [replace(chunk, derived=derived, pending=pending) for chunk in staged.chunks]
    splitter, state = Splitter.of(executor, chunks, inputs.cut), None
    if derived:
        from xcrossnet_rec.data.prepare.deriving import derive_columns  # brings in Polars

        state = derive_columns(executor, inputs, chunks, splitter, parent, work / "derived", entry)
    if parent:
        chunks += HeldBack(parent, inputs.schema, chunks, splitter).stage(executor)
    training = assign_splits(executor, inputs, chunks, splitter)

    vocabularies = fit_vocabularies(executor, inputs, staged, training, parent, work, folder)
    encoder = StoredEncoder(fit_encoder(executor, inputs, staged, training, vocabularies), folder)

    encoding = ShardEncoding(entry, encoder, parent, inputs.cut.seed, training.sizes)
    splits, counts = encoding.run(executor, chunks)
    if inputs.schema.item:
        fit = partial(fit_popularity, chunks, parent)
        if inputs.data.recommends:
            fit = partial(write_sequences, inputs.data, chunks, parent)
        (scored,) = executor.map(fit, [encoder], stage="popularity")
        scored[PARENT_VALID] = scored["valid"]
        splits = {
            x: one.model_copy(update={"popularity": scored.get(x)}) for x, one in splits.items()
        }

    with folder.write(SPEC_FILE) as path:
        encoder.spec.save(path, map(folder.read, filter(is_part, folder.names())))
    samples = [name for split in splits.values() for name in split.samples]
    return DatasetManifest(
        fingerprint=fingerprint(inputs.data, contents),
        defaults=defaults,
        splits=splits,
        statistics=describe(inputs, staged, encoder, counts, state),
        checksums={name: sha256((entry / "samples").read(name)) for name in samples},
    )


def _shared_parent(inputs: InputFiles, work: Workspace) -> StoredEncoder | None:
    """Put the encoder of a warm start's parent where every machine can read it."""
    if inputs.parent is None:
        return None
    own, shared = Workspace(str(inputs.parent_folder)), work / "parent"
    if inputs.data.engine == "local":
        return StoredEncoder(inputs.parent, own)
    for name in (name for name in own.names() if not shared.exists(name)):
        own.copy_to(shared, name)
    return StoredEncoder(inputs.parent, shared)


def _is_finished(entry: Workspace) -> bool:
    return entry.exists(MANIFEST_FILE) and entry.exists(LEAKS_FILE)


def _tidy(entry: Workspace) -> None:
    """The last process to leave removes the staged rows, and what killed ones left half written."""
    with locked(entry.folder / "work.lock", wait=False) as alone:
        if alone:
            for scratch in () if entry.is_remote else entry.folder.glob("*/.*"):
                shutil.rmtree(scratch) if scratch.is_dir() else scratch.unlink()
            (entry / "work").remove()


def find_leaks(config: Config) -> dict[str, str]:
    """Return what `prepare` would stop on, and leave nothing in the cache."""
    inputs = list_inputs(config)
    inputs.note_stamps()
    with TemporaryDirectory() as folder:
        entry = Workspace(folder)
        with open_executor("local", entry, inputs.data.workers) as executor:
            store_leaks(executor, inputs, Staging(inputs, entry).run(executor).chunks, entry)
        return read_leaks(entry)
