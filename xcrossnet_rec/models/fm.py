"""The factorization machine (Rendle, 2010)."""

from torch import Tensor

from xcrossnet_rec.layers.pairs import sum_of_pair_products
from xcrossnet_rec.models.base import Embeddings, Model, Output, Shape
from xcrossnet_rec.models.parts import FirstOrder


class FM(Model):
    """Logistic regression plus the inner product of every pair of fields."""

    def __init__(self, settings: Model.Settings, shape: Shape) -> None:
        super().__init__(settings, shape)
        self.groups["linear"] = 1
        self.first_order = FirstOrder(shape)

    def forward(self, dense: Tensor, embeddings: Embeddings) -> Output:
        pairs = sum_of_pair_products(embeddings["vectors"]).sum(1)
        return Output(self.first_order(dense, embeddings["linear"]) + pairs)
