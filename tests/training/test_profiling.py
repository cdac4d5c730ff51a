"""The split of a step, the trace, and compiling."""

import json
from functools import partial
from types import SimpleNamespace

import pytest
import torch

from tests.ranks import run_ranks, train_each
from tests.training.runs import COMPARABLE, assert_same_state
from xcrossnet_rec import load_config, train
from xcrossnet_rec.cli.training import print_summary
from xcrossnet_rec.cluster.world import World
from xcrossnet_rec.training import profiling


def test_the_stopwatch_charges_both_passes_and_nothing_while_it_stands(monkeypatch):
    clock = SimpleNamespace(now=0, perf_counter=lambda: clock.now / 1000)
    monkeypatch.setattr(profiling, "time", clock)

    class Spend(torch.autograd.Function):
        @staticmethod
        def forward(context, values, forward, backward):
            clock.now += forward
            context.cost = backward
            return values + 1

        @staticmethod
        def backward(context, gradient):
            clock.now += context.cost
            return gradient, None, None

    watch = profiling.Stopwatch(World(torch.device("cpu"), size=2))
    assert watch.milliseconds_a_step() == {}

    def step():
        watch.switch("communication")
        looked_up = watch.call("tables", Spend.apply, torch.ones((), requires_grad=True), 1, 2)
        received = Spend.apply(looked_up, 10, 20)
        watch.switch_at_gradient([received], "communication")
        watch.switch("dense")
        Spend.apply(received, 100, 200).backward()

    step()
    with watch.running("dense"):
        for _ in range(2):
            watch.steps += 1
            step()
            with watch.running(None):
                step()
    wanted = {"data": 0, "tables": 3, "communication": 30, "dense": 300}
    assert watch.milliseconds_a_step() == pytest.approx(wanted)


def test_the_stopwatch_times_every_slow_step_and_only_some_quick_ones(monkeypatch):
    clock = SimpleNamespace(now=0.0)
    clock.perf_counter = clock.monotonic = lambda: clock.now
    monkeypatch.setattr(profiling, "time", clock)
    for seconds, timed in ((0.05, 100), (0.003, 16)):
        watch, clock.now = profiling.Stopwatch(World(torch.device("cpu"))), 1.0
        with watch.running("dense"):
            for _ in range(100):
                clock.now += seconds
                watch.lap()
        assert watch.steps == timed
        assert watch.milliseconds_a_step()["dense"] == pytest.approx(1000 * seconds)


@pytest.mark.parametrize(("sharding", "steps"), [("auto", 12), ("none", 2)])
def test_a_run_reports_its_split_and_writes_a_trace(tiny_config, tmp_path, capsys, sharding, steps):
    settings = {"train.profile": True, "train.max_steps": steps, "sharding.type": sharding}
    metrics = train(load_config(tiny_config, settings), tmp_path, quiet=True)
    parts = metrics["step_milliseconds"]
    assert {part for part, time in parts.items() if time} == {"data", "tables", "dense"}

    events = json.loads((tmp_path / "profile/rank0.json").read_text())["traceEvents"]
    assert sum(event["name"] == "aten::_fused_adam_" for event in events) == min(steps, 5)
    print_summary(metrics, tmp_path)
    printed = capsys.readouterr().out
    assert "communication 0%, dense work" in printed
    assert "profile" in printed


def train_compiled(jobs):
    """With the compiler's tracing and DDP's hooks, but not its slow generation of C++."""
    torch.compile = partial(torch.compile, backend="aot_eager")
    return train_each(jobs), torch._dynamo.utils.counters["stats"]["unique_graphs"]


def test_a_compiled_model_trains_like_an_eager_one_on_two_ranks(tiny_config, tmp_path):
    config = load_config(tiny_config, COMPARABLE | {"model.norm": "batch", "train.max_steps": 4})
    jobs = [
        (load_config(config, {"train.compile": on}), tmp_path / str(on)) for on in (True, False)
    ]
    assert all(graphs for _, graphs in run_ranks(2, train_compiled, jobs))
    assert_same_state(tmp_path / "True", tmp_path / "False", atol=1e-5)


def test_two_ranks_report_their_communication_and_each_write_a_trace(tiny_config, tmp_path):
    config = load_config(tiny_config, {"train.profile": True, "train.max_steps": 3})
    for (metrics,) in run_ranks(2, train_each, [(config, tmp_path)]):
        assert all(metrics["step_milliseconds"].values())
    assert {path.name for path in (tmp_path / "profile").iterdir()} == {"rank0.json", "rank1.json"}
