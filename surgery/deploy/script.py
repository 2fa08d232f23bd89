"""Generates the shell script that builds the engine on the board. The script needs only trtexec."""

from __future__ import annotations

import re
import shlex
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

from surgery.deploy.engine_record import STALE, EngineRecord
from surgery.deploy.plan import BuildPlan
from surgery.deploy.trtexec import layer_flags, needs_lookup, newest_format, script_errors, timing_flags, trtexec_flags
from surgery.dla.target import describe_releases
from surgery.inference.engine_files import RECORD_SUFFIX
from surgery.quant.cache import cache_sha256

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
# Copy it there with the model. Arguments are passed on to trtexec; set TRTEXEC to its path if it is not found.
# MEASURE=1 also times the engine. ANY_TENSORRT=1 allows a TensorRT release other than the target's.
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
        fail "$1 is not the file that this script was written for. Convert again, and copy both files."
}}
{checks}

{find}
command -v "$trtexec" >/dev/null || fail "Found no trtexec. Run this on the target, or set TRTEXEC to its path."
if [ -z "$code" ]; then
    printf '%s does not report its TensorRT version, so the version is not checked.\\n' "$trtexec" >&2
    major={first_major} minor=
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
    case $engine in *.engine) # trtexec rejects a flag that is given twice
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
    [ $# -lt 3 ] || record "$1$2" "$3"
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
    if [ "$major" -lt 11 ]; then printf %s "$1"; else printf %s "$2"; fi # from TensorRT 11, formats have no types
}
"""
# The build does not read these files, so they may be absent. But one from another run means that runs were mixed up.
_SAME_RUN = """\
also() {{ [ ! -e "$1" ] || check "$1" "$2"; }}
{checks}
is_stray() {{
    case $1 in {known}) return 1 ;; esac
    [ -e "$1" ]
}}
for number in '[0-9]' '[0-9][0-9]' '[0-9][0-9][0-9]'; do
    for file in {stem}.$number.dla.onnx {stem}.$number.[cg]pu.onnx; do
        ! is_stray "$file" || fail "$file is a part of another model, and could be mistaken for this one's. Move it."
    done
done
for file in {optional}; do
    ! is_stray "$file" || printf '%s was not written with this script, and is not used.\\n' "$file" >&2
done"""
# An engine is current if its record is for that exact file, and names one of this run's conversions.
_RECORDS = """\
is_current() {{
    [ -f "$1{record}" ] && grep -q -F {conversions} -- "$1{record}" &&
        grep -q -F -e "$(sha256sum <"$1" | cut -c 1-64)" -- "$1{record}"
}}
move_aside() {{
    [ -f "$1" ] && ! is_current "$1" || return 0
    number=1
    while [ -e "$1{stale}$number" ] || [ -L "$1{stale}$number" ]; do number=$((number + 1)); done
    mv -- "$1" "$1{stale}$number"
    [ ! -f "$1{record}" ] || mv -- "$1{record}" "$1{stale}$number{record}"
    printf '%s was not built from this model, and is now %s.\\n' "$1" "$1{stale}$number"
}}
record() {{
    move_aside "$1"
    printf '%s%s"}}\\n' "$2" "$(sha256sum <"$1$partial" | cut -c 1-64)" >"$1{record}$partial"
    mv -f -- "$1{record}$partial" "$1{record}"
}}
"""
# Moves other stale engines aside, such as those of parts that this model lacks. The brackets match dla and gpu.
_OTHER_ENGINES = """\
for number in '' '.[0-9].[dg][lp][au]' '.[0-9][0-9].[dg][lp][au]' '.[0-9][0-9][0-9].[dg][lp][au]'; do
    for file in {stem}$number.engine {stem}$number.loadable; do
        [ ! -f "$file{record}" ] || (move_aside "$file")
    done
done"""
# The counter in a layer's name runs through the whole model, so only the parser knows it. trtexec ends with the pipe.
_LOOKUP = """\
parse() {
    "$trtexec" --verbose "$@" 2>&1 </dev/null |
        sed -n -e '/Registering layer: /p' -e '/Finish.* parsing network model/q' >"./.layers$partial"
}
further() {
    while IFS= read -r line; do
        case $line in *"Registering layer: $1"_*" for ONNX node: $1")
            line=${line#*Registering layer: }
            printf ',%s:%s' "${line%" for ONNX node: $1"}" "$2"
            ;;
        esac
    done <"./.layers$partial"
}
"""
# TensorRT ignores a cache whose first line names another release, and calibrates on random numbers or fails.
_CACHE_HEADER = """\
copy=
if [ "${{code:-0}}" != 0 ] && [ "$code" != {version} ]; then
    copy=$partial
    sed "1s/^TRT-[0-9]*-/TRT-$code-/" <{cache} >{cache}"$copy"
fi"""
_NEEDS_RELEASE = """\
[ -z "$minor" ] || [ $((major * 100 + minor)) -ge {number} ] ||
    fail "trtexec has the format {word} only from TensorRT {release}. Use another, or run 'surgery build' here.\""""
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
    source: EngineRecord | None = None  # to be recorded beside its engine


