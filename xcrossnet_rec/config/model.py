"""The `model` section."""

from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field, NonNegativeInt, PositiveFloat, PositiveInt

from xcrossnet_rec.config.base import Settings
from xcrossnet_rec.config.training import Fraction

Norm = Literal["none", "batch", "layer"]


class ModelConfig(Settings):
    """The keys declared here serve every model. The registry validates the others."""

    model_config = ConfigDict(extra="allow")

    name: str = "xcrossnet"
    """A registry name, or `package.module:Class` for a model of your own."""
    embedding_dim: PositiveInt = 16
    """K, the width of a field's vector."""
    dropout: Fraction = 0.0
    """The share of hidden values zeroed in training, in models that have hidden layers."""
    embedding_dropout: Fraction = 0.0
    """The share of embedding values zeroed in training."""
    field_dropout: Fraction = 0.0
    """The share of a row's fields zeroed whole in training."""
    embedding_norm: Norm = "none"
    """Normalise each field's vector, over the global `batch` or within the row (`layer`)."""
    numeric_segments: NonNegativeInt = 0
    """Also embed each dense value as a field, along a learned curve of this many segments."""
    first_order: bool = False
    """Add logistic regression's logit, in models that have no first-order weights of their own."""
    dense_inputs: bool = True
    """`false` hides the dense values themselves, for protocols that see numbers only as fields."""
    start_at_base_rate: bool = True
    """Start the output's bias at the training rows' click rate."""

    @property
    def own_settings(self) -> dict[str, Any]:
        return dict(self.model_extra or {})


class GbdtSettings(Settings):
    """The own keys of `gbdt`, which ignores the shared ones."""

    trees: PositiveInt = 1000
    """The most trees. Boosting stops earlier when the validation logloss stops falling."""
    learning_rate: PositiveFloat = 0.03
    """What each tree's output is multiplied by."""
    leaves: Annotated[int, Field(ge=2)] = 31
    """The most leaves of a tree."""
    depth: PositiveInt | None = None
    """The greatest depth of a tree. Unset: no limit."""
    leaf_rows: PositiveInt = 20
    """The fewest rows in a leaf."""
    feature_share: Annotated[float, Field(gt=0, le=1)] = 0.3
    """The share of the columns that each split chooses among."""
    max_rows: PositiveInt = 5_000_000
    """Fit on a random sample of this many rows where there are more: all are held in memory."""
