"""What a build's log or its exported layers state, under TensorRT's own names. Nothing here is inferred."""

from __future__ import annotations

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Timing:
    """trtexec's own summary of a run on the board."""

    throughput_qps: float | None = None
    median_latency_ms: float | None = None
    median_compute_ms: float | None = None


@dataclass(frozen=True)
class EngineLayer:
    name: str
    kind: str  # "DLA" for a loadable; empty where the export was not detailed
    nodes: tuple[str, ...] = ()  # where the export names them


@dataclass
class Record:
    tensorrt: str | None = None
    device: str | None = None
    memory_mib: int | None = None  # of the device
    command: str | None = None
    passed: bool | None = None  # None if the log does not say
    use_dla: bool | None = None
    verbose: bool = False
    exported: bool = False  # it is layer JSON, not a log
    earlier_builds: int = 0  # in the same file
    ops: dict[str, str] = field(default_factory=dict)  # by node, as the parser met them
    constants: set[str] = field(default_factory=set)
    gpu_reasons: dict[str, str] = field(default_factory=dict)  # by layer, in the log's order
    unsupported: dict[str, str] = field(default_factory=dict)  # by layer, the lines that say so
    uncompiled: dict[str, str] = field(default_factory=dict)  # the same by subgraph
    owners: dict[str, str] = field(default_factory=dict)  # by layer, the node that the parser made it for
    cap: int | None = None  # the limit on loadables, if the build reached it
    has_lists: bool = False  # the log lists both the DLA layers and the GPU layers
    listed_on_dla: list[str] = field(default_factory=list)  # loadables before TensorRT 10, then candidate layers
    listed_on_gpu: list[str] = field(default_factory=list)
    offloaded: dict[str, dict[str, str]] = field(default_factory=dict)  # by loadable, each layer's precision
    kept: int | None = None  # the number of loadables, as the summary gives it
    engine: list[EngineLayer] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)
    warnings: dict[str, None] = field(default_factory=dict)  # those that are not a layer's reason, each once
    timing: Timing | None = None
