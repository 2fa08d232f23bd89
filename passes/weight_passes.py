"""The passes that keep a model's weights as they were exported. Each imports its implementation when it runs."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Annotated, ClassVar

from pydantic import BeforeValidator, Field, field_validator, model_validator

from surgery.dla.target import Target
from surgery.errors import SurgeryError, listing
from surgery.options import Number, PathText, Texts, one_or_several
from surgery.passes.base import Context, Effect, Pass, PassWithFiles, builtin

if TYPE_CHECKING:
    import onnx_ir as ir

FROM_THE_SOURCE = "Load the checkpoint into its source, the exported model, and run its pipeline again."


class NamingPass(PassWithFiles):
    """The base class of the passes that have renaming rules and may read checkpoints."""

    file_options: ClassVar[tuple[str, ...]] = ("checkpoint", "base")

    strip_prefix: Texts = ()
    """One or more prefixes to remove from names. A prefix that repeats is removed every time."""
    map: dict[str, str] = Field(default_factory=dict)
    """A mapping from old names to new names."""
    regex: dict[str, str] = Field(default_factory=dict)
    r"""Regular expressions and their replacements, applied in order; \1 is the first group."""
    key: str | None = None
    """The set of weights to take from a checkpoint that holds several, such as ema_state_dict."""

    @field_validator("strip_prefix")
    @classmethod
    def _not_empty(cls, prefixes: tuple[str, ...]) -> tuple[str, ...]:
        if "" in prefixes:
            raise ValueError("a prefix cannot be empty")
        return prefixes

    @field_validator("regex")
    @classmethod
    def _compiles(cls, rules: dict[str, str]) -> dict[str, str]:
        for pattern, replacement in rules.items():
            try:
                re.sub(pattern, replacement, "")
            except (re.error, IndexError) as problem:
                raise ValueError(
                    f"'{pattern}': '{replacement}' is not valid ({problem}). Correct the expression"
                ) from None
        return rules


@builtin
class RenameInitializers(NamingPass):
    """Rename weights by rules, or restore their names from a checkpoint.

    A weight that is listed in `map` gets the name given there. Every other name goes through four steps: it
    becomes the name of the tensor in `checkpoint` that has the same values, its prefixes are stripped, each
    regular expression is applied, and its parts are joined with `separator`. It is an error if two tensors
    end up with the same name.
    """

    pass_name: ClassVar[str] = "rename-initializers"
    renames_weights: ClassVar[bool] = True

    checkpoint: PathText | None = None
    """The checkpoint that the model was exported from. Transposed and folded weights are matched too."""
    separator: Annotated[str, Field(min_length=1)] | None = None
    """The text that replaces each '.' and '/' between the parts of a name."""

    @model_validator(mode="after")
    def _has_a_rule(self) -> RenameInitializers:
        if not (self.strip_prefix or self.map or self.regex or self.checkpoint or self.separator):
            raise ValueError("there is no rule. Give strip_prefix, map, regex, checkpoint or separator")
        if self.key is not None and self.checkpoint is None:
            raise ValueError("key selects a part of a checkpoint. Give 'checkpoint' too")
        return self

    def run(self, model: ir.Model, context: Context) -> None:
        from surgery.passes.rename import rename_initializers

        rules = self.strip_prefix, self.map, self.regex
        rename_initializers(model, context.report, *rules, self.checkpoint, self.key, self.separator)


@builtin
class DedupeInitializers(Pass):
    """Merge the copies that exporters make of one parameter.

    Weights with identical bytes become one weight, which records the other names as aliases, together with
    the consumers of each. `load-weights` separates them again if they differ in the new checkpoint.
    Parameters that are equal only because both are all zeros or all ones are not copies, and are not
    merged.
    """

    pass_name: ClassVar[str] = "dedupe-initializers"

    def run(self, model: ir.Model, context: Context) -> None:
        from surgery.passes.dedupe import dedupe_initializers

        dedupe_initializers(model, context.report)


_Epsilons = Annotated[
    tuple[Annotated[Number, Field(ge=0)], ...],
    BeforeValidator(lambda given: given if isinstance(given, (list, tuple)) else [given]),
    one_or_several("number", "string"),
]


@builtin
class LoadWeights(NamingPass):
    """Load a new checkpoint into an exported model.

    Every tensor of the checkpoint and every weight of the model must be matched, or listed in `ignore`.
    With `base`, each weight that the exporter folded, transposed or rearranged is first reproduced from the
    base checkpoint, and then derived from the new checkpoint in the same way. Without `base`, only weights
    that the exporter left unchanged can be loaded. `strip_prefix`, `map` and `regex` rename the tensors of
    both checkpoints. Later passes are verified against the model with the new weights.
    """

    pass_name: ClassVar[str] = "load-weights"
    loads_weights: ClassVar[bool] = True
    effect: ClassVar[Effect] = "changes"

    checkpoint: PathText
    """The new weights, as a safetensors, .npz or PyTorch file. No code in the file is run."""
    base: PathText | None = None
    """The checkpoint that the model was exported from."""
    ignore: Texts = ()
    """Name patterns for checkpoint tensors to skip, and for model weights that keep their current values."""
    epsilon: _Epsilons = ()
    """The epsilon of the folded BatchNorms, as one value or several. Give it if `base` does not determine it."""

    @model_validator(mode="after")
    def _epsilon_is_used(self) -> LoadWeights:
        if self.epsilon and self.base is None:
            raise ValueError("epsilon applies to folded BatchNorms, which need the base checkpoint. Give 'base' too")
        return self

    def order_error(self, earlier: Sequence[Pass], target: Target) -> str | None:
        if done := weight_changing_passes(each.title() for each in earlier):
            return f"It would write raw weights into what {done[0]} has transformed. Move it before {done[0]}."
        return None

    def run(self, model: ir.Model, context: Context) -> None:
        from surgery.passes.load import load_weights
        from surgery.weights.naming import Rules

        if done := weight_changing_passes(context.history):
            raise SurgeryError(f"{transformed_message('this model', done)} {FROM_THE_SOURCE}")
        rules = Rules(self.strip_prefix, self.map, self.regex)
        load_weights(model, context, rules, self.checkpoint, self.base, self.key, self.ignore, self.epsilon)


def weight_changing_passes(passes: Iterable[str]) -> list[str]:
    """Returns the passes, among those named, that may change weights from how the exporter stored them."""
    raw = (RenameInitializers.pass_name, DedupeInitializers.pass_name, LoadWeights.pass_name)
    return [name for name in passes if name not in raw]


def transformed_message(model: str, passes: Iterable[str]) -> str:
    return (
        f"dla-surgery has transformed {model} ({listing(dict.fromkeys(passes), 6)}). "
        "Its weights may be folded, moved or converted, so a checkpoint's raw tensors would corrupt it."
    )
