"""Feature generation by convolutional neural network (Liu et al., 2019)."""

import torch
from pydantic import PositiveInt, field_validator
from torch import Tensor

from xcrossnet_rec.layers.convolution import FeatureGeneration
from xcrossnet_rec.layers.pairs import FieldPairs
from xcrossnet_rec.models.base import Embeddings, Model, Output, Shape
from xcrossnet_rec.models.parts import MlpSettings, Widths, read_out


class FGCNN(Model):
    """IPNN on the fields and on new ones, generated from a second set of vectors."""

    class Settings(MlpSettings):
        kernel: PositiveInt = 5
        """How many neighbouring fields a filter spans: an odd number."""
        maps: Widths = (4, 6)
        """The feature maps of each round."""
        new_maps: PositiveInt = 1
        """How many new fields a round makes of each pooled position."""
        batch_norm: bool = False
        """Batch norm after each convolution."""

        @field_validator("kernel")
        @classmethod
        def _is_centred(cls, kernel: int) -> int:
            if kernel % 2 == 0:
                raise ValueError("should be odd, so that a filter has a centre")
            return kernel

    def __init__(self, settings: Settings, shape: Shape) -> None:
        super().__init__(settings, shape)
        self.groups["generating"] = shape.dim
        self.generation = FeatureGeneration(
            shape.fields,
            shape.dim,
            settings.kernel,
            settings.maps,
            settings.new_maps,
            settings.batch_norm,
        )
        fields = shape.fields + self.generation.new_fields
        self.pairs = FieldPairs(fields)
        self.mlp = settings.mlp(shape.dense + fields * shape.dim + self.pairs.count, shape)

    def forward(self, dense: Tensor, embeddings: Embeddings) -> Output:
        generated = self.generation(embeddings["generating"])
        vectors = torch.cat([embeddings["vectors"], generated], dim=1)
        return read_out(self.mlp, dense, vectors, self.pairs(vectors))
