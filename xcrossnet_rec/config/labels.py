"""Define the keys of `data` that name several outcomes."""

from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, NonNegativeFloat, PositiveInt, model_validator

from xcrossnet_rec.settings import Duration, Settings, Text, Texts, as_several, seconds
from xcrossnet_rec.tasks.base import Task
from xcrossnet_rec.tasks.binary import BinaryTask
from xcrossnet_rec.tasks.registry import task_class

MAX_TASKS = 100
MAX_TOP_K = 10_000
CutOff = Annotated[PositiveInt, Field(le=MAX_TOP_K)]


class LabelConfig(Settings):
    """Describes one outcome. A bare kind, such as `number`, is short for `{kind: number}`."""

    kind: str = "binary"
    """`binary`, `number`, or `next_item` for the column of the items that are to be recommended."""
    weight: NonNegativeFloat = 1.0
    """What its loss is multiplied by. Unset: 1 for the main task, up to 8 for a rarer event, and
    0.3 for a number."""
    after: Text | None = None
    """The binary label without which this one is 0, as a click is to a purchase."""
    delay: Duration | None = None
    """How long it takes to be known, as in `12h` or `3d`. Younger rows' labels count as missing."""
    positive: Texts = ()
    """Binary labels: like `data.positive`."""
    negative: Texts = ()
    """Binary labels: like `data.negative`."""
    where: Text | None = None
    """`next_item`: a binary column that says which rows count, such as the click. `positive` and
    `negative` are its values. Unset: all rows."""
    repeats: bool | None = None
    """`next_item`: whether a user is recommended what they have had before. Unset: yes, if over 5%
    of the training events are repeats."""

    @model_validator(mode="before")
    @classmethod
    def _expand_bare_kind(cls, values: Any) -> Any:
        return {"kind": values} if isinstance(values, str) else values

    def task(self, name: str, top_k: tuple[int, ...]) -> Task:
        keys = self.model_dump(exclude={"kind", "weight", "delay"}, exclude_defaults=True)
        delay = seconds(self.delay) if self.delay else None
        return task_class(self.kind).declared(name, delay=delay, optional=True, top_k=top_k, **keys)


class LabelKeys(Settings):
    labels: Annotated[dict[Text, LabelConfig | None], Field(max_length=MAX_TASKS)] = Field(
        default_factory=dict
    )
    """Several outcomes by column, in place of `label`. The first is the main task."""
    top_k: Annotated[tuple[CutOff, ...], BeforeValidator(as_several)] = (10,)
    """The cut-offs of NDCG and recall within `data.group`, or over the whole catalogue."""

    @property
    def recommends(self) -> bool:
        """Tell whether the task is to find each user's next item."""
        return any(task_class(one.kind).recommends for one in self.labels.values() if one)

    @property
    def tasks(self) -> tuple[Task, ...]:
        """Return the tasks that are predicted, the main one first."""
        declared = [one.task(name, self.top_k) for name, one in self.labels.items() if one]
        data: Any = self
        return tuple(declared) or (
            BinaryTask(
                name=data.label, positive=data.positive, negative=data.negative, top_k=self.top_k
            ),
        )

    @property
    def task_weights(self) -> tuple[float, ...]:
        return tuple(label.weight for label in self.labels.values() if label) or (1.0,)

    @model_validator(mode="after")
    def _labels_fit_together(self) -> Self:
        if not any(self.labels.values()):
            return self
        data: Any = self
        tasks = {task.name: task for task in self.tasks}
        main = next(iter(tasks.values()))
        if data.label not in ("label", main.name):
            raise ValueError(
                f"set label or labels, not both. Put '{data.label}' in labels, or remove it"
            )
        if data.positive or data.negative:
            raise ValueError(f"with labels, set positive and negative under labels.{main.name}")
        if not any(self.task_weights):
            raise ValueError("every label has a weight of 0, so nothing would be learnt")
        for task in tasks.values():
            _check_chain(task, tasks)
        sampling = data.negative_sampling
        if ((sampling.keep or 1) < 1 or sampling.positive_rate) and not main.has_logit:
            raise ValueError(
                f"negative_sampling goes by the first label, and '{main.name}' is not a binary one "
                "without `after`. Put such a label first"
            )
        return self


def _check_chain(task: Task, tasks: dict[str, Task]) -> None:
    seen = [task.name]
    while task.after is not None:
        earlier = tasks.get(task.after)
        if earlier is None or not earlier.is_event:
            raise ValueError(f"labels.{task.name}.after must name another binary label in labels")
        if earlier.name in seen:
            raise ValueError(f"the labels {', '.join(seen)} come after one another in a circle")
        seen.append(earlier.name)
        task = earlier
