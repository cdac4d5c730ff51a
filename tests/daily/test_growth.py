"""`train.init_from` with more columns or tasks than the parent had."""

from functools import partial

import pandas as pd
import pytest
import torch

from tests.formats.make_samples import CONFIG, write_rows
from tests.models.building import NEURAL
from tests.ranks import run_ranks, train_each
from tests.training.runs import last_state
from xcrossnet_rec import UserError, evaluate, load, load_config, train
from xcrossnet_rec.data.layout import Layout
from xcrossnet_rec.models.base import History, Inputs
from xcrossnet_rec.models.registry import build_model
from xcrossnet_rec.runs.folder import RunFolder
from xcrossnet_rec.training.warm_start import parent_report
from xcrossnet_rec.training.warm_start_dense import grow, shrink

# In these every input meets a weight of its own first, so a new one can be kept silent.
EXACT = ["xcrossnet", "dnn", "dcn", "dcnv2", "ipnn", "fnn", "dlrm"]


def layout(dense, fields, sequences="", vectors="", tasks="c"):
    return Layout(
        dense=list(dense),
        fields=[{"name": name, "table": name} for name in fields],
        tables=dict.fromkeys(fields, 5),
        sequences=[{"name": s, "table": "f", "target": "f", "max_length": 3} for s in sequences],
        vectors=dict.fromkeys(vectors, 2),
        tasks=[{"kind": "binary", "name": name, "mean": 0.3} for name in tasks],
        positive_rate=0.3,
    )


def inputs(model, layout):
    """Each column has the same values, whatever other columns there are."""

    def values(name, *shape):
        return torch.randn(9, *shape, generator=torch.Generator().manual_seed(ord(name))) / 2

    def groups(names):
        return {g: torch.stack([values(n, w) for n in names], 1) for g, w in model.groups.items()}

    mask = torch.ones(9, 1, dtype=torch.bool)
    return Inputs(
        torch.stack([values(name) for name in layout.dense], 1),
        groups([field.name for field in layout.fields]),
        {one.name: History(groups([one.name]), mask) for one in layout.sequences},
        {name: values(name, 2) for name in layout.vectors},
    )


def grown(name, before, after, overrides=()):
    torch.manual_seed(0)
    config = load_config({"model": {"name": name, "embedding_dim": 4}}, overrides)
    parent, child = (build_model(config, one).eval() for one in (before, after))
    with torch.no_grad():
        for parameter in parent.parameters():
            parameter += 0.02 * torch.randn_like(parameter)
    lost = grow(parent.state_dict(), before, child, after).lost
    then = parent.forward_inputs(inputs(parent, before)).logits
    return child, then, child.forward_inputs(inputs(child, after)).logits, lost


@pytest.mark.parametrize("name", NEURAL)
def test_every_model_takes_new_columns(name):
    _, then, now, lost = grown(name, layout("xy", "fgh"), layout("xyz", "fghi", vectors="v"))
    assert now.isfinite().all()
    if name in EXACT:
        assert not lost
        torch.testing.assert_close(now, then, atol=1e-5, rtol=0)


@pytest.mark.parametrize("name", ["xcrossnet", "dnn", "dcnv2", "fm", "deepfm", "fcn"])
def test_a_model_loses_columns_and_keeps_what_it_knows_of_the_others(name):
    torch.manual_seed(0)
    build = partial(build_model, load_config({"model": {"name": name, "embedding_dim": 4}}))
    before, after = layout("xyz", "fghi", vectors="v"), layout("xz", "fhi")
    parent, child = build(before).eval(), build(after).eval()
    assert not grow(*shrink(parent.state_dict(), before, after, build), child, after).lost
    now = child.forward_inputs(inputs(child, after)).logits
    assert now.isfinite().all()
    if name in ("dnn", "fm"):  # in which an input of zero is the same as none
        silenced = inputs(parent, before)
        for values in (silenced.dense, *silenced.embeddings.values()):
            values[:, 1] = 0
        silenced.vectors["v"].zero_()
        gap = now - parent.forward_inputs(silenced).logits
        assert now.std() > 100 * gap.std()


