"""Fit the rates of the Orin targets to the published latencies in latency/measurements.yaml.

Usage: python tools/fit_rates.py [--rows] [--write]

Prints the rates, the errors of the fit, and the errors on each source when it is left out of the fit. --rows prints
every row's estimate too. --write puts the rates into orin-jp6.yaml and modules.yaml. It needs SciPy.
"""

from __future__ import annotations

import argparse
import math
import re
import statistics
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from latency.networks import NETWORKS
from latency.rows import Row, load_rows
from scipy.optimize import least_squares

from surgery.commands.estimate import estimate_opened
from surgery.commands.opening import OpenedModel
from surgery.dla import targets
from surgery.dla.cost import CostModel
from surgery.dla.latency import LayerTime
from surgery.dla.target import Target
from surgery.dla.targets.loading import load_target, on_module
from surgery.passes.estimating import BuildFlags

FOLDER = Path(targets.__file__).parent
OTHER_MODULE = "orin-nx"
# Each rate starts from a value that owes nothing to the rows, and is pulled back towards it. The pull is firm where a
# datasheet gives the value, and weak where it is a guess. It decides only a rate about which the rows say nothing.
FIRM, WEAK = 0.5, 0.1
PRIORS = {
    "dla_macs_per_second": (512 * 1.6e9, WEAK),  # half of Xavier's 1024 in a cycle
    "dla_int8_macs_per_second": (8192 * 1.6e9, FIRM),
    "dla_elements_per_second": (8 * 1.6e9, WEAK),  # the open NVDLA takes 16 bytes in a cycle
    "dla_int8_elements_per_second": (16 * 1.6e9, WEAK),
    "dla_shuffled_elements_per_second": (1.6e9, WEAK),
    "dla_bytes_per_second": (102e9, FIRM),  # half of the module's peak
    "dla_layer_seconds": (5e-6, WEAK),
    "round_trip_seconds": (1e-4, WEAK),
    "transfer_bytes_per_second": (50e9, WEAK),
    "gpu_macs_per_second": (10e12, WEAK),
    "gpu_bytes_per_second": (205e9, FIRM),
    "gpu_launch_seconds": (1e-5, WEAK),
    "dla_fp16_factor": (1, WEAK),
    "dla_memory_factor": (0.5, FIRM),  # the ratio of the peaks
    "gpu_factor": (0.45, FIRM),  # half of the cores, at 1173 MHz and not 1300
}
OF_THE_MODULE = ("dla_fp16_factor", "dla_memory_factor", "gpu_factor")
MICRO_WEIGHT = 0.5  # most micro-benchmarks are from one board, and users run whole models
OUTLIER = 0.2  # an error of more than this, as a logarithm, pulls only in proportion and not by its square
COVERED = 0.9  # the share of the left-out rows that the range must hold
LEAST_FACTOR = (
    1.5  # of the range. The GPU's rows agree better than that, but they are few, and all at its highest clock
)

Rates = Mapping[str, float]


@dataclass(frozen=True)
class Case:
    """A row, and its network's layers as `surgery estimate` finds them. Layers that are alike are counted."""

    row: Row
    layers: Counter[LayerTime]

    @classmethod
    def of(cls, row: Row) -> Case:
        opened = OpenedModel(NETWORKS[row.network](), load_target("orin-jp6"), BuildFlags(), [])
        latency = estimate_opened(
            opened, precision=row.precision, gpu=row.gpu, keep_fp16=row.keep_fp16, gpu_fallback=row.device != "dla"
        ).latency
        layers = (latency.gpu_only if row.device == "gpu" else latency.result).layers
        return cls(
            row, Counter(LayerTime("", "", x.device, 0, "macs", 1, x.kind, x.precision, (), x.work) for x in layers)
        )

    def ratio(self, boards: Mapping[str, Target]) -> float:
        """Returns the estimate over the measurement."""
        costs = CostModel(on_module(boards[self.row.module], dla_clock=self.row.dla_mhz))
        return 1e3 * sum(times * layer.seconds_at(costs) for layer, times in self.layers.items()) / self.row.ms

    @property
    def group(self) -> str:
        return "GPU alone" if self.row.device == "gpu" else "Micro-benchmarks" if self.row.micro else "Whole models"


