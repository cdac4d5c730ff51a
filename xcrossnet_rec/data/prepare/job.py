"""From raw files to a cache entry: read, split, fit, encode.

Any number of processes may prepare the same entry at once. They share out each stage's tasks
through the cache folder, and one that starts after a crash finds the finished tasks done.
"""

import shutil
from dataclasses import replace
from functools import partial
from pathlib import Path

from xcrossnet_rec.columns.timestamp.kind import Timestamp
from xcrossnet_rec.config import ConfigSource, Overrides, load_config
from xcrossnet_rec.config.data import DataConfig
from xcrossnet_rec.config.format import FormatConfig
from xcrossnet_rec.data.cleaning import Cleaner, Schema
from xcrossnet_rec.data.encoder import (
    SPEC_FILE,
    Encoder,
    EncoderSpec,
    part_path,
    read_side_tables,
    write_side_table,
)
from xcrossnet_rec.data.executors.base import Executor, Report
from xcrossnet_rec.data.executors.threads import Threads
from xcrossnet_rec.data.prepare.features import checked_features, refuse_schema_change
from xcrossnet_rec.data.prepare.fingerprint import fingerprint, parent_rules, with_rules
from xcrossnet_rec.data.prepare.fitting import Fitting
from xcrossnet_rec.data.prepare.splitting import Cut, assign_splits
from xcrossnet_rec.data.prepare.staging import SPLITS, stage
from xcrossnet_rec.data.prepare.writing import describe_columns, describe_drift, write_shards
from xcrossnet_rec.data.read.files import InputFile, list_files
from xcrossnet_rec.data.store.cache import Lease, stamp
from xcrossnet_rec.data.store.dataset import MANIFEST_FILE, Manifest, Prepared, Statistics
from xcrossnet_rec.errors import UserError
from xcrossnet_rec.locks import locked
from xcrossnet_rec.storage import write_json


def prepare(
    config: ConfigSource, overrides: Overrides = (), *, report: Report | None = None
) -> Prepared:
    """Fit the encoder and encode every split, or find that done in `data.cache`.

    With `train.init_from`, continue that run's encoder. `report(stage, done, total)` is told of
    the progress, from any thread.
    """
    loaded = load_config(config, overrides)
    loaded = with_rules(loaded, parent_rules(loaded))
    job = _Job(loaded.data, loaded.train.init_from)
    cache = Path(loaded.data.cache).expanduser().absolute()
    try:
        columns = Cleaner(Schema.of(job.data), training=True, time=job.time).request(0).columns
        entry = cache / fingerprint(job.data, job.groups, columns, cache)
        lease = Lease(entry, create=not (entry / MANIFEST_FILE).exists())
        work = entry / "work"
        if not (entry / MANIFEST_FILE).exists():
            with locked(entry / "work.lock", shared=True):
                if not (entry / MANIFEST_FILE).exists():
                    job.build(entry, Threads(work, loaded.data.workers, report))
        if work.exists():
            _tidy(entry)
    except OSError as error:
        raise UserError(
            f"Cannot write to the cache {cache}: {error.strerror or error}. Make room there, or "
            "set data.cache to another folder. What was finished is kept."
        ) from error
    prepared = Prepared.open(entry)
    lease.release()
    return prepared


def _tidy(entry: Path) -> None:
    """The last process to leave removes the staged rows, and what killed ones left half written."""
    with locked(entry / "work.lock", wait=False) as alone:
        if alone:
            for scratch in entry.glob("*/.*"):
                scratch.unlink()
            shutil.rmtree(entry / "work", ignore_errors=True)


