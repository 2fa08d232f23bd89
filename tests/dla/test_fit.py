"""The packaged rates are those that the published rows give, and `estimate` reproduces the rows with them."""

import statistics
from pathlib import Path

import pytest

from surgery.dla.targets.loading import load_target, on_module


@pytest.fixture(scope="module")
def tool():
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(Path(__file__).parents[2] / "tools")
        import fit_rates

        yield fit_rates


def test_the_packaged_rates_are_the_fitted_ones_and_reproduce_the_rows(tool):
    cases, agx = [tool.Case.of(row) for row in tool.load_rows()], load_target("orin-jp6")
    nx = on_module(agx, "orin-nx")
    packaged = dict(agx.rates) | dict(nx.module)
    fitted = tool.fit(cases)
    assert fitted == pytest.approx({key: packaged[key] for key in fitted}, rel=0.05), "run tools/fit_rates.py --write"
    for group in {case.group for case in cases}:
        ratios = [case.ratio({"agx-orin": agx, "orin-nx": nx}) for case in cases if case.group == group]
        errors = [max(ratio, 1 / ratio) for ratio in ratios]
        assert statistics.median(errors) < 1.25, group
        assert sum(error <= 2 for error in errors) >= 0.9 * len(errors), group


@pytest.mark.parametrize("network", ["yolo11n", "resnet18"])
def test_the_fit_sees_the_time_that_estimate_prints(tool, network):
    for row in (row for row in tool.load_rows() if row.network == network):
        board = on_module(load_target("orin-jp6"), row.module, row.dla_mhz)
        opened = tool.OpenedModel(tool.NETWORKS[network](), board, tool.BuildFlags(), [])
        latency = tool.estimate_opened(opened, precision=row.precision, gpu=row.gpu).latency
        printed = (latency.gpu_only if row.device == "gpu" else latency.result).latency_ms
        assert tool.Case.of(row).ratio({row.module: board}) * row.ms == pytest.approx(printed)
