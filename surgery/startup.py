"""Importing onnx-ir without SymPy, which is a third of the time that a small model takes.

onnx-ir imports it at once, and uses it only for arithmetic on dynamic sizes, which no pass does.
"""

from __future__ import annotations

import importlib
import sys
from types import ModuleType
from typing import Any

_SELDOM_USED = ("sympy", "onnx_ir._symbolic_shapes")  # the second reads the first as it is imported


class _Later(ModuleType):
    """Imports the real module when something in it is first asked for."""

    def __getattr__(self, name: str) -> Any:
        if sys.modules.get(self.__name__) is self:
            if name.startswith("__") and name != "__path__":  # the import system's own questions
                raise AttributeError(name)
            del sys.modules[self.__name__]
        return getattr(importlib.import_module(self.__name__), name)


def import_onnx_ir() -> None:
    """Only onnx-ir ever holds the stand-ins: whoever imports SymPy afterwards gets the real one."""
    if "onnx_ir" in sys.modules or "sympy" in sys.modules:
        return
    stand_ins = {name: _Later(name) for name in _SELDOM_USED}
    sys.modules.update(stand_ins)
    try:
        importlib.import_module("onnx_ir")
    finally:
        for name, stand_in in stand_ins.items():
            if sys.modules.get(name) is stand_in:
                del sys.modules[name]
