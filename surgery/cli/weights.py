"""The weights commands."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import click

from surgery.cli import flags
from surgery.cli.printing import Terminal, say, show_files
from surgery.errors import count, listing, nearest

if TYPE_CHECKING:
    from surgery.weights.listing import Weight


@click.command("list")
@click.argument("model")
@click.argument("patterns", nargs=-1, metavar="[PATTERN]...")
@click.option(
    "--filter", "filters", multiple=True, metavar="PATTERN", help="The same as a PATTERN argument. Repeatable."
)
@flags.as_json
@click.option("--stubs", is_flag=True, help="Print a rename-initializers entry to paste into a pipeline file and edit.")
def list_(model: str, patterns: tuple[str, ...], filters: tuple[str, ...], as_json: bool, stubs: bool) -> None:
    """List the weights by path, with shape, type, size and origin.

    A PATTERN, such as 'layer1/*' or 'bias', selects the weights whose name, path or source matches or contains it.
    """
    from surgery.storage.load import load_onnx_model
    from surgery.weights.listing import list_weights
    from surgery.weights.record import read_record

    read_record(loaded := load_onnx_model(model))
    every, patterns = list_weights(loaded), (*patterns, *filters)
    for pattern in (each for each in patterns if not any(weight.matches(each) for weight in every)):
        paths = (weight.path for weight in every)
        say(f"Notice: '{pattern}' matches no weight. {nearest(pattern.replace('*', ''), paths)}", error=True)
    chosen = [weight for weight in every if not patterns or any(map(weight.matches, patterns))]
    if as_json:
        rules = {"stubs": "\n".join(_stubs(chosen))} if stubs else {}
        say(json.dumps({"weights": [weight.summary() for weight in chosen]} | rules, indent=1))
    else:
        for line in _stubs(chosen) if stubs else _table(chosen):
            say(line)


@click.command()
@click.argument("model")
@click.argument("checkpoint")
@click.option("-o", "--output", required=True, metavar="OUT", help="The model to write.")
@click.option("--base", metavar="OLD", help="The checkpoint that MODEL was exported from. Folded weights need it.")
@click.option("--ignore", multiple=True, metavar="PATTERN", help="Tensors to skip, or weights to keep. Repeatable.")
@click.option("--frozen", multiple=True, metavar="PATTERN", help="Weights that must not change. Repeatable.")
@click.option("--map", "pairs", multiple=True, metavar="TENSOR=WEIGHT", help="Match two names. Repeatable.")
@click.option("--strip-prefix", multiple=True, metavar="PREFIX", help="Remove it from checkpoint names. Repeatable.")
@click.option("--key", metavar="KEY", help="Which weights to take from a checkpoint that holds several sets.")
@click.option("--epsilon", multiple=True, metavar="E", help="BatchNorm epsilon, if --base is ambiguous. Repeatable.")
@click.option("-v", "--verbose", is_flag=True, help="Also list each weight with the tensors that it came from.")
def load(
    model: str, output: str, frozen: tuple[str, ...], pairs: tuple[str, ...], verbose: bool, **options: Any
) -> None:
    """Load a new checkpoint into an exported model.

    CHECKPOINT is a safetensors, .npz or PyTorch file; no code in it is run. Every tensor in the checkpoint and every
    weight in the model must be matched or ignored. Then convert the result in the same way as the original export.
    """
    from surgery.commands.pipeline import Pipeline
    from surgery.commands.run.execution import execute
    from surgery.weights.listing import list_weights

    names = flags.pairs(pairs, "--map", "fc.weight=head.weight", split=str.partition)
    passes = [{"load-weights": options | {"map": names}}]
    settings = {"input": model, "output": output, "passes": passes, "frozen": frozen, "verify": False}
    with Terminal(verbose=verbose) as terminal:
        result = execute(Pipeline.from_dict(settings), terminal, to_build=False)
    for line in _table(list_weights(result.model)) if verbose else ():
        say(line)
    if result.frozen is not None:
        say(result.frozen.describe())
    show_files(result.files)


def _table(weights: Sequence[Weight]) -> Iterator[str]:
    rows = [(each.path, _shape(each), each.dtype, _size(each.nbytes), each.origin()) for each in weights]
    rows = [("path", "shape", "type", "size", "origin"), *rows] if rows else []
    widths = [max(len(row[column]) for row in rows) for column in range(4 if rows else 0)]
    for path, shape, dtype, size, origin in rows:
        line = f"{path:<{widths[0]}}  {shape:<{widths[1]}}  {dtype:<{widths[2]}}  {size:>{widths[3]}}  {origin}"
        yield line.replace("\n", "\\n")
    yield f"{count(len(weights), 'weight')}, {_size(sum(each.nbytes for each in weights))}"


def _stubs(weights: Sequence[Weight]) -> Iterator[str]:
    """Yields a `rename-initializers` entry in which each name maps to itself, for the user to edit."""
    from surgery.documents.syntax import quoted

    if not weights:
        yield "  # There is no weight to rename."
        return
    yield "  - rename-initializers:"
    yield "      map:"
    for name, weight in {each.name: each for each in weights}.items():
        consumers = f", read by {ascii(listing(weight.consumers, 2))[1:-1]}" if weight.consumers else ""
        key = quoted(name)
        key = key if len(key) < 1000 else f"? {key}\n        "  # YAML's plain keys end at 1024 characters
        yield f"        {key}: {quoted(name)}  # {_shape(weight)}{consumers}"


def _shape(weight: Weight) -> str:
    return "x".join(map(str, weight.shape)) or "scalar"


def _size(nbytes: int) -> str:
    power = min(max(nbytes.bit_length() - 1, 0) // 10, 3)
    return f"{nbytes / 1024**power:.{int(power > 0)}f} {('B', 'KiB', 'MiB', 'GiB')[power]}"
