"""Lists a model's weights, for the manifest and for `weights list`."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import onnx_ir as ir

from surgery.graph.constants import dims
from surgery.graph.names import matches
from surgery.graph.nodes import label
from surgery.graph.provenance import Provenance, provenance_or_own
from surgery.graph.weights import aliased_initializer, is_made_up, path_of, stored, weights
from surgery.weights.naming import in_numeric_order
from surgery.weights.record import summary


@dataclass(frozen=True)
class Weight:
    name: str
    shape: tuple[int, ...]
    dtype: str
    nbytes: int  # 0 for an Identity copy of another weight
    provenance: Provenance
    consumers: tuple[str, ...]
    stands_for: str | None = None

    @property
    def path(self) -> str:
        return path_of(self.name)

    def matches(self, pattern: str) -> bool:
        """Matches the name or path of the weight, its sources or its aliases. Plain text matches as a substring."""
        provenance = self.provenance
        names = {self.name, *provenance.sources, *provenance.aliases, provenance.exported_as or self.name}
        return any(pattern in each or matches(each, pattern) for name in names for each in (name, path_of(name)))

    def origin(self) -> str:
        provenance = self.provenance
        aliases = f"; also {', '.join(provenance.aliases)}" if provenance.aliases else ""
        if not provenance.passes:
            exported = "named by the exporter" if is_made_up(self.name) else "as exported"
            return f"stored as {self.stands_for}" if self.stands_for else exported
        transposed = isinstance(provenance.form, tuple) and list(provenance.form) != sorted(provenance.form)
        form = " transposed" if transposed else f" {provenance.form}" if isinstance(provenance.form, str) else ""
        return f"{', '.join(provenance.sources) or 'made up'}{form}, by {', '.join(provenance.passes)}{aliases}"

    def summary(self) -> dict[str, Any]:
        origin = summary(self.provenance) | ({"stands_for": self.stands_for} if self.stands_for else {})
        about = {"name": self.name, "path": self.path, "shape": list(self.shape), "dtype": self.dtype}
        return about | {"bytes": self.nbytes, "origin": origin}


def list_weights(model: ir.Model) -> list[Weight]:
    """Returns the weights sorted by path, in numeric order, without reading their values."""
    return sorted(map(_weight, weights(model.graph)), key=lambda each: (in_numeric_order(each.name), each.name))


def _weight(value: ir.Value) -> Weight:
    tensor, source = stored(value), aliased_initializer(value)
    text = tensor.dtype == ir.DataType.STRING
    return Weight(
        value.name or "",
        dims(tensor),
        "string" if text else tensor.dtype.numpy().name,
        0 if source else sum(map(len, tensor.numpy().flat)) if text else tensor.nbytes,
        provenance_or_own(value),
        tuple(map(label, value.consumers())),
        None if source is None else source.name,
    )
