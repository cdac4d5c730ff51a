"""torchx run -s local_cwd jobs/train.py:train -j 2x1 --config CONFIG --out RUN -- key=value"""

from functools import wraps
from typing import Any

from torchx.specs import AppDef

from xcrossnet_rec.cluster import components


@wraps(components.train)  # TorchX wants a definition here, and takes the options from that one
def train(*arguments: Any, **options: Any) -> AppDef:
    return components.train(*arguments, **options)
