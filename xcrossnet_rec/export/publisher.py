"""Publish a model that is still training, as deltas between snapshots."""

import shlex
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from xcrossnet_rec.bundle.deltas import delta_file
from xcrossnet_rec.bundle.embedding_store import TABLE_STRIDE, TablesFile
from xcrossnet_rec.bundle.files import BundleFiles
from xcrossnet_rec.bundle.ledger import STREAM, Ledger, Version
from xcrossnet_rec.bundle.loaded import Bundle
from xcrossnet_rec.bundle.manifest import (
    GRAPH,
    NETWORK,
    TABLES,
    VOCABULARY,
    WEIGHTS,
    Manifest,
    features_file,
    side_file,
)
from xcrossnet_rec.bundle.network import OnnxNetwork
from xcrossnet_rec.bundle.replacement import LedgerWriter, writing
from xcrossnet_rec.data.derive.side_table import layers_of
from xcrossnet_rec.data.derive.state import shipped_tables, state_name
from xcrossnet_rec.data.encoder import Encoder, EncoderSpec, part_name, write_side_table
from xcrossnet_rec.data.forgotten import Forgotten
from xcrossnet_rec.data.popularity import POPULARITY_FILE
from xcrossnet_rec.data.store.removal import remove_keys
from xcrossnet_rec.errors import DamagedFile, UserError
from xcrossnet_rec.export import building
from xcrossnet_rec.export.exporter import Export
from xcrossnet_rec.export.forgetting import Erasure
from xcrossnet_rec.export.forgetting_ids import forget_in_vocabularies
from xcrossnet_rec.export.network import Traces, random_inputs, reusing
from xcrossnet_rec.export.row_deltas import add_rows
from xcrossnet_rec.export.side_tables import encode_side_tables
from xcrossnet_rec.export.state_check import TOLERANCE, largest_difference
from xcrossnet_rec.export.state_deltas import layers_for
from xcrossnet_rec.learners.registry import load_run
from xcrossnet_rec.runs.trained import TrainedRun
from xcrossnet_rec.storage import explained_os_errors


class Superseded(UserError):
    """A rollback or another model has taken the stream's place, and must not be undone."""


@dataclass(frozen=True)
class Update:
    """What training has changed since the last publication."""

    id: str
    """Names these weights, as a checkpoint's id does."""
    dense: Mapping[str, Tensor]
    """The model's whole state dict."""
    rows: Mapping[str, NDArray[np.int64]]
    """By table, those that were updated or reset, ascending."""
    values: Mapping[str, NDArray[np.float32]]
    """Theirs, `[n, width]`."""
    keys: Mapping[str, NDArray[np.int64]] = field(default_factory=dict)
    """For a table with a capacity, the id that now has each of those rows."""
    decay: float = 1.0
    """The factor by which all other rows have shrunk."""
    encoder: Encoder | None = None
    """With the latest state. None: it is as it was."""
    metrics: Mapping[str, Any] = field(default_factory=dict)


