"""Logistic regression."""

from torch import Tensor

from xcrossnet_rec.models.base import Embeddings, Model, Output, Shape
from xcrossnet_rec.models.parts import FirstOrder


class LogisticRegression(Model):
    def __init__(self, settings: Model.Settings, shape: Shape) -> None:
        super().__init__(settings, shape)
        self.groups = {"linear": 1}
        self.first_order = FirstOrder(shape)

    def forward(self, dense: Tensor, embeddings: Embeddings) -> Output:
        return Output(self.first_order(dense, embeddings["linear"]))