@dataclass(frozen=True)
class Siblings:
    """The files that are written with a script, which let it detect files from another run."""

    stem: str
    model: str  # the name of the whole model
    hashes: Mapping[str, str]  # the SHA-256 of each by name
    optional: Collection[str]  # the suffixes of the files that only some runs write
    inputs: Collection[str]  # the names of the user's own files that the run read
    conversions: Collection[str]  # of the model and its parts, as an engine's record has them


def script_for(jobs: Sequence[Job], cache: str, siblings: Siblings | None = None) -> str:
    """Returns the script for models that share a target and a calibration cache. It replaces every engine, or none."""
    target = jobs[0].plan.target
    hashes = {name: digest for job in jobs for name, digest in job.hashes.items()}
    # Without its cache, trtexec calibrates on random numbers and succeeds.
    int8 = next((job.plan.int8 for job in jobs if job.plan.int8), None)
    hashes |= {} if int8 is None else {cache: cache_sha256(int8.scales, target)}
    checks = [f"check {_here(name)} {digest}" for name, digest in hashes.items()]
    checks += [] if siblings is None else [_same_run(siblings, hashes)]
    checks += [shlex.join(["fail", sentence]) for job in jobs for sentence in script_errors(job.plan)]
    timed = [job for job in jobs if not job.plan.standalone]  # trtexec cannot run a loadable
    functions = _MEASURE * bool(timed) + _FORMATS * any(_spans_format_change(job.plan) for job in jobs)
    functions += _LOOKUP * any(_looks_up(job.plan) for job in jobs)
    steps = [] if int8 is None else [_CACHE_HEADER.format(version=target.cache_version, cache=_here(cache))]
    (major, minor), word = max(newest_format(job.plan) for job in jobs)
    if (major, minor) > target.releases[0]:
        steps.append(_NEEDS_RELEASE.format(number=major * 100 + minor, word=word, release=f"{major}.{minor}"))
    for job in jobs:
        parse = f'parse --onnx={_here(next(iter(job.hashes)))} {target.build_only_flag} "$@"'
        steps += [*[parse] * _looks_up(job.plan), " \\\n    ".join(_build(job, cache))]
    for job in jobs:
        source = [] if job.source is None else [job.source.encode("").removesuffix('"}\n')]  # the hash comes last
        steps.append(shlex.join(["keep", f"./{job.stem}", job.plan.suffix, *source]))
    if current := siblings.conversions if siblings else [job.source.conversion for job in jobs if job.source]:
        conversions = " ".join(f"-e {each}" for each in current)
        functions += _RECORDS.format(record=RECORD_SUFFIX, stale=STALE, conversions=conversions)
    if siblings is not None:
        steps.append(_OTHER_ENGINES.format(stem=_here(siblings.stem), record=RECORD_SUFFIX))
    steps += [shlex.join(["measure", f"./{job.stem}", *timing_flags(job.plan)]) for job in timed]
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
        functions=functions,
        steps="\n".join(steps),
    )


def _build(job: Job, cache: str) -> Iterator[str]:
    yield f"build {_here(job.stem)} {job.plan.suffix} {_here(next(iter(job.hashes)))}"
    constraints = layer_flags(job.plan)
    for flag in trtexec_flags(job.plan, cache):
        key, _, value = flag.partition("=")
        if key.endswith("IOFormats") and _spans_format_change(job.plan):
            yield f'{key}="$(formats {value} {re.sub("[a-z0-9]+:", "", value)})"'
        elif key == "--calib":
            yield f'{shlex.quote(flag)}"$copy"'
        else:
            unknown = (pair for pair in constraints.get(key, {}).items() if needs_lookup(job.plan, pair[0]))
            yield shlex.quote(flag) + "".join(f'"$(further {shlex.quote(name)} {word})"' for name, word in unknown)
    yield '"$@"'


def _looks_up(plan: BuildPlan) -> bool:
    return any(needs_lookup(plan, name) for words in layer_flags(plan).values() for name in words)


def _same_run(siblings: Siblings, checked: Collection[str]) -> str:
    others = {name: digest for name, digest in siblings.hashes.items() if name not in checked}
    sidecars = f"{_here(siblings.model)}.{'?' * 16}.data"
    return _SAME_RUN.format(
        checks="\n".join(f"also {_here(name)} {digest}" for name, digest in others.items()),
        known=" | ".join(map(_here, (*siblings.hashes, *siblings.inputs))),
        stem=_here(siblings.stem),
        optional=" ".join([*(_here(siblings.stem + suffix) for suffix in siblings.optional), sidecars]),
    )


def _spans_format_change(plan: BuildPlan) -> bool:
    """Returns whether the target spans the release at which the I/O formats lost their types."""
    first, last = plan.target.releases
    return bool(plan.inputs or plan.outputs) and first < (11, 0) <= last


def _here(name: str) -> str:
    return shlex.quote(f"./{name}")
