"""Each layer against a float64 loop from its equations, in values and gradients."""

from functools import partial

import pytest
import torch
from torch import nn

from tests.models import equations
from tests.models.equations import assert_equal_by_rows
from xcrossnet_rec.layers.attention import CrossAttention
from xcrossnet_rec.layers.cross import DenseCross, MatrixCross, VectorCross
from xcrossnet_rec.layers.mlp import Mlp
from xcrossnet_rec.layers.normalisation import GlobalBatchNorm
from xcrossnet_rec.layers.numeric import NumericEmbedding
from xcrossnet_rec.layers.pairs import FieldAwareProducts, FieldPairs, sum_of_pair_products
from xcrossnet_rec.layers.product import ProductLayer
from xcrossnet_rec.models.afm import PairAttention
from xcrossnet_rec.models.autogroup import GroupInteraction
from xcrossnet_rec.models.autoint import FieldSelfAttention
from xcrossnet_rec.models.ccpm import PooledConvolutions
from xcrossnet_rec.models.fcn import MaskedCrossNetwork
from xcrossnet_rec.models.fgcnn import FeatureGeneration
from xcrossnet_rec.models.finalmlp import BilinearFusion
from xcrossnet_rec.models.pin import MicroNetworks
from xcrossnet_rec.models.xdeepfm import CompressedInteraction

N, K = 5, 3
FIELDS = [(N, K)]

# name: (the layer, the shapes of one row's inputs, its equations)
LAYERS = {
    "mlp": (lambda: Mlp(4, (6, 5), 1), [(4,)], lambda *both: equations.mlp(*both)[None]),
    "inner products": (lambda: FieldPairs(N), FIELDS, lambda _, e: equations.inner_products(e)),
    "field-aware": (
        lambda: FieldAwareProducts(N, 2),
        [(N, 2 * (N - 1))],
        lambda _, fields: equations.field_aware(fields),
    ),
    "pair attention": (lambda: PairAttention(N, K, 4, 0.5), FIELDS, equations.pair_attention),
    "vector cross": (lambda: VectorCross(6, 3), [(6,)], equations.vector_cross),
    "matrix cross": (lambda: MatrixCross(6, 3), [(6,)], equations.matrix_cross),
    "low-rank cross": (lambda: MatrixCross(6, 3, rank=2), [(6,)], equations.matrix_cross),
    "micro networks": (lambda: MicroNetworks(N, K, 4, 2, False), FIELDS, equations.micro_networks),
    "normed micro": (lambda: MicroNetworks(N, K, 4, 2, True), FIELDS, equations.micro_networks),
    "cin": (lambda: CompressedInteraction(N, (3, 2, 4)), FIELDS, equations.compressed_interaction),
    "ccpm": (lambda: PooledConvolutions(N, K, 3, (2, 3)), FIELDS, equations.pooled_convolutions),
    "fgcnn": (
        lambda: FeatureGeneration(N, K, 3, (2, 3), 2, False),
        FIELDS,
        lambda layer, fields: equations.feature_generation(layer, list(fields)),
    ),
    "ecn": (lambda: MaskedCrossNetwork(8, 2, 3, True), [(2, 8)], equations.masked_cross_network),
    "lcn": (lambda: MaskedCrossNetwork(8, 2, 3, False), [(2, 8)], equations.masked_cross_network),
    "self-attention": (lambda: FieldSelfAttention(K, 2, 4), FIELDS, equations.self_attention),
    "fusion": (lambda: BilinearFusion(6, 4, 2), [(6,), (4,)], equations.bilinear_fusion),
    "numeric": (lambda: NumericEmbedding(4, 3, K), [(4,)], equations.numeric_embedding),
}


@pytest.mark.parametrize("name", LAYERS)
def test_layer_equals_its_equations(name):
    build, shapes, reference = LAYERS[name]
    layer = build()
    inputs = [torch.randn(3, *shape) for shape in shapes]
    assert_equal_by_rows(layer, inputs, layer, lambda *row: reference(layer, *row))


@pytest.mark.parametrize("layers", [1, 3])
def test_dense_cross_equals_its_equations(layers):
    layer = DenseCross(4, layers)
    assert_equal_by_rows(
        layer,
        [torch.randn(3, 4)],
        lambda dense: layer(dense).values(),
        partial(equations.dense_cross, layer),
    )


