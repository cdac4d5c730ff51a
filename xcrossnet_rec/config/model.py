"""The `model` section."""

from typing import Any

from pydantic import ConfigDict, PositiveInt

from xcrossnet_rec.config.base import Settings


class ModelConfig(Settings):
    """The keys declared here serve every model. The registry validates the others."""

    model_config = ConfigDict(extra="allow")

    name: str = "xcrossnet"
    """A registry name, or `package.module:Class` for a model of your own."""
    embedding_dim: PositiveInt = 16
    """K, the width of a field's vector."""

    @property
    def own_settings(self) -> dict[str, Any]:
        return dict(self.model_extra or {})
