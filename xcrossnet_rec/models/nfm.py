"""The neural factorization machine (He and Chua, 2017)."""

from torch import Tensor

from xcrossnet_rec.layers.pairs import sum_of_pair_products
from xcrossnet_rec.models.base import Embeddings, Model, Output, Shape
from xcrossnet_rec.models.parts import FirstOrder, MlpSettings, read_out


class NFM(Model):
    """Logistic regression plus an MLP on the summed products of all pairs, and the dense values."""

    class Settings(MlpSettings):
        pass

    def __init__(self, settings: Settings, shape: Shape) -> None:
        super().__init__(settings, shape)
        self.groups["linear"] = 1
        self.first_order = FirstOrder(shape)
        self.mlp = settings.mlp(shape.dense + shape.dim, shape)

    def forward(self, dense: Tensor, embeddings: Embeddings) -> Output:
        deep, extras = read_out(self.mlp, dense, sum_of_pair_products(embeddings["vectors"]))
        return Output(self.first_order(dense, embeddings["linear"]) + deep, extras)
