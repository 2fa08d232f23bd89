"""Opens an ONNX Runtime session that runs a model snapshot exactly as written, with no graph optimization."""

from __future__ import annotations

import contextlib
import functools
import importlib
import os
import platform
import subprocess
import sys
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from surgery.errors import SurgeryError, brief
from surgery.graph import wire
from surgery.graph.constants import Array, read
from surgery.graph.scratch import scratch_copy
from surgery.graph.snapshot import Snapshot

CPU, CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
AT_ONCE = 2  # concurrent runs of a busy session. One alone idles cores in small layers and while results are read
_IN_MEMORY = 2**24  # bytes; a larger model goes through a file, which ONNX Runtime maps instead of copying
_ALWAYS_FED = 2**30  # bytes; weights up to this size are fed as inputs without a check of the memory limit
_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
_FED = (onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16)
_FLOATS = {"tensor(float)": np.float32, "tensor(double)": np.float64}
_SAFE_IR = 10  # later IR versions only add types, and ONNX Runtime rejects a version newer than it knows


class RunError(SurgeryError):
    """ONNX Runtime could not load or run a model. The message is ONNX Runtime's."""


def import_onnxruntime() -> Any:
    """Imports ONNX Runtime on first use, as the import can abort on a Jetson and most commands run no model."""
    if "onnxruntime" not in sys.modules and platform.machine() == "aarch64" and (crash := _import_crash()):
        raise SurgeryError(
            f"ONNX Runtime crashes as it is imported on this board ({crash}). Turn every CPU core on with "
            "'sudo nvpmodel -m 0', or install another release of onnxruntime. Or convert on a PC, and build from "
            "there with --on."
        )
    return importlib.import_module("onnxruntime")


@functools.cache
def _import_crash() -> str | None:
    """Tries the import in a subprocess, since Python cannot catch an abort. Returns its last message if it crashed."""
    trial = f"import os, sys; sys.path[:] = {list(map(str, sys.path))!r}; import onnxruntime; os._exit(0)"
    done = subprocess.run([sys.executable, "-c", trial], stdin=subprocess.DEVNULL, capture_output=True, check=False)
    said = done.stderr.decode(errors="replace").strip().splitlines()
    return None if done.returncode >= 0 else brief(RuntimeError(said[-1] if said else f"signal {-done.returncode}"))


def providers() -> list[Any]:
    """Returns the execution providers: CUDA without TF32 where it is installed, and then the CPU."""
    return [(CUDA, {"use_tf32": "0"}), CPU] if CUDA in import_onnxruntime().get_available_providers() else [CPU]


def _threads(*, tiny: bool, busy: bool) -> int:
    if tiny:
        return 1
    if not busy:
        return 0  # ONNX Runtime's own choice
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(cores - AT_ONCE + 1, 1)  # each calling thread computes too


def _options(*, tiny: bool, busy: bool) -> Any:
    ort = import_onnxruntime()
    options = ort.SessionOptions()
    options.intra_op_num_threads = _threads(tiny=tiny, busy=busy)
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.execution_order = ort.ExecutionOrder.PRIORITY_BASED  # file order, so that probes free tensors early
    options.enable_cpu_mem_arena = busy
    options.enable_mem_pattern = not busy  # each run would take a block of its own, beside the arena
    options.log_severity_level = 4
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    return options


