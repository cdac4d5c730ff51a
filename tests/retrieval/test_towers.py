"""The user towers and the sampled softmax compute what their equations say."""

import numpy as np
import pytest
import torch
from torch.nn.functional import cross_entropy, layer_norm, silu

from xcrossnet_rec.layers.hstu import HstuBlock, time_buckets
from xcrossnet_rec.layers.sequential import EventDropout, causal_mask
from xcrossnet_rec.models.registry import BASELINE_MODELS, RETRIEVERS, network_class
from xcrossnet_rec.retrieval.packing import Packing
from xcrossnet_rec.tasks.sampled_softmax import sampled_softmax


@pytest.mark.parametrize("name", [name for name in RETRIEVERS if name not in BASELINE_MODELS])
def test_an_event_reads_only_its_own_sequences_past(name):
    torch.manual_seed(0)
    tower = network_class(name)(network_class(name).Settings(max_length=9), 8)
    lengths = np.array([9, 2, 5, 1, 3, 4])
    packing, items = Packing.of(lengths), torch.randn(lengths.sum(), 8)
    ages = torch.cat([torch.randint(5000, (n,)).sort(descending=True)[0].float() for n in lengths])
    spread = [torch.tensor(packing.spread(x.numpy())) for x in (items, ages)]
    packed = tower(spread[0], torch.tensor(packing.positions), spread[1], torch.zeros(()))
    assert packing.shape == (3, 9)
    positions = packing.positions.ravel()[packing.slots]
    for event, (slot, position) in enumerate(zip(packing.slots, positions, strict=True)):
        past = slice(event - position, event + 1)
        own = items[past], torch.arange(position + 1), ages[past] - ages[event]
        alone = tower(*(x[None] for x in own), torch.zeros(()))[0, -1]
        torch.testing.assert_close(packed.flatten(0, 1)[slot], alone, atol=1e-4, rtol=0)


def test_hstu_block_follows_the_papers_equations():
    torch.manual_seed(0)
    block, values, ages = HstuBlock(8, 1, 6), torch.randn(1, 4, 8), [90_000, 4000, 30, 0]
    for parameter in block.parameters():
        torch.nn.init.normal_(parameter)
    u, v, q, k = silu(layer_norm(values[0], [8]) @ block.project.weight.T).chunk(4, dim=1)
    weights = torch.zeros(4, 4)
    for i, j in torch.tril_indices(4, 4).T.tolist():
        bucket = int(np.log(max(ages[j] - ages[i], 1)) / 0.301)
        weights[i, j] = silu(q[i] @ k[j] + block.position_bias[i - j] + block.time_bias[bucket]) / 6
    expected = values[0] + block.merge(u * layer_norm(weights @ v, [8], eps=1e-6))
    allowed, buckets = causal_mask(torch.arange(4)[None]), time_buckets(torch.tensor([ages]) * 1.0)
    torch.testing.assert_close(block(values, allowed, buckets)[0], expected, atol=1e-4, rtol=1e-4)


def test_sampled_softmax_is_cross_entropy_with_corrections_and_masks():
    torch.manual_seed(0)
    leaves = [torch.randn(*shape, requires_grad=True) for shape in ((5, 4), (5,), (7, 4))]
    (queries, positives, negatives), log_q = leaves, torch.randn(7)
    is_hit = torch.rand(5, 7) < 0.3
    is_hit[0] = True
    ours = sampled_softmax(*leaves, log_q, is_hit.flatten().nonzero()[:, 0])
    others = (queries @ negatives.T - log_q).masked_fill(is_hit, -torch.inf)
    logits = torch.cat([positives[:, None], others], dim=1)
    plain = cross_entropy(logits, torch.zeros(5, dtype=torch.long), reduction="none")
    torch.testing.assert_close(ours, plain)
    scales = torch.rand(5)
    torch.testing.assert_close(*(torch.autograd.grad(x, leaves, scales) for x in (ours, plain)))


def test_dropout_keeps_the_mean_and_masks_anew_at_each_use():
    draws = torch.tensor(np.random.default_rng(0).integers(2**31, size=(20, 50)))
    drop, ones = EventDropout(0.3, 16)(draws), torch.ones(20, 50, 16)
    first, second = drop(ones), drop(ones)
    assert first.mean() == pytest.approx(1, abs=0.03)
    assert ((first == 0) & (second == 0)).float().mean() == pytest.approx(0.09, abs=0.015)
    assert EventDropout(0.3, 16)(None)(ones) is ones
