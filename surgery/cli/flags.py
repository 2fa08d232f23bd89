"""The flags that several commands have, and the flags of a conversion."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import click

from surgery.dla.targets import DEFAULT_TARGET, TARGET_NAMES
from surgery.errors import SurgeryError

Split = Callable[[str, str], tuple[str, str, str]]
F = TypeVar("F", bound=Callable[..., Any])


def _switch(name: str, text: str) -> Callable[[F], F]:
    return click.option(name, is_flag=True, help=text)


target = click.option(
    "--target", metavar="T", help=f"{', '.join(TARGET_NAMES)}, or your own FILE.yaml. The default is {DEFAULT_TARGET}."
)
shape = click.option("--shape", multiple=True, metavar="NAME=1x3x224x224", help="Pin a dynamic input. Repeatable.")
as_json = click.option("--json", "as_json", is_flag=True, help="Print one JSON document.")
manifest_as_json = click.option(
    "--json", "as_json", is_flag=True, help="Print the manifest. Everything else goes to standard error."
)
data = click.option(
    "--data",
    metavar="PATH",
    help="Samples: images, .npz, .npy, Polygraphy's .json, a folder of them, or LOADER.py:NAME. The default is noise.",
)
pinning_data = click.option("--data", metavar="PATH", help="Samples, of which the first pins the dynamic inputs.")
preprocess = click.option(
    "--preprocess",
    multiple=True,
    metavar="PRESET|KEY=VALUE",
    help="For images: imagenet, yolo, unit or raw, or a key such as mean=0.5, channels=bgr or fit=crop. Repeatable.",
)
verbose = click.option(
    "-v", "--verbose", is_flag=True, help="List every node that a pass declined, and each INT8 layer."
)

_OF_A_RUN = (
    _switch("--split", "Also write each DLA loadable, and the rest, as models of their own."),
    _switch("--dla-io", "Make the inputs and outputs FP16 and rank 4. The manifest has the mapping."),
    _switch("--golden", "Also write inputs and outputs with which the engine is checked on the board."),
    _switch("--report", "Also write a page that shows the placement, the passes and the error of each layer."),
    _switch("--no-verify", "Do not compare the result with the original."),
    click.option("--dump-passes", metavar="DIR", help="Save the model after each pass in this folder, for debugging."),
)
_OF_THE_DEFAULT_PIPELINE = (
    click.option(
        "--precision",
        type=click.Choice(["keep", "fp16", "bf16", "fp32", "int8"], case_sensitive=False),
        default="fp16",
        show_default=True,
        help="The type to compute in. int8 needs --data, unless the model has Q/DQ.",
    ),
    click.option(
        "--keep-fp32", multiple=True, metavar="PATTERN", help="Keep the nodes with such names in FP32. Repeatable."
    ),
    _switch("--approximate", "Also put GELU, normalizations and the like on the DLA, in close forms."),
    click.option("--min-snr", type=float, metavar="DB", help="For int8: the goal at each output. The default is 20."),
    click.option("--min-top1", type=float, metavar="SHARE", help="For int8: a goal for top-1 agreement, 0 to 1."),
    _switch("--standalone", "Have the script build a loadable for cuDLA; with --split, one for each DLA part."),
)


def of_a_run(command: F, *more: Callable[[F], F]) -> F:
    for option in reversed((target, shape, data, preprocess, *more, *_OF_A_RUN)):
        command = option(command)
    return command


def of_a_conversion(command: F) -> F:
    return of_a_run(command, *_OF_THE_DEFAULT_PIPELINE)


def samples_from(path: str | None, preprocessing: tuple[str, ...]) -> str | dict[str, str] | None:
    """--data and --preprocess, as a pipeline's `data`."""
    from surgery.pipeline.settings import parse_preprocessing

    if path is None and preprocessing:
        raise SurgeryError("--preprocess is for images. Name their folder with --data.")
    return {**parse_preprocessing(preprocessing), "path": path} if path is not None and preprocessing else path


def pairs(given: Iterable[str], flag: str, example: str, *, split: Split = str.rpartition) -> dict[str, str]:
    """A repeated NAME=VALUE. By default it is the name that may hold a further '='."""
    found: dict[str, str] = {}
    for pair in given:
        name, _, value = split(pair, "=")
        if not (name and value):
            raise SurgeryError(f"{flag} {pair} is not NAME=VALUE. Write it like {flag} {example}.")
        if found.setdefault(name, value) != value:
            raise SurgeryError(f"{flag} gives '{name}' two values. Keep one.")
    return found
