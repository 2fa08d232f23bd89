"""Programs may import this package's modules without their folder, as in `surgery.pipeline.manager`."""

from __future__ import annotations

import importlib
import importlib.util
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

_PACKAGE = "surgery.pipeline"
_FOLDERS = {
    "schema": "document settings steps",
    "running": "custody manager ports quantizing requirements sampling splitting",
    "records": "manifest",
    "inspection": "auditing checking comparing",
    "engines": "builders building planning",
    "delivery": "destinations execution golden page page.causes page.chart page.network retraining wording",
}
MOVED = {
    f"{_PACKAGE}.{name}": f"{_PACKAGE}.{folder}.{name}" for folder, names in _FOLDERS.items() for name in names.split()
}


class _Finder:
    """Both names give the very same module."""

    def find_spec(self, name: str, _path: object = None, _target: object = None) -> ModuleSpec | None:
        return importlib.util.spec_from_loader(name, self) if name in MOVED else None  # type: ignore[arg-type]

    def create_module(self, _: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = importlib.import_module(MOVED[module.__name__])


def install() -> None:
    sys.meta_path.insert(0, _Finder())
