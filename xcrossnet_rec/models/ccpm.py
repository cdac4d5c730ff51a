"""The convolutional click prediction model (Liu et al., 2015)."""

from pydantic import PositiveInt
from torch import Tensor

from xcrossnet_rec.layers.convolution import PooledConvolutions
from xcrossnet_rec.models.base import Embeddings, Model, Output, Shape
from xcrossnet_rec.models.parts import MlpSettings, Widths, read_out


class CCPM(Model):
    """Convolutions along the fields, then an MLP on what they keep and on the dense values."""

    class Settings(MlpSettings):
        kernel: PositiveInt = 5
        """How many neighbouring fields a filter spans."""
        maps: Widths = (4, 4)
        """The feature maps of each convolution."""

    def __init__(self, settings: Settings, shape: Shape) -> None:
        super().__init__(settings, shape)
        self.convolutions = PooledConvolutions(
            shape.fields, shape.dim, settings.kernel, settings.maps
        )
        self.mlp = settings.mlp(shape.dense + self.convolutions.width, shape)

    def forward(self, dense: Tensor, embeddings: Embeddings) -> Output:
        pooled = self.convolutions(embeddings["vectors"])
        return read_out(self.mlp, dense, pooled)
