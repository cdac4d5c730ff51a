"""AutoGroup (Liu et al., 2020)."""

from pydantic import PositiveFloat
from torch import Tensor, nn

from xcrossnet_rec.layers.grouping import GroupInteraction
from xcrossnet_rec.models.base import Embeddings, Model, Output, ParameterGroup, Shape
from xcrossnet_rec.models.parts import MlpSettings, Widths, read_out


class AutoGroup(Model):
    """Learns which fields to cross at each order, then an MLP on the crosses and dense values."""

    class Settings(MlpSettings):
        sets: Widths = (16, 32, 32)
        """How many sets of fields each order has, from the first order up."""
        temperature: PositiveFloat = 0.1
        """The Gumbel-softmax's."""
        structure_lr: PositiveFloat = 10.0
        """The rate of plain SGD on the sets' membership."""
        alternate: bool = False
        """Update dense weights on even steps and membership on odd ones, not both on each."""

    def __init__(self, settings: Settings, shape: Shape) -> None:
        super().__init__(settings, shape)
        self.settings = settings
        self.orders = nn.ModuleList(
            GroupInteraction(shape.fields, sets, order, settings.temperature)
            for order, sets in enumerate(settings.sets, start=1)
        )
        first, *higher = settings.sets
        self.mlp = settings.mlp(shape.dense + first * shape.dim + sum(higher), shape)

    def forward(self, dense: Tensor, embeddings: Embeddings) -> Output:
        crosses = [order(embeddings["vectors"]) for order in self.orders]
        return read_out(self.mlp, dense, *crosses)

    def parameter_groups(self) -> list[ParameterGroup]:
        structure = [order.get_parameter("structure") for order in self.orders]
        weights = [order.get_parameter("weight") for order in self.orders]
        period = 2 if self.settings.alternate else 1
        return [
            ParameterGroup([*weights, *self.mlp.parameters()], period=period),
            ParameterGroup(structure, "sgd", self.settings.structure_lr, period, phase=period - 1),
        ]
