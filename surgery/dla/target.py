"""A target: the limits and rates of one platform. Importing this does not import onnx.

The fields are the keys of a target file, and their docstrings are its reference.
"""

from __future__ import annotations

import re
from typing import Annotated, Literal

from pydantic import AfterValidator, Field, PlainSerializer, model_validator

from surgery.dla.entries import Entry, Rejection
from surgery.options import Count, Number, Options

Release = tuple[int, ...]  # the major and minor numbers of a TensorRT version
DLA_COMPILER = "libnvdla_compiler.so"
NO_DLA_COMPILER = (
    "TensorRT on a Jetson needs the DLA compiler's library, even for a GPU engine. Install it with "
    "'sudo apt install nvidia-l4t-dla-compiler'. A container needs it too, and --runtime nvidia."
)
LOWEST_MHZ, HIGHEST_MHZ = 50, 5000
MOST_ENTRIES = 1000  # in each list of a target
_CHIPS = {"Orin": r"Orin", "Xavier": r"Xavier|Jetson-AGXi?$"}  # the AGX Xavier kit calls itself Jetson-AGX


def _text_like(pattern: str, example: str) -> AfterValidator:
    """A target's text ends up in the build script, so each key takes only the characters that it needs."""

    def check(text: str) -> str:
        if not re.fullmatch(pattern, text):
            raise ValueError(f"it cannot be {text!r}. Write it like {example}")
        return text

    return AfterValidator(check)


_Limit = Annotated[Count, Field(ge=1, lt=2**31)]
_Rate = Annotated[Number, Field(ge=1e-9, le=1e18)]
_Clock = Annotated[Number, Field(ge=LOWEST_MHZ, le=HIGHEST_MHZ)]
_Factor = Annotated[Number, Field(ge=1, le=100)]
_Version = Annotated[str, _text_like(r"[0-9]{1,3}(\.[0-9]{1,3}){1,3}", "10.3")]
_Sorted = PlainSerializer(sorted, return_type=list[str])
_Ops = Annotated[frozenset[Annotated[str, _text_like(r"[A-Z]\w*", "GridSample")]], _Sorted]
_Attributes = Annotated[frozenset[Annotated[str, _text_like(r"[A-Z]\w*\.\w+", "Resize.antialias")]], _Sorted]


class Dla(Options):
    """What one generation of the DLA accepts in FP16, through one TensorRT release."""

    max_batch: _Limit
    """The largest batch."""
    max_dim: Annotated[_Limit, Field(ge=64)]
    """The largest size of any other dimension."""
    max_loadables: _Limit
    """The most loadables that one core holds."""
    max_kernel: Annotated[_Limit, Field(ge=3)]
    """The largest kernel and dilation of a convolution."""
    max_conv_stride: Annotated[_Limit, Field(ge=2)]
    """The largest stride of a convolution."""
    max_pool_window: Annotated[_Limit, Field(ge=2)]
    """The largest window of a pooling layer."""
    max_pool_stride: Annotated[_Limit, Field(ge=2)]
    """The largest stride of a pooling layer."""
    max_nearest_scale: Annotated[_Limit, Field(ge=2)]
    """The largest factor of a nearest-neighbour Resize."""
    max_linear_scale: Annotated[_Limit, Field(ge=2)]
    """The largest factor of a bilinear Resize."""
    cbuf_banks: Annotated[_Limit, Field(ge=4)]
    """The number of banks in the convolution buffer."""
    softmax: bool
    """Whether it runs Softmax."""
    reduce_max: bool
    """Whether it runs ReduceMax and GlobalMaxPool."""
    exclusive_average: bool
    """Whether it runs a padded AveragePool with count_include_pad=0."""
    shuffle_beside_slice: bool
    """Whether it runs a Reshape that is wired straight to a Slice, Split or Concat."""
    int64_slices: bool
    """Whether the parser makes a single layer of a Slice with INT64 bounds."""
    int8: bool
    """Whether it computes in INT8, and does not only store it."""
    sparsity: bool
    """Whether it can use sparse weights."""
    gpu_fallback: bool
    """Whether TensorRT can run the layers that the DLA rejects on the GPU."""
    ops_known: bool
    """Whether it is known which ops it runs. If not, a node that fits its sizes gets the device `unknown`."""
    hwc4_row_bytes: _Limit = 64
    """Each row of an input in the format dla_hwc4 is padded to a multiple of this many bytes."""
    rejects: Annotated[tuple[Rejection, ...], Field(max_length=MOST_ENTRIES)] = ()
    """Entries for the layers that must stay off this DLA, although the limits above allow them."""
    accepts: Annotated[tuple[Entry, ...], Field(max_length=MOST_ENTRIES)] = ()
    """Entries for the rank-4 layers that it runs in FP16, although the documents say otherwise."""


