"""The transformations, imported as `surgery.passes`."""

from surgery.passes.base import Context, Effect, Pass
from surgery.passes.catalog import (
    PASSES,
    Calibrate,
    ConvertDtype,
    Extract,
    FoldBatchnorm,
    LowerForDla,
    PlaceLayers,
    RenameInitializers,
    Simplify,
    StripQdq,
)
from surgery.passes.user import GraphSurgeonPass

__all__ = [
    "PASSES",
    "Calibrate",
    "Context",
    "ConvertDtype",
    "Effect",
    "Extract",
    "FoldBatchnorm",
    "GraphSurgeonPass",
    "LowerForDla",
    "Pass",
    "PlaceLayers",
    "RenameInitializers",
    "Simplify",
    "StripQdq",
]
