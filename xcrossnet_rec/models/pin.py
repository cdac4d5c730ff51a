"""Product-network in network (Qu et al., 2018)."""

from pydantic import PositiveInt
from torch import Tensor

from xcrossnet_rec.layers.micro_networks import MicroNetworks
from xcrossnet_rec.models.base import Embeddings, Model, Output, Shape
from xcrossnet_rec.models.parts import MlpSettings, read_out, require_pairs


class PIN(Model):
    """A micro network for each pair of fields, then an MLP on their outputs and dense values."""

    class Settings(MlpSettings):
        micro_hidden: PositiveInt = 8
        """The hidden width of each pair's network."""
        micro_outputs: PositiveInt = 2
        """The values that each pair's network gives."""
        micro_norm: bool = False
        """Layer norm on the micro networks' hidden values."""

    def __init__(self, settings: Settings, shape: Shape) -> None:
        super().__init__(settings, shape)
        require_pairs(shape)
        outputs = settings.micro_outputs
        self.micro = MicroNetworks(
            shape.fields, shape.dim, settings.micro_hidden, outputs, settings.micro_norm
        )
        self.mlp = settings.mlp(shape.dense + self.micro.pairs.count * outputs, shape)

    def forward(self, dense: Tensor, embeddings: Embeddings) -> Output:
        return read_out(self.mlp, dense, self.micro(embeddings["vectors"]))
