"""The transformations, imported as `surgery.passes`."""

from surgery.passes.base import Context, Effect, Pass
from surgery.passes.catalog import (
    PASSES,
    Approximate,
    Calibrate,
    ConvertDtype,
    Extract,
    FoldBatchnorm,
    Legalize,
    LoadCalibrationCache,
    LowerForDla,
    PlaceLayers,
    Simplify,
    StripQdq,
)
from surgery.passes.nms.options import ReplaceNmsPlugins
from surgery.passes.user import GraphSurgeonPass
from surgery.passes.weight_passes import DedupeInitializers, LoadWeights, RenameInitializers

__all__ = [
    "PASSES",
    "Approximate",
    "Calibrate",
    "Context",
    "ConvertDtype",
    "DedupeInitializers",
    "Effect",
    "Extract",
    "FoldBatchnorm",
    "GraphSurgeonPass",
    "Legalize",
    "LoadCalibrationCache",
    "LoadWeights",
    "LowerForDla",
    "Pass",
    "PlaceLayers",
    "RenameInitializers",
    "ReplaceNmsPlugins",
    "Simplify",
    "StripQdq",
]
