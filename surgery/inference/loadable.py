"""Runs a standalone loadable through cuDLA, in hybrid mode: on a CUDA stream, and with no GPU kernel."""

from __future__ import annotations

import contextlib
from pathlib import Path
from typing import Any, Mapping, Sequence

from ..errors import SurgeryError
from .buffers import Buffer, Stream
from .cudla import Cudla
from .deployment import Stage, Tensor, describe
from .engine_files import REBUILD, check_tensor_names, mismatch

LONGEST_NAME = 80  # bytes of a tensor's name that cuDLA keeps
_HYBRID = 0
_DTYPES = {2: "float16", 4: "int8"}


class Loadable:
    def __init__(
        self, cudla: Cudla, stage: Stage, path: Path, content: bytes, core: int,
        buffers: Mapping[str, Buffer], stream: Stream,
    ) -> None:  # fmt: skip
        self._cudla, self._path, self._stream = cudla, path, stream
        self._content = content  # cuDLA may read it until the module is unloaded
        with contextlib.ExitStack() as stack:
            self._device = device = cudla.call("create_device", core, _HYBRID)
            stack.callback(cudla.call, "destroy_device", device)
            fix = f"{path} must be built with this board's JetPack, and a core holds only so many loadables. {REBUILD}"
            module = cudla.call("module_load_from_memory", device, content, len(content), 0, fix=fix)
            stack.callback(cudla.call, "module_unload", module, 0)
            sides, expected = [], {"takes": stage.inputs, "gives": stage.outputs}
            for (verb, tensors), found in zip(expected.items(), cudla.descriptors(module)):
                registered = []
                for descriptor, tensor in zip(found, self._in_order(verb, found, tensors)):
                    buffer = buffers[tensor.name]
                    self._check_tensor(descriptor, buffer)
                    registered.append(cudla.call("mem_register", device, buffer.address, descriptor.size_, 0))
                    stack.callback(cudla.call, "mem_unregister", device, registered[-1])
                sides.append(registered)
            self._task = cudla.task(module, *sides)
            self._resources = stack.pop_all()

    def _in_order(self, verb: str, descriptors: Sequence[Any], tensors: Sequence[Tensor]) -> list[Tensor]:
        """Returns the tensors in the order of their descriptors, which need not be the model's."""
        by_name = {each.name.encode()[:LONGEST_NAME].decode(errors="ignore"): each for each in tensors}
        if len(by_name) < len(tensors):
            raise SurgeryError(
                f"cuDLA keeps {LONGEST_NAME} bytes of a name, so it cannot tell two tensors of {self._path.name} "
                "apart. Give them shorter names in the original model, and convert it again."
            )
        check_tensor_names(self._path, verb, [each.name for each in descriptors], by_name)
        return [by_name[each.name] for each in descriptors]

    def _check_tensor(self, descriptor: Any, buffer: Buffer) -> None:
        tensor, size = buffer.tensor, len(buffer.packed.memory)
        shape, dtype = (descriptor.n, descriptor.c, descriptor.h, descriptor.w), _DTYPES.get(descriptor.data_type)
        if (dtype, shape) != (tensor.dtype, tensor.shape):
            raise mismatch(self._path, tensor, describe(dtype or "another type", shape))
        if descriptor.size_ != size:
            raise mismatch(self._path, tensor, f"{descriptor.size_} bytes, not {size}")

    def launch(self) -> None:
        self._cudla.call("submit_task", self._device, self._task, 1, self._stream.handle, 0)

    def check(self) -> None:
        if status := int(self._cudla.call("get_last_error", self._device)):
            raise SurgeryError(
                f"The DLA failed to run {self._path.name}, with cuDLA's status {status:#x}. See the kernel's log, "
                "with dmesg."
            )

    def close(self) -> None:
        self._resources.close()
