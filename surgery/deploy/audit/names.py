"""Maps the name of a TensorRT layer to the ONNX nodes in it."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator

_SEPARATORS = re.compile(r"( \+ | \|\| |, |\.\.\.)")
_MAX_SEPARATORS = 8  # inside one node's own name
_HELPER = re.compile(
    r"\(Unnamed Layer\* \d+\)|ONNXTRT_|Reformatt(ing|ed) |__myl|dummy_shape_call|(copied_)?(un)?squeeze_(node_)?"
    r"(before|after)_|reshape_(before|after)_|shuffle_between_|scale_(eltwise|constant|operand)_of_"
    r"|.*( copy| to nvm| from nvm| copy finish|_copy_output|_clone_\d+)$"
)
_KERNEL = re.compile(r"_myl\d+_\d+$")


def is_group(layer: str) -> bool:
    """Returns whether the layer is a ForeignNode (a loadable or a GPU kernel), named after its first and last layer."""
    return layer.startswith("{ForeignNode[") and layer.endswith("]}")


class NodeFinder:
    """Finds the nodes in a layer's name. Without `nodes`, every piece but constants and TensorRT's helpers counts."""

    def __init__(self, nodes: Collection[str], constants: Collection[str]) -> None:
        self._nodes, self._constants = nodes, constants
        self._in_kernels = {name.replace(".", "_"): name for name in nodes}

    def __call__(self, layer: str) -> list[str]:
        if layer in self._nodes:
            return [layer]
        if layer.startswith(("Reformatting ", "Reformatted ")):  # the rest of its name is the layer that it feeds
            return []
        inner = layer[len("{ForeignNode[") : -2] if is_group(layer) else layer
        return list(dict.fromkeys(self._nodes_among(_SEPARATORS.split(inner))))

    def _nodes_among(self, pieces: list[str]) -> Iterator[str]:
        """Yields the nodes in alternating names and separators. A name may hold separators, so the longest wins."""
        start = 0
        while start < len(pieces):
            ends = range(min(start + 2 * _MAX_SEPARATORS, len(pieces) - 1), start, -2) if self._nodes else ()
            end = next((end for end in ends if _bare("".join(pieces[start : end + 1])) in self._nodes), start)
            if node := self._node(_bare("".join(pieces[start : end + 1]))):
                yield node
            start = end + 2

    def _node(self, name: str) -> str | None:
        if name in self._nodes:
            return name
        if name in self._constants or _HELPER.match(name):
            return None
        name = _KERNEL.sub("", name)
        if not self._nodes:
            return name
        stem, _, counter = name.rpartition("_")  # a further output of a Split
        return self._in_kernels.get(name) or (stem if counter.isdigit() and stem in self._nodes else None)


def _bare(piece: str) -> str:
    """Returns the piece without the PWN(...) around fused pointwise layers."""
    name = re.sub(r"^(PWN\()+", "", piece)
    extra = min(name.count(")") - name.count("("), len(name) - len(name.rstrip(")")))
    return name[:-extra] if extra > 0 else name
