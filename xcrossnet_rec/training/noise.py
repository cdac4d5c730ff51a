"""Keeps the libraries' remarks about one another off the terminal. Their errors still show."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

_LIBRARY_MODULES = r"torchrec|fbgemm_gpu|torch\.distributed"
_LOGGERS = ("", "torch.fx._symbolic_trace")  # TorchRec also writes to the root logger


def _is_worth_showing(record: logging.LogRecord) -> bool:
    is_library = any(f"/{name}/" in record.pathname for name in ("torch", "torchrec", "fbgemm_gpu"))
    return record.levelno >= logging.ERROR or not is_library


@contextmanager
def quiet_libraries() -> Iterator[None]:
    root, handlers = logging.getLogger(), logging.getLogger().handlers[:]
    for name in _LOGGERS:
        logging.getLogger(name).addFilter(_is_worth_showing)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module=_LIBRARY_MODULES)
            yield
    finally:
        root.handlers = handlers  # writing to the root logger adds one
        for name in _LOGGERS:
            logging.getLogger(name).removeFilter(_is_worth_showing)
