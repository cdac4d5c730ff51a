"""Heads and copies for several tasks."""

import pytest
import torch
from torch.testing import assert_close

from tests.models import equations as eq
from tests.models.building import NEURAL, layout, random_inputs, small_settings
from xcrossnet_rec.config import Config
from xcrossnet_rec.config.tasks import TasksConfig
from xcrossnet_rec.data.layout import Layout
from xcrossnet_rec.errors import UserError
from xcrossnet_rec.models.base import Inputs, Model, Output
from xcrossnet_rec.models.multitask import TaskHeads
from xcrossnet_rec.models.registry import build_model

TASKS = [
    {"kind": "binary", "name": "click", "mean": 0.3},
    {"kind": "binary", "name": "is.like", "mean": 0.01},
    {"kind": "number", "name": "training", "mean": 20},
]
SIZES = {"tower_hidden": [3], "expert_hidden": [5, 4], "experts": 2, "own_experts": 2}
WITHOUT_HIDDEN = {"lr", "fm", "afm", "ffm", "cross", "cin", "fcn", "ecn", "hofm", "cgl"}


def build(name, sharing="shared", tasks=TASKS):
    model = {"name": name} if ":" in name else small_settings(name)
    config = Config.parse({"model": model, "tasks": SIZES | {"sharing": sharing}})
    return build_model(config, Layout.parse(dict(layout()) | {"tasks": tasks}))


def mix(gate, values, outputs):
    shares = eq.softmax(eq.affine(gate, values))
    return sum(share * output for share, output in zip(shares, outputs, strict=True))


def outputs_of(experts, values):
    return [eq.mlp(expert, values, output=False) for expert in experts]


def shared_bottom(heads, hidden):
    return [hidden] * 3


def mmoe(heads, hidden):
    """Eq. 7 and 8 of its paper."""
    (level,) = heads.levels
    assert len(level.shared) == 2
    return [mix(gate, hidden, outputs_of(level.shared, hidden)) for gate in level.gates.values()]


def ple(heads, hidden):
    """Eq. 2 to 6 of its paper, for two levels."""
    first, second = heads.levels
    shared = outputs_of(first.shared, hidden)
    own = [outputs_of(experts, hidden) for experts in first.own.values()]
    assert [len(outputs) for outputs in own] == [2, 2, 2]
    by_task = [mix(gate, hidden, shared + own[t]) for t, gate in enumerate(first.gates.values())]
    shared = outputs_of(second.shared, mix(first.shared_gate, hidden, sum(own, shared)))
    parts = zip(second.gates.values(), second.own.values(), by_task, strict=True)
    return [mix(gate, x, shared + outputs_of(experts, x)) for gate, experts, x in parts]


@pytest.mark.parametrize(
    ("sharing", "below"), [("shared", shared_bottom), ("mmoe", mmoe), ("ple", ple)]
)
def test_the_heads_equal_their_equations(sharing, below):
    heads = TaskHeads("abc", 6, TasksConfig(sharing=sharing, **SIZES), 0)

    def one_row(hidden, main):
        pairs = zip(heads.towers.values(), below(heads, hidden), strict=True)
        first, *others = (eq.mlp(tower, values) for tower, values in pairs)
        return torch.stack([first + main[0], *others])

    eq.assert_equal_by_rows(heads, [torch.randn(3, 6), torch.randn(3, 1)], heads, one_row)


@pytest.mark.parametrize(
    ("name", "sharing"), [(name, "ple") for name in NEURAL] + [("dnn", "shared"), ("dnn", "mmoe")]
)
def test_every_model_serves_several_tasks_with_all_its_parameters(name, sharing):
    model = build(name, sharing)
    assert (model.heads is None) == (model.copies is not None) == (name in WITHOUT_HIDDEN)
    grouped = [id(p) for group in model.parameter_groups() for p in group.parameters]
    assert sorted(grouped) == sorted(map(id, model.parameters()))
    for rows in (4, 0):
        model.zero_grad()
        output = model.named_outputs(Inputs(*random_inputs(model, rows)))
        assert output["logits"].shape == (rows, 3)
        losses = [model.task_loss(output, task, torch.ones(rows), torch.sum) for task in (0, 1)]
        (sum(losses) + output["logits"][:, 2].sum()).backward()
        for key, parameter in model.named_parameters():
            assert parameter.grad is not None, key
            assert parameter.grad.isfinite().all(), key


def test_tasks_that_share_only_the_tables_have_no_dense_weight_in_common():
    model = build("xcrossnet", "tables")
    outputs = model.forward_inputs(Inputs(*random_inputs(model, 4))).logits
    weights, used = list(model.parameters()), []
    for task in range(3):
        gradients = torch.autograd.grad(outputs[:, task].sum(), weights, retain_graph=True)
        used.append({at for at, gradient in enumerate(gradients) if gradient.any()})
    assert all(used)
    assert sum(map(len, used)) == len(set().union(*used))


@pytest.mark.parametrize(
    ("name", "sharing"), [("xcrossnet", "ple"), ("xcrossnet", "tables"), ("fm", "shared")]
)
def test_adding_a_task_keeps_the_others_weights_and_predictions(name, sharing):
    alone, joined = build(name, sharing, TASKS[:1]), build(name, sharing)
    weights = alone.state_dict()
    del weights["base_logit"]
    assert not joined.load_state_dict(weights, strict=False).unexpected_keys
    inputs = Inputs(*random_inputs(alone, 4))
    assert_close(joined.forward_inputs(inputs).logits[:, :1], alone.forward_inputs(inputs).logits)


def test_heads_start_at_each_tasks_mean():
    model = build("dnn", "mmoe")
    outputs = model.forward_inputs(Inputs(*random_inputs(model, 2))).logits
    assert_close(outputs[0, 1:], torch.tensor([torch.tensor(0.01).logit(), 0]))


def test_a_copy_trains_with_its_own_loss_and_extras():
    model, labels = build("fcn"), torch.tensor([1.0, 0, 0, 1])
    inputs = Inputs(*random_inputs(model, 4))
    copy = model.copies.networks()[0]
    own = copy.forward_inputs(inputs)
    wanted = copy.loss(own._replace(logits=own.logits + model.base_logit[1]), labels, torch.mean)
    assert_close(model.task_loss(model.named_outputs(inputs), 1, labels, torch.mean), wanted)


def test_copies_with_no_weights_of_their_own_can_learn_opposite_tasks():
    model = build("lr", tasks=TASKS[:2])
    weights = torch.tensor([1.0, -1]).view(2, 1, 1).expand(2, 4, 1)
    inputs, labels = Inputs(torch.zeros(2, 3), {"linear": weights}), torch.tensor([0.0, 1])
    optimizer = torch.optim.Adam(model.parameters(), 0.2)
    for _ in range(20):
        optimizer.zero_grad()
        model.task_loss(model.named_outputs(inputs), 1, labels, torch.mean).backward()
        optimizer.step()
    assert model.forward_inputs(inputs).logits.argmax(0).tolist() == [0, 1]


class Unflattened(Model):
    def forward(self, dense, embeddings):
        return Output(dense.sum(1), {"hidden": embeddings["vectors"]})


def test_hidden_values_of_another_shape_are_refused():
    with pytest.raises(UserError, match=r"need \[B, H\]"):
        build(f"{__name__}:Unflattened")
