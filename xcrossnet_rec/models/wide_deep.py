"""Wide & Deep (Cheng et al., 2016)."""

from torch import Tensor

from xcrossnet_rec.models.base import Embeddings, Model, Output, Shape
from xcrossnet_rec.models.parts import FirstOrder, MlpSettings, side_by_side


class WideDeep(Model):
    """Logistic regression plus an MLP."""

    class Settings(MlpSettings):
        pass

    def __init__(self, settings: Settings, shape: Shape) -> None:
        super().__init__(settings, shape)
        self.groups["linear"] = 1
        self.first_order = FirstOrder(shape)
        self.mlp = settings.mlp(shape.flat, shape)

    def forward(self, dense: Tensor, embeddings: Embeddings) -> Output:
        deep = self.mlp(side_by_side(dense, embeddings["vectors"])).squeeze(1)
        return Output(self.first_order(dense, embeddings["linear"]) + deep)
