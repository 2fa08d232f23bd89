"""Finds a user's own pass in a file or module, and wraps each supported kind in the `Pass` interface."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, get_args

from pydantic import ConfigDict, create_model

from surgery.errors import SurgeryError, suggest
from surgery.options import OptionError
from surgery.passes.base import Context, Effect, Pass
from surgery.usercode import find_code

if TYPE_CHECKING:
    import onnx_ir as ir

_SCALARS: dict[object, type] = {key: kind for kind in (bool, int, float, str) for key in (kind, kind.__name__)}


class GraphSurgeonPass(Pass):
    """A pass written for onnx-graphsurgeon. It loads all the weights."""

    def edit(self, graph: Any, context: Context) -> Any:
        """Edit the `gs.Graph` in place, or return a new one."""
        raise NotImplementedError(f"{self.title()} must define edit(self, graph, context)")

    def run(self, model: ir.Model, context: Context) -> None:
        from surgery.passes.graphsurgeon import through_graphsurgeon

        through_graphsurgeon(model, lambda graph: self.edit(graph, context))


def find_pass(reference: str, folder: Path) -> type[Pass]:
    """Returns the pass class that `file.py:Name` or `module:Name` names. Files are relative to `folder`."""
    thing, name = find_code(reference, folder, "pass")
    return type(thing) if isinstance(thing, Pass) else _kind_of(thing, name, None)


def load_pass(reference: str, options: Mapping[str, Any], folder: Path) -> Pass:
    thing, name = find_code(reference, folder, "pass")
    return as_pass(thing, options, name)


def as_pass(thing: Any, options: Mapping[str, Any], name: str) -> Pass:
    """Returns a `Pass` made from a subclass of it, an onnx-ir pass, a class with `run` or `__call__`, or a function."""
    if isinstance(thing, Pass):
        _check_effect(thing.effect, name)
        return as_pass(type(thing), {**dict(thing), **options}, name) if options else thing
    options = dict(options)
    return _kind_of(thing, name, options.pop("effect", None)).parse(options, name)


def _kind_of(thing: Any, name: str, effect: Any) -> type[Pass]:
    """Returns a `Pass` class whose fields are the parameters of `thing`. A given `effect` overrides its own."""
    effect = effect or getattr(thing, "effect", "exact")
    _check_effect(effect, name)
    if isinstance(thing, type) and issubclass(thing, Pass):
        if effect == thing.effect:
            return thing
        return type(thing.__name__, (thing,), {"effect": effect, "__module__": thing.__module__})
    runs = hasattr(thing, "run") or (
        any("__call__" in vars(base) for base in thing.__mro__) if isinstance(thing, type) else callable(thing)
    )
    if not runs:
        raise SurgeryError(
            f"'{name}' is not a pass. Name a subclass of surgery.Pass, a class with 'run', or a function."
        )
    parameters = list(inspect.signature(thing if isinstance(thing, type) else _entry(thing)).parameters.values())
    if not isinstance(thing, type):
        if not parameters:
            raise SurgeryError(
                f"'{name}' takes no arguments. Give it a first one, 'model' (onnx-ir) or 'graph' (graphsurgeon)."
            )
        parameters = [parameter for parameter in parameters[1:] if parameter.name != "context"]
    open_ended = any(parameter.kind == parameter.VAR_KEYWORD for parameter in parameters)
    record = create_model(
        "UserPass",
        __base__=_Adapted,
        __doc__=thing.__doc__,
        __cls_kwargs__={"extra": "allow" if open_ended else "forbid"},
        **{p.name: _field(p) for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)},
    )
    record.pass_name, record.effect, record.wrapped = name, effect, (thing,)
    return record


class _Adapted(Pass):
    model_config = ConfigDict(protected_namespaces=())
    wrapped: ClassVar[tuple[Any]]  # in a tuple, or a function would become a method

    def run(self, model: ir.Model, context: Context) -> None:
        from surgery.passes.graphsurgeon import adopt, through_graphsurgeon

        (thing,), options = self.wrapped, dict(self)
        if isinstance(thing, type):
            thing, options = thing(**options), {}
        call = _entry(thing)
        parameters = inspect.signature(call).parameters
        if "context" in parameters:
            options["context"] = context
        kind = _argument_kind(call)
        if kind == "graphsurgeon":
            through_graphsurgeon(model, lambda graph: call(graph, **options))
        else:
            result = call(model.graph if kind == "graph" else model, **options)
            adopt(model, getattr(result, "model", result))  # onnx-ir's passes return a PassResult


def _entry(thing: Any) -> Callable[..., Any]:
    entry: Callable[..., Any] = thing if callable(thing) else thing.run
    return entry


def _argument_kind(call: Callable[..., Any]) -> str:
    """Returns which kind of object the first parameter expects, from its annotation or else from its name."""
    first = next(iter(inspect.signature(call).parameters.values()))
    annotation = first.annotation
    if isinstance(annotation, str):
        head, *rest = annotation.split(".")
        annotation = getattr(call, "__globals__", {}).get(head, first.empty)
        for part in rest:
            annotation = getattr(annotation, part, first.empty)
    package = getattr(annotation, "__module__", "").partition(".")[0]
    if package == "onnx_ir":
        return "graph" if annotation.__name__ == "Graph" else "model"
    return "graphsurgeon" if package == "onnx_graphsurgeon" or first.name == "graph" else "model"


def _field(parameter: inspect.Parameter) -> Any:
    required = parameter.default is parameter.empty
    annotation = parameter.annotation if parameter.annotation is not parameter.empty else type(parameter.default)
    kind = _SCALARS.get(annotation, Any)
    is_guessed_int = kind is int and parameter.annotation is parameter.empty
    return Any if is_guessed_int else kind, ... if required else parameter.default


def _check_effect(effect: object, name: str) -> None:
    if effect not in get_args(Effect):
        message = f"The effect of {name} cannot be {effect!r}. {suggest(str(effect), get_args(Effect))}"
        raise OptionError([(("effect",), message)])
