"""Load and check a run's typed configuration."""

from xcrossnet_rec.config.loading import Config, ConfigSource, Overrides, load_config
from xcrossnet_rec.settings import Settings

__all__ = ["Config", "ConfigSource", "Overrides", "Settings", "load_config"]
