"""The typed run configuration."""

from xcrossnet_rec.config.base import Settings
from xcrossnet_rec.config.loading import Config, ConfigSource, Overrides, load_config

__all__ = ["Config", "ConfigSource", "Overrides", "Settings", "load_config"]
