"""Applies a build plan to TensorRT's network and config, as trtexec does with the same plan's flags."""

from __future__ import annotations

from typing import Any

from surgery.deploy.plan import BuildPlan
from surgery.graph.scales import LEVELS

_POOLS = {
    "dla_sram": "DLA_MANAGED_SRAM", "dla_local_dram": "DLA_LOCAL_DRAM", "dla_global_dram": "DLA_GLOBAL_DRAM",
    "workspace": "WORKSPACE",
}  # fmt: skip
_TYPES = {"fp32": "float32", "fp16": "float16", "int8": "int8"}  # the only ones that a binding can change to


def configure(trt: Any, builder: Any, network: Any, config: Any, plan: BuildPlan, *, typed: bool) -> None:
    if not typed:
        configure_precision(trt, network, config, plan)
    if plan.use_dla:
        configure_dla(trt, network, config, plan)
    configure_bindings(trt, network, plan)
    for pool, size in plan.pools.items():
        config.set_memory_pool_limit(getattr(trt.MemoryPoolType, _POOLS[pool]), size)
    if plan.sparsity:
        config.set_flag(trt.BuilderFlag.SPARSE_WEIGHTS)
    if plan.profile:
        profile = builder.create_optimization_profile()
        for name, sizes in plan.profile.items():
            profile.set_shape(name, sizes.min, sizes.opt, sizes.max)
        config.add_optimization_profile(profile)
    config.profiling_verbosity = trt.ProfilingVerbosity.DETAILED


def not_taken(trt: Any, config: Any, plan: BuildPlan) -> list[str]:
    """Returns the settings that TensorRT dropped. It would build without them, and at most log that."""
    limit = config.get_memory_pool_limit
    dropped = [pool for pool, size in plan.pools.items() if limit(getattr(trt.MemoryPoolType, _POOLS[pool])) != size]
    return ["dla_core"] * (plan.use_dla and config.DLA_core != plan.dla_core) + dropped


def configure_dla(trt: Any, network: Any, config: Any, plan: BuildPlan) -> None:
    """Does what trtexec's --useDLACore does. Polygraphy's own option has only core 0, and no per-layer device."""
    config.default_device_type = trt.DeviceType.DLA
    config.DLA_core = plan.dla_core
    config.set_flag(trt.BuilderFlag.GPU_FALLBACK if plan.gpu_fallback else trt.BuilderFlag.DIRECT_IO)
    # The flag exists up to TensorRT 10, which logs an error if the constraints are already to be obeyed.
    if hasattr(trt.BuilderFlag, "PREFER_PRECISION_CONSTRAINTS") and not plan.precisions:
        config.set_flag(trt.BuilderFlag.PREFER_PRECISION_CONSTRAINTS)
    if plan.standalone:
        config.engine_capability = trt.EngineCapability.DLA_STANDALONE
    on_gpu = set(plan.gpu_nodes)
    for layer, node in plan.layers.owners(network) if on_gpu else ():
        if node in on_gpu:
            config.set_device_type(layer, trt.DeviceType.GPU)


def configure_precision(trt: Any, network: Any, config: Any, plan: BuildPlan) -> None:
    """Does what trtexec's --layerPrecisions and --calib do, in a weakly typed build."""
    precisions = plan.precisions
    dtypes = {"fp32": (trt.float32, [trt.float32]), "fp16": (trt.float16, [trt.float32, trt.float16])}
    for layer, node in plan.layers.owners(network) if precisions else ():
        if node in precisions:
            dtype, floats = dtypes[precisions[node]]
            if layer.num_outputs and layer.get_output(0).dtype in floats:
                layer.precision = dtype
                config.set_flag(trt.BuilderFlag.OBEY_PRECISION_CONSTRAINTS)
    if plan.int8 is None:
        return
    tensors = [network.get_input(index) for index in range(network.num_inputs)]
    tensors += [layer.get_output(index) for layer in network for index in range(layer.num_outputs)]
    for tensor in tensors:
        if (scale := plan.int8.scales.get(tensor.name)) is not None:
            tensor.dynamic_range = (-LEVELS * scale, LEVELS * scale)


def configure_bindings(trt: Any, network: Any, plan: BuildPlan) -> None:
    """Does what trtexec's --inputIOFormats and --outputIOFormats do."""
    for bindings, tensor_at in ((plan.inputs, network.get_input), (plan.outputs, network.get_output)):
        for index, binding in enumerate(bindings):
            tensor = tensor_at(index)
            if plan.retypes and binding.dtype in _TYPES:
                tensor.dtype = getattr(trt, _TYPES[binding.dtype])
            tensor.allowed_formats = 1 << int(getattr(trt.TensorFormat, binding.format.upper()))
