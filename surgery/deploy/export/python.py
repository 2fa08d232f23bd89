"""The export for Python: the session's own modules, with a description of the model in place of its manifest."""

from __future__ import annotations

from dataclasses import replace
from importlib import resources

from surgery.deploy.export.contents import MODEL, README, Export
from surgery.deploy.simulation import can_simulate, with_rounding
from surgery.graph import wire
from surgery.inference.deployment import Stage
from surgery.inference.session import DEPLOYMENT

PACKAGE = "dla_runner"
_SIMULATION = "simulation"


def for_python(export: Export) -> None:
    source = resources.files("surgery")
    modules = sorted(f"inference/{each.name}" for each in (source / "inference").iterdir() if each.name.endswith(".py"))
    export.files |= {f"{PACKAGE}/{name}": [(source / name).read_bytes()] for name in ("errors.py", *modules)}
    stages = tuple(_with_simulation(export, stage) for stage in export.deployment.stages)
    export.files[f"{MODEL}/{DEPLOYMENT}"] = [replace(export.deployment, stages=stages).encode()]
    export.add_model()
    export.add(f"{PACKAGE}/__init__.py", "python/init.py")
    export.add("example.py", "python/example.py")
    export.add(README, "python/README.md")


def _with_simulation(export: Export, stage: Stage) -> Stage:
    if stage.engine is None or not can_simulate(export.converted, stage):
        return stage
    model, weights = f"{_SIMULATION}/{stage.model}", f"{stage.model}.data"
    pieces = wire.external(with_rounding(export.converted, stage), weights)
    for name, own in zip((model, f"{_SIMULATION}/{weights}"), pieces, strict=True):
        export.files |= {f"{MODEL}/{name}": wire.chunks(own)} if own else {}
    return replace(stage, simulation=model)
