"""The `tracking` section."""

from xcrossnet_rec.config.base import Settings


class TrackingConfig(Settings):
    mlflow: str | None = None
    """An MLflow tracking URI."""
