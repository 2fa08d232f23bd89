"""The records of the passes that leave a model's weights raw. Each imports its code only to run."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, ClassVar

from pydantic import BeforeValidator, Field, field_validator, model_validator

from surgery.dla.target import Target
from surgery.errors import SurgeryError, listing
from surgery.options import Number, PathText, Texts, one_or_several
from surgery.passes.base import Context, Effect, Pass, builtin

if TYPE_CHECKING:
    import onnx_ir as ir

FROM_THE_SOURCE = "Load the checkpoint into its source, the exported model, and run its pipeline again."


class NamingPass(Pass):
    """What has rules for names, and may read checkpoints."""

    strip_prefix: Texts = ()
    """One prefix or several, each stripped however often it repeats."""
    map: dict[str, str] = Field(default_factory=dict)
    """Old names and their new ones."""
    regex: dict[str, str] = Field(default_factory=dict)
    r"""Regular expressions and their replacements, applied in order; \1 is the first group."""
    key: str | None = None
    """Which weights to take from a checkpoint that holds several sets, such as ema_state_dict."""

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

    @property
    def files(self) -> dict[str, str]:
        """The checkpoints that it reads, by option."""
        return {option: path for option, path in self if option in ("checkpoint", "base") and path is not None}

    def found_from(self, folder: Path) -> NamingPass:
        paths = {option: os.path.join(folder, os.path.expanduser(path)) for option, path in self.files.items()}
        return self.model_copy(update=paths) if paths else self


@builtin
class RenameInitializers(NamingPass):
    """Rename weights, by rules or back to a checkpoint's names.

    A name listed in `map` takes that new name. Any other first takes the name of the tensor in
    `checkpoint` that has its numbers, then loses its prefixes, goes through each regular expression,
    and gets the separator. Two tensors ending up with one name is an error.
    """

    pass_name: ClassVar[str] = "rename-initializers"
    renames_weights: ClassVar[bool] = True

    checkpoint: PathText | None = None
    """The checkpoint that the model was exported from. Transposed and folded weights are found too."""
    separator: Annotated[str, Field(min_length=1)] | None = None
    """What to put between the parts of a name, in the place of each '.' and '/'."""

    @model_validator(mode="after")
    def _has_a_rule(self) -> RenameInitializers:
        if not (self.strip_prefix or self.map or self.regex or self.checkpoint or self.separator):
            raise ValueError("there is no rule. Give strip_prefix, map, regex, checkpoint or separator")
        if self.key is not None and self.checkpoint is None:
            raise ValueError("key is a part of a checkpoint. Name that with 'checkpoint'")
        return self

    def run(self, model: ir.Model, context: Context) -> None:
        from surgery.passes.rename import rename_initializers

        rules = self.strip_prefix, self.map, self.regex
        rename_initializers(model, context.report, *rules, self.checkpoint, self.key, self.separator)


@builtin
class DedupeInitializers(Pass):
    """Merge the copies that exporters make of one parameter.

    Weights with the same bytes become one, which keeps the other names as aliases and knows who read
    each. A load parts them again if the new checkpoint tells them apart. Parameters that are only
    both zeros or both ones are no copies, and stay apart.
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
    """Put a new checkpoint into an exported model.

    Every tensor on both sides must be matched, or ignored on purpose. With `base`, whatever the
    exporter folded, transposed or rearranged is first reproduced from that, and then derived anew.
    Without it, only raw weights load. `strip_prefix`, `map` and `regex` rename the checkpoints'
    tensors. The passes after it are verified against the loaded model.
    """

    pass_name: ClassVar[str] = "load-weights"
    loads_weights: ClassVar[bool] = True
    effect: ClassVar[Effect] = "changes"

    checkpoint: PathText
    """The new weights: safetensors, .npz or a PyTorch file. No code in it is run."""
    base: PathText | None = None
    """The checkpoint that the model was exported from."""
    ignore: Texts = ()
    """Patterns for tensors not to load, and for weights that keep their numbers."""
    epsilon: _Epsilons = ()
    """That of the folded BatchNorms, one or several, where the base leaves it open."""

    @model_validator(mode="after")
    def _epsilon_is_used(self) -> LoadWeights:
        if self.epsilon and self.base is None:
            raise ValueError("epsilon is for folding, which must be proved first. Give 'base' too")
        return self

    def order_error(self, earlier: Sequence[Pass], target: Target) -> str | None:
        if done := transforming(each.title() for each in earlier):
            return f"It would write raw weights into what {done[0]} has transformed. Move it before {done[0]}."
        return None

    def run(self, model: ir.Model, context: Context) -> None:
        from surgery.passes.load import load_weights
        from surgery.weights.naming import Rules

        if done := transforming(context.history):
            raise SurgeryError(f"{transformed('this model', done)} {FROM_THE_SOURCE}")
        rules = Rules(self.strip_prefix, self.map, self.regex)
        load_weights(model, context, rules, self.checkpoint, self.base, self.key, self.ignore, self.epsilon)


def transforming(passes: Iterable[str]) -> list[str]:
    """Those of these passes after which a model may no longer hold its weights as the exporter did."""
    raw = (RenameInitializers.pass_name, DedupeInitializers.pass_name, LoadWeights.pass_name)
    return [name for name in passes if name not in raw]


def transformed(model: str, passes: Iterable[str]) -> str:
    return (
        f"dla-surgery has transformed {model} ({listing(dict.fromkeys(passes), 6)}). "
        "Its weights may be folded, moved or converted, so a checkpoint's raw tensors would corrupt it."
    )
