"""The shell script that builds the engine on the board. It needs only trtexec."""

from __future__ import annotations

import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from surgery.deploy.cache import CACHE_SUFFIX, cache_sha256
from surgery.deploy.plan import BuildPlan
from surgery.deploy.trtexec import script_limits, timing_flags, trtexec_flags
from surgery.dla.targets import describe_releases

__all__ = [
    "FIND_TRTEXEC",
    "LAYERS",
    "LOG",
    "TIMES",
    "Job",
    "build_script",
    "script_for",
    "script_limits",
    "trtexec_flags",
]

LOG, LAYERS, TIMES = ".build.log", ".layers.json", ".times.json"

# Sets $trtexec, and $code to the version in its first line: empty if it has no such line, and 0 for TensorRT 7's.
FIND_TRTEXEC = """\
trtexec=${TRTEXEC:-$(command -v trtexec || echo /usr/src/tensorrt/bin/trtexec)}
code=$("$trtexec" --help 2>&1 </dev/null |
    sed -n -e 's/^&&&& RUNNING [^#]*\\[TensorRT v\\([0-9][0-9]*\\)\\].*/\\1/p' -e 's/^&&&& RUNNING .*/0/p' |
    head -n 1)"""

_SCRIPT = """\
#!/bin/sh
# Builds the TensorRT engine on the target: {summary}.
# Copy it there with the model. Arguments are passed on to trtexec; TRTEXEC says where that is.
# MEASURE=1 also times the engine. ANY_TENSORRT=1 builds with another release than the target's.
set -eu
case $0 in */*) cd -- "${{0%/*}}/" ;; esac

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

{find}
command -v "$trtexec" >/dev/null || fail "Found no trtexec. Run this on the target, or set TRTEXEC to its path."
if [ -z "$code" ]; then
    printf '%s does not say which TensorRT it is, so that is not checked.\\n' "$trtexec" >&2
    major={first_major}
else
    if [ "$code" -lt 10000 ]; then unit=1000; else unit=10000; fi
    major=$((code / unit)) minor=$((code % unit / 100))
    if [ $((major * 100 + minor)) -lt {first} ] || [ $((major * 100 + minor)) -gt {last} ]; then
        if [ "$code" = 0 ]; then found='before 8'; else found=$major.$minor; fi
        [ -n "${{ANY_TENSORRT:-}}" ] || fail "This is TensorRT $found, and the model was converted for {wanted}." \\
            "Convert it with the --target that has this release, or set ANY_TENSORRT=1 to build anyway."
    fi
fi

partial=.$$.partial
trap 'rm -f -- ./*"$partial" ./.*"$partial"' EXIT
trap 'exit 130' HUP INT TERM
build() {{
    engine=$1$2 log=$1{log} layers=$1{layers}$partial model=$3
    shift 3
    case $engine in *.engine) # trtexec refuses a flag that is given twice
        case $* in *--profilingVerbosity=*) ;; *) set -- --profilingVerbosity=detailed "$@" ;; esac
        case $* in *--exportLayerInfo=*) ;; *) set -- --exportLayerInfo="$layers" "$@" ;; esac
        ;;
    esac
    printf 'Building %s. The log is %s.\\n' "$engine" "$log"
    if ! "$trtexec" --onnx="$model" --saveEngine="$engine$partial" "$@" >"$log" 2>&1 || [ ! -s "$engine$partial" ]; then
        tail -n 20 "$log" >&2
        fail "trtexec failed, and any earlier engine is untouched. 'surgery audit' explains $log."
    fi
}}
keep() {{
    sync -- "$1$2$partial" 2>/dev/null || sync
    rm -f -- "$1{layers}" "$1{times}"
    mv -f -- "$1$2$partial" "$1$2"
    [ ! -f "$1{layers}$partial" ] || mv -f -- "$1{layers}$partial" "$1{layers}"
    printf 'Wrote %s.\\n' "$1$2"
}}
{functions}
{steps}
"""
_MEASURE = f"""\
measure() {{
    name=$1
    shift
    [ -n "${{MEASURE:-}}" ] || return 0
    "$trtexec" --loadEngine="$name.engine" --exportTimes="$name{TIMES}" "$@" >>"$name{LOG}" 2>&1 ||
        printf 'The engine was built, and trtexec could not run it. See %s.\\n' "$name{LOG}" >&2
}}
"""
_FORMATS = """\
formats() {
    if [ "$major" -lt 11 ]; then printf %s "$1"; else printf %s "$2"; fi # from 11, with no types
}
"""
# The script does not read the manifest, so it need not be there. One from another run may have other options.
_SAME_RUN = """\
manifest={}
if [ -f "$manifest" ] && [ "$(sha256sum <"$manifest" | cut -c 1-64)" != {} ]; then
    printf 'Warning: %s was not written with this script, which may be out of date. Convert again.\\n' "$manifest" >&2
fi"""
_NEEDS_SHAPES = """\
case $* in
*[sS]hapes*) ;;
*) fail "The model's inputs are dynamic. Pass --shapes=NAME:1x3x224x224." ;;
esac"""


