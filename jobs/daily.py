"""torchx run jobs/daily.py:daily -j 2x1 --config CONFIG --out RUN --bundle DIR -- data.train=DAY"""

from functools import wraps
from typing import Any

from torchx.specs import AppDef

from xcrossnet_rec.cluster import components


@wraps(components.daily)  # TorchX wants a definition here, and takes the options from that one
def daily(*arguments: Any, **options: Any) -> AppDef:
    return components.daily(*arguments, **options)
