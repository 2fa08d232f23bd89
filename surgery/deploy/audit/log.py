"""Parses a TensorRT log. Each release's wording is recognised line by line, so nothing here depends on the version."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from dataclasses import replace

from surgery.deploy.audit.record import EngineLayer, Record, Timing
from surgery.dla.target import DLA_COMPILER, release_of

_LONGEST_LINE = 2**16  # only a command line is longer, and its end says nothing that the options do not repeat
# Where the two streams interleave, a prefix is repeated or stands in the middle of a line.
_PREFIX = re.compile(
    r"((?:(?:\[\d\d/\d\d/\d{4}-\d\d:\d\d:\d\d\]|\[[VIWE]\]|\[TRT\]:?|\[TensorRT\]"
    r"|(?:^|(?<=\[TensorRT\] )|(?=[A-Z]{4,7}: \[TRT\]))(?:VERBOSE|INFO|WARNING|ERROR):) ?)+)"
)
_BARE_ERROR = re.compile(r"\[\d+\] (Assertion|No importer)|Segmentation fault|Killed$")
_Handler = Callable[["_Reader", re.Match[str]], None]
_HANDLERS: list[tuple[str, re.Pattern[str], _Handler]] = []


def read_log(text: str) -> Record | None:
    """Returns the last build in the text, with the timing of any later run, or None if no line is from TensorRT."""
    reader = _Reader()
    for prefix, message in _messages(text):
        reader.read(prefix, message)
    return reader.record if reader.recognised else None


def _messages(text: str) -> Iterator[tuple[str, str]]:
    for line in re.split(r"\r\n?|\n", text):
        first, *rest = _PREFIX.split(line[:_LONGEST_LINE])
        for prefix, message in (("", first), *zip(rest[::2], rest[1::2], strict=True)):
            if message := message.strip():
                yield prefix, message


def _on(phrase: str, pattern: str) -> Callable[[_Handler], _Handler]:
    """Registers a handler for the messages that contain the phrase and match the pattern from their start."""

    def register(handler: _Handler) -> _Handler:
        _HANDLERS.append((phrase, re.compile(pattern), handler))
        return handler

    return register


class _Reader:
    def __init__(self) -> None:
        self.record, self.recognised = Record(), False
        self._only_runs = False  # this trtexec loads an engine, so it adds nothing but timing and errors
        self._loadable: dict[str, str] | None = None  # whose layers are being listed
        self._last_warning = ""  # the latest warning, which may be the reason for the next

    def read(self, prefix: str, message: str) -> None:
        self.recognised |= "TRT]" in prefix or "TensorRT]" in prefix
        self.record.verbose |= "[V]" in prefix or "VERBOSE" in prefix
        for phrase, pattern, handler in _HANDLERS:
            if phrase in message and (found := pattern.match(message)):
                self.recognised = True
                handler(self, found)
                return
        if "[E]" in prefix or "ERROR" in prefix or _BARE_ERROR.match(message):
            self.record.errors.append(message)
        elif "[W]" in prefix or "WARNING" in prefix:
            self.record.warnings[message], self._last_warning = None, message

    @_on("&&&& ", r".*?&&&& (RUNNING|PASSED|FAILED) TensorRT\.\w+(?: \[TensorRT v(\d{4,6})\])?[^#]*(?:# (.*))?")
    def _banner(self, found: re.Match[str]) -> None:
        state, code, command = found.groups()
        if state == "RUNNING":
            self._only_runs = "--loadEngine" in (command or "") and self.record.command is not None
            if self.record.command is not None and not self._only_runs:
                self.record = Record(earlier_builds=self.record.earlier_builds + 1)
        if self._only_runs:
            return
        record = self.record
        record.passed = None if state == "RUNNING" else state == "PASSED"
        record.tensorrt = record.tensorrt or (code and release_of(int(code)))
        record.command = record.command or command or ""
        if command and "--loadEngine" not in command and len(command) < _LONGEST_LINE // 2:
            record.use_dla = record.use_dla or "--useDLACore" in command

    @_on("kPREFER_PRECISION_CONSTRAINTS cannot be set if", r".")
    def _constraints_stay(self, _: re.Match[str]) -> None:
        """trtexec logs this error in every DLA build with a precision constraint. The constraints are still obeyed."""

    @_on(DLA_COMPILER, r".*cannot open shared object file.*")
    def _no_compiler(self, found: re.Match[str]) -> None:
        """The system's loader prints this with no prefix, and it may be the only line."""
        self.record.errors.append(found[0])

    @_on("TensorRT version: ", r"TensorRT version: (\d+\.\d+\.\d+)")
    def _version(self, found: re.Match[str]) -> None:
        self.record.tensorrt = found[1]

    @_on("Selected Device: ", r"Selected Device: (.*)")
    def _device(self, found: re.Match[str]) -> None:
        self.record.device = found[1]

    @_on("Device Global Memory: ", r"Device Global Memory: (\d{1,9}) MiB")
    def _memory(self, found: re.Match[str]) -> None:
        self.record.memory_mib = int(found[1])

    @_on("DLACore: ", r"DLACore: \d")
    def _core(self, _: re.Match[str]) -> None:
        self.record.use_dla = True

    @_on("Parsing node: ", r"Parsing node: (.*) \[(\w+)\]$")
    def _node(self, found: re.Match[str]) -> None:
        self.record.ops[found[1]] = found[2]

    @_on("Registering layer: ", r"Registering layer: (.*) for ONNX node: (.*)")
    def _owner(self, found: re.Match[str]) -> None:
        self.record.owners[found[1]] = found[2]

    @_on("Unsupported on DLA", r"Layer '(.*)' \((\w+)\): Unsupported on DLA")
    def _unsupported(self, found: re.Match[str]) -> None:
        name, kind = found.groups()
        if kind == "CONSTANT":  # most are folded into a DLA layer afterwards
            self.record.constants.add(name)
        quote = self._fall_back(name, f"TensorRT reports this {kind} layer as unsupported, without a reason")
        self.record.unsupported.setdefault(name, quote + found.string)

    @_on("Default DLA is enabled", r"Default DLA is enabled but layer (.*) is not \w+ on DLA, falling back to GPU")
    def _unsupported_legacy(self, found: re.Match[str]) -> None:
        quote = self._fall_back(found[1], "TensorRT reports it as unsupported, without a reason")
        self.record.unsupported.setdefault(found[1], quote + found.string)

    @_on("Splitting DLA subgraph", r"Splitting DLA subgraph at: (.*) because DLA validation failed")
    @_on("Validation failed", r"Validation failed for DLA layer: (.*)\. Switching to GPU fallback")
    def _invalid(self, found: re.Match[str]) -> None:
        reason = "it failed validation in its DLA subgraph, for no stated reason"
        quote = self._fall_back(found[1], reason, any_reason=True)
        self.record.unsupported.setdefault(found[1], quote + found.string)

    @_on("cannot be compiled", r"(.*?),? cannot be compiled by DLA")
    def _not_compiled(self, found: re.Match[str]) -> None:
        quote = self._fall_back(found[1], "the DLA compiler rejected its whole subgraph", any_reason=True)
        self.record.uncompiled.setdefault(found[1], quote + found.string)

    @_on("subgraphs per DLA core", r"DLA supports only (\d{1,4}) subgraphs per DLA core\. .*? for layer (.*)")
    def _over_the_cap(self, found: re.Match[str]) -> None:
        self.record.cap, self._last_warning = int(found[1]), ""
        self._fall_back(found[2], over_the_cap(self.record.cap))

    @_on(" to device type ", r"Set layer (.*) to device type (\w+)")
    def _device_type(self, found: re.Match[str]) -> None:
        if found[2] in ("GPU", "0"):  # 8.6 prints the enum's number
            self.record.gpu_reasons[found[1]] = "the build keeps it on the GPU"

    def _fall_back(self, layer: str, otherwise: str, *, any_reason: bool = False) -> str:
        """Records a GPU layer. The last warning is the reason if it names the layer, or is a known kind naming none.

        Returns that warning and a space, or nothing.
        """
        warning, self._last_warning, quote = self._last_warning, "", ""
        named = warning.startswith(f"{layer}: ") or f" {layer} " in warning
        unnamed = warning.startswith(("DLA only supports", "Dimension: ")) or (any_reason and "DLA does not" in warning)
        if (named and "less than 4 dimensions" not in warning) or unnamed:
            self.record.warnings.pop(warning, None)
            otherwise, quote = warning.removeprefix(f"{layer}: ").rstrip("."), f"{warning} "
        self.record.gpu_reasons.setdefault(layer, otherwise)
        self.record.use_dla = True
        return quote

    @_on("-- Layers ", r"-+ Layers [Rr]unning on DLA")
    def _dla_list(self, _: re.Match[str]) -> None:
        """An INT8 build lists its calibration engine first, so only the last lists count."""
        record = self.record
        record.has_lists, record.listed_on_dla, record.listed_on_gpu, record.engine = False, [], [], []

    @_on("-- Layers ", r"-+ Layers [Rr]unning on GPU")
    def _gpu_list(self, _: re.Match[str]) -> None:
        self.record.has_lists = True

    @_on("[DlaLayer] ", r".*?\[DlaLayer\] (.*?),?$")
    def _listed_on_dla(self, found: re.Match[str]) -> None:
        self.record.listed_on_dla.append(found[1])

    @_on("[GpuLayer] ", r".*?\[GpuLayer\] (?:([A-Z_0-9]+): )?(.*)")
    def _listed_on_gpu(self, found: re.Match[str]) -> None:
        if found[1] == "CONSTANT":
            self.record.constants.add(found[2].partition(" + ")[0])
        self.record.listed_on_gpu.append(found[2])

    @_on("successfully offloaded", r"(\{ForeignNode\[.*\]\}) successfully offloaded to DLA")
    def _offloaded(self, found: re.Match[str]) -> None:
        self.record.offloaded.setdefault(found[1], {})

    @_on("candidates offloaded", r".*?candidates offloaded : (\d{1,9}) out of")
    def _summary(self, found: re.Match[str]) -> None:
        self.record.kept = int(found[1])

    @_on("DLA Network Layer Information", r"(\{ForeignNode\[.*\]\}): DLA Network Layer Information")
    def _loadable_layers(self, found: re.Match[str]) -> None:
        self._loadable = self.record.offloaded.setdefault(found[1], {})

    @_on("Engine Layer Information", r"Engine Layer Information")
    def _dump(self, _: re.Match[str]) -> None:
        self.record.engine, self._loadable = [], None

    @_on("Layer(", r"[^(]*\bLayer\((\w+)\): (.*?), (?:Precision: (\w+)|Tactic: )")
    def _layer(self, found: re.Match[str]) -> None:
        kind, name, precision = found.groups()
        if precision is None:
            self.record.engine.append(EngineLayer(name, kind))
        elif self._loadable is not None:
            self._loadable[name] = precision

    @_on("Throughput: ", r"Throughput: (\d+(?:\.\d+)?(?:e[-+]\d\d)?) qps")
    def _throughput(self, found: re.Match[str]) -> None:
        self.record.timing = Timing(float(found[1]))

    @_on("median = ", r"(Latency|GPU Compute Time): min = .*median = (\d+(?:\.\d+)?(?:e[-+]\d\d)?) ms")
    def _median(self, found: re.Match[str]) -> None:
        key = "median_latency_ms" if found[1] == "Latency" else "median_compute_ms"
        self.record.timing = replace(self.record.timing or Timing(), **{key: float(found[2])})


def over_the_cap(cap: int) -> str:
    return f"a DLA core holds {cap} loadables, and its subgraph was not among them"