def boards_with(rates: Rates) -> dict[str, Target]:
    base = load_target("orin-jp6")
    shared = base.rates.model_copy(update={key: rate for key, rate in rates.items() if key not in OF_THE_MODULE})
    first = base.model_copy(update={"rates": shared})
    other = on_module(first, OTHER_MODULE).module.model_copy(update={key: rates[key] for key in OF_THE_MODULE})
    return {first.module.name: first, OTHER_MODULE: first.model_copy(update={"module": other})}


def fit(cases: Sequence[Case]) -> Rates:
    """Minimizes the errors, as logarithms of ratios."""
    start, pulls = np.log([value for value, _ in PRIORS.values()]), np.array([pull for _, pull in PRIORS.values()])
    weights = np.array([MICRO_WEIGHT if case.row.micro else 1 for case in cases])

    def rates_at(point: np.ndarray) -> Rates:
        return {key: math.exp(value) for key, value in zip(PRIORS, start + point, strict=True)}

    def residuals(point: np.ndarray) -> np.ndarray:
        boards = boards_with(rates_at(point))
        return np.concatenate([weights * np.log([case.ratio(boards) for case in cases]), pulls * point])

    found = least_squares(residuals, np.zeros(len(PRIORS)), loss="soft_l1", f_scale=OUTLIER, xtol=1e-4, ftol=1e-5)
    return {key: float(f"{rate:.3g}") for key, rate in rates_at(found.x).items()}


def errors(ratios: Sequence[float]) -> str:
    """Returns table cells: the rows, the median error, the worst, and the rows within a factor of 2."""
    each = [max(ratio, 1 / ratio) for ratio in ratios]
    return f"{len(each)} | {statistics.median(each):.2f} | {max(each):.2f} | {sum(error <= 2 for error in each)}"


def covering_factor(ratios: Sequence[float]) -> float:
    factor = float(np.quantile([max(ratio, 1 / ratio) for ratio in ratios], COVERED))
    return max(math.ceil(10 * factor) / 10, LEAST_FACTOR)


def write(rates: Rates) -> None:
    """Replaces the numbers in place, so that the files keep their comments. Each section is its file's last."""
    for name, last_section in (("orin-jp6.yaml", "rates"), ("modules.yaml", OTHER_MODULE)):
        before, section, text = (FOLDER / name).read_text("utf-8").rpartition(f"\n{last_section}:")
        for key in rates:
            number = f"{rates[key]:.2e}" if not 0.01 < rates[key] < 100 else f"{rates[key]:g}"
            text = re.sub(rf"^(  {key}: )\S+", rf"\g<1>{number}", text, flags=re.MULTILINE)
        (FOLDER / name).write_text(before + section + text, "utf-8")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rows", action="store_true")
    parser.add_argument("--write", action="store_true")
    arguments = parser.parse_args()
    cases = [Case.of(row) for row in load_rows()]
    rates, sources = fit(cases), list(dict.fromkeys(case.row.source for case in cases))
    boards = boards_with(rates)
    without = {source: boards_with(fit([case for case in cases if case.row.source != source])) for source in sources}
    results = [(case, case.ratio(boards), case.ratio(without[case.row.source])) for case in cases]

    on_gpu, on_dla = ([out for case, _, out in results if (case.row.device == "gpu") is gpu] for gpu in (True, False))
    rates = {**rates, "dla_error": covering_factor(on_dla), "gpu_error": covering_factor(on_gpu)}
    print(*(f"{key}: {rate:g}" for key, rate in rates.items()), sep="\n")
    columns = "Rows | Median error | Worst | Within 2 times"
    print(f"\n| In the fit | {columns} |\n|---|---|---|---|---|")
    groups = sorted({case.group for case in cases}, reverse=True)
    for group in groups:
        print(f"| {group} | {errors([inside for case, inside, _ in results if case.group == group])} |")
    print(f"\n| Left out of the fit | {columns} |\n|---|---|---|---|---|")
    for key in (*groups, *sources):
        print(f"| {key} | {errors([out for case, _, out in results if key in (case.group, case.row.source)])} |")
    for case, inside, out in results if arguments.rows else ():
        row = case.row
        print(
            f"{row.source} {row.network} {row.device} {row.precision}: {row.ms} ms, x{inside:.2f}, left out x{out:.2f}"
        )
    if arguments.write:
        write(rates)


if __name__ == "__main__":
    main()
