"""What every task has: a label to read, a link from the model's raw output, a loss and metrics."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from xcrossnet_rec.cells.format import FormatConfig
from xcrossnet_rec.settings import Record
from xcrossnet_rec.tasks import influence
from xcrossnet_rec.tasks.external_sort import Columns, Floats, Metrics, Run, Sorter
from xcrossnet_rec.tasks.influence import Influence, Judged

if TYPE_CHECKING:
    from torch import Tensor


NO_ROWS = "There are no rows to score, or all their weights are zero."


class Sums(NamedTuple):
    """Of the training rows that have the label. Rows that stand for several count as several."""

    rows: float
    total: float
    squares: float
    below_zero: float


class LabelSummary(NamedTuple):
    name: str  # of the mean, in prose
    mean: float | None  # None where a ratio of two means says nothing
    variance: float
    nonzero_rate: float


class TaskBatch(NamedTuple):
    """A batch of B candidates, as one task's loss sees it."""

    labels: "Tensor"  # [B], 0 where there is none
    mean: Callable[["Tensor"], "Tensor"]  # of [B] values, over all ranks' rows that have the label
    happened: "Tensor | None"  # [B]: the labels of the `after` event, if there is one
    log_chance: "Tensor | None"  # [B]: the model's log probability of that event
    model_loss: Callable[..., "Tensor"]  # the model's own loss of logits, given labels and mean
    ids: Mapping[str, "Tensor"]  # each of `id_fields` as [B, L], right-aligned after -1s
    candidates: "Tensor | None"  # [C], as in `Rows`


class Task(Record):
    """One outcome. A model gives one raw output a row for it, which `link` makes a prediction."""

    output: ClassVar[str]
    """What its predictions are called."""
    error: ClassVar[str]
    """The metric that is defined for any rows, and that a better model lowers."""
    ordering: ClassVar[str]
    """The metric of pair order, for which guessing gives 0.5. `group_` before it: by group."""
    is_event: ClassVar[bool] = False
    """Whether it happens or not, so that another task can come `after` it."""

    name: str
    kind: str
    after: str | None = None
    delay: float | None = None
    """In seconds."""
    optional: bool = False
    """Whether a row may lack the label."""
    top_k: tuple[int, ...] = (10,)
    mean: float = 0.0
    """Fitted: the label's mean in training, among the rows where the `after` event happened."""
    labelled: float = 1.0
    """Fitted: of the rows where the `after` event happened, the share that have this label."""
    recalibration: tuple[float, float] = (1.0, 0.0)
    """What a raw output is multiplied by, and what is then added, outside training."""

    @property
    def has_logit(self) -> bool:
        """Whether the raw output is the log odds of the label, as a model's own loss assumes."""
        return self.is_event and self.after is None

    @property
    def id_fields(self) -> tuple[str, ...]:
        """The fields and sequences whose ids `loss` reads."""
        return ()

    @property
    def meaning(self) -> dict[str, Any]:
        """What must stay the same for a model of this task to be trained further."""
        return {"kind": self.kind, "after": self.after}

    @property
    def initial_output(self) -> float:
        """The raw output that predicts the training mean."""
        raise NotImplementedError

    def parse(self, column: Any, format: FormatConfig) -> tuple[NDArray[np.float32], set[str]]:
        """`[B]`, NaN where missing, and what `check_spellings` needs. Raises `BadCells`."""
        raise NotImplementedError

    def check_spellings(self, spellings: Iterable[str], origin: str) -> None:
        """Refuse what shows only once all the blocks have been parsed."""

    def is_positive(self, targets: NDArray[np.float32]) -> NDArray[np.bool_]:
        """The rows that a stratified cut divides apart from the others."""
        return np.zeros(len(targets), bool)

    def fitted(self, sums: Sums, earlier: Self | None) -> Self:
        """`earlier` is this task in the run that training continues from."""
        raise NotImplementedError

    def link(self, ops: Any, raw: Any) -> Any:
        """The label's mean, given any `after` event. `ops` has ONNX's operators, as `Graph` has."""
        raise NotImplementedError

    def loss(self, outputs: Mapping[str, "Tensor"], batch: TaskBatch) -> "Tensor":
        """The scalar to minimise, from a model's outputs, whose `logits` are this task's `[B]`."""
        raw, labels, mean = outputs["logits"], batch.labels, batch.mean
        if self.has_logit:
            return batch.model_loss(labels, mean)
        if batch.happened is not None and self.labelled < 1:
            # Only rows with the event can lack the label, so through the product their outcomes
            # would seem rarer than they are.
            return mean(self.losses(raw, labels, raw.new_zeros(())) * (batch.happened == 1))
        given = raw.new_zeros(()) if batch.log_chance is None else batch.log_chance
        return mean(self.losses(raw, labels, given))

    def losses(self, raw: "Tensor", targets: "Tensor", log_chance: "Tensor") -> "Tensor":
        """Each row's loss, where the `after` event has the log probability `log_chance`."""
        raise NotImplementedError

    def regression(self, targets: NDArray[np.float32]) -> tuple[str, NDArray[np.float32]]:
        """A loss by scikit-learn's name, and labels under which it fits the raw output."""
        raise NotImplementedError

    def signs(self, grouped: bool) -> dict[str, int]:
        """The metrics that models can be ranked by, the usual one first. 1: higher is better."""
        raise NotImplementedError

    def row_errors(self, targets: Floats, predictions: Floats) -> Floats:
        """Each row's part in the metric that `error` names."""
        raise NotImplementedError

    def metric_sums(self, targets: Floats, predictions: Floats, weights: Floats) -> list[float]:
        """What `metrics` needs that can be added over batches."""
        raise NotImplementedError

    def tallied(
        self, targets: Floats, predictions: Floats, weights: Floats, *, grouped: bool
    ) -> Columns:
        """What `metrics` needs in sorted order."""
        raise NotImplementedError

    def metrics(
        self,
        rows: int,
        sums: list[float],
        sorter: Sorter,
        pooled: list[Run],
        grouped: list[Run] | None = None,
    ) -> Metrics:
        """A metric that the rows leave undefined is None, and `message` says why."""
        raise NotImplementedError

    def influence(self, metric: str, rows: Judged) -> Influence | None:
        """Of the rows on one of `signs` or on `calibration`, for paired tests."""
        shared = {
            self.ordering: influence.of_pair_order,
            f"group_{self.ordering}": influence.of_grouped_pair_order,
            "calibration": influence.of_calibration,
        }
        return shared[metric](rows)

    def label_summary(self, metrics: Metrics) -> LabelSummary:
        """What the `metrics` of some rows say of their labels."""
        raise NotImplementedError


def judged_weights(
    tasks: Sequence[Task], at: int, targets: NDArray[Any], weights: Floats
) -> Floats:
    """Weigh `[B]` rows for a task: those with its event also stand for those with no label."""
    task, names = tasks[at], [one.name for one in tasks]
    if task.labelled == 1 or task.after not in names:
        return weights
    return np.where(targets[:, names.index(task.after)] == 1, weights / task.labelled, weights)
