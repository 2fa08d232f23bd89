"""The manifest, which records how a model was converted and what its build needs. Only this module parses one.

Fields stand in the order of the file's keys. Keys that nothing reads back, or that a later release adds, are kept.
"""

from __future__ import annotations

import contextlib
import json
import os
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, ValidationError

from surgery.deploy.companions import COMPANIONS, beside, cache_path, manifest_path, part_path
from surgery.errors import SurgeryError, brief
from surgery.storage.leftovers import WrittenFile

FORMAT_VERSION = 1
COPY_BOTH = "Copy the two from the same run, or convert the model again."


class _Record(BaseModel):
    model_config = ConfigDict(extra="allow", defer_build=True)


class FileRecord(_Record):
    path: str  # from the manifest's folder
    sha256: str
    external_data: dict[str, str]  # the SHA-256 of each file of weights


class PartRecord(FileRecord):
    device: Literal["dla", "gpu", "cpu"]
    inputs: list[str]
    outputs: list[str]


class PassRecord(_Record):
    name: str


class CheckRecord(_Record):
    passes: list[str]
    tolerance: float
    errors: dict[str, float]
    own_rounding: dict[str, float] = {}
    choices: dict[str, dict[str, int]] = {}


class VerificationRecord(_Record):
    verified: bool
    verdict: str | None = None
    data: str | None = None
    samples: int = 0
    provider: str | None = None
    checks: list[CheckRecord] = []
    left_out: list[str] = []
    unproven_outputs: dict[str, str] = {}
    chosen_outputs: list[str] = []


class EstimateRecord(_Record):
    latency_ms: float
    range: list[float]
    gpu_ms: float
    cpu_ms: float = 0
    loadables: int


class LatencyRecord(EstimateRecord):
    gpu_only_ms: float
    gpu_only_range: list[float]
    estimated: bool
    fitted: bool
    module: str
    dla_mhz: float
    precision: str
    raw: EstimateRecord | None = None


class PlacementRecord(_Record):
    predicted: bool
    target: str


class BuildRecord(_Record):
    gpu_nodes: list[str]
    fp32_nodes: list[str]
    cpu_nodes: list[str] = []
    int8_nodes: list[str] = []
    fp16_nodes: list[str] = []
    cache_sha256: str | None = None
    options: dict[str, Any] = {}
    halves: list[str] = []
    shared: dict[str, str] = {}
    engines: list[dict[str, Any]] = []


class SimulationRecord(_Record):
    simulated: bool
    data: str
    samples: int
    goal: dict[str, float]
    snr: dict[str, float]


class Int8Record(_Record):
    explicit: bool
    mac_share: float
    fp16: dict[str, str]
    simulation: SimulationRecord | None


class GoldenRecord(_Record):
    command: str
    chosen_outputs: list[str] = []


class CameraRecord(_Record):
    input: str
    order: Literal["rgb", "bgr"]
    shape: list[int]
    resize: dict[str, Any]  # what remains for the application, in the keys of the preprocessing
    folded: dict[str, Any]  # what the model does by itself
    packing_nodes: list[str]
    packed: dict[str, Any] | None = None  # the bytes that the application writes, if the parts take packed pixels


class BoardRecord(_Record):
    """What a board showed of the final build of a run with `on`."""

    description: str
    model: str | None
    jetpack: str | None
    tensorrt: str | None
    power_mode: str | None
    measured_ms: float | None  # of all the engines, without any CPU part
    estimated_ms: float | None  # of the same
    timed_as_engines: bool  # the results are loadables, so engines of the same layers were run
    placement_seen: bool
    lost_nodes: list[str]  # planned for the DLA, and built for the GPU
    error: float | None  # the largest against the simulation, if the outputs were compared


class Manifest(_Record):
    format_version: Literal[1]
    latency: LatencyRecord | None = None
    source: FileRecord
    pipeline: dict[str, Any]
    tools: dict[str, str]
    passes: list[PassRecord]
    verification: VerificationRecord
    placement: PlacementRecord
    build: BuildRecord
    weights: list[dict[str, Any]] = []
    int8: Int8Record | None = None
    io: dict[str, Any] | None = None
    camera: list[CameraRecord] = []
    frozen: dict[str, Any] | None = None
    checkpoints: dict[str, str] = {}
    target: dict[str, Any] | None = None  # as a target file has it, unless the target comes with the package
    golden: GoldenRecord | None = None
    engine: dict[str, str] | None = None
    board: BoardRecord | None = None
    companions: dict[str, str] = {}  # the SHA-256 of each, by its suffix
    output: FileRecord
    parts: list[PartRecord] = []

    @classmethod
    def beside(cls, model: Path) -> Manifest | None:
        """Reads the manifest beside a model. Returns None if there is none, and raises if it is damaged."""
        path = manifest_path(model)
        try:
            content = json.loads(path.read_bytes())
            if isinstance(content, dict) and content.get("format_version", FORMAT_VERSION) != FORMAT_VERSION:
                version = f"format version {content['format_version']}"
                raise SurgeryError(f"{path} has {version}, which this release cannot read. Upgrade dla-surgery.")
            return cls.model_validate(content)
        except FileNotFoundError:
            return None
        except (OSError, ValueError, RecursionError) as problem:
            raise unreadable(path, problem) from None

    @classmethod
    def if_readable(cls, model: Path) -> Manifest | None:
        """As `beside`, for a caller that can do without a damaged manifest."""
        with contextlib.suppress(SurgeryError):
            return cls.beside(model)
        return None

    def given_engine(self, model: Path) -> Path | None:
        """Returns where the pipeline's own build puts the engine of `model`, if the pipeline names a path."""
        build = self.pipeline.get("build")
        given = build.get("engine") if isinstance(build, dict) else None
        return Path(os.path.normpath(model.parent / str(given))) if given else None

    def encode(self) -> bytes:
        return json.dumps(self.model_dump(exclude_unset=True), indent=1, default=repr).encode() + b"\n"


def unreadable(path: Path, problem: Exception) -> SurgeryError:
    why = brief(problem)
    if isinstance(problem, ValidationError):
        error = problem.errors()[0]
        key = ".".join(map(str, error["loc"])) or "content"
        why = f"it has no '{key}'" if error["type"] == "missing" else f"its '{key}' is not valid"
    return SurgeryError(f"Cannot read the manifest {path}: {why}. {COPY_BOTH}")


def earlier_parts(model: Path) -> list[WrittenFile]:
    """Returns the parts and companions that the manifest beside a model lists, each with its SHA-256."""
    if (manifest := Manifest.if_readable(model)) is None:
        return []
    hashes = {cache_path(model): manifest.build.cache_sha256}
    hashes |= {part_path(model, index, part.device): part.sha256 for index, part in enumerate(manifest.parts)}
    hashes |= {beside(model, suffix): manifest.companions.get(suffix) for suffix in COMPANIONS}
    return [(path, sha256) for path, sha256 in hashes.items() if sha256 is not None]


def originals_of(model: Path) -> dict[Path, str]:
    """Returns the files that a model was converted from, as its manifest says, each with the SHA-256 that it had."""
    if (manifest := Manifest.if_readable(model)) is None:
        return {}
    source, path = manifest.source, Path(os.path.normpath(model.parent / manifest.source.path))
    return {path: source.sha256} | {path.parent / name: own for name, own in source.external_data.items()}
