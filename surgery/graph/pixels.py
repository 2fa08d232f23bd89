"""The annotations that mark a camera's packed pixels, which `inference/pixels.py` describes."""

from __future__ import annotations

import onnx_ir as ir

from surgery.graph.annotations import Annotation

IS_PIXELS = Annotation[ir.Value, bool]("surgery.is_pixels")  # a graph input of packed pixels
PACKS = Annotation[ir.Node, bool]("surgery.packs")  # the application does this node's work, as it fills a buffer
