"""From a config to what learns."""

import pkgutil
from pathlib import Path

from xcrossnet_rec.config import Config
from xcrossnet_rec.learners.base import Learner
from xcrossnet_rec.learners.network import NetworkLearner
from xcrossnet_rec.runs.folder import RunFolder
from xcrossnet_rec.runs.predictor import Predictor

_LEARNERS = {"gbdt": "xcrossnet_rec.learners.gbdt:Trees"}


def learner_of(config: Config) -> Learner:
    name = _LEARNERS.get(config.model.name)
    return (pkgutil.resolve_name(name) if name else NetworkLearner)(config)


def load_run(path: str | Path) -> Predictor:
    run = RunFolder(path)
    return learner_of(run.config()).load(run)