def test_new_columns_may_land_between_old_ones_and_can_all_be_learnt():
    settings = {"model.numeric_segments": 3, "model.norm": "batch"}
    before, after = layout("xy", "fg", vectors="v"), layout("xyz", "fgh", vectors="wv")
    child, then, now, lost = grown("dnn", before, after, settings)
    assert not lost
    torch.testing.assert_close(now, then, atol=1e-5, rtol=0)
    optimizer = torch.optim.SGD(child.parameters(), lr=0.1)
    for _ in range(2):
        optimizer.zero_grad()
        child.forward_inputs(inputs(child, after)).logits.sum().backward()
        optimizer.step()
    assert child.numeric["vectors"].steps.grad[2].any()
    assert all(weight.grad.any() for weight in child.projections.parameters())


@pytest.mark.parametrize("name", ["dnn", "fm"])
@pytest.mark.parametrize("sharing", ["shared", "mmoe", "tables"])
def test_a_new_task_leaves_the_others_as_they_were(name, sharing):
    for tasks in ("c", "cd"):
        before, after = layout("x", "fg", tasks=tasks), layout("x", "fg", tasks="ced")
        _, then, now, lost = grown(name, before, after, {"tasks.sharing": sharing})
        assert not lost
        torch.testing.assert_close(now[:, ["ced".index(task) for task in tasks]], then)


@pytest.fixture(scope="module")
def lineage(tmp_path_factory):
    """A parent, and the config of a child with one more task and four more columns."""
    folder = tmp_path_factory.mktemp("lineage")
    write_rows(folder / "rows.csv", 1, awkward=False)
    rows = pd.read_csv(folder / "rows.csv", dtype={"seen": str})
    rows.assign(cover=[f"[{at % 3}, 0.5]" for at in rows.index]).to_csv(folder / "rows.csv")
    places = {key: str(folder / "rows.csv") for key in ("train", "valid")}
    data = {**places, "cache": str(folder / "cache"), "min_count": 1, "split": {"test": 0}}
    config = load_config(CONFIG, {"data": data, "model.name": "dnn", "model.hidden": [8]})
    config = config.spelled_out()
    train(config, folder / "parent", quiet=True)
    added = {
        "history": {"kind": "sequence", "source": "seen", "target": "item", "table": "items"},
        "cover": {"kind": "vector", "length": 2},
        "buyer": {"kind": "category", "source": "user"},
        "cost": {"kind": "number", "source": "price"},
    }
    data = {"columns": added, "labels": {"clicked": "binary", "shown": "number"}}
    return folder, load_config(config, {"data": data, "train.init_from": str(folder / "parent")})


def test_a_child_with_more_columns_and_tasks_starts_from_its_parent(lineage):
    folder, config = lineage
    unmoved = load_config(config, {"train.max_steps": 0, "sharding.type": "row_wise"})
    run_ranks(2, train_each, [(unmoved, folder / "start")])
    before, after = last_state(folder / "parent"), last_state(folder / "start")
    for part in ("weight", "row_sum"):
        assert torch.equal(before[f"tables/items/{part}"], after[f"tables/items/{part}"])
    assert after["tables/buyer/weight"].any()
    # A history's match with its target has no weight to silence it, so take rows that have none.
    rows = pd.read_csv(folder / "rows.csv", dtype=str).assign(seen="")
    then, now = (load(folder / run).predict(rows) for run in ("parent", "start"))
    assert then.std() > 0.02 and now == pytest.approx(then, abs=1e-6)
    reported = parent_report(RunFolder(folder / "start"))["valid"]["logloss"]
    assert reported == pytest.approx(evaluate(folder / "parent", folder / "rows.csv")["logloss"])


def test_it_learns_the_new_task_which_cannot_then_be_dropped(lineage):
    folder, config = lineage
    assert train(config, folder / "child", quiet=True)["valid"]["tasks"]["shown"]["rmse"] < 1
    dropped = {"train.init_from": str(folder / "child"), "data.labels.shown": None}
    with pytest.raises(UserError, match="the label 'shown' is gone"):
        train(config, folder / "grandchild", dropped)