class OrtSession:
    def __init__(
        self, model: bytes | Path, *, tiny: bool = False, busy: bool = False, weights: Mapping[str, Array] | None = None
    ) -> None:
        ort = import_onnxruntime()
        with _translated():
            self._session = ort.InferenceSession(model, _options(tiny=tiny, busy=busy), [CPU] if tiny else providers())
        self.provider: str = self._session.get_providers()[0]
        self._running = ort.RunOptions()
        self._running.log_severity_level = 4
        self._weights = dict(weights or {})
        inputs = (item for item in self._session.get_inputs() if item.name not in self._weights)
        self._inputs = {item.name: _FLOATS.get(item.type) for item in inputs}
        self._outputs = [item.name for item in self._session.get_outputs()]

    def run(self, feeds: Mapping[str, Array]) -> dict[str, Any]:
        """Runs one sample. Float arrays are cast to the inputs' types, which a conversion may have changed."""
        feeds = dict(feeds)  # this may load the sample, and an error in that must not become a RunError
        with _translated():
            typed = {name: np.asarray(feeds[name], dtype) for name, dtype in self._inputs.items()}
            results = self._session.run(self._outputs, typed | self._weights, self._running)
        return dict(zip(self._outputs, results, strict=True))

    def close(self) -> None:
        """Ends the runs that other threads have in flight. Otherwise the process would wait for them after Ctrl-C."""
        self._running.terminate = True


@contextlib.contextmanager
def open_session(
    snapshot: Snapshot, *, tiny: bool = False, busy: bool = False, few: bool = False
) -> Iterator[OrtSession]:
    """Starts a session, which takes over the snapshot's message.

    A `tiny` session uses one CPU thread. A `busy` one keeps a memory arena, and has threads for AT_ONCE concurrent
    runs. A session for a `few` runs is fed its weights as inputs, so it starts without copying or packing them.
    """
    with_safe_ir_version(snapshot)
    size = sum(tensor.nbytes for tensor in snapshot.tensors)
    feed = few and (size <= _ALWAYS_FED or size <= _memory() / 4) and providers() == [CPU]
    weights = _as_inputs(snapshot) if feed else {}
    with contextlib.ExitStack() as stack:
        model: bytes | Path
        if size - sum(array.nbytes for array in weights.values()) > _IN_MEMORY:
            model = stack.enter_context(scratch_copy(snapshot))
        elif len(snapshot.tensors) > len(weights):
            model = b"".join(wire.chunks(wire.inline(snapshot)))
        else:
            model = snapshot.proto.SerializeToString()
        yield stack.enter_context(contextlib.closing(OrtSession(model, tiny=tiny, busy=busy, weights=weights)))


def with_safe_ir_version(snapshot: Snapshot) -> Snapshot:
    """Gives the snapshot's own message an IR version that ONNX Runtime accepts."""
    snapshot.proto.ir_version = min(max(snapshot.proto.ir_version, 4), _SAFE_IR)
    return snapshot


def _memory() -> int:
    """Returns the bytes that this process may use, or 0 if unknown. Fed weights cannot be paged out as a file can."""
    if sys.platform != "linux":
        return 0
    import resource

    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    limits += [resource.getrlimit(each)[0] for each in (resource.RLIMIT_AS, resource.RLIMIT_DATA)]
    for path in _CONTAINER_LIMITS:
        with contextlib.suppress(OSError, ValueError):  # absent, or "max"
            limits.append(int(Path(path).read_text()))
    return min(each for each in limits if each > 0)


def _as_inputs(snapshot: Snapshot) -> dict[str, Array]:
    """Turns the large float initializers in the snapshot's message into graph inputs. Returns their arrays."""
    graph, fed = snapshot.proto.graph, {}
    for index in reversed(range(len(graph.initializer))):
        own = graph.initializer[index]
        if own.data_type in _FED and (tensor := snapshot.held(own)) is not None:
            graph.input.append(onnx.helper.make_tensor_value_info(own.name, own.data_type, own.dims))
            fed[own.name] = tensor
            del graph.initializer[index]
    with ThreadPoolExecutor(AT_ONCE) as pool:  # most are lazy, and are computed here
        return dict(zip(fed, pool.map(read, fed.values()), strict=True))


@contextlib.contextmanager
def _translated() -> Iterator[None]:
    try:
        yield
    except Exception as problem:  # ONNX Runtime's exceptions share no base of their own
        raise RunError(brief(problem)) from None
