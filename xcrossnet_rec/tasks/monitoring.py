"""Picking one figure out of a split's metrics: to stop on, to tune by, or to print."""

from dataclasses import dataclass
from difflib import get_close_matches
from typing import TYPE_CHECKING, Self

from xcrossnet_rec.tasks.base import Metrics, Task

if TYPE_CHECKING:
    from xcrossnet_rec.config.data import DataConfig

_TITLES = {
    "group_auc": "grouped AUC",
    "group_xauc": "grouped XAUC",
    "logloss": "logloss",
    "calibration": "calibration",
}


@dataclass(frozen=True)
class Monitor:
    """One metric of one task."""

    task: Task
    metric: str
    is_main: bool = True

    @classmethod
    def of(cls, name: str, data: "DataConfig") -> Self:
        """From `METRIC` or `TASK.METRIC`. Raises `ValueError`."""
        tasks = data.tasks
        prefix, _, metric = name.rpartition(".")
        task = next((task for task in tasks if task.name == (prefix or tasks[0].name)), None)
        if task is None:
            known = ", ".join(task.name for task in tasks)
            raise ValueError(f"the metric '{name}' names no task. The tasks are: {known}")
        if name == "auc":  # the default, which stands for any main task's first metric
            metric = next(iter(task.signs(grouped=False)))
        known_metrics = task.signs(grouped=data.group is not None)
        if metric not in known_metrics:
            close = get_close_matches(metric, known_metrics, n=1)
            fix = f"Did you mean '{close[0]}'?" if close else f"Known: {', '.join(known_metrics)}."
            if metric in task.signs(grouped=True):
                fix = "It is computed within groups: set data.group."
            elif "@" in metric and metric.partition("@")[2] not in map(str, task.top_k):
                fix = "Its cut-off must be in data.top_k, and data.group must be set."
            raise ValueError(f"'{task.name}' has no metric '{metric}'. {fix}")
        return cls(task, metric, task.name == tasks[0].name)

    @property
    def name(self) -> str:
        return self.metric if self.is_main else f"{self.task.name}.{self.metric}"

    @property
    def title(self) -> str:
        return title(self.metric) if self.is_main else f"{self.task.name} {title(self.metric)}"

    @property
    def sign(self) -> int:
        """1 if higher is better, and -1 if lower is."""
        return self.task.signs(grouped=True)[self.metric]

    @property
    def is_grouped(self) -> bool:
        return self.metric not in self.task.signs(grouped=False)

    def value(self, metrics: Metrics) -> float | None:
        return self._own(metrics).get(self.metric)

    def score(self, metrics: Metrics) -> float | None:
        """Higher is better. Where the metric is undefined, the task's error stands in."""
        if (value := self.value(metrics)) is not None:
            return self.sign * value
        error = self._own(metrics)[self.task.error]
        return None if error is None else -error

    def _own(self, metrics: Metrics) -> Metrics:
        return metrics if self.is_main else metrics["tasks"][self.task.name]


def title(metric: str) -> str:
    """A metric's name in prose."""
    return _TITLES.get(metric) or (metric if metric.startswith("recall") else metric.upper())


def shown(value: float | None) -> str:
    if value is None:
        return "undefined"
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4f}"


def headline(metrics: Metrics) -> str:
    """The main task's leading two metrics, as in `AUC 0.7611, logloss 0.4730`."""
    return ", ".join(f"{title(name)} {shown(metrics[name])}" for name in list(metrics)[:2])


def flat(metrics: Metrics) -> dict[str, float]:
    """Every defined figure: the main task's by its name, and the others' as `TASK.METRIC`."""
    named = dict(metrics)
    for task, own in list(metrics.get("tasks", {}).items())[1:]:
        named |= {f"{task}.{name}": value for name, value in own.items()}
    return {name: value for name, value in named.items() if isinstance(value, float)}


def of_task(metrics: Metrics, name: str, position: int) -> Metrics:
    """One task's part of a split's metrics. Empty if they hold no such task."""
    main = {key: value for key, value in metrics.items() if key != "tasks"}
    return metrics.get("tasks", {}).get(name) or ({} if position else main)
