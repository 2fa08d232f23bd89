"""Times a session, one frame at a time and with its frames overlapping."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Mapping
from concurrent.futures import Future
from dataclasses import dataclass

import numpy as np

from surgery.deploy.session import Session
from surgery.graph.constants import Array


@dataclass(frozen=True)
class Timing:
    """From arrays to arrays, with the packing, the copies and the CPU parts."""

    runs: int
    median_ms: float
    least_ms: float
    most_ms: float
    frames_per_second: float  # of submitted frames


def time_session(session: Session, feeds: Mapping[str, Array], runs: int) -> Timing:
    """The session must have run already, as a first run is slower."""
    times = []
    for _ in range(runs):
        start = time.perf_counter()
        session.run(feeds)
        times.append(1000 * (time.perf_counter() - start))
    pending = deque[Future[dict[str, Array]]]()
    start = time.perf_counter()
    for _ in range(runs):
        pending.append(session.submit(feeds))
        if len(pending) > session.frames_in_flight:
            session.wait(pending.popleft())
    for frame in pending:
        session.wait(frame)
    return Timing(runs, float(np.median(times)), min(times), max(times), runs / (time.perf_counter() - start))
