"""Federated learning for hospital imaging. The command line calls these functions."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from fedrad_common import __version__
from fedrad_common.errors import UserError

if TYPE_CHECKING:
    from fedrad.simulation.compare import compare
    from fedrad.simulation.simulate import simulate
    from fedrad_client.inference.api import evaluate, predict
    from fedrad_common.config.study import Study
    from fedrad_server.reporting.dashboard import Dashboard

__all__ = [
    "Dashboard",
    "Study",
    "UserError",
    "__version__",
    "compare",
    "evaluate",
    "predict",
    "simulate",
]

# Imported on first use, so that `fedrad --help` does not import torch.
_MODULES_BY_NAME = {
    "Dashboard": "fedrad_server.reporting.dashboard",
    "Study": "fedrad_common.config.study",
    "simulate": "fedrad.simulation.simulate",
    "compare": "fedrad.simulation.compare",
    "predict": "fedrad_client.inference.api",
    "evaluate": "fedrad_client.inference.api",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES_BY_NAME:
        raise AttributeError(f"module 'fedrad' has no attribute '{name}'")
    return getattr(import_module(_MODULES_BY_NAME[name]), name)
