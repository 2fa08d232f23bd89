"""The session, which takes and gives the original model's tensors, whatever parts and formats lie between."""

from __future__ import annotations

import contextlib
import functools
import os
import threading
import weakref
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, Any, Mapping, Sequence, TypeVar

import numpy as np

from ..errors import SurgeryError, brief, listing, suggest
from .buffers import Buffer, Engine, Stream
from .chain import Chain, Step, steps_of
from .cuda import NoHardwareError
from .deployment import Deployment, Stage
from .feeds import check_states, checked_cores, checked_feeds
from .hardware import Hardware, is_a_jetson
from .onnx_runtime import OnnxModel, SimulatedEngine, in_its_form, needs_tensorrt
from .steps import CLOSED, ChainPool, CpuStep

if TYPE_CHECKING:
    from .packing import Array

    PathLike = str | os.PathLike[str]

BACKENDS = AUTO, HARDWARE, ONNX_RUNTIME = "auto", "hardware", "onnxruntime"
DEPLOYMENT = "deployment.json"
_Self = TypeVar("_Self", bound="Session")


class Session:
    """Runs a converted model. `path` is the folder of an export's model files.

    backend:    "hardware" runs the engines, and "onnxruntime" simulates them. "auto" is the hardware on a Jetson, or
                if the engines are built and this machine can run them.
    dla_cores:  a DLA core, or several among which submitted frames are shared. By default, the conversion's.
    engines:    the engines and loadables in running order, if they are not where the build script puts them.
    states:     for each input that is fed back, the output that it comes from. A state starts as zeros.
    rounding:   whether ONNX Runtime packs the tensors, and simulates the FP16 or INT8 rounding of every layer.
    """

    def __init__(
        self, path: PathLike, *, backend: str = AUTO, dla_cores: int | Sequence[int] | None = None,
        engines: PathLike | Sequence[PathLike] | None = None, states: Mapping[str, str] | None = None,
        rounding: bool = True,
    ) -> None:  # fmt: skip
        if backend not in BACKENDS:
            raise SurgeryError(f"{backend!r} is not a back end. {suggest(str(backend), BACKENDS)}")
        if engines is not None and backend == ONNX_RUNTIME:
            raise SurgeryError("ONNX Runtime runs the model, and not its engines. Leave one of the two out.")
        self._folder, self._deployment = self._load(path)
        deployment, self._states = self._deployment, dict(states or {})
        self.inputs = {each.name: each for each in deployment.inputs}
        outputs = {each.name: each for each in deployment.outputs}
        check_states(self._states, self.inputs, outputs)
        self.outputs = {name: each for name, each in outputs.items() if name not in self._states.values()}
        self._cores = checked_cores(deployment.dla_core if dla_cores is None else dla_cores)
        if self._states and len(self._cores) > 1:
            raise SurgeryError("With states, each frame waits for the one before it. Give one DLA core.")
        self._rounding, self._why_simulated = rounding, ""
        self._steps: list[CpuStep | ChainPool] = []
        with contextlib.ExitStack() as stack:
            self._hardware = self._find_hardware(backend, engines)
            if self._hardware is not None:
                stack.callback(self._hardware.close)
            steps = steps_of(
                deployment.stages, self.outputs, self._states, packed=rounding or self._hardware is not None
            )
            for step in steps:
                self._start(step, stack)
            self._on_device = {state for step in steps for state in step.feedback}
            # One frame for each core of each step, and one more that the caller prepares or reads.
            self.frames_in_flight = 1 if self._states else len(self._cores) * len(steps) + 1
            self._workers = ThreadPoolExecutor(self.frames_in_flight, "session")
            self._release = weakref.finalize(self, stack.pop_all().close)
        self._loaded()
        self._places = threading.Semaphore(self.frames_in_flight)
        self._state: dict[str, Array] = self._zeros()  # what the next frame must be given

    def _load(self, path: PathLike) -> tuple[Path, Deployment]:
        folder = Path(path).expanduser().absolute()
        return folder, Deployment.read(folder / DEPLOYMENT)

    def _loaded(self) -> None:
        """Lets a subclass release what it needed only for loading, such as the models' weights."""

    def _open_model(self, stage: Stage, *, rounding: bool) -> OnnxModel:
        if stage.engine is not None and stage.simulation is None:
            raise needs_tensorrt(stage)
        name = stage.simulation if rounding and stage.simulation else stage.model
        return OnnxModel(stage, self._folder / name, as_written=rounding)

    def _find_hardware(self, backend: str, engines: PathLike | Sequence[PathLike] | None) -> Hardware | None:
        stages = self._deployment.built_stages
        paths = [self._folder / str(stage.engine) for stage in stages]
        if engines is not None:
            given = [engines] if isinstance(engines, (str, os.PathLike)) else engines
            if len(given) != len(paths):
                own = listing(path.name for path in paths) or "no engine"
                raise SurgeryError(f"The model runs as {own}, but {len(given)} are named. Name each, in that order.")
            paths = [Path(each).expanduser() for each in given]
        is_certain = backend == HARDWARE or engines is not None or is_a_jetson()
        if backend == ONNX_RUNTIME or not stages:
            self._why_simulated = "That back end was asked for." if stages else "Every part is for the CPU."
            return None
        if not is_certain and (missing := [path.name for path in paths if not path.exists()]):
            self._why_simulated = f"This is not a Jetson, and {missing[0]} is not built."
            return None
        try:
            return Hardware(dict(zip(stages, paths)), self._cores, named=engines is not None)
        except NoHardwareError as problem:
            if is_certain:
                raise SurgeryError(f"{problem} To simulate the model instead, ask for '{ONNX_RUNTIME}'.") from None
            self._why_simulated = f"This machine cannot run the engines: {brief(problem)}."
            return None

    def _start(self, step: Step, stack: contextlib.ExitStack) -> None:
        pixels = [name for name in self._deployment.packed_pixels.values() if name in step.inputs]
        if step.on_the_cpu:
            model = self._open_model(step.stages[0], rounding=False)
            own = CpuStep(model, [step.tensors[name] for name in pixels])
            self._steps.append(stack.enter_context(contextlib.closing(own)))
            return
        self._steps.append(pool := stack.enter_context(contextlib.closing(ChainPool())))
        hardware, models = self._hardware, {}

        def simulate(stage: Stage, buffers: Mapping[str, Buffer], _: Stream) -> Engine:
            if stage not in models:
                models[stage] = self._open_model(stage, rounding=True)
            return SimulatedEngine(stage, buffers, models[stage])

        for core in self._cores:
            if hardware is None:
                pool.add(Chain(step, Stream(), simulate, pixels))
            else:
                pool.add(Chain(step, hardware.stream(), functools.partial(hardware.load, core), pixels))

    @property
    def backend(self) -> str:
        """The back end in use: "hardware" or "onnxruntime"."""
        return ONNX_RUNTIME if self._hardware is None else HARDWARE

    def __str__(self) -> str:
        """Says in a sentence what runs where."""
        if self._hardware is None:
            how = "with the hardware's rounding simulated" if self._rounding else "with rounding off"
            return f"{self._deployment.name} runs in ONNX Runtime on the CPU, {how}. {self._why_simulated}"
        cores = f"DLA core{'s' * (len(self._cores) > 1)} {' and '.join(map(str, self._cores))}"
        devices, places = {"dla": cores, "gpu": "the GPU", "cpu": "the CPU"}, []
        for stage in self._deployment.stages:
            library = "ONNX Runtime" if stage.engine is None else self._hardware.library_of(stage)
            places.append(f"{stage.model} in {library} on {devices[stage.device]}")
        return f"The hardware runs {', then '.join(places)}."

    def run(self, feeds: Mapping[str, Any]) -> dict[str, Array]:
        """Runs one frame, and returns new arrays. Several threads may call it at once."""
        if self._states:
            return self.wait(self.submit(feeds))
        return self._run(checked_feeds(feeds, self.inputs, self._states))

    def submit(self, feeds: Mapping[str, Any]) -> Future[dict[str, Array]]:
        """Starts a frame on a copy of the arrays. It waits only while `frames_in_flight` others are unfinished."""
        values = {name: array.copy() for name, array in checked_feeds(feeds, self.inputs, self._states).items()}
        self._places.acquire()
        try:
            frame = self._workers.submit(self._run, values)
        except RuntimeError:
            self._places.release()
            raise SurgeryError(CLOSED) from None
        frame.add_done_callback(lambda _, places=self._places: places.release())  # type: ignore[misc]
        return frame

    def wait(self, frame: Future[dict[str, Array]]) -> dict[str, Array]:
        """Returns the outputs of a submitted frame, or raises its error."""
        return frame.result()

    def reset(self) -> None:
        """Sets the states back to zeros, after the frames that were submitted."""
        if self._states:
            with self._places:
                self._state = self._zeros()

    def _zeros(self) -> dict[str, Array]:
        return {name: np.zeros(self.inputs[name].shape or (), self.inputs[name].dtype) for name in self._states}

    def _run(self, feeds: Mapping[str, Array]) -> dict[str, Array]:
        values = {**self._state, **feeds}
        values.update({tensor: values[name] for name, tensor in self._deployment.packed_pixels.items()})
        for step in self._steps:
            values.update(step.run(values))
        self._state = {state: values[source] for state, source in self._states.items() if state not in self._on_device}
        return {name: in_its_form(values[name], tensor) for name, tensor in self.outputs.items()}

    def close(self) -> None:
        """Waits for the submitted frames, and frees every engine and buffer."""
        self._workers.shutdown()
        self._release()

    def __enter__(self: _Self) -> _Self:  # noqa: PYI019  (typing.Self needs Python 3.11)
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
