"""The inner-product neural network (Qu et al., 2016)."""

from torch import Tensor

from xcrossnet_rec.layers.pairs import FieldPairs
from xcrossnet_rec.models.base import Embeddings, Model, Output, Shape
from xcrossnet_rec.models.parts import MlpSettings, read_out, require_pairs


class IPNN(Model):
    """An MLP on the dense values, the vectors and the inner product of every pair."""

    class Settings(MlpSettings):
        pass

    def __init__(self, settings: Settings, shape: Shape) -> None:
        super().__init__(settings, shape)
        require_pairs(shape)
        self.pairs = FieldPairs(shape.fields)
        self.mlp = settings.mlp(shape.flat + self.pairs.count, shape)

    def forward(self, dense: Tensor, embeddings: Embeddings) -> Output:
        vectors = embeddings["vectors"]
        return read_out(self.mlp, dense, vectors, self.pairs(vectors))
