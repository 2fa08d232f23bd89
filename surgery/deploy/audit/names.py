"""From the name of a TensorRT layer to the ONNX nodes in it."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator

_JOINTS = re.compile(r"( \+ | \|\| |, |\.\.\.)")
_MOST_JOINTS = 8  # inside one node's own name
_HELPER = re.compile(
    r"\(Unnamed Layer\* \d+\)|ONNXTRT_|Reformatt(ing|ed) |__myl|dummy_shape_call|(copied_)?(un)?squeeze_(node_)?"
    r"(before|after)_|reshape_(before|after)_|shuffle_between_|scale_(eltwise|constant|operand)_of_"
    r"|.*( copy| to nvm| from nvm| copy finish|_copy_output|_clone_\d+)$"
)
_KERNEL = re.compile(r"_myl\d+_\d+$")


def is_group(layer: str) -> bool:
    """Whether it names only its first and last layers. It may be a loadable, or a kernel on the GPU."""
    return layer.startswith("{ForeignNode[") and layer.endswith("]}")


class NodeFinder:
    """With no `nodes` to go by, every piece of a name that is not a constant or TensorRT's own counts as a node."""

    def __init__(self, nodes: Collection[str], constants: Collection[str]) -> None:
        self._nodes, self._constants = nodes, constants
        self._in_kernels = {name.replace(".", "_"): name for name in nodes}

    def __call__(self, layer: str) -> list[str]:
        if layer in self._nodes:
            return [layer]
        if layer.startswith(("Reformatting ", "Reformatted ")):  # the rest of its name is the layer that it feeds
            return []
        inner = layer[len("{ForeignNode[") : -2] if is_group(layer) else layer
        return list(dict.fromkeys(self._nodes_among(_JOINTS.split(inner))))

    def _nodes_among(self, pieces: list[str]) -> Iterator[str]:
        """The pieces are names and joints in turn. A node's own name may hold joints, so the longest match wins."""
        start = 0
        while start < len(pieces):
            ends = range(min(start + 2 * _MOST_JOINTS, len(pieces) - 1), start, -2) if self._nodes else ()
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
    """Without the PWN(...) of fused pointwise layers."""
    name = re.sub(r"^(PWN\()+", "", piece)
    extra = min(name.count(")") - name.count("("), len(name) - len(name.rstrip(")")))
    return name[:-extra] if extra > 0 else name
