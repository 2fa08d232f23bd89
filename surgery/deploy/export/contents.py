"""The contents of an export, and the part that every kind shares: the model's files and the script that builds them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from surgery.deploy.companions import cache_path, manifest_path, script_path, stem_of
from surgery.deploy.converted import Converted
from surgery.deploy.export.rendering import render
from surgery.deploy.script import Job, script_for
from surgery.errors import SurgeryError
from surgery.inference.deployment import Deployment, Stage
from surgery.storage.transaction import Chunk

MODEL, README, BUILD = "model", "README.md", "build.sh"
CONVERT_AGAIN = "Convert it without --standalone, --goal no-gpu or 'gpu_fallback: false'."


class Product(NamedTuple):
    """A file that is made from an engine, on the board unless the engine is built already."""

    stage: Stage
    header: bytes = b""  # what goes before the engine


@dataclass
class Export:
    """Its paths are relative to the export's folder. The scripts, which end in .sh, are made executable."""

    converted: Converted
    deployment: Deployment
    files: dict[str, Iterable[Chunk]] = field(default_factory=dict)
    products: dict[str, Product] = field(default_factory=dict)
    notices: list[str] = field(default_factory=list)

    def add(self, path: str, template: str, **values: Any) -> None:
        self.files[path] = [render(template, deployment=self.deployment, notices=self.notices, **values)]

    def add_model(self, then: Iterable[str] = ()) -> None:
        """Adds the conversion's files, and the script which builds them and `then` runs these commands."""
        converted, model = self.converted, self.converted.path
        sources = (converted.whole, *converted.parts.values())
        names = [name for each in sources for name in (each.path.name, *each.sidecars)]
        names += [manifest_path(model).name, *[cache_path(model).name] * (converted.int8 is not None)]
        self.files |= {f"{MODEL}/{name}": _blocks(model.parent / name) for name in names}
        inner = f"{MODEL}/{script_path(model).name}" if self.deployment.built_stages else None
        self.files |= {inner: [self._build_script()]} if inner else {}
        copies = {path: f"{MODEL}/{each.stage.engine}" for path, each in self.products.items() if not each.header}
        self.add(BUILD, "build.sh", script=inner, copies=copies, commands=then)

    def _build_script(self) -> bytes:
        """Writes the script anew, as the export may build the parts of a model that is otherwise built whole."""
        converted, stages, jobs = self.converted, self.deployment.built_stages, []
        for stage, unit in zip(stages, converted.units(in_parts=stages[0].model != converted.path.name), strict=True):
            source = converted.source_of(stage)
            jobs.append(Job(stem_of(source.path), unit.plan, source.hashes, converted.record_of(stage)))
        return script_for(jobs, cache_path(converted.path).name).encode(errors="surrogateescape")

    def only_engine(self, runtime: str) -> Stage:
        """Returns the one engine of the whole model, for a runtime that takes nothing else."""
        first, *others = self.deployment.stages
        if others or first.standalone or first.model != self.deployment.name:
            raise SurgeryError(
                f"{runtime} runs one TensorRT engine, and {self.deployment.name} is built as "
                f"{'several parts' if others else 'a standalone loadable' if first.standalone else 'a part'}. "
                f"{CONVERT_AGAIN} Or use --for python or --for cpp, which run it as it is."
            )
        return first


def check_linear(stage: Stage, runtime: str) -> None:
    for tensor in (*stage.inputs, *stage.outputs):
        if tensor.format != "linear" or tensor.scale is not None:
            raise SurgeryError(
                f"{runtime} would misread '{tensor.name}', which the engine has as {tensor}"
                f"{', with a scale' * (tensor.scale is not None)}. {CONVERT_AGAIN} Give it no 'input_format' or "
                "'output_format' either."
            )


def _blocks(path: Path) -> Iterator[bytes]:
    with path.open("rb") as file:
        while block := file.read(2**22):
            yield block
