"""The block of HSTU (Zhai et al., 2024): gated attention with no softmax and no feed-forward."""

import torch
from torch import Tensor, nn
from torch.nn.functional import layer_norm, silu

from xcrossnet_rec.layers.sequential import Drop, keep_all

TIME_BUCKETS = 128
_BUCKET_WIDTH = 0.301  # of the gap's natural log


def time_buckets(ages: Tensor) -> Tensor:
    """Turn `[R, L]` seconds into the bucket of each pair's gap, `[R, L, L]`."""
    gaps = (ages[:, :, None] - ages[:, None, :]).abs().clamp(min=1)
    return (gaps.log() / _BUCKET_WIDTH).clamp(max=TIME_BUCKETS - 1).long()


class HstuBlock(nn.Module):
    def __init__(self, width: int, heads: int, max_length: int) -> None:
        super().__init__()
        self.heads, self.max_length = heads, max_length
        self.project, self.merge = nn.Linear(width, 4 * width, bias=False), nn.Linear(width, width)
        self.position_bias = nn.Parameter(0.02 * torch.randn(max_length))
        self.time_bias = nn.Parameter(0.02 * torch.randn(TIME_BUCKETS))
        nn.init.normal_(self.project.weight, std=0.02)

    def forward(
        self, values: Tensor, allowed: Tensor, buckets: Tensor | None, drop: Drop = keep_all
    ) -> Tensor:
        """Transform `[R, L, D]`. `allowed` and `buckets` are `[R, L, L]`, by reader and then read.

        Without `buckets`, all pairs are in the first.
        """
        gate, contents, queries, keys = self._parts(values)
        places = torch.arange(values.shape[1], device=values.device)
        distances = (places[:, None] - places).clamp(0, self.max_length - 1)
        of_time = self.time_bias[:1] if buckets is None else _at(self.time_bias, buckets)[:, None]
        logits = queries @ keys.transpose(2, 3) + (_at(self.position_bias, distances) + of_time)
        return self._merged(values, gate, (silu(logits) * allowed[:, None]) @ contents, drop)

    def follow(self, history: Tensor, mask: Tensor, candidates: Tensor) -> Tensor:
        """Transform `[R, C, D]` candidates as `forward` would, were each alone after its history.

        `history` is `[R, L, D]`, and `mask` marks its items. The cost is C L, and not (C + L)².
        """
        _, contents, _, keys = self._parts(history)
        gate, own_contents, queries, own_keys = self._parts(candidates)
        distances = torch.arange(history.shape[1], 0, -1, device=history.device)
        biases = self.position_bias + self.time_bias[:1]
        logits = queries @ keys.transpose(2, 3) + _at(biases, distances.clamp(max=len(biases) - 1))
        own = silu((queries * own_keys).sum(3, keepdim=True) + biases[:1]) * own_contents
        attended = (silu(logits) * mask[:, None, None]) @ contents + own
        return self._merged(candidates, gate, attended, keep_all)

    def _parts(self, values: Tensor) -> list[Tensor]:
        """Return the gate `[R, L, D]`, and the contents, queries and keys `[R, heads, L, d]`."""
        gate, *parts = silu(self.project(layer_norm(values, values.shape[2:]))).chunk(4, dim=2)
        by_head = (self.heads, values.shape[2] // self.heads)
        return [gate, *(one.unflatten(2, by_head).transpose(1, 2) for one in parts)]

    def _merged(self, values: Tensor, gate: Tensor, attended: Tensor, drop: Drop) -> Tensor:
        attended = attended.transpose(1, 2).flatten(2) / self.max_length
        return values + self.merge(drop(gate * layer_norm(attended, values.shape[2:], eps=1e-6)))


def _at(table: Tensor, places: Tensor) -> Tensor:
    """`table[places]`, whose backward pass is several times slower on a CPU."""
    return table.gather(0, places.flatten()).view(places.shape)
