"""Runs consecutive engines that hand their buffers to each other, with no copy through the host."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Callable, Collection, Mapping, Sequence

from .buffers import Buffer, Engine, Stream
from .deployment import Stage, Tensor
from .pixels import write_frames

if TYPE_CHECKING:
    from .packing import Array

    Loader = Callable[[Stage, Mapping[str, Buffer], Stream], Engine]


@dataclass
class Step:
    """A model that ONNX Runtime runs on plain arrays, or a chain of engines."""

    stages: list[Stage]
    on_the_cpu: bool
    results: list[str] = field(default_factory=list)  # the outputs that a later step or the caller reads
    feedback: dict[str, str] = field(default_factory=dict)  # the states that stay on the device: output by input

    @property
    def tensors(self) -> dict[str, Tensor]:
        return {each.name: each for stage in self.stages for each in (*stage.inputs, *stage.outputs)}

    @property
    def inputs(self) -> list[str]:
        made = {each.name for stage in self.stages for each in stage.outputs}
        first = {each.name for each in self.stages[0].inputs}  # a model may hand an input on as an output
        read = (each.name for stage in self.stages for each in stage.inputs)
        return [name for name in dict.fromkeys(read) if name in first or name not in made]


def steps_of(
    stages: Sequence[Stage], outputs: Collection[str], states: Mapping[str, str], *, packed: bool = True
) -> list[Step]:
    """Groups the stages. A chain ends at a CPU part, and where an engine takes a tensor in another format.

    Unless the tensors are to be `packed`, every stage is treated as a CPU part.
    """
    steps: list[Step] = []
    for stage in stages:
        on_the_cpu = stage.engine is None or not packed
        known = steps[-1].tensors if steps and not on_the_cpu and not steps[-1].on_the_cpu else None
        if known is not None and all(known.get(each.name, each) == each for each in stage.inputs):
            steps[-1].stages.append(stage)
        else:
            steps.append(Step([stage], on_the_cpu))
    for step in steps:
        tensors, elsewhere = step.tensors, {name for other in steps if other is not step for name in other.inputs}
        made = [each.name for stage in step.stages for each in stage.outputs]
        for state, source in states.items():
            is_local = state in step.inputs and source in made and state not in (*elsewhere, *outputs, source)
            is_alike = is_local and replace(tensors[source], name=state) == tensors[state]
            if is_alike and tensors[state].static_shape and not step.on_the_cpu:
                step.feedback[state] = source
        carried = [source for state, source in states.items() if state not in step.feedback]
        step.results = [name for name in made if name in (*outputs, *elsewhere, *carried)]
    return steps


class Chain:
    """A step's engines, loaded on one DLA core, with their stream and buffers. It runs one frame at a time."""

    def __init__(self, step: Step, stream: Stream, load: Loader, pixels: Collection[str]) -> None:
        self._step, self._inputs, self._stream, self._pixels = step, step.inputs, stream, pixels
        self._buffers: dict[str, Buffer] = {}
        self._engines: list[Engine] = []
        with contextlib.ExitStack() as stack:
            stack.callback(stream.close)
            for name, tensor in step.tensors.items():
                self._buffers[name] = stack.enter_context(contextlib.closing(Buffer(tensor, stream)))
            for stage in step.stages:
                self._engines.append(stack.enter_context(contextlib.closing(load(stage, self._buffers, stream))))
            self._resources = stack.pop_all()

    def run(self, values: Mapping[str, Array]) -> dict[str, Array]:
        """A state that stays on the device keeps its value, unless `values` has a new one."""
        stream, buffers = self._stream, self._buffers
        stream.enter()
        try:
            for name in (name for name in self._inputs if name in values):
                self._write(buffers[name], values[name])
            for engine in self._engines:
                engine.launch()
            for name in self._step.results:
                stream.download(buffers[name])
            for state, source in self._step.feedback.items():
                stream.copy(buffers[source], buffers[state])
        finally:
            stream.synchronize()  # after a failure too, as the next frame reuses the buffers
        for engine in self._engines:
            engine.check()
        return {name: buffers[name].packed.read() for name in self._step.results}

    def _write(self, buffer: Buffer, array: Array) -> None:
        if buffer.tensor.static_shape is None:
            buffer.resize(array.shape)
        if buffer.tensor.name in self._pixels:
            write_frames(buffer.packed, array)
        else:
            buffer.packed.write(array)
        self._stream.upload(buffer)

    def close(self) -> None:
        self._stream.enter()
        self._resources.close()