class Parser(Options):
    """What one TensorRT release's ONNX parser reads."""

    newest_ops: _Limit
    """It has no importer for an op that was introduced after this opset."""
    lacks: _Ops
    """The older standard ops for which it has no importer."""
    refuses: _Attributes
    """Attributes, as Op.attribute, on which it fails unless they have their default values."""
    ignores: _Attributes
    """Attributes that it never reads, so that any value but the default gives a wrong engine."""
    fp32_only: _Ops
    """Ops whose parameters it reads as FP32, whatever their type."""
    unnamed_layers: _Ops
    """Ops that may compute in a layer which a constraint on the node's name does not reach."""
    reads_axes_input: bool
    """Whether it reads the axes input of reductions other than ReduceSum and ReduceLogSum."""
    reads_linear_grid: bool
    """Whether it knows GridSample's modes by the names that opset 20 gave them."""
    functions: bool
    """Whether it reads a model's local functions."""
    ellipsis: bool
    """Whether it reads an ellipsis in the equation of an Einsum."""
    wraps: bool
    """Whether it has the mode 'wrap' of Pad."""
    group_scales: bool
    """Whether it expects GroupNormalization to have one scale for each group, even from opset 21 on."""
    optional_zero_point: bool
    """Whether a Q/DQ node may leave out its zero point."""
    casts_bytes_freely: bool
    """Whether it casts UINT8 to other types than floats."""
    integer_top_k: bool
    """Whether TopK, ArgMax and ArgMin take integers."""
    computed_k: bool
    """Whether TopK takes a K that is not a constant."""
    max_k: _Limit
    """The largest K of TopK."""
    rtx_limits: bool
    """Whether it may lack the few unusual layers that TensorRT-RTX lacks."""
    is_certain: bool
    """Whether these limits are those of the target's own release, so that what they rule out cannot be built."""


