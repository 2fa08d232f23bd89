"""The export command."""

from __future__ import annotations

from typing import Any

import click

from surgery.cli import flags
from surgery.cli.printing import Terminal, say
from surgery.errors import count, shown

_KINDS = ("python", "cpp", "deepstream", "triton", "ultralytics")


@click.command()
@click.argument("model")
@click.option(
    "--for", "kind", required=True, type=click.Choice(_KINDS, case_sensitive=False), help="What will run the model."
)
@click.option("-o", "--output", required=True, metavar="DIR", help="The folder to write.")
@click.option("--dla-core", type=click.IntRange(min=0), metavar="N", help="The DLA core. Default: the conversion's.")
@click.option("--data", metavar="PATH", help="For deepstream: a few samples, by which the model's head is recognized.")
@flags.preprocess
@flags.task
def export(model: str, output: str, preprocess: tuple[str, ...], **options: Any) -> None:
    """Write what an application needs to run a converted model.

    The folder has everything that the board needs, and a README. An earlier export there is replaced, but never a file
    that you have changed.
    """
    from surgery.commands.export import export_model
    from surgery.pipeline.settings import parse_preprocessing

    with Terminal() as terminal:
        files = export_model(model, output, preprocess=parse_preprocessing(preprocess), observer=terminal, **options)
    say(f"Wrote {count(len(files), 'file')}. Start with {shown(files[0])}.")
