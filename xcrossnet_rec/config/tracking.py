"""Define the `tracking` section of a config."""

from typing import Annotated

from pydantic import Field

from xcrossnet_rec.settings import Settings, Text


class TrackingConfig(Settings):
    mlflow: str | None = None
    """Log to this MLflow tracking URI, such as `http://HOST:5000` or `sqlite:///mlflow.db`."""
    experiment: Annotated[Text, Field(min_length=1)] = "xcrossnet"
    """The MLflow experiment, which is created if there is none of that name."""
