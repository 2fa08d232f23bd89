"""The first seeds of each kind. tools/fuzz.py goes on from there."""

import pytest

from tests.fuzz import KINDS

QUICK = {
    "graph": 72,
    "no-gpu": 24,
    "engine": 12,
    "log": 600,
    "cache": 600,
    "manifest": 120,
    "model": 200,
    "pipeline-file": 600,
}
SHARES = 4


@pytest.mark.parametrize("share", range(SHARES))
@pytest.mark.parametrize("kind", KINDS)
def test_seeds(kind, share, request):
    if kind == "engine":
        request.getfixturevalue("tensorrt")  # which skips the test if none is installed
    for seed in range(share, QUICK[kind], SHARES):
        print(f"python tools/fuzz.py {kind} --first {seed} --seeds 1")
        KINDS[kind](seed)