class Rates(Options):
    """The speeds from which latencies are estimated. `module` says how a board differs from them."""

    dla_mhz: _Clock
    """The DLA clock, in MHz, at which the DLA's rates for MACs and elements hold."""
    dla_macs_per_second: _Rate
    """The multiply-accumulate operations (MACs) that one DLA core does in a second in FP16, padding included."""
    dla_int8_macs_per_second: _Rate
    """The same in INT8."""
    dla_elements_per_second: _Rate
    """The elements that pass through its elementwise and pooling units in a second in FP16, padding included."""
    dla_int8_elements_per_second: _Rate
    """The same in INT8."""
    dla_shuffled_elements_per_second: _Rate
    """The same for a Softmax or a Transpose, in either precision."""
    dla_bytes_per_second: _Rate
    """The memory bandwidth that one DLA core reaches."""
    dla_layer_seconds: _Rate
    """The time that each DLA layer adds, apart from its work."""
    two_core_speedup: Annotated[Number, Field(ge=1, le=2)]
    """The work that two busy DLA cores do together, as a multiple of the work that one does alone."""
    round_trip_seconds: _Rate
    """The time that it takes to start a loadable and to wait for its end."""
    transfer_bytes_per_second: _Rate
    """The speed at which the GPU reformats an FP16 tensor that enters or leaves a loadable."""
    gpu_macs_per_second: _Rate
    """The MACs that the GPU does in a second in FP16. It does twice as many in INT8, and half as many in FP32."""
    gpu_bytes_per_second: _Rate
    """The memory bandwidth that the GPU reaches, its cache included."""
    gpu_launch_seconds: _Rate
    """The time that each GPU kernel adds, apart from its work."""
    least_gpu_price: _Rate
    """The goal `auto` accepts at least this many milliseconds of latency to save one millisecond of GPU time."""
    fitted: bool
    """Whether the rates were fitted to latencies measured on this kind of board. If not, each estimate says so."""
    dla_error: _Factor
    """The factor by which an estimate of DLA time may be too high or too low. It sets the range that is shown."""
    gpu_error: _Factor
    """The same for GPU time."""
    cpu_macs_per_second: _Rate = 1e10
    """The MACs that one CPU core does in a second in ONNX Runtime, in FP32."""
    cpu_elements_per_second: _Rate = 1e9
    """The elements that it transposes, packs, reduces, sorts or passes through a function such as Exp in a second."""
    cpu_bytes_per_second: _Rate = 1e10
    """The memory bandwidth that it reaches in copies and simple arithmetic."""
    cpu_node_seconds: _Rate = 2e-6
    """The time that each node of a CPU part adds, apart from its work."""
    cpu_error: _Factor = 3
    """The factor by which an estimate of CPU time may be too high or too low."""
    cpu_evidence: Literal["observed", "derived", "unknown"] = "unknown"
    """Whether the CPU's rates were measured on such a board, derived from its datasheet, or are a guess."""


class Module(Options):
    """The Jetson module that the chip is on. Its factors multiply the target's rates."""

    name: Annotated[str, _text_like(r"\w[\w.+-]{0,99}", "orin-nx, in letters, digits and . _ + -")]
    """What messages call it."""
    dla_cores: Annotated[Count, Field(ge=1, le=8)]
    """The number of DLA cores."""
    dla_mhz: _Clock
    """The DLA's clock in MHz, which depends on the power mode."""
    dla_fp16_factor: _Rate
    """The factor on the DLA's FP16 MACs in each cycle."""
    dla_memory_factor: _Rate
    """The factor on the DLA's memory bandwidth."""
    gpu_factor: _Rate
    """The factor on the GPU's MACs, on its memory bandwidth and on the speed of reformatting."""


