"""Judge a retriever over the whole catalogue, of which each rank scores a part."""

from collections.abc import Callable, Iterator
from functools import cache, partial

import numpy as np
from numpy.typing import NDArray

from xcrossnet_rec.data.layout import Rows
from xcrossnet_rec.data.sequences.batches import SequenceReader
from xcrossnet_rec.data.sequences.embedding import Embedder
from xcrossnet_rec.learners.base import FitJob
from xcrossnet_rec.retrieval.metrics import Embedded, Queries
from xcrossnet_rec.retrieval.scoring import NETWORK_ALONE, Vectors, Weights
from xcrossnet_rec.runs.progress import Progress
from xcrossnet_rec.runs.retriever import reader_of, save_ranks
from xcrossnet_rec.tasks.base import Metrics
from xcrossnet_rec.tasks.metric import Metric
from xcrossnet_rec.training.acceleration import matmul_precision
from xcrossnet_rec.training.engine import Engine
from xcrossnet_rec.training.evaluation import Evaluator

# The most that a validation during training may cost. The reported metrics take every query.
_WATCHED_QUERIES, _WATCHED_EVENTS, _WATCHED_SCORES = 12_000, 400_000, 2**30
_FEWEST_QUERIES = 500

Judgement = tuple[Metrics, NDArray[np.float64]]
"""A split's metrics, and each query's rank."""


class RetrieverEvaluator(Evaluator):
    """Chooses the best step by the network's own ranking, and then weighs it against the counts."""

    def validate(
        self, engine: Engine, progress: Progress, after_batch: Callable[[], None] = lambda: None
    ) -> Metrics:
        log = self._job.data.sequences
        queries, reader = log.queries("valid"), reader_of(self._config, log)
        events = np.minimum(queries.histories.lengths, reader.max_length).cumsum()
        limits = _WATCHED_QUERIES, events.searchsorted(_WATCHED_EVENTS), _WATCHED_SCORES // log.size
        queries = queries.take(slice(max(min(limits), _FEWEST_QUERIES)))
        embedded = self._embed(engine, reader, queries, progress, after_batch)
        return judge(self._job, embedded, "valid", NETWORK_ALONE)[0]

    def results(self, engine: Engine, best: Progress, valid: Metrics) -> Metrics:
        job, log = self._job, self._job.data.sequences
        reader = reader_of(self._config, log)
        embedded = {x: self._embed(engine, reader, log.queries(x), best) for x in held_out(job)}
        judged = cache(lambda split, weights: judge(job, embedded[split], split, weights))
        if not self._config.blend.counts:
            return report(job, NETWORK_ALONE, judged)
        from xcrossnet_rec.learners.count_blend import fit_weights  # brings in SciPy

        fitted = fit_weights(embedded["valid"], log.rule(NETWORK_ALONE, "valid"))
        tried = {weights: judged("valid", weights)[0] for weights in (fitted, NETWORK_ALONE)}
        baselines = job.data.splits["valid"].popularity or {}
        tried |= {log.baselines[name]: metrics for name, metrics in baselines.items()}
        monitor = Metric.of(self._config.train.monitor, self._config.data)
        weights = max(tried, key=lambda weights: monitor.score(tried[weights]) or 0.0)
        if not weights.network:
            job.log.say("The network adds nothing to the counts, so they recommend alone.")
        alone = {x: with_baselines(job, x, judged(x, NETWORK_ALONE)[0]) for x in embedded}
        return report(job, weights, judged) | {"blend": {"network": alone}}

    def of_parent(self, engine: Engine, reader: SequenceReader, weights: Weights) -> Metrics:
        """Judge a warm start's parent on the new validation queries, with the new counts."""
        embedded = self._embed(engine, reader, reader.log.queries("valid"), Progress())
        return with_baselines(self._job, "valid", judge(self._job, embedded, "valid", weights)[0])

    def _embed(
        self,
        engine: Engine,
        reader: SequenceReader,
        queries: Queries,
        progress: Progress,
        after_batch: Callable[[], None] = lambda: None,
    ) -> Embedded:
        def network(rows: Iterator[Rows]) -> Iterator[dict[str, Vectors]]:
            for outputs, _ in engine.outputs(rows):
                yield {name: values.cpu().numpy() for name, values in outputs.items()}
                after_batch()

        world = self._job.world
        with engine.averaged(progress.averaged), matmul_precision("fp32"):
            embedded = Embedder(network, world.rank, world.size, world.each).embed(reader, queries)

        def check() -> None:
            if not (np.isfinite(embedded.users).all() and np.isfinite(embedded.items).all()):
                raise progress.diverged("A vector")

        world.each(check)
        return embedded


def held_out(job: FitJob) -> list[str]:
    """List the splits that have queries, and so baselines."""
    return [name for name, split in job.data.splits.items() if split.popularity]


def judge(job: FitJob, embedded: Embedded, split: str, weights: Weights) -> Judgement:
    log, top_k = job.data.sequences, job.data.layout.tasks[0].top_k
    return embedded.judged(log.rule(weights, split), top_k)


def with_baselines(job: FitJob, split: str, metrics: Metrics) -> Metrics:
    rows, task = job.data.splits[split], job.data.layout.tasks[0]
    if task.name != job.data.sequences.spec.reading.item:  # a column says which rows count
        metrics = metrics | {"positive_rate": rows.positives / rows.rows}
    known = rows.popularity or {}
    baselines = {name: {k: v for k, v in x.items() if k != "rows"} for name, x in known.items()}
    return metrics | {"baselines": baselines}


def report(job: FitJob, weights: Weights, judged: Callable[[str, Weights], Judgement]) -> Metrics:
    """Store the ranks, and return the held-out splits' metrics with their baselines."""
    log, metrics = job.data.sequences, {}
    for split in held_out(job):
        own, ranks = judged(split, weights)
        job.world.first(partial(save_ranks, job.run, split, log, ranks))
        metrics[split] = with_baselines(job, split, own)
    return metrics | {"weights": dict(weights), "items": log.size, "drops_seen": log.drops_seen}
