"""DeepFM (Guo et al., 2017)."""

from torch import Tensor

from xcrossnet_rec.layers.pairs import sum_of_pair_products
from xcrossnet_rec.models.base import Embeddings, Model, Output, Shape
from xcrossnet_rec.models.parts import FirstOrder, MlpSettings, side_by_side


class DeepFM(Model):
    """An FM plus an MLP, on the same vectors."""

    class Settings(MlpSettings):
        pass

    def __init__(self, settings: Settings, shape: Shape) -> None:
        super().__init__(settings, shape)
        self.groups["linear"] = 1
        self.first_order = FirstOrder(shape)
        self.mlp = settings.mlp(shape.flat, shape)

    def forward(self, dense: Tensor, embeddings: Embeddings) -> Output:
        vectors = embeddings["vectors"]
        pairs = sum_of_pair_products(vectors).sum(1)
        deep = self.mlp(side_by_side(dense, vectors)).squeeze(1)
        return Output(self.first_order(dense, embeddings["linear"]) + pairs + deep)