@pytest.mark.parametrize(("fields", "dim", "use_gram"), [(N, K, True), (9, 2, False)])
def test_each_form_of_the_product_layer_equals_its_equations(fields, dim, use_gram):
    layer = ProductLayer(fields, dim, 4)
    assert layer.use_gram == use_gram
    assert_equal_by_rows(
        layer,
        [torch.randn(3, fields, dim)],
        layer,
        lambda row: equations.product(layer, row).unbind(),
    )


@pytest.mark.parametrize("sparse_orders", [1, 2])
def test_attention_equals_its_equations(sparse_orders):
    cross, layer = both = nn.ModuleList([DenseCross(4, 2), CrossAttention(4, 5, 6)])
    assert_equal_by_rows(
        both,
        [torch.randn(3, 4), torch.randn(3, sparse_orders, 5)],
        lambda dense, sparse: layer(cross(dense), sparse.unbind(1)),
        lambda dense, sparse: equations.cross_attention(
            layer, equations.dense_cross(cross, dense), sparse
        ),
    )


def test_sum_of_pair_products():
    assert_equal_by_rows(
        nn.Module(),
        [torch.randn(3, N, K)],
        sum_of_pair_products,
        lambda fields: sum(equations.pair_products(fields)),
    )


def test_numeric_curves_are_flat_beyond_their_span():
    layer = NumericEmbedding(2, 4, K)
    far, edge = layer(torch.tensor([[-1e30, 1e30], [-3.0, 3.0]]))
    torch.testing.assert_close(far, edge)


@pytest.mark.parametrize("order", [1, 2, 4])
@pytest.mark.parametrize("training", [True, False])
def test_group_interaction_equals_its_equations(order, training):
    layer = GroupInteraction(N, 4, order, temperature=0.5).train(training)
    before = layer.noise_state.clone()

    def one_row(fields):
        layer.noise_state.copy_(before)
        return equations.group_interaction(layer, fields, layer.members())

    assert_equal_by_rows(layer, [torch.randn(3, N, K)], layer, one_row)


def test_members_are_drawn_with_their_learned_odds_whatever_the_global_seed():
    layer = GroupInteraction(N, 4, 2, temperature=0.1)
    twin = GroupInteraction(N, 4, 2, temperature=0.1)
    twin.load_state_dict(layer.state_dict())
    draws = torch.stack([layer.members() for _ in range(2000)])
    assert set(draws.unique().tolist()) == {0.0, 1.0}
    torch.testing.assert_close(draws.mean(0), layer.eval().members(), atol=0.04, rtol=0)
    torch.manual_seed(1)
    assert torch.equal(twin.members(), draws[0])


def test_members_pass_back_the_gradient_of_the_gumbel_softmax():
    layer = GroupInteraction(N, 4, 2, temperature=0.5)
    layer.members().sum().backward()
    uniform = layer.noise_state.double() / (2**31 - 1)
    inside = layer.structure.detach().double().requires_grad_()
    logits = torch.stack([inside + uniform.log(), (1 - uniform).log()])
    (logits / 0.5).softmax(0)[0].sum().backward()
    torch.testing.assert_close(layer.structure.grad, inside.grad.float())


@pytest.mark.parametrize("shape", [(7, 3), (7, 3, 5), (7, 3, 2, 4)])
def test_batch_norm_equals_torchs(shape):
    ours = GlobalBatchNorm(3).double()
    torchs = (nn.BatchNorm2d if len(shape) == 4 else nn.BatchNorm1d)(3, momentum=None).double()
    values = (torch.randn(shape).double() + 100).requires_grad_()
    upstream = torch.randn(shape).double()
    for training in (True, True, False):
        results = []
        for layer in (ours, torchs):
            outputs = layer.train(training)(values)
            leaves = [values, layer.weight, layer.bias]
            results.append([outputs, *torch.autograd.grad(outputs, leaves, upstream)])
        torch.testing.assert_close(*results)


def test_batch_norm_scores_tiny_values_as_it_trained_on_them_from_the_first_step():
    layer, values = GlobalBatchNorm(3), 0.01 * torch.randn(1000, 3)
    trained = layer(values)
    torch.testing.assert_close(layer.eval()(values), trained, atol=1e-2, rtol=0)


def test_batch_norm_forgets_old_batches_at_its_momentum():
    layer = GlobalBatchNorm(1, momentum=0.25)
    for mean in [0.0] * 6 + [8.0]:
        layer(torch.full((2, 1), mean))
    assert layer.running_mean.item() == 2
