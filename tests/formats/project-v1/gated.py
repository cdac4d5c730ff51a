from torch import nn

from xcrossnet_rec import Model, Output, Settings
from xcrossnet_rec.layers.normalisation import GlobalBatchNorm


class Gated(Model):
    class Settings(Settings):
        width: int = 64

    def __init__(self, settings, shape):
        super().__init__(settings, shape)
        self.gate = nn.Linear(shape.dense, shape.fields)
        self.mlp = nn.Sequential(
            nn.Linear(shape.fields * shape.dim, settings.width),
            GlobalBatchNorm(settings.width),
            nn.Linear(settings.width, 1),
        )

    def forward(self, dense, embeddings):
        vectors = embeddings["vectors"] * self.gate(dense).sigmoid()[:, :, None]
        return Output(self.mlp(vectors.flatten(1)).squeeze(1))
