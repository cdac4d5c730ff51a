"""DeepFM (Guo et al., 2017)."""

from torch import Tensor

from xcrossnet_rec.layers.pairs import sum_of_pair_products
from xcrossnet_rec.models.base import Embeddings, Output
from xcrossnet_rec.models.wide_deep import WideDeep


class DeepFM(WideDeep):
    """An FM plus an MLP, on the same vectors."""

    def forward(self, dense: Tensor, embeddings: Embeddings) -> Output:
        pairs = sum_of_pair_products(embeddings["vectors"]).sum(1)
        logits, extras = super().forward(dense, embeddings)
        return Output(logits + pairs, extras)