class Target(Options):
    """A platform that a model can be prepared for."""

    name: Annotated[str, _text_like(r"\w[\w.+-]{0,99}", "my-board, in letters, digits and . _ + -")]
    """What messages and the manifest call it. By default, the name of its file."""
    summary: Annotated[str, _text_like(r"[^\x00-\x1f\x7f-\x9f]{1,200}", "'Orin NX, JetPack 6.2', on one line")]
    """A few words that describe the platform."""
    tensorrt: _Version | None = None
    """The TensorRT release that the platform ships. It is `false` where the user chooses the release."""
    first_release: _Version
    """The first TensorRT release that a conversion for this target is right for."""
    last_release: _Version
    """The last such release."""
    never_shipped: tuple[_Version, ...]
    """The versions between those two that exist only for other platforms."""
    chip: Literal["", "Orin", "Xavier"]
    """The chip, as trtexec and the board name it."""
    min_opset: Annotated[Count, Field(ge=7)]
    """An older model is raised to this opset."""
    max_opset: Annotated[Count, Field(ge=13)]
    """A newer model is lowered to this opset."""
    int64: bool
    """Whether TensorRT computes in INT64."""
    bf16: bool
    """Whether TensorRT has BF16."""
    strongly_typed: bool
    """Whether the model's types set the precision, and not the builder's flags."""
    cache_version: Annotated[str, _text_like(r"[0-9]{0,8}", "100300")]
    """The version in the first line of a calibration cache. It is empty for a strongly typed release."""
    layer_device_flag: bool
    """Whether trtexec has --layerDeviceTypes."""
    wildcards: bool
    """Whether trtexec reads a '*' in a layer's name as a wildcard."""
    build_only_flag: Literal["--skipInference", "--buildOnly"]
    """The flag with which trtexec builds an engine without running it."""
    standalone_needs_patch: bool
    """Whether trtexec has --buildDLAStandalone only with NVIDIA's patch."""
    runs_surgery: bool
    """Whether the platform's own Python is new enough for this package."""
    dla: Dla | None = None
    """The DLA's limits. It is `false` for a platform with no DLA."""
    parser: Parser
    """The limits of TensorRT's ONNX parser."""
    rates: Rates
    """The rates from which latencies are estimated."""
    module: Module
    """The module: the name of a packaged one, or a section."""

    @model_validator(mode="after")
    def _is_consistent(self) -> Target:
        for low, high in (("min_opset", "max_opset"), ("first_release", "last_release")):
            if _numbers(getattr(self, low)) > _numbers(getattr(self, high)):
                raise ValueError(f"{low} is above {high}. Correct one of them")
        if self.strongly_typed == bool(self.cache_version):
            raise ValueError("a target needs a cache_version unless it is strongly_typed, and then it must be ''")
        if self.tensorrt is not None and not runs_on(self, self.tensorrt):
            raise ValueError(f"TensorRT {self.tensorrt} is not between first_release and last_release. Set those too")
        return self

    @property
    def releases(self) -> tuple[Release, Release]:
        return _numbers(self.first_release), _numbers(self.last_release)

    def with_dla(self, **keys: object) -> Target:
        """Returns the target with these keys of its DLA changed, if it has one."""
        return self.model_copy(update={"dla": self.dla and self.dla.model_copy(update=keys)})

    def for_release(self, version: str) -> Target:
        """Returns the target itself if it is right for this TensorRT, and otherwise a copy for only that one."""
        if runs_on(self, version):
            return self
        major, minor, patch = map(int, version.split("."))
        code = "" if self.strongly_typed else str(major * (10_000 if major >= 10 else 1000) + minor * 100 + patch)
        releases = dict.fromkeys(("first_release", "last_release"), f"{major}.{minor}")
        return self.model_copy(update={"tensorrt": version, "never_shipped": (), "cache_version": code, **releases})

    def without_gpu_fallback(self) -> Target:
        """Returns the target for such a build, in which the entries that are only for those hold like any other."""
        entries = self.dla.rejects if self.dla else ()
        rejects = (
            each.model_copy(update={"only": None}) if each.only == "no-gpu-fallback" else each for each in entries
        )
        return self.with_dla(rejects=tuple(rejects))


def _numbers(version: object) -> Release:
    return tuple(map(int, str(version).split(".")[:2]))


def release_of(code: int) -> str:
    """The version in trtexec's first line: 8502 is 8.5.2, and 100300 is 10.3.0."""
    major, rest = divmod(code, 10_000 if code >= 10_000 else 1000)
    return f"{major}.{rest // 100}.{rest % 100}"


def runs_on(target: Target, version: str) -> bool:
    first, last = target.releases
    return first <= _numbers(version) <= last


def describe_releases(target: Target) -> str:
    first, last = (".".join(map(str, release)) for release in target.releases)
    return f"TensorRT {first}" + (" or later" if target.tensorrt is None else f" to {last}" if last != first else "")


def chip_of(device: str) -> str:
    """The chip in a device's name, as trtexec or a board's device tree gives that. Empty if it has no known DLA."""
    return next((chip for chip, pattern in _CHIPS.items() if re.search(pattern, device.strip())), "")
