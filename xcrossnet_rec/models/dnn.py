"""A plain deep network."""

from torch import Tensor

from xcrossnet_rec.models.base import Embeddings, Model, Output, Shape
from xcrossnet_rec.models.parts import MlpSettings, read_out


class DNN(Model):
    """An MLP on the dense values and the fields' vectors."""

    class Settings(MlpSettings):
        pass

    def __init__(self, settings: Settings, shape: Shape) -> None:
        super().__init__(settings, shape)
        self.mlp = settings.mlp(shape.flat, shape)

    def forward(self, dense: Tensor, embeddings: Embeddings) -> Output:
        return read_out(self.mlp, dense, embeddings["vectors"])
