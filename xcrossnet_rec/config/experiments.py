"""Define the `compare` and `tune` sections of a config."""

from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from xcrossnet_rec.settings import Files, Settings, Text, Texts


def _by_dotted_key(values: Any) -> Any:
    """Flatten an override such as `compare.grid.train.dense_lr=[...]`. A `null` drops its key."""

    def flat(nested: dict[str, Any], prefix: str) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for key, value in nested.items():
            if isinstance(value, dict) and not value.keys() & Range.model_fields.keys():
                found |= flat(value, f"{prefix}{key}.")
            else:
                found[f"{prefix}{key}"] = value
        return found

    if not isinstance(values, dict):
        return values
    return {key: value for key, value in flat(values, "").items() if value is not None}


Values = Annotated[tuple[Any, ...], Field(min_length=1)]
Axes = Annotated[dict[str, Values], BeforeValidator(_by_dotted_key)]


class PaperConfig(Settings):
    """Holds a paper's results, which stand beside ours when the data has as many rows."""

    source: str
    """The paper and its table."""
    rows: PositiveInt
    """The rows of all its splits together."""
    protocol: Text | None = None
    """A config with its `data` section, relative to the file that names it."""
    scores: dict[Text, tuple[float, float]] = Field(default_factory=dict)
    """AUC and logloss, by the candidate's name."""
    departures: tuple[str, ...] = ()
    """Where the study is known to differ from the paper. Changed settings are listed unasked."""


class DatasetConfig(Settings):
    """Describes one of a study's several data sets."""

    config: Text
    """The config to start from, relative to the file that names it."""
    train: Files
    """Relative to `compare.data_folder`. If it is absent, the data set is left out."""
    valid: Files | None = None
    """Unset: cut from `train`."""
    test: Files | None = None
    """Unset: cut from `train`."""
    paper: PaperConfig | None = None


class JobsConfig(Settings):
    """Says how trials run as TorchX jobs."""

    scheduler: str | None = None
    """Such as `slurm`, `kubernetes` or `local_cwd`. Unset: trials run in this process."""
    at_once: PositiveInt | None = None
    """How many jobs are submitted at a time. Unset: 4, and 1 with `local_cwd`."""
    options: dict[str, int | str] = Field(default_factory=dict)
    """Options of the `train` component, such as `j` and `gpu`. `.torchxconfig` fills in others."""
    scheduler_options: dict[str, bool | int | str] = Field(default_factory=dict)
    """The scheduler's, such as `partition`. `.torchxconfig` fills in others."""


class CompareConfig(Settings):
    title: Text | None = None
    """The report's heading."""
    models: Texts = ()
    """Unset: `model.name`. Only the model of that name keeps this config's own model settings."""
    model_configs: Text | None = None
    """A folder, relative to the file that names it, in which `MODEL.yaml` gives a model's `model`,
    `train` and `sharding` sections. What this config sets goes on top."""
    settings: dict[str, Any] = Field(default_factory=dict)
    """Overrides for every model that has the key, as in `model.hidden: [64, 64]`."""
    variants: dict[Text, dict[str, Any]] = Field(default_factory=dict)
    """Named sets of overrides, as in `no attention: {model.attention: false}`."""
    grid: Axes = Field(default_factory=dict)
    """Dotted keys and their values, tried in every combination."""
    sweeps: Axes = Field(default_factory=dict)
    """Dotted keys and their values, tried one key at a time."""
    seeds: PositiveInt = 3
    """Trials of each candidate, counted up from `train.seed`."""
    finalist_seeds: PositiveInt | None = None
    """Bring the first candidate, and the best other one on validation, up to this many seeds."""
    baseline: Text | None = None
    """The candidate that the others are tested against. Unset: the best other one."""
    paper: PaperConfig | None = None
    datasets: dict[Text, DatasetConfig] = Field(default_factory=dict)
    """Run the study on each of these that is present, in place of this config's data."""
    data_folder: Text = "data"
    """Where the files of `datasets` are."""
    jobs: JobsConfig = Field(default_factory=JobsConfig)


class Range(Settings):
    """Says what one key is searched over. A bare list is short for `{choices: [...]}`."""

    choices: Values | None = None
    """The values to choose among."""
    low: int | float | None = None
    """The least value. Where both ends are whole numbers, so is every value."""
    high: int | float | None = None
    """The greatest value."""
    log: bool = False
    """Spread the values evenly in their logarithm."""

    @model_validator(mode="before")
    @classmethod
    def _expand_bare_list(cls, values: Any) -> Any:
        return {"choices": values} if isinstance(values, list | tuple) else values

    @model_validator(mode="after")
    def _choices_or_ends(self) -> Self:
        if self.choices is not None:
            if self.low is not None or self.high is not None or self.log:
                raise ValueError("give choices, or low and high, not both")
        elif self.low is None or self.high is None or self.low >= self.high:
            raise ValueError("give a list of choices, or a low below a high")
        elif self.log and self.low <= 0:
            raise ValueError("log needs a low above 0")
        return self


class TuneConfig(Settings):
    trials: PositiveInt = 20
    """Trials in all. The first is the config as it stands."""
    metric: str = "logloss"
    """The validation metric to improve, as in `train.monitor`. A number's default is RMSE."""
    space: Annotated[dict[str, Range], BeforeValidator(_by_dotted_key)] = Field(
        default_factory=dict
    )
    """Dotted keys and their ranges. Unset: rates, regularisation and sizes that suit the model."""
    prune: bool = True
    """Stop a trial that is behind the median of the finished ones at the same validation."""
    seed: NonNegativeInt = 0
    """Fixes which settings are tried."""
    minutes: PositiveFloat | None = None
    """Start no more trials once they have taken this long together."""


def anchor_paths(values: dict[str, Any], folder: Path) -> None:
    """Make the configs that a file's `compare` section names relative to that file's `folder`."""
    compare = values.get("compare")
    if not isinstance(compare, dict):
        return
    datasets = compare.get("datasets")
    entries = datasets.values() if isinstance(datasets, dict) else ()
    places = [(compare, "model_configs"), (compare.get("paper"), "protocol")]
    for owner, key in [*places, *((entry, "config") for entry in entries)]:
        if isinstance(owner, dict) and isinstance(owner.get(key), str):
            owner[key] = str(folder / owner[key])
