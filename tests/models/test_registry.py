import subprocess
import sys

import pytest
import yaml
from typer.testing import CliRunner

from tests.models.building import layout
from xcrossnet_rec.cli import app
from xcrossnet_rec.config import Config, Settings, load_config
from xcrossnet_rec.config.model import ModelConfig
from xcrossnet_rec.errors import UserError
from xcrossnet_rec.models.base import Model
from xcrossnet_rec.models.registry import build_model, model_names, resolve, settings_class


class Clashing(Model):
    class Settings(Settings):
        dropout: float = 0.5


@pytest.mark.parametrize("name", model_names())
def test_resolving_writes_out_every_default_once(name):
    resolved = resolve(ModelConfig(name=name))
    assert set(resolved.own_settings) == set(settings_class(name).model_fields)
    assert resolve(resolved) == resolved


@pytest.mark.parametrize("name", model_names())
def test_the_settings_shown_are_a_config_of_the_defaults(name):
    shown = CliRunner().invoke(app, ["models", name]).stdout
    assert resolve(load_config(yaml.safe_load(shown)).model) == resolve(ModelConfig(name=name))
    assert all(field.description for field in settings_class(name).model_fields.values())


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"name": "DeepFM"}, "no model 'DeepFM'. Did you mean 'deepfm'"),
        ({"name": "zzz"}, "Known: xcrossnet, lr"),
        ({"hiden": [4]}, "xcrossnet has no key 'hiden'. Did you mean 'hidden'"),
        ({"embeding_dim": 4}, "Did you mean 'embedding_dim'"),
        ({"name": "fm", "hidden": [4]}, "fm has no key 'hidden'"),
        ({"hidden": [0]}, r"model\.hidden\.0: .*greater than 0"),
        ({"activation": "swish"}, r"model\.activation: .*'relu'"),
        ({"product": "pairs"}, "Set model.attention=false"),
        ({"name": "cin", "maps": []}, r"model\.maps: .*at least 1"),
        ({"name": "fgcnn", "kernel": 4}, r"model\.kernel: should be odd"),
        ({"name": "finalmlp", "hidden": [10]}, "multiple of heads"),
        ({"name": "fcn", "embedding_dim": 5}, "Make it even"),
        ({"name": "gbdt"}, "not a network"),
        ({"name": "no_such_module:Net"}, "cannot load 'no_such_module:Net'.*PYTHONPATH"),
        ({"name": "json:Net"}, "cannot load 'json:Net'"),
        ({"name": "models/mine.py:Net"}, "Write package.module:Class"),
        ({"name": "json:JSONDecoder"}, "Subclass xcrossnet_rec.Model"),
        ({"name": "tests.models.test_registry:Clashing"}, "'dropout', which every model"),
    ],
)
def test_a_mistake_names_its_cause(settings, message):
    with pytest.raises(UserError, match=message):
        build_model(Config(model=resolve(ModelConfig(**settings))), layout())


def test_names_are_listed_without_importing_torch():
    script = (
        "import sys; from xcrossnet_rec.cli import app;"
        "app(['models', '--names'], standalone_mode=False); assert 'torch' not in sys.modules"
    )
    listed = subprocess.run([sys.executable, "-c", script], capture_output=True, check=True)
    assert listed.stdout.decode().split() == model_names()
