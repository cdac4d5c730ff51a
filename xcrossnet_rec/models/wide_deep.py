"""Wide & Deep (Cheng et al., 2016)."""

from torch import Tensor

from xcrossnet_rec.models.base import Embeddings, Model, Output, Shape
from xcrossnet_rec.models.parts import FirstOrder, MlpSettings, read_out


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
        deep, extras = read_out(self.mlp, dense, embeddings["vectors"])
        return Output(self.first_order(dense, embeddings["linear"]) + deep, extras)
