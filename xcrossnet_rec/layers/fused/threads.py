"""Work on torch's own OpenMP threads.

They spin for milliseconds after each operation, so threads of any other pool would wait for a
core. Numba's pool also resets torch's number of threads.
"""

import ctypes
from collections.abc import Callable

import torch

_OPENMP = ctypes.CDLL(torch._C.__file__)  # and so whichever OpenMP library torch was linked to
_REGION = ctypes.CFUNCTYPE(None, ctypes.c_void_p)


def over_rows(rows: int, work: Callable[[int, int, int], None]) -> None:
    """Call `work(part, start, stop)` for as many equal parts as torch has threads.

    They run at once only while `work` has released the GIL.
    """
    parts = torch.get_num_threads()
    waiting, done, errors = iter(range(parts)), [], []

    def region(_: object) -> None:
        try:
            for part in waiting:
                work(part, rows * part // parts, rows * (part + 1) // parts)
                done.append(part)
        except BaseException as error:  # ctypes would print it and go on
            errors.append(error)

    _OPENMP.GOMP_parallel(_REGION(region), None, parts, 0)
    if errors or len(done) < parts:
        raise errors[0] if errors else KeyboardInterrupt