@dataclass(frozen=True)
class Job:
    """One model to build."""

    stem: str  # what the names of its engine and its log begin with
    plan: BuildPlan
    hashes: Mapping[str, str]  # the SHA-256 of each of its files by name, the model first


def build_script(plan: BuildPlan, hashes: Mapping[str, str], stem: str) -> str:
    """The script for one model."""
    return script_for([Job(stem, plan, hashes)], stem + CACHE_SUFFIX)


def script_for(jobs: Sequence[Job], cache: str, manifest: tuple[str, str] | None = None) -> str:
    """The script for models of one target, which share a calibration cache. It replaces every engine, or none.

    `manifest` is the name and the SHA-256 of the one that is written with it.
    """
    target = jobs[0].plan.target
    hashes = {name: digest for job in jobs for name, digest in job.hashes.items()}
    # Without its cache, trtexec calibrates on random numbers and succeeds.
    hashes |= {} if (int8 := jobs[0].plan.int8) is None else {cache: cache_sha256(int8.scales, target)}
    checks = [f"check {_here(name)} {digest}" for name, digest in hashes.items()]
    checks += [] if manifest is None else [_SAME_RUN.format(_here(manifest[0]), manifest[1])]
    timed = [job for job in jobs if not job.plan.standalone]  # trtexec cannot run a loadable
    steps = [
        *(" \\\n    ".join(_build(job, cache)) for job in jobs),
        *(f"keep {_here(job.stem)} {job.plan.suffix}" for job in jobs),
        *(shlex.join(["measure", f"./{job.stem}", *timing_flags(job.plan)]) for job in timed),
    ]
    (first_major, first_minor), (last_major, last_minor) = target.releases
    return _SCRIPT.format(
        summary=target.summary + (f", TensorRT {target.tensorrt}" if target.tensorrt else ""),
        checks="\n".join([*checks, *[_NEEDS_SHAPES] * any(job.plan.dynamic_inputs for job in jobs)]),
        find=FIND_TRTEXEC,
        first_major=first_major,
        first=first_major * 100 + first_minor,
        last=last_major * 100 + last_minor,
        wanted=f"{target.name} ({describe_releases(target)})",
        log=LOG,
        layers=LAYERS,
        times=TIMES,
        functions=_MEASURE * bool(timed) + _FORMATS * any(_has_two_spellings(job.plan) for job in jobs),
        steps="\n".join(steps),
    )


def _build(job: Job, cache: str) -> Iterator[str]:
    yield f"build {_here(job.stem)} {job.plan.suffix} {_here(next(iter(job.hashes)))}"
    for flag in trtexec_flags(job.plan, cache):
        key, _, value = flag.partition("=")
        if key.endswith("IOFormats") and _has_two_spellings(job.plan):
            yield f'{key}="$(formats {value} {re.sub("[a-z0-9]+:", "", value)})"'
        else:
            yield shlex.quote(flag)
    yield '"$@"'


def _has_two_spellings(plan: BuildPlan) -> bool:
    """Whether the target spans the release at which the I/O formats lost their types."""
    first, last = plan.target.releases
    return bool(plan.inputs or plan.outputs) and first < (11, 0) <= last


def _here(name: str) -> str:
    return shlex.quote(f"./{name}")
