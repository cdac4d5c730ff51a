"""Joining a Ray cluster, or starting one that stays within this machine."""

import logging
import os
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import ray

from xcrossnet_rec.errors import UserError
from xcrossnet_rec.signals import on_stop

_QUIET: dict[str, Any] = {"logging_level": logging.ERROR, "log_to_driver": False}
_OBJECT_STORE_BYTES = 512 * 2**20  # only the blocks on their way: stages hand on files


@contextmanager
def session(workers: int | None) -> Iterator[None]:
    """The caller's own Ray if it has one, or else the one at `RAY_ADDRESS`, or else a new one."""
    if ray.is_initialized():
        yield
        return
    address = os.environ.get("RAY_ADDRESS") or "local"
    with ExitStack() as stack:
        stack.enter_context(on_stop())  # so that SIGTERM ends Ray's processes too
        stack.callback(ray.shutdown)
        try:
            with warnings.catch_warnings(action="ignore"), on_stop():  # it sets its own handler
                if address == "local":
                    stack.enter_context(loopback_only())
                    sizes: Any = {"num_cpus": workers, "object_store_memory": _OBJECT_STORE_BYTES}
                    ray.init(address, include_dashboard=False, **sizes, **_QUIET)
                else:
                    ray.init(address, **_QUIET)
        except (OSError, RuntimeError, ValueError, ray.exceptions.RayError) as error:
            raise UserError(
                f"Cannot start Ray on this machine: {error}"
                if address == "local"
                else f"Cannot join Ray at RAY_ADDRESS={address}: {error} Run this on one of the "
                "cluster's nodes, or unset RAY_ADDRESS to use this machine alone."
            ) from None
        yield


@contextmanager
def loopback_only() -> Iterator[None]:
    """A Ray started in this block listens on the loopback, and contacts nothing.

    Ray has no setting to leave out its API server, which probes cloud metadata addresses even with
    the dashboard and usage reports off.
    """
    settings = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    with (
        patch.dict(os.environ, settings),
        patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False),
        patch("ray._private.node.Node.start_api_server"),
    ):
        yield
