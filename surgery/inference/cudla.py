"""cuDLA's calls for hybrid mode, under the names that NVIDIA's Python bindings give them.

Those bindings need CUDA 13, which is JetPack 7. On JetPack 5 and 6, the same calls go through ctypes.
"""

from __future__ import annotations

import contextlib
import ctypes
from typing import Any, Sequence

from ..errors import SurgeryError, brief
from .cuda import NoHardwareError, first_module

LIBRARY = "libcudla.so.1"
_COUNTS, _DESCRIPTORS = (0, 1), (2, 3)  # the values of cudlaModuleAttributeType for the inputs and the outputs
_POINTER, _U32, _U64 = ctypes.c_void_p, ctypes.c_uint32, ctypes.c_uint64


class _Descriptor(ctypes.Structure):
    _fields_ = (
        ("raw_name", ctypes.c_char * 81),
        *((key, _U64) for key in ("size_", "n", "c", "h", "w")),
        *((key, ctypes.c_uint8) for key in ("data_format", "data_type", "category", "pixel_format", "pixel_mapping")),
        ("stride", _U32 * 8),
    )

    @property
    def name(self) -> str:
        return bytes(self.raw_name).decode(errors="ignore")  # cuDLA may have cut a character in two


class _Task(ctypes.Structure):
    _fields_ = (
        ("module", _POINTER),
        ("outputs", ctypes.POINTER(_POINTER)),
        ("output_count", _U32),
        ("input_count", _U32),
        ("inputs", ctypes.POINTER(_POINTER)),
        ("wait_events", _POINTER),
        ("signal_events", _POINTER),
    )


class _ThroughCtypes:
    def __init__(self) -> None:
        self._library = ctypes.CDLL(LIBRARY)

    def _call(self, name: str, *arguments: Any) -> None:
        if status := getattr(self._library, name)(*arguments):
            raise RuntimeError(f"status {status:#x}")

    def device_get_count(self) -> int:
        self._call("cudlaDeviceGetCount", ctypes.byref(count := _U64()))
        return count.value

    def create_device(self, core: int, flags: int) -> int:
        self._call("cudlaCreateDevice", _U64(core), ctypes.byref(device := _POINTER()), flags)
        return device.value or 0

    def module_load_from_memory(self, device: int, content: bytes, size: int, flags: int) -> int:
        module = _POINTER()
        self._call("cudlaModuleLoadFromMemory", _POINTER(device), content, _U64(size), ctypes.byref(module), flags)
        return module.value or 0

    def module_get_attributes(self, module: int, kind: int) -> list[_Descriptor]:
        attribute = (_U32 * 2)()  # a union of a count and a pointer
        self._call("cudlaModuleGetAttributes", _POINTER(module), _COUNTS[_DESCRIPTORS.index(kind)], attribute)
        found = (_Descriptor * attribute[0])()
        self._call("cudlaModuleGetAttributes", _POINTER(module), kind, ctypes.byref(ctypes.pointer(found)))
        return list(found)

    def mem_register(self, device: int, address: int, size: int, flags: int) -> int:
        registered = _POINTER()
        self._call("cudlaMemRegister", _POINTER(device), _POINTER(address), _U64(size), ctypes.byref(registered), flags)
        return registered.value or 0

    def submit_task(self, device: int, task: _Task, count: int, stream: int, flags: int) -> None:
        self._call("cudlaSubmitTask", _POINTER(device), ctypes.byref(task), count, _POINTER(stream), flags)

    def get_last_error(self, device: int) -> int:
        return int(self._library.cudlaGetLastError(_POINTER(device)))

    def mem_unregister(self, device: int, registered: int) -> None:
        self._call("cudlaMemUnregister", _POINTER(device), _POINTER(registered))

    def module_unload(self, module: int, flags: int) -> None:
        self._call("cudlaModuleUnload", _POINTER(module), flags)

    def destroy_device(self, device: int) -> None:
        self._call("cudlaDestroyDevice", _POINTER(device))


class Cudla:
    name = "cuDLA"

    def __init__(self) -> None:
        try:
            self._bindings = first_module("cuda.bindings.cudla") or _ThroughCtypes()
        except OSError as problem:
            raise NoHardwareError(f"Cannot load cuDLA: {brief(problem)}. JetPack has it as libcudla.") from None

    def call(self, name: str, *arguments: Any, fix: str = "See the kernel's log, with dmesg.") -> Any:
        try:
            return getattr(self._bindings, name)(*arguments)
        except Exception as problem:  # NVIDIA's bindings have several kinds, which share no base
            raise SurgeryError(f"cuDLA's {name} failed: {brief(problem)}. {fix}") from None

    def dla_cores(self) -> int:
        with contextlib.suppress(SurgeryError):  # it fails where there is no DLA
            return int(self.call("device_get_count"))
        return 0

    def descriptors(self, module: int) -> list[Any]:
        """Returns those of the inputs, and those of the outputs."""
        return [self.call("module_get_attributes", module, kind) for kind in _DESCRIPTORS]

    def task(self, module: int, inputs: Sequence[int], outputs: Sequence[int]) -> Any:
        if isinstance(self._bindings, _ThroughCtypes):
            given, made = ((_POINTER * len(side))(*side) for side in (inputs, outputs))
            return _Task(module, made, len(made), len(given), given)
        task = self._bindings.Task()
        task.module_handle, task.input_tensor, task.output_tensor = module, list(inputs), list(outputs)
        task.wait_events = task.signal_events = 0
        return task
