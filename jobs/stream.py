"""torchx run jobs/stream.py:stream -j 2x1 --config CONFIG --out RUN --bundle DIR"""

from functools import wraps
from typing import Any

from torchx.specs import AppDef

from xcrossnet_rec.cluster import components


@wraps(components.stream)  # TorchX wants a definition here, and takes the options from that one
def stream(*arguments: Any, **options: Any) -> AppDef:
    return components.stream(*arguments, **options)
