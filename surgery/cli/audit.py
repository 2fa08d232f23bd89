"""The `audit` command, and the printing of what a real build did."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import click

from surgery.cli import flags
from surgery.cli.printing import Terminal, say
from surgery.errors import SurgeryError, count, listing

if TYPE_CHECKING:
    from surgery.deploy.audit.agreement import Agreement, Audited
    from surgery.deploy.audit.verdict import Audit

_MAX_LINES = 16


@click.command()
@click.argument("log")
@click.option("--model", metavar="MODEL", help="The model that was built, to compare the log with the prediction.")
@flags.target
@flags.shape
@flags.pinning_data
@flags.as_json
@click.option("-v", "--verbose", is_flag=True, help="List every layer by name.")
def audit(log: str, model: str | None, shape: tuple[str, ...], as_json: bool, verbose: bool, **options: Any) -> None:
    """Explain a build log: what ran where and why, and any errors.

    LOG is a log of trtexec or TensorRT's API (plain or gzipped), or the JSON that --exportLayerInfo writes.
    """
    from surgery.commands.audit import audit_log
    from surgery.pipeline.settings import parse_shapes

    if model is None and (shape or any(options.values())):
        raise SurgeryError("These options only affect the prediction and the estimate. Name the model with --model.")
    shapes = parse_shapes(shape)
    with Terminal() as terminal:
        found = audit_log(log, model, shapes=shapes, observer=terminal, **options)
    if as_json:
        say(json.dumps(found.summary(), indent=1))
    else:
        show_audit(found, verbose=verbose)


def show_audits(audits: Sequence[Audited]) -> None:
    for each in audits:
        say("")
        show_audit(each)
        say("")


def show_audit(found: Audited, *, verbose: bool = False) -> None:
    most = None if verbose else _MAX_LINES
    say("\n".join(_build(found.audit, most)))
    if found.agreement is not None:
        say("\n" + "\n".join(_agreement(found.agreement, found.audit, most)))
    if found.audit.notices:
        say("\n" + "\n".join(f"Notice: {sentence}" for sentence in found.audit.notices))


def _build(audit: Audit, most: int | None) -> Iterator[str]:
    on = f" on {audit.device}" if audit.device else ""
    outcome = {True: ": the build passed", False: ": the build failed", None: ""}[audit.passed]
    if audit.tensorrt or outcome:
        yield f"TensorRT {audit.tensorrt or 'of an unknown version'}{on}{outcome}."
    for failure in audit.errors[:most]:
        yield f"  {failure.text}" + (f"\n    {failure.meaning}" if failure.meaning else "")
    yield _headline(audit)
    if (timing := audit.timing) is not None and timing.median_latency_ms is not None:
        rate = f", {timing.throughput_qps:.4g} inferences per second" if timing.throughput_qps else ""
        yield f"Measured by trtexec: median latency {timing.median_latency_ms:.4g} ms{rate}."
    if audit.groups:
        yield "\nLoadables:"
    for group in audit.groups:
        types = ", ".join(f"{times} in {word}" for word, times in group.precisions.items())
        span = " to ".join(dict.fromkeys((*group.layers[:1], *group.layers[-1:]))) or group.name
        yield f"  {span}" + (f" ({count(sum(group.precisions.values()), 'layer')}: {types})" if types else "")
    if fallbacks := audit.fallbacks():
        yield "\nOn the GPU:" if audit.complete else "\nNot supported by the DLA:"
    for reason, names in fallbacks[:most]:
        yield f"  {len(names):>4}  {reason} ({listing(names, 2 if most else len(names))})"
    if most and len(fallbacks) > most:
        yield f"  --verbose shows {count(len(fallbacks) - most, 'more reason')}."
    if audit.complete and audit.undetermined:
        yield f"\nThe log gives no device for {listing(audit.undetermined, 4 if most else len(audit.undetermined))}."


def _headline(audit: Audit) -> str:
    loadables = "An unknown number of loadables" if audit.loadables is None else count(audit.loadables, "loadable")
    if not audit.complete:
        return f"{loadables}; {count(len(audit.gpu_layers), 'layer')} reported as not on the DLA."
    removed = f", {len(audit.removed)} optimized away" if audit.removed else ""
    reformats = f"; {count(audit.reformats, 'reformat')} on the GPU" if audit.reformats else ""
    on_dla = count(len(audit.dla_layers), "layer")
    return f"{loadables}; {on_dla} on the DLA, {len(audit.gpu_layers)} on the GPU{removed}{reformats}."


def _agreement(agreement: Agreement, audit: Audit, most: int | None) -> Iterator[str]:
    misses, placed = agreement.misses, "that the log places" if audit.complete else "reported as unsupported"
    yield (
        f"The prediction for {agreement.target} had {count(agreement.predicted_loadables, 'DLA subgraph')}, and is "
        f"right for {agreement.compared - len(misses)} of the {count(agreement.compared, 'node')} {placed}."
    )
    for miss in misses[:most]:
        yield f"  {miss.name} ({miss.op}): predicted {miss.predicted}, built {miss.actual}: {miss.reason}"
    if most and len(misses) > most:
        yield f"  --verbose shows {len(misses) - most} more."
    if lines := agreement.lines():
        yield "\nTo make the prediction match this build, end the pipeline's passes with:"
        yield from lines
