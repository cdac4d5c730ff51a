"""The settings that every model shares, applied around it."""

import math

import torch
from torch import Tensor, nn
from torch.nn.functional import dropout

from xcrossnet_rec.config.base import Settings
from xcrossnet_rec.config.model import ModelConfig
from xcrossnet_rec.data.layout import Layout
from xcrossnet_rec.layers.normalisation import GlobalBatchNorm
from xcrossnet_rec.layers.numeric import NumericEmbedding
from xcrossnet_rec.models.base import BatchMean, Embeddings, Model, Output, ParameterGroup, Shape
from xcrossnet_rec.models.parts import FirstOrder


class ConfiguredModel(Model):
    """Prepares the inputs of `network`, the model that `model.name` names, and adds to its logits.

    With `numeric_segments`, the network sees N + M fields: the layout's, then the dense values.
    """

    base_logit: Tensor

    def __init__(
        self, network: type[Model], settings: Settings, config: ModelConfig, layout: Layout
    ) -> None:
        embedded = layout.dense if config.numeric_segments else ()
        names = (*(field.name for field in layout.fields), *embedded)
        dense = len(layout.dense) if config.dense_inputs else 0
        shape = Shape(dense, len(names), config.embedding_dim, config.dropout)
        super().__init__(settings, shape)
        self.config = config
        self.field_names = names
        self.network = network(settings, shape)
        self.groups = dict(self.network.groups)
        self.first_order = None
        if config.first_order and "linear" not in self.groups:
            self.groups["linear"] = 1
            self.first_order = FirstOrder(shape)

        self.numeric = nn.ModuleDict()
        self.norms = nn.ModuleDict()
        for group, width in self.groups.items():
            if embedded:
                self.numeric[group] = NumericEmbedding(
                    len(embedded), config.numeric_segments, width
                )
            # First-order weights are logits already, so they keep their scale.
            if config.embedding_norm != "none" and width > 1:
                self.norms[group] = _FieldNorm(shape.fields, width, config.embedding_norm)

        rate = min(max(layout.positive_rate, 1e-6), 1 - 1e-6)
        base_logit = math.log(rate / (1 - rate)) if config.start_at_base_rate else 0.0
        # Stored, so that continuing on data with another click rate does not move predictions.
        self.register_buffer("base_logit", torch.tensor([base_logit]))

    def forward(self, dense: Tensor, embeddings: Embeddings) -> Output:
        embeddings = self.network_embeddings(dense, embeddings)
        dense = dense if self.config.dense_inputs else dense[:, :0]
        logits, extras = self.network(dense, embeddings)
        if self.first_order is not None:
            logits = logits + self.first_order(dense, embeddings["linear"])
        return Output(logits + self.base_logit, extras)

    def network_embeddings(self, dense: Tensor, embeddings: Embeddings) -> Embeddings:
        """The looked-up groups as the network sees them, each `[B, len(field_names), width]`."""
        kept_fields = None
        if self.training and self.config.field_dropout:
            ones = dense.new_ones(dense.shape[0], len(self.field_names), 1)
            kept_fields = dropout(ones, self.config.field_dropout)
        prepared = {}
        for group in self.groups:
            values = embeddings[group]
            if group in self.numeric:
                values = torch.cat([values, self.numeric[group](dense)], dim=1)
            if group in self.norms:
                values = self.norms[group](values)
            if kept_fields is not None:
                values = values * kept_fields
            prepared[group] = dropout(values, self.config.embedding_dropout, self.training)
        return prepared

    def loss(self, output: Output, labels: Tensor, mean: BatchMean) -> Tensor:
        return self.network.loss(output, labels, mean)

    def parameter_groups(self) -> list[ParameterGroup]:
        added = [p for name, p in self.named_parameters() if not name.startswith("network.")]
        groups = (*self.network.parameter_groups(), ParameterGroup(added))
        return [group for group in groups if group.parameters]

    def pretraining(self) -> ModelConfig | None:
        first = self.network.pretraining()
        if first is None:
            return None
        shared = self.config.model_dump(include=set(ModelConfig.model_fields))
        return ModelConfig.parse(shared | first.model_dump(exclude_unset=True), "model")


class _FieldNorm(nn.Module):
    """Normalises `[B, N, width]` field by field."""

    def __init__(self, fields: int, width: int, kind: str) -> None:
        super().__init__()
        self.norm = GlobalBatchNorm(fields) if kind == "batch" else nn.LayerNorm(width)
        # At unit variance, a sum over all pairs of fields would start far from a sane logit.
        self.scale = (fields * width) ** -0.5

    def forward(self, values: Tensor) -> Tensor:
        return self.norm(values) * self.scale
