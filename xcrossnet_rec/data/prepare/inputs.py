"""What a config asks `prepare` to read, checked before any row is: files, times and side tables."""

from collections.abc import Sequence
from copy import copy
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from xcrossnet_rec.cells.format import FormatConfig
from xcrossnet_rec.columns.timestamp.kind import Timestamp
from xcrossnet_rec.config.data import DataConfig
from xcrossnet_rec.config.defaults import undecided_keys, with_column_defaults, with_defaults
from xcrossnet_rec.config.derive import JoinConfig
from xcrossnet_rec.data.derive.derivations import derivations_of, id_input
from xcrossnet_rec.data.derive.joining import Parser
from xcrossnet_rec.data.derive.state import state_name
from xcrossnet_rec.data.encoder import SPEC_FILE, EncoderSpec
from xcrossnet_rec.data.prepare.features import checked_features, refuse_schema_change
from xcrossnet_rec.data.prepare.splitting import Cut
from xcrossnet_rec.data.prepare.staging import SPLITS
from xcrossnet_rec.data.prepare.writing import SAMPLE_ROWS
from xcrossnet_rec.data.read.files import InputFile, Source, list_files
from xcrossnet_rec.data.read.formats import read_blocks
from xcrossnet_rec.data.row_parser import RowParser, Schema
from xcrossnet_rec.data.store.cache import stamp
from xcrossnet_rec.errors import UserError


