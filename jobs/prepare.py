"""torchx run -s local_cwd jobs/prepare.py:prepare --config CONFIG -- key=value"""

from functools import wraps
from typing import Any

from torchx.specs import AppDef

from xcrossnet_rec.cluster import components


@wraps(components.prepare)  # TorchX wants a definition here, and takes the options from that one
def prepare(*arguments: Any, **options: Any) -> AppDef:
    return components.prepare(*arguments, **options)
