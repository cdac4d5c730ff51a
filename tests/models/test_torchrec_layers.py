"""Layers that TorchRec also has give its results. Ours exist so that scoring needs torch alone."""

import torch
from torchrec.models.dlrm import InteractionArch
from torchrec.modules.crossnet import CrossNet, LowRankCrossNet, VectorCrossNet
from torchrec.modules.deepfm import FactorizationMachine

from tests.models.building import random_inputs, small_model
from xcrossnet_rec.layers.cross import MatrixCross, VectorCross
from xcrossnet_rec.layers.pairs import sum_of_pair_products


@torch.no_grad()
def share(theirs, ours):
    for parameter, values in zip(theirs, ours, strict=True):
        parameter.copy_(values.normal_(std=0.3).view_as(parameter))


def test_vector_cross():
    theirs, ours, inputs = VectorCrossNet(6, 3), VectorCross(6, 3), torch.randn(4, 6)
    share(theirs.kernels, ours.weight.detach())
    share(theirs.bias, ours.bias.detach())
    torch.testing.assert_close(ours(inputs), theirs(inputs))


def test_matrix_cross():
    theirs, ours, inputs = CrossNet(6, 3), MatrixCross(6, 3), torch.randn(4, 6)
    share(theirs.kernels, [layer.weight for layer in ours.layers])
    share(theirs.bias, [layer.bias for layer in ours.layers])
    torch.testing.assert_close(ours(inputs), theirs(inputs))


def test_low_rank_cross():
    theirs, ours, inputs = LowRankCrossNet(6, 3, 2), MatrixCross(6, 3, 2), torch.randn(4, 6)
    share(theirs.V_kernels, [down.weight for down, _ in ours.layers])
    share(theirs.W_kernels, [up.weight for _, up in ours.layers])
    share(theirs.bias, [up.bias for _, up in ours.layers])
    torch.testing.assert_close(ours(inputs), theirs(inputs))


def test_dlrm_interaction():
    model = small_model("dlrm").network
    dense, groups = random_inputs(model, 5)
    interactions = InteractionArch(4)(model.bottom(dense), groups["vectors"])
    torch.testing.assert_close(model(dense, groups).logits, model.mlp(interactions).squeeze(1))


def test_factorization_machine():
    # TorchRec's flattens its input and multiplies all pairs of scalars, which is an FM of width 1.
    vectors = torch.randn(4, 5, 3)
    theirs = torch.cat([FactorizationMachine()([values]) for values in vectors.unbind(2)], dim=1)
    torch.testing.assert_close(sum_of_pair_products(vectors), theirs)
