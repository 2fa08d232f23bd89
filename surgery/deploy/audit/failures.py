"""What TensorRT's errors and notices mean, and what to do about each."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass

from surgery.dla.target import DLA_COMPILER, NO_DLA_COMPILER

_TO_THE_DLA = "'surgery check' says why, and which pass would help. Or allow GPU fallback, or convert with --split."
_MEANINGS = (
    (re.escape(DLA_COMPILER), NO_DLA_COMPILER),
    (
        r"Calibration table does not match calibrator algorithm type",
        "The first line of the calibration cache names another TensorRT release or calibrator, so TensorRT ignored "
        "the scales. Build with the .build.sh script, which adapts that line to the release that it finds.",
    ),
    (
        r"GPU fallback is not enabled|falling back to GPU is not enabled|DLA validation failed for layer",
        f"The DLA does not support that layer (only the first is named), and there is no GPU fallback. {_TO_THE_DLA}",
    ),
    (
        r"Safe DLA is enabled but not all layers|not allowed for (DLA standalone|safe DLA)",
        f"A standalone loadable cannot have layers on the GPU. {_TO_THE_DLA}",
    ),
    (
        r"Could not find any implementation for node \{ForeignNode",
        "A group of layers did not compile. The message is the same for a DLA subgraph and a GPU kernel. Try a "
        "smaller batch or larger memory pools, or keep part of it on the GPU with place-layers.",
    ),
    (
        r"Could not find any implementation",
        "TensorRT has no kernel for that layer in the type or format asked for, or too little workspace.",
    ),
    (
        r"DLA Compilation failed",
        "The DLA compiler rejected a subgraph although it supports each layer. Enlarge the memory pools, or split the "
        "subgraph by keeping a layer on the GPU with place-layers.",
    ),
    (
        r"kDIRECT_IO specified but no conformant|I/O formats for safe DLA",
        "With no GPU fallback nothing may reformat an input or an output. Convert with --dla-io, and use the DLA's "
        "formats: fp16:chw16, int8:chw32, dla_linear, or dla_hwc4 for an input.",
    ),
    (
        r"no scaling factors detected|impossible to read tensor scales",
        "The INT8 build lacks scales. Convert with --precision int8, and copy the .calib.cache along with the model.",
    ),
    (
        r"Failure to submit program to DLA",
        "The engine was built, and the DLA failed to run it. Check that the core is free and the driver matches "
        "TensorRT: dmesg shows the driver's messages.",
    ),
    (
        r"Cannot create DLA engine",
        "TensorRT finds no such DLA core. Orin Nano and Thor have none, Orin NX 8GB has only core 0, TensorRT 10.8 "
        "to 11.3 detects none, and a container needs --runtime nvidia.",
    ),
    (
        r"Safety is not supported|Unknown option: --buildDLAStandalone",
        "trtexec 8.5 makes a standalone loadable only with --buildDLAStandalone, which the patch in NVIDIA's "
        "cuDLA-samples adds to it. Set TRTEXEC to a patched trtexec, or use JetPack 6.",
    ),
    (r"Unknown option", "This trtexec lacks that flag, or it was given twice. Convert for the board's own target."),
    (
        r"No importer registered|Plugin not found|could not find plugin",
        "This TensorRT does not know that op. Convert for the board's own target, or load its plugin.",
    ),
    (r"While parsing node", "TensorRT cannot read the model. The node is named in the log."),
    (
        r"(?i)out of memory|OutOfMemory|^Killed",
        "The board ran out of memory. Close other programs, add swap, or limit the workspace pool.",
    ),
)
_CONSEQUENCES = re.compile(
    r"Engine (set up failed|could not be created|creation failed)|Building engine failed|Failed to create engine|"
    r"Parsing model failed|Failed to parse onnx|Network And Config setup failed|--- (Begin|End) node ---"
)
_NOTICES = (
    (
        r"Calibrator is not being used",
        "No calibration cache was given. Unless the model has Q/DQ or the ranges were set by hand, trtexec made the "
        "INT8 ranges up: the engine is good for timing, and its results are wrong.",
    ),
    (r"Missing scale and zero-point", "Some tensors have no INT8 scale, so their layers were free to leave INT8."),
    (r"less than 4 dimensions", "Some layers read a tensor below rank 4, which costs reshapes on the GPU."),
    (r"mismatched batch size", "A change of batch size split a DLA subgraph, so there are more loadables."),
    (r"Softmax optimization is enabled", "The DLA's Softmax over a tensor with several rows is approximate."),
    (r"no layer in the network can run on DLA", "No layer can run on the DLA, so this is a GPU engine."),
    (r"requests all profiles have same", "The shapes are dynamic, so every layer fell back to the GPU. Pin them."),
)


@dataclass(frozen=True)
class Failure:
    text: str  # TensorRT's own
    meaning: str = ""  # with the fix; empty if it is not known


def explain_errors(errors: Iterable[str]) -> list[Failure]:
    """Returns each distinct error with its meaning, omitting those that are only consequences of an earlier one."""
    every = list(dict.fromkeys(errors))
    causes = [text for text in every if not _CONSEQUENCES.search(text)] or every
    return [Failure(text, next((why for sign, why in _MEANINGS if re.search(sign, text)), "")) for text in causes]


def explain_warnings(warnings: Iterable[str]) -> list[str]:
    """Returns a notice for each warning that is worth knowing about although it reports no fallback itself."""
    text = "\n".join(warnings)
    return [sentence for phrase, sentence in _NOTICES if phrase in text]
