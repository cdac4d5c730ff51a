"""From a config to what learns."""

from pathlib import Path
from typing import cast

from xcrossnet_rec.config import Config
from xcrossnet_rec.learners.base import Learner
from xcrossnet_rec.learners.network import NetworkLearner
from xcrossnet_rec.models.registry import learner_class
from xcrossnet_rec.runs.folder import RunFolder
from xcrossnet_rec.runs.predictor import Predictor


def learner_of(config: Config) -> Learner:
    if (own := learner_class(config.model.name)) is not None:
        return cast(Learner, own(config))
    if config.blend.trees:
        from xcrossnet_rec.learners.blend import Blend

        return Blend(config)
    return NetworkLearner(config)


def load_run(path: str | Path) -> Predictor:
    run = RunFolder(path)
    return learner_of(run.config()).load(run)
