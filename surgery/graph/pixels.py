"""The packed pixels that a model takes from a camera, and the annotations that mark them.

The DLA's INT8 is signed, so a colour byte p is stored as p - 128. A fourth byte is always 127. Zero padding makes that
channel 0 outside the image, so weights on it add an offset that stops at the border, as a subtracted mean does.
"""

from __future__ import annotations

import onnx_ir as ir

from surgery.graph.annotations import Annotation

CENTRE, FOURTH_BYTE = 128, 127
PIXEL_SCALE = 1 / 128  # of the packed tensor in INT8. A power of two, so that FP16 holds every value exactly too

IS_PIXELS = Annotation[ir.Value, bool]("surgery.is_pixels")  # a graph input of packed pixels
PACKS = Annotation[ir.Node, bool]("surgery.packs")  # the application does this node's work, as it fills a buffer
