"""torchx run -s local_cwd jobs/export.py:export --run RUN --out BUNDLE -- --quantize int8"""

from functools import wraps
from typing import Any

from torchx.specs import AppDef

from xcrossnet_rec.cluster import components


@wraps(components.export)  # TorchX wants a definition here, and takes the options from that one
def export(*arguments: Any, **options: Any) -> AppDef:
    return components.export(*arguments, **options)