class _Job:
    def __init__(self, data: DataConfig, init_from: str | None) -> None:
        if data.train is None:
            raise UserError("data.train is not set. Add data.train=FILE after the config.")
        if "://" in data.cache:
            raise UserError("data.cache must be a folder on a local or mounted file system.")
        self.data, self.features = data, checked_features(data)
        self.sources = {
            split: _listed(data, split) for split in SPLITS if getattr(data, split) is not None
        }
        self.side_files: dict[str, list[InputFile]] = {}
        if data.adapter:
            from xcrossnet_rec.data.derive.adapting import find_side_files  # brings in Polars

            self.side_files = find_side_files(data, self.sources["train"])
        self.parent_folder = Path(init_from).expanduser() / "encoder" if init_from else None
        groups = self.sources | {f"side/{name}": files for name, files in self.side_files.items()}
        if self.parent_folder:
            if not (self.parent_folder / SPEC_FILE).exists():
                raise UserError(
                    f"train.init_from: {init_from} is not a run folder. Check the path."
                )
            refuse_schema_change(self.features, data.label, EncoderSpec.load(self.parent_folder))
            groups["parent"] = list_files(self.parent_folder, FormatConfig(rules=1))
        self.groups = groups
        self.stamps = {file.name: stamp(file) for files in groups.values() for file in files}
        self.cut, self.time = self._plan_cut()

    def _plan_cut(self) -> tuple[Cut, Timestamp | None]:
        """A continued run validates on its latest rows, and keeps no test rows from training."""
        split, continued = self.data.split, self.parent_folder is not None
        timestamps = Schema.of(self.data).timestamps
        declared = [one for one in timestamps if split.time in (None, one.name, one.source)]
        source = declared[0].source if declared else split.time
        by: str = split.by
        if continued and by == "stratified":
            by = "time" if source else "order"
        valid = 0 if "valid" in self.sources else split.valid
        test = 0 if "test" in self.sources or continued else split.test
        cut = Cut(by, valid, test, split.seed)
        if by != "time" or not (valid or test):
            return cut, None
        if source is None:
            raise UserError("data.split.by is time, so name the time's column in data.split.time.")
        pattern = split.time_format or (declared[0].format if declared else None)
        return cut, Timestamp(name=source, source=source, kind="timestamp", format=pattern)

    def _check_unchanged(self, file: InputFile) -> None:
        if stamp(file) != self.stamps[file.name]:
            raise UserError(f"{file.name} changed while it was read. Run again once it is written.")

    def _store_side_table(self, folder: Path, name: str) -> None:
        from xcrossnet_rec.data.derive.adapting import read_side_table

        path = part_path(folder, "side", list(self.side_files).index(name))
        write_side_table(path, read_side_table(str(self.data.adapter), name, self.side_files[name]))
        for file in self.side_files[name]:
            self._check_unchanged(file)

    def build(self, entry: Path, executor: Executor) -> None:
        data, folder, sides = self.data, entry / "encoder", tuple(self.side_files)
        parent = Encoder.load(self.parent_folder) if self.parent_folder else None
        if sides:
            executor.map(partial(self._store_side_table, folder), sides, stage="join")
        side = read_side_tables(folder, sides)
        cleaner = Cleaner(Schema.of(data), side, labelled=True, training=True)
        timed = replace(cleaner, time=self.time, time_is_optional=data.split.by != "time")
        cleaners = dict.fromkeys(self.sources, cleaner) | {"train": timed}
        block_bytes = max(1, int(data.chunk_mb * 2**20))
        staged = stage(
            executor,
            entry / "work/chunks",
            self.sources,
            cleaners,
            block_bytes,
            self._check_unchanged,
        )

        sampling = data.negative_sampling
        if parent and parent.spec.negative_keep < 1 and sampling.positive_rate:
            # The parent's weights hold the odds that its own share of negatives gave.
            same = {"keep": parent.spec.negative_keep, "positive_rate": None}
            sampling = sampling.model_copy(update=same)
        names = [one.name for one in cleaner.schema.inputs]
        training = assign_splits(executor, staged.chunks, names, self.cut, sampling)
        spec = Fitting(data, self.features, training, folder, parent).fit(executor, sides)
        encoder = Encoder(spec, folder)
        splits, counts = write_shards(
            executor, staged.chunks, entry / "shards", encoder, parent, data.split.seed
        )
        statistics = Statistics(
            columns=describe_columns(encoder, counts),
            skipped_rows=staged.skipped,
            first_skipped=staged.first_fault,
            negative_keep=training.negative_keep,
            drift=describe_drift(encoder, parent, counts) if parent else (),
        )
        manifest = Manifest(fingerprint=entry.name, splits=splits, statistics=statistics)

        def finish(_: None) -> None:
            spec.save(folder)
            write_json(entry / MANIFEST_FILE, manifest.model_dump(mode="json"))

        executor.map(finish, [None], stage="finish")


def _listed(data: DataConfig, split: str) -> list[InputFile]:
    try:
        return list_files(getattr(data, split), data.format)
    except UserError as error:
        raise UserError(f"data.{split}: {error}") from None
