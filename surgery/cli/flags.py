"""The flags that several commands share."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import click

from surgery.dla.targets import DEFAULT_TARGET, MODULE_NAMES, TARGET_NAMES
from surgery.errors import SurgeryError

Split = Callable[[str, str], tuple[str, str, str]]
F = TypeVar("F", bound=Callable[..., Any])


class _Quantity(click.ParamType[float]):
    """A positive number, which may be followed by its unit."""

    def __init__(self, unit: str) -> None:
        self.name, self._unit = unit.upper(), unit

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> float:
        number = math.nan
        with contextlib.suppress(ValueError):
            number = float(str(value).strip().lower().removesuffix(self._unit.lower()))
        if not 0 < number < math.inf:
            self.fail(f"{value!r} is not a positive number of {self._unit}.", param, ctx)
        return number


MINUTES = _Quantity("minutes")


def _switch(name: str, text: str) -> Callable[[F], F]:
    return click.option(name, is_flag=True, help=text)


_TARGET = click.option(
    "--target", metavar="T", help=f"{', '.join(TARGET_NAMES)}, or your own FILE.yaml. The default is {DEFAULT_TARGET}."
)
_MODULE = click.option(
    "--module", metavar="M", help=f"For estimates: {' or '.join(MODULE_NAMES)}. The default is {MODULE_NAMES[0]}."
)
_DLA_CLOCK = click.option(
    "--dla-clock", type=_Quantity("MHz"), help="For estimates: the DLA's clock, which depends on the power mode."
)


def board(command: F) -> F:
    """Adds the flags that say which board of the target is meant."""
    return _MODULE(_DLA_CLOCK(command))


def target(command: F) -> F:
    return _TARGET(board(command))


shape = click.option("--shape", multiple=True, metavar="NAME=1x3x224x224", help="Pin an input's shape. Repeatable.")
as_json = click.option("--json", "as_json", is_flag=True, help="Print one JSON document.")
manifest_as_json = click.option(
    "--json", "as_json", is_flag=True, help="Print the manifest, and send other output to standard error."
)
data = click.option(
    "--data",
    metavar="PATH",
    help="Samples: images, .npz, .npy, Polygraphy's .json, a folder of them, or LOADER.py:NAME. The default is noise.",
)
pinning_data = click.option("--data", metavar="PATH", help="Samples. The first one pins the shapes of dynamic inputs.")
task = click.option(
    "--task",
    metavar="TASK",
    help="classification, detection, segmentation, keypoints, text or none. By default it is recognized.",
)
preprocess = click.option(
    "--preprocess",
    multiple=True,
    metavar="PRESET|KEY=VALUE",
    help="For images: imagenet, yolo, unit or raw, or a key such as mean=0.5, channels=bgr or fit=crop. Repeatable.",
)
verbose = click.option(
    "-v", "--verbose", is_flag=True, help="List every node that a pass skipped, and each INT8 layer."
)

_OF_A_RUN = (
    click.option(
        "--goal",
        type=click.Choice(["auto", "fastest", "no-gpu"], case_sensitive=False),
        help="auto, the default, weighs latency against GPU time. fastest ignores GPU time. no-gpu uses the CPU.",
    ),
    click.option(
        "--max-latency", type=_Quantity("ms"), help="Use the least GPU time within this estimated latency, or fail."
    ),
    click.option(
        "--camera",
        type=click.Choice(["rgb", "bgr"], case_sensitive=False),
        help="Make the image input take UINT8 NHWC frames in this order, with --preprocess folded into the model.",
    ),
    _switch("--float-frames", "With --camera: take the frames as FP32 numbers from 0 to 255, as DeepStream needs."),
    click.option(
        "--constant", multiple=True, metavar="NAME=VALUE", help="Fix an input to a number, or to 480,640. Repeatable."
    ),
    click.option(
        "--uint8-output", multiple=True, metavar="NAME", help="Give this class map or mask as UINT8. Repeatable."
    ),
    click.option(
        "--on", metavar="USER@HOST", help="Build on this board, or 'local', and adapt the result to what it does."
    ),
    click.option(
        "--max-builds", type=click.IntRange(min=1), metavar="N", help="With --on: the most builds. The default is 30."
    ),
    click.option("--max-minutes", type=MINUTES, help="With --on: the most time. The default is 240."),
    _switch("--split", "Also write each DLA subgraph, and the parts between them, as separate models."),
    _switch("--dla-io", "Make the inputs and outputs FP16 and rank 4. The manifest records the mapping."),
    _switch("--golden", "Also write reference inputs and outputs, for checking the engine on the board."),
    _switch("--report", "Also write an HTML report of the placement, the passes and the error of each layer."),
    _switch("--no-verify", "Do not compare the result with the original."),
    click.option("--dump-passes", metavar="DIR", help="Save the model after each pass in this folder, for debugging."),
)
_OF_THE_DEFAULT_PIPELINE = (
    click.option(
        "--precision",
        type=click.Choice(["keep", "fp16", "bf16", "fp32", "int8"], case_sensitive=False),
        default="fp16",
        show_default=True,
        help="The precision to compute in. int8 needs --data, Q/DQ nodes or a calibration cache.",
    ),
    click.option("--keep-fp32", multiple=True, metavar="PATTERN", help="Keep matching nodes in FP32. Repeatable."),
    _switch("--approximate", "Also move GELU, normalizations and similar ops to the DLA, by approximating them."),
    click.option(
        "--task",
        metavar="TASK",
        help="For int8: classification, detection, segmentation, keypoints, text or none. By default it is recognized.",
    ),
    click.option(
        "--labels", metavar="PATH", help="For int8: a detector's labels, as COCO JSON or a folder of YOLO files."
    ),
    click.option(
        "--max-loss",
        type=float,
        metavar="POINTS",
        help="For int8: the most that the task's measure may lose against FP32.",
    ),
    click.option("--min-snr", type=float, metavar="DB", help="For int8: the SNR goal for each output."),
    click.option("--min-top1", type=float, metavar="SHARE", help="For int8: the top-1 agreement goal, from 0 to 1."),
    click.option("--fp16-layers", type=int, metavar="N", help="For int8: keep the N layers in FP16 that win the most."),
    click.option("--calibration-cache", metavar="FILE", help="For int8: take the scales from TensorRT's cache."),
    _switch("--standalone", "Make the build script build a loadable for cuDLA; with --split, one for each DLA part."),
)


def of_a_run(command: F, *more: Callable[[F], F]) -> F:
    for option in reversed((target, shape, data, preprocess, *more, *_OF_A_RUN)):
        command = option(command)
    return command


def of_a_conversion(command: F) -> F:
    return of_a_run(command, *_OF_THE_DEFAULT_PIPELINE)


def split_preprocessing(given: tuple[str, ...]) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Separates the --preprocess flags that apply to any frame from those that only samples have, such as limit."""
    from surgery.data.declaration import Data, Preprocessing
    from surgery.pipeline.settings import parse_preprocessing

    keys = Data.model_fields.keys() - Preprocessing.model_fields.keys()
    of_samples = tuple(flag for flag in given if keys & parse_preprocessing([flag]).keys())
    return tuple(flag for flag in given if flag not in of_samples), of_samples


def samples_from(
    path: str | None, preprocessing: tuple[str, ...], labels: str | None = None
) -> str | dict[str, str] | None:
    """Returns --data, --preprocess and --labels as the value of a pipeline's `data` key."""
    from surgery.pipeline.settings import parse_preprocessing

    keys = parse_preprocessing(preprocessing) | ({} if labels is None else {"labels": labels})
    if path is None and keys:
        raise SurgeryError(
            f"{'--preprocess' if preprocessing else '--labels'} is for images. Name their folder with --data"
            f"{', or add --camera' * bool(split_preprocessing(preprocessing)[0])}."
        )
    return {**keys, "path": path} if path is not None and keys else path


def pairs(given: Iterable[str], flag: str, example: str, *, split: Split = str.rpartition) -> dict[str, str]:
    """Parses a repeated NAME=VALUE flag. By default it splits at the last '=', so a name may contain one."""
    found: dict[str, str] = {}
    for pair in given:
        name, _, value = split(pair, "=")
        if not (name and value):
            raise SurgeryError(f"{flag} {pair} is not NAME=VALUE. Write it like {flag} {example}.")
        if found.setdefault(name, value) != value:
            raise SurgeryError(f"{flag} gives '{name}' two values. Keep one.")
    return found