class Publisher:
    """Publishes one run to one bundle. It holds the ledger's lock only within a call.

    Both ways leave forgotten ids out, and raise `Superseded` while another model is served.
    """

    def __init__(self, bundle: str | Path, run: str | Path) -> None:
        self._bundle, self._run = Path(bundle).resolve(), Path(run).resolve()
        self._traces: Traces = {}
        self._trained: TrainedRun | None = None  # its model takes each update's dense weights
        self._published: str | None = None
        self._opened: Bundle | None = None  # so that a file is checked once

    def snapshot(self) -> Version:
        """Export the run's checkpoint. Rows that are being served already are not written again."""
        with self._writing() as writer:
            Export(writer, STREAM).of_run(self._run)
            assert (version := writer.ledger.current) is not None
        trained = load_run(self._run)
        self._trained = trained if isinstance(trained, TrainedRun) else None
        if self._trained:  # nothing more is read from the run's folder, which moves on
            self._trained.tables, self._spec = {}, self._trained.encoder.spec
        self._published = version.run_id
        return version

    def delta(self, update: Update) -> Version | None:
        """Publish an update. None: only a snapshot will do, and nothing was changed."""
        with self._writing() as writer:
            ledger, current = writer.ledger, writer.ledger.current
            if not (self._trained and current and current.run_id == self._published):
                return None
            if update.encoder and not _is_like(update.encoder.spec, self._spec):
                return None
            try:
                if current.forgotten != len(forgotten := ledger.forgotten_ids()):
                    Erasure(forgotten).in_version(writer, current)  # a `forget` was killed
                staged = self._stage(writer, ledger.folder_of(current), update, forgotten)
            except DamagedFile:
                return None
            assert (entry := ledger.run(self._run)) is not None
            entry.published = update.id
            version = writer.publish(staged, STREAM, current.lineage, is_delta=True)
        self._published = update.id
        self._spec = update.encoder.spec if update.encoder else self._spec
        return version

    @contextmanager
    def _writing(self) -> Iterator[LedgerWriter]:
        with explained_os_errors(), writing(self._bundle, wait=True) as writer:
            require_not_superseded(writer.ledger, self._run)
            with reusing(self._traces):
                yield writer

    def _stage(self, writer: LedgerWriter, source: Path, update: Update, ids: Forgotten) -> Path:
        """Return the next version: links to the files of `source`, but for those that change."""
        staged, before = writer.link(source), Manifest.read(source)
        verify = partial(before.verify, source)
        # It has a vocabulary of its own and no way to read a delta that came after it.
        _remove(staged, GRAPH, VOCABULARY, NETWORK, WEIGHTS)
        layout = self._write_weights(staged, before.tables[TABLES], update, verify)
        if update.encoder:
            self._write_encoder(staged, before, update.encoder, ids)
            _write_state(staged, before, update.encoder, ids)
            encode_side_tables(staged, before)
        known = {
            name: file
            for name, file in before.files.items()
            if (staged / name).exists() and (staged / name).samefile(source / name)
        }
        keys = {key: value for key, value in before if key not in ("id", "files", "origin")}
        keys |= {"run_id": update.id, "tables": {TABLES: layout}, "metrics": dict(update.metrics)}
        Manifest.write(staged, known, **keys)
        self._check(staged)
        return staged

    def _write_weights(
        self, staged: Path, layout: TablesFile, update: Update, verify: Any
    ) -> TablesFile:
        assert (run := self._trained) is not None
        if not all(np.isfinite(values).all() for values in update.values.values()):
            raise UserError("Some embeddings are not finite, so they were not published.")
        parts = (
            (update.rows[name] + at * TABLE_STRIDE, update.values[name])
            for at, name in enumerate(run.layout.tables)
            if name in update.rows
        )
        layout = add_rows(staged, TABLES, layout, parts, update.decay, verify)
        run.model.load_state_dict(update.dense)
        building.write_network(run, staged, lambda *_: layout)
        return layout

    def _write_encoder(self, staged: Path, before: Manifest, new: Encoder, ids: Forgotten) -> None:
        """Replace what has changed of it, and drop the encoded tables which that outdates."""
        if (new.folder / POPULARITY_FILE).exists():
            _remove(staged, POPULARITY_FILE)
            shutil.copyfile(new.folder / POPULARITY_FILE, staged / POPULARITY_FILE)
        old, spec = self._spec, new.spec
        tables = {
            table
            for at, table in enumerate(spec.vocabularies)
            if _differs(part_name("vocabulary", at), spec, old)
        }
        changed = [
            one
            for one in (*spec.id_fields, *spec.dense, *spec.vectors)
            if one not in (*old.id_fields, *old.dense, *old.vectors)
            or getattr(one, "table", None) in tables
        ]
        if not changed:
            return
        building.write_encoder(new, staged, tables)
        if tables:
            forget_in_vocabularies(staged, spec, ids)
        sources = {x.source for x in spec.reading.inputs for one in changed if one.input == x.name}
        files = BundleFiles(staged)
        for at in range(len(before.side_tables)):
            if sources & set(files.side_table(side_file(at)).column_names):
                _remove(staged, *files.chain(features_file(at)))

    def _check(self, staged: Path) -> None:
        """Refuse a version that a server would, or whose network is not the model."""
        assert (run := self._trained) is not None
        self._opened = bundle = Bundle(staged, 1, self._opened)
        bundle.try_out()
        assert isinstance(network := bundle.network, OnnxNetwork)
        inputs, outputs = random_inputs(run.model, run.layout)
        found = network.run(dict(zip(network.input_names, inputs, strict=True)))
        gap = largest_difference(found, run.layout.outcomes.predict(outputs))
        if not gap <= TOLERANCE:
            raise UserError(
                f"The delta's network differs from the model by up to {gap:.2g}, past the limit "
                f"of {TOLERANCE:g}, so it was not published. All that the model learns must be in "
                "its state dict."
            )


def require_not_superseded(ledger: Ledger, run: Path) -> None:
    """Refuse unless the model and the state being served are the stream's last, or it has none."""
    entry, current = ledger.run(run), ledger.current
    if entry is None or entry.published is None or current is None:
        return
    last = next((x for x in ledger.versions if x.run_id == entry.published), None)
    state = current.parts.get("state", np.inf)
    if current.run_id == entry.published and not (last and state < last.parts.get("state", 0)):
        return
    bundle, own = shlex.quote(str(ledger.bundle)), shlex.quote(str(run))
    forward = f", or `xcrossnet rollback {bundle} --to {last.number}`" if last else ""
    raise Superseded(
        f"{ledger.bundle} was rolled back or replaced, and now serves version {current.number}. "
        "So this stream publishes nothing. To let it go on, run "
        f"`xcrossnet export {own} --out {bundle}`{forward}."
    )


def _is_like(new: EncoderSpec, old: EncoderSpec) -> bool:
    """Tell whether it has the same columns, tables and joins."""
    if (new.layout, new.side_tables, new.vocabularies, new.reading.inputs) != (
        (old.layout, old.side_tables, old.vocabularies, old.reading.inputs)
    ):
        return False
    joins = (at for at, x in enumerate(new.side_tables) if not x.startswith(state_name("")))
    return not any(_differs(part_name("side", at), new, old) for at in joins)


def _differs(file: str, new: EncoderSpec, old: EncoderSpec) -> bool:
    return (new.checksums or {}).get(file) != (old.checksums or {}).get(file, "")


def _write_state(staged: Path, before: Manifest, encoder: Encoder, ids: Forgotten) -> None:
    """Give each table of state a delta of the keys that have changed."""
    files = BundleFiles(staged)
    for name, table in shipped_tables(encoder.folder, encoder.side_tables).items():
        if name not in before.side_tables or not name.startswith(state_name("")):
            continue
        at = before.side_tables.index(name)
        layers = layers_for(table, served := files.side_table(side_file(at)))
        kept, former = len(layers) - 1, layers_of(served)
        if len(layers) == len(former) and layers[-1].equals(former[-1], check_metadata=True):
            continue
        for one in (side_file(at), features_file(at)):
            _remove(staged, *files.chain(one)[kept:])
        write_side_table(path := staged / delta_file(side_file(at), kept), layers[-1])
        remove_keys(path, path, ids)


def _remove(folder: Path, *names: str) -> None:
    for name in names:
        (folder / name).unlink(missing_ok=True)
