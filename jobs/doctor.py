"""torchx run -s local_cwd jobs/doctor.py:doctor -j 2x1 --shared FOLDER"""

from functools import wraps
from typing import Any

from torchx.specs import AppDef

from xcrossnet_rec.cluster import components


@wraps(components.doctor)  # TorchX wants a definition here, and takes the options from that one
def doctor(*arguments: Any, **options: Any) -> AppDef:
    return components.doctor(*arguments, **options)
