"""Says in sentences what an assignment of several models aims at, how far to trust it, and what would help."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace

from surgery.commands.milliseconds import figure, lack_of_evidence, ms
from surgery.commands.sharing import Placed, Sharing, share
from surgery.dla.assignment import NEAR_TIE
from surgery.errors import count, listing

_MANY_LOADABLES = 4  # in one model, from which the published test with 16 is worth knowing
_WORTH_SAYING = 1.2  # the factor that INT8 must gain


def verdict(sharing: Sharing) -> Iterator[str]:
    rates, common = "rate" if len(sharing.wanting) == 1 else "rates", sharing.common_fps
    if not sharing.is_met:
        missed = _names((each for each in sharing.models if each.is_missed), sharing)
        yield f"No assignment is estimated to meet the wanted {rates}. This one comes nearest, and misses for {missed}."
    elif common is None:
        yield f"This assignment is estimated to meet the wanted {rates} with the least GPU load."
    else:
        first = f"meet the wanted {rates}, and to give the rest" if sharing.wanting else "give"
        yield f"This assignment is estimated to {first} the highest common frame rate, about {fps(common)} fps."
        if sharing.target.dla is not None:
            yield f"Within {NEAR_TIE:.0%} of it, less GPU load wins. To free the GPU, give each model its --fps."


def fps(rate: float) -> str:
    return f"{rate:.0f}" if 10 <= rate < 100 else figure(rate)


def cautions(sharing: Sharing) -> Iterator[str]:
    target, on_dla = sharing.target, [each for each in sharing.models if each.core is not None]
    if caution := lack_of_evidence(target):
        yield caution
    if unknown := [each for each in sharing.models if each.estimate.uncounted]:
        yield f"The time of some nodes in {_names(unknown, sharing)} is not known, so the true loads are higher."
    if at_risk := [each for each in sharing.wanting if each.fps_range[0] < 0.999 * each.fps and sharing.is_met]:
        yield f"At the slow end of the likely range, the wanted rate is missed for {_names(at_risk, sharing)}."
    if late := [each for each in sharing.wanting if each.worst_latency_ms * each.fps > 1001 and sharing.is_met]:
        yield f"At worst, the latency is longer than a frame for {_names(late, sharing)}. Queue frames, or lose some."
    if len({each.core for each in on_dla}) > 1:
        yield f"Two busy cores are taken to do {target.rates.two_core_speedup:g} times the work of one."
        if broken := [each for each in on_dla if each.estimate.loadables >= _MANY_LOADABLES]:
            most = max(broken, key=lambda each: each.estimate.loadables)
            yield (
                "In the one published test, a model of 16 loadables gained only 1.03 times from the second core. "
                f"{most.name} has {most.estimate.loadables}, so the rates may be lower."
            )
    for each in sharing.models if target.dla else ():
        if why := _why_no_core_takes_it(each):
            yield f"{each.name} cannot go to a DLA core, because {why}."


def _why_no_core_takes_it(model: Placed) -> str | None:
    latency = model.estimated.latency
    loadables, most = latency.result.loadables, latency.target.dla.max_loadables if latency.target.dla else 0
    if loadables > most:
        return f"it has {count(loadables, 'loadable')}, and a core holds {most}"
    return model.estimated.obstacle or (None if loadables else "none of it runs there")


def remedies(sharing: Sharing) -> Iterator[str]:
    """INT8 and a conversion are named whenever they may gain much, and the rest only if a wanted rate is missed."""
    if gain := _with_int8(sharing):
        yield gain
    heavy = (each for each in sharing.models if each.core is None or not sharing.is_met)
    if raw := [each for each in heavy if _may_gain_from_converting(each)]:
        yield f"'surgery convert' may take work off the GPU for {_names(raw, sharing)}. Estimate its result."
    if sharing.is_met:
        return
    for each in sharing.wanting:
        assert each.wanted_fps is not None
        latency, frame = each.estimated.latency, 1e3 / each.wanted_fps
        alone = latency.gpu_only.latency_ms
        if frame < min(alone, latency.result.latency_ms):
            int8 = "INT8, " if latency.gpu_only.costs.precision == "fp16" else ""
            yield (
                f"{each.name} has {ms(frame)} for a frame, but even the GPU alone needs {ms(alone)}. "
                f"It needs {int8}a smaller input or a lighter model."
            )
        elif frame < latency.result.latency_ms and latency.result.loadables and not each.estimated.obstacle:
            yield (
                f"{each.name} has {ms(frame)} for a frame, and on a core it needs {ms(latency.result.latency_ms)}. "
                f"Converting it with --max-latency {frame:.3g} divides it between a core and the GPU."
            )
    if full := [each for each in sharing.devices if each.load > 0.99]:
        names = listing(("the GPU" if each.core is None else f"DLA core {each.core}" for each in full), 9)
        yield f"No time is left on {names}. Lower a wanted rate, or use smaller inputs or lighter models."


def _may_gain_from_converting(model: Placed) -> bool:
    latency = model.estimated.latency
    is_broken = latency.result.has_gpu_layers or latency.result.loadables > 1
    return is_broken and latency.target.dla is not None and not model.estimated.is_converted


def _with_int8(sharing: Sharing) -> str | None:
    """Assigns the models again, with the DLA's layers in INT8. The GPU's times stay as they are."""
    models, changed = [each.estimated for each in sharing.models], []
    for index, each in enumerate(models):
        if each.latency.in_int8 is not None:
            models[index] = replace(each, latency=replace(each.latency, result=each.latency.in_int8))
            changed.append(index)
    if not changed:
        return None
    after = share([each.name for each in sharing.models], models, [each.wanted_fps for each in sharing.models])
    gain, gpu_load = _gain(sharing, after), after.devices[-1].load
    if gain is None and sharing.objective == "least-gpu" and sharing.devices[-1].load > _WORTH_SAYING * gpu_load + 0.01:
        gain = f"the GPU's load would fall to about {percent(gpu_load)}"
    names = _names((after.models[index] for index in changed if after.models[index].core is not None), after)
    cure = "Convert with --precision int8 and --data."
    return f"With {names} in INT8 on the DLA, {gain}. {cure}" if gain and names else None


def _gain(before: Sharing, after: Sharing) -> str | None:
    if not before.is_met:
        was, now = (min(each.fps / (each.wanted_fps or 1) for each in one.wanting) for one in (before, after))
        if after.is_met:
            return "every wanted rate would be met"
        return (
            f"each model would reach {percent(now)} of its wanted rate or more" if now > _WORTH_SAYING * was else None
        )
    if after.common_fps and after.common_fps > _WORTH_SAYING * (before.common_fps or 0):
        return f"the common rate would be about {fps(after.common_fps)} fps"
    return None


def percent(part: float) -> str:
    return f"{100 * part:.0f}%" if part >= 0.1 else f"{figure(100 * part)}%"


def _names(models: Iterable[Placed], among: Sharing) -> str:
    names = [each.name for each in models]
    return "every model" if len(names) == len(among.models) > 2 else listing(names, 12)