class InputFiles:
    def __init__(self, data: DataConfig, init_from: str | None) -> None:
        if data.train is None:
            raise UserError("data.train is not set. Add data.train=FILE after the config.")
        self.undecided = undecided_keys(data)
        self.data = data = with_column_defaults(data)
        self.features, self.derivations = checked_features(data), derivations_of(data)
        given = {
            split: getattr(data, split) for split in SPLITS if getattr(data, split) is not None
        }
        self.sources = {x: _listed(files, data.format, f"data.{x}") for x, files in given.items()}
        self.adapter_files: dict[str, list[InputFile]] = {}
        if data.adapter:
            from xcrossnet_rec.data.derive.adapting import find_side_files  # brings in Polars

            self.adapter_files = find_side_files(data, self.sources["train"])
        self.joins = {f"join/{at}": join for at, join in enumerate(data.joins)}
        self.files = self.sources | {f"side/{x}": files for x, files in self.adapter_files.items()}
        for at, (name, join) in enumerate(self.joins.items()):
            self.files[name] = _listed(join.files, self.format_of(join), f"data.joins[{at}].files")
        self.side_tables = (*self.adapter_files, *self.joins)
        self.state_tables = tuple(state_name(one.column.name) for one in self.derivations)

        self.parent_folder = (
            Path(init_from).expanduser().absolute() / "encoder" if init_from else None
        )
        self.parent: EncoderSpec | None = None
        if self.parent_folder:
            if not (self.parent_folder / SPEC_FILE).exists():
                raise UserError(
                    f"train.init_from: {init_from} is not a run folder. Check the path."
                )
            self.parent = EncoderSpec.load(self.parent_folder)
            self.parent.verify(self.parent_folder)
            refuse_schema_change(self.features, self.parent)
            self.files["parent"] = list_files(self.parent_folder, FormatConfig())
        self._plan_cut()

    def decided(self, values: dict[str, Any]) -> Self:
        """The same files, with `values` for the keys of `data` that were left to the rows."""
        other = copy(self)
        other.data = data = with_defaults(self.data, values)
        other.features, other.derivations = checked_features(data), derivations_of(data)
        other._plan_cut()
        return other

    def _plan_cut(self) -> None:
        """A continued run validates on its latest rows, no more than the next run can be handed."""
        data, split, continued = self.data, self.data.split, self.parent is not None
        schema = Schema.of(data)
        declared = [one for one in schema.timestamps if split.time in (None, one.name, one.source)]
        source = declared[0].source if declared else split.time
        by: str = split.by
        if continued and by == "stratified":
            by = "time" if source else "order"
        elif "by" not in split.model_fields_set:
            by = "time" if split.time or self.derivations else by  # until the rows say otherwise
        valid = 0 if "valid" in self.sources else split.valid
        test = 0 if "test" in self.sources or continued else split.test
        self.cut = Cut(by, valid, test, split.seed, SAMPLE_ROWS if continued else None)

        derived = [
            f"data.columns.{one.column.name} is made from the log" for one in self.derivations
        ]
        as_of = [f"data.joins[{at}] has as_of" for at, join in enumerate(data.joins) if join.as_of]
        delayed = [f"data.labels.{task.name} has a delay" for task in data.tasks if task.delay]
        self._all_need_times = bool(derived + as_of + delayed)
        reasons = derived + as_of + delayed + ["data.split.by is time"] * self.cut.is_by_time
        if reasons and source is None:
            raise UserError(f"{reasons[0]}, so name the time's column in data.split.time.")
        if derived and (valid or test) and by != "time":
            raise UserError(
                f"{derived[0]}, so it needs a split by time: any other would leak held-out labels "
                "into training. Set data.split.by=time."
            )
        self._time = None
        if (reasons or by == "time") and source:
            pattern = split.time_format or (declared[0].format if declared else None)
            self._time = Timestamp(name=source, source=source, kind="timestamp", format=pattern)
        self.schema = schema.model_copy(update={"time": self._time if derived + as_of else None})

    def row_parser(self, source: str) -> RowParser:
        """For the staged columns: what derived ones are made of stands in their place."""
        inputs = {one.name: one for one in self.schema.inputs if not one.derivation}
        for derivation in self.derivations:
            inputs |= {x.name: x for x in (*map(id_input, derivation.ids), *derivation.numbers)}
        return RowParser(
            self.schema.model_copy(update={"inputs": tuple(inputs.values())}),
            labelled=True,
            training=True,
            time=self._time if self._all_need_times or source == "train" else None,
            time_is_optional=not self._all_need_times,
        )

    def format_of(self, join: JoinConfig) -> FormatConfig:
        format = join.format or self.data.format.model_copy(update={"type": "auto", "names": ()})
        return format.model_copy(update={"verbatim_ids": self.data.format.verbatim_ids})

    @cached_property
    def columns(self) -> list[str]:
        """All that is read from the log, or from side tables."""
        keys = (key for join in self.data.joins for key in join.key)
        return list(dict.fromkeys([*self.row_parser("train").request(0).columns, *keys]))

    def lacking_columns(self) -> dict[str, Sequence[Parser]]:
        """Those that joins must supply, with their parsers. The log's first rows tell."""
        row_parser, made = self.row_parser("train"), [x.column.source for x in self.derivations]
        request = replace(row_parser.request(2**20), columns=[*self.columns, *made])
        blocks = (one() for file in self.sources["train"] for one in read_blocks(file, request))
        first = next((block for block in blocks if block.table.num_rows), None)
        present = first.table.column_names if first else self.columns
        for name in (name for name in made if name in present):
            raise UserError(
                f"The log has a column '{name}', and data.columns makes one of that name from the "
                "log. Give the derived column another name."
            )
        inputs = row_parser.schema.inputs
        lacking = (name for name in self.columns if name not in present)
        return {name: [one.parse for one in inputs if one.source == name] for name in lacking}

    def note_stamps(self) -> None:
        """Call where the files will be read: each node's own copy of one has its own stamp."""
        self._stamps = {file.name: stamp(file) for files in self.files.values() for file in files}

    def check_unchanged(self, file: InputFile) -> None:
        if stamp(file) != self._stamps[file.name]:
            raise UserError(f"{file.name} changed while it was read. Run again once it is written.")


def _listed(source: Source, format: FormatConfig, key: str) -> list[InputFile]:
    try:
        return list_files(source, format)
    except UserError as error:
        raise UserError(f"{key}: {error}") from None
