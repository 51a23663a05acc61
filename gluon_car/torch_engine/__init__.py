"""Executes a model's exported graph on PyTorch, with gradients.

The engine implements ONNX operators, not the network's layers. It imports no MXNet or OpenVINO.
"""

import importlib.util

from gluon_car.base.errors import require

INSTALL_REMEDIATION = "in the checkout, run: pip install '.[torch]'"


def require_torch() -> None:
    """Raise UserError unless PyTorch is installed."""
    require(importlib.util.find_spec("torch"), "PyTorch is not installed", INSTALL_REMEDIATION)
