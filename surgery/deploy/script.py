"""The shell script that builds the engine on the board. It needs only trtexec."""

from __future__ import annotations

import shlex
from collections.abc import Mapping

from surgery.deploy.cache import CACHE_SUFFIX, cache_sha256
from surgery.deploy.plan import BuildPlan
from surgery.errors import listing
from surgery.graph.names import addressable

_MOST_ARGUMENT = 120_000  # bytes; Linux refuses a single argument of 128 KiB

_SCRIPT = """\
#!/bin/sh
# Builds the TensorRT engine on the target: {target}.
# Copy it there with the model. Arguments are passed on to trtexec; TRTEXEC says where that is.
set -eu
case $0 in */*) cd -- "${{0%/*}}/" ;; esac
model={model}
engine={engine}
log={log}

fail() {{
    printf '%s\\n' "$*" >&2
    exit 2
}}
check() {{
    [ -f "$1" ] || fail "$1 is missing. Copy it along with this script."
    found=$(sha256sum <"$1")
    [ "${{found%% *}}" = "$2" ] ||
        fail "$1 is not the file that this script was written for. Convert again, and copy both."
}}
{checks}

trtexec=${{TRTEXEC:-$(command -v trtexec || echo /usr/src/tensorrt/bin/trtexec)}}
command -v "$trtexec" >/dev/null || fail "Found no trtexec. Run this on the target, or set TRTEXEC to its path."

partial=$engine.$$.partial
trap 'rm -f -- "$partial"' EXIT
trap 'exit 130' HUP INT TERM
printf 'Building %s. The log is %s.\\n' "$engine" "$log"
if "$trtexec" --onnx="$model" --saveEngine="$partial" \\
{flags}
    "$@" >"$log" 2>&1 && [ -s "$partial" ]; then
    mv -f -- "$partial" "$engine"
    printf 'Wrote %s.\\n' "$engine"
else
    tail -n 20 "$log" >&2
    fail "trtexec failed, and any earlier engine is untouched. See $log."
fi
"""
_NEEDS_SHAPES = """\
case $* in
*[sS]hapes*) ;;
*) fail "The model's inputs are dynamic. Pass --shapes=NAME:1x3x224x224." ;;
esac"""


def trtexec_flags(plan: BuildPlan, cache: str = "net" + CACHE_SUFFIX) -> list[str]:
    """The flags for the plan that the target's trtexec has."""
    target, flags = plan.target, []
    if plan.use_dla:
        flags += [f"--useDLACore={plan.dla_core}", *(["--allowGPUFallback"] if plan.gpu_fallback else [])]
    if target.strongly_typed:
        flags.append("--stronglyTyped")
    else:
        flags += [flag for flag, on in (("--fp16", plan.fp16), ("--bf16", plan.bf16), ("--int8", plan.quantized)) if on]
    if plan.int8 is not None:
        flags.append(f"--calib=./{cache}")
    if plan.precisions:
        flags += [
            "--precisionConstraints=obey",
            "--layerPrecisions=" + ",".join(f"{name}:{dtype}" for name, dtype in plan.precisions.items()),
        ]
    if plan.gpu_nodes and target.layer_device_flag:
        flags.append("--layerDeviceTypes=" + ",".join(f"{name}:GPU" for name in plan.gpu_nodes))
    return [*flags, target.build_only_flag, "--verbose"]


def script_limits(plan: BuildPlan) -> list[str]:
    """What the plan asks for that the script cannot do, as sentences."""
    limits = []
    if not plan.target.layer_device_flag and (unpinned := [n for n in plan.gpu_nodes if n not in plan.fp32_nodes]):
        limits.append(
            f"trtexec {plan.target.tensorrt} has no --layerDeviceTypes, "
            f"so the build script cannot keep {listing(unpinned)} on the GPU."
        )
    if unreadable := [name for name in (*plan.precisions, *plan.gpu_nodes) if name != addressable(name)]:
        limits.append(
            f"trtexec cannot address {listing(map(repr, unreadable))}. Add the simplify pass, which renames such nodes."
        )
    if any(len(flag.encode()) > _MOST_ARGUMENT for flag in trtexec_flags(plan)):
        limits.append(
            "The build script names more layers than fit on a command line. Use 'surgery build' on the board."
        )
    if plan.dynamic_inputs:
        limits.append(
            f"Input {listing(map(repr, plan.dynamic_inputs))} is dynamic, so the build script needs trtexec's --shapes."
        )
    return limits


def build_script(plan: BuildPlan, hashes: Mapping[str, str], stem: str) -> str:
    """The script for a model. `hashes` has the SHA-256 of each of its files by name, the model first."""

    def here(name: str) -> str:
        return shlex.quote(f"./{name}")

    checks = [f"check {here(name)} {digest}" for name, digest in hashes.items()]
    if plan.int8 is not None:  # without its cache, trtexec calibrates on random numbers and succeeds
        digest = cache_sha256(plan.int8.scales, plan.target)
        checks.append(f"check {here(stem + CACHE_SUFFIX)} {digest}")
    if plan.dynamic_inputs:
        checks.append(_NEEDS_SHAPES)
    return _SCRIPT.format(
        target=plan.target.summary + (f", TensorRT {plan.target.tensorrt}" if plan.target.tensorrt else ""),
        model=here(next(iter(hashes))),
        engine=here(f"{stem}.engine"),
        log=here(f"{stem}.build.log"),
        checks="\n".join(checks),
        flags="\n".join(f"    {shlex.quote(flag)} \\" for flag in trtexec_flags(plan, stem + CACHE_SUFFIX)),
    )
