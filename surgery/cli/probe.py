"""The probe command."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import click

from surgery.cli import flags
from surgery.cli.printing import Terminal, say, show_files
from surgery.commands.milliseconds import aligned, ms
from surgery.errors import count, shown

if TYPE_CHECKING:
    from surgery.commands.learn.probe import Probed


@click.command()
@click.option(
    "--on", "host", required=True, metavar="USER@HOST", help="The board, through ssh. 'local' is this machine."
)
@click.option("-o", "--output", required=True, metavar="BOARD.yaml", help="The target file to write.")
@click.option("--full", is_flag=True, help="Also try the limits, rarer ops and INT8, and time more networks.")
@click.option("--target", metavar="T", help="The target to start from. By default, the one for the board's TensorRT.")
@flags.board
@click.option("--dla-core", type=click.IntRange(min=0), default=0, metavar="N", help="The DLA core. The default is 0.")
@click.option(
    "--max-builds", type=click.IntRange(min=1), default=300, metavar="N", help="The most builds. The default is 300."
)
@click.option("--max-minutes", type=flags.MINUTES, default=180, help="The most time. The default is 180.")
def probe(host: str, output: str, **options: Any) -> None:
    """Measure what a board's DLA accepts and how fast, as a target file.

    It builds and times small models there. With the file, check, estimate and convert follow that board with no
    connection. The file names no host, user or serial number, so it can be shared.
    """
    from surgery.commands.learn.probe import probe as probe_board

    with Terminal() as terminal:
        found = probe_board(host, output, observer=terminal, **options)
    say("\n".join(_lines(found)))
    show_files([found.path])
    say(f"To follow this board, give --target {shown(found.path)} to check, estimate or convert.")


def _lines(found: Probed) -> Iterator[str]:
    verdicts, dla = Counter(answer.verdict for _, answer in found.answers), found.target.dla
    assert dla is not None
    yield f"\nMeasured on this board, in {count(found.builds, 'build')}: {found.board.describe()}."
    yield f"Of {len(found.answers)} layers: {', '.join(f'{number} {word}' for word, number in verdicts.most_common())}."
    differences = [
        *(f"  {entry.describe().removeprefix('the ').replace('board', 'The board', 1)}." for entry in dla.rejects),
        *(f"  It also runs {entry}." for entry in dla.accepts),
        *(
            f"  {key} is {str(getattr(dla, key.removeprefix('dla.'))).lower()}: {why}."
            for key, why in found.remarks.items()
        ),
    ]
    yield from ["It differs from the documents:", *differences] if differences else ["It agrees with the documents."]
    if not any(each.network.on_dla for each in found.timings):
        yield "No network could be timed on the DLA, so its rates are still those of the base."
    if found.timings:
        rows = (
            (each.network.title, f"{each.measured_ms:.3g} ms", ms(each.estimated_ms(found.target)))
            for each in found.timings
        )
        yield from aligned([("", "Measured", "Estimated, after the fit"), *rows])
