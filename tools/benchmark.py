"""Measures time and peak memory, as ratios to those of comparable tools. Linux only.

Each tool runs in its own process, so start-up and imports count. They take turns, and the median round is shown.
A model with dynamic inputs needs an inputs.json beside it: {"MODEL": {"INPUT": {"shape": [1, 3, 224, 224]}}}.
"""

from __future__ import annotations

import argparse
import compileall
import importlib.util
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

# A child's peak memory starts from its parent's, so this process imports no library and makes no model.
_GENERATED = Path(__file__).with_name("generated.py")
_PEER, _OURS, _UNVERIFIED, _FLOOR = "onnxslim", "`convert`", "`convert --no-verify`", "onnx-ir, load and save"
_SAVERS = {
    "dla-surgery": "import surgery; surgery.save_onnx_model(surgery.load_onnx_model(model), 'out.onnx', True)",
    "onnx": "import onnx; onnx.save(onnx.load(model), 'out.onnx', save_as_external_data=True, location='data')",
    "onnx-ir": "import onnx_ir as ir; ir.save(ir.load(model), 'out.onnx', external_data='data')",
}
_POLYGRAPHY = "import sys; from polygraphy.tools import main; sys.exit(main())"


class Cost(NamedTuple):
    seconds: float
    mib: float


def measure(arguments: Sequence[str], folder: Path) -> Cost:
    """Measures one run of Python with these arguments, in a folder that is emptied first."""
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    os.sync()  # or this one would wait for the writes of the one before
    with (folder / "log").open("w") as log:
        started = time.perf_counter()
        with subprocess.Popen([sys.executable, *arguments], cwd=folder, stdout=log, stderr=log) as process:
            _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - started
    if status or not (folder / "out.onnx").exists():
        said = (folder / "log").read_text(errors="replace")[-1000:]
        raise SystemExit(f"This wrote no model: python {' '.join(arguments)}\n{said}")
    return Cost(seconds, usage.ru_maxrss / 1024)


def compile_ours() -> None:
    """Compiles dla-surgery's bytecode, as pip did for the other tools. An editable install may have none."""
    spec = importlib.util.find_spec("surgery")
    if spec is None or spec.origin is None:
        raise SystemExit("dla-surgery is not installed. Run: pip install '.[peers]'")
    compileall.compile_dir(Path(spec.origin).parent, quiet=1)


def medians(contenders: Mapping[str, Sequence[str]], folder: Path, rounds: int) -> dict[str, Cost]:
    runs = [{name: measure(each, folder / "run") for name, each in contenders.items()} for _ in range(rounds)]
    return {name: Cost(*map(statistics.median, zip(*(run[name] for run in runs), strict=True))) for name in contenders}


def shapes_for(path: Path) -> dict[str, list[int]]:
    index = path.with_name("inputs.json")
    inputs = json.loads(index.read_text()).get(path.stem, {}) if index.exists() else {}
    return {name: spec["shape"] for name, spec in inputs.items()}


def _ours(model: Path) -> dict[str, list[str]]:
    shapes = [f"--shape={name}={'x'.join(map(str, sizes))}" for name, sizes in shapes_for(model).items()]
    convert = ["-m", "surgery", "convert", str(model), "-o", "out.onnx", *shapes]
    return {_UNVERIFIED: [*convert, "--no-verify"], _OURS: convert}


def _script(code: str, model: Path) -> list[str]:
    return ["-c", f"import sys; model = sys.argv[1]; {code}", str(model)]


def _row(*cells: object) -> None:
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def _head(*cells: str) -> None:
    print(f"\n| {' | '.join(cells)} |\n|{'---|' * len(cells)}")


def _generated(kind: str, size: int, folder: Path) -> Path:
    subprocess.run([sys.executable, _GENERATED, kind, str(size), model := folder / "generated.onnx"], check=True)
    return model


def beside_the_simplifiers(models: Iterable[Path], folder: Path, rounds: int) -> None:
    found, others = [], [_UNVERIFIED, _OURS, "onnxsim", "Polygraphy", _FLOOR]
    _head("Model", f"{_PEER}, s", *others, f"{_PEER}, MiB", _UNVERIFIED, _OURS)
    for model in models:
        contenders = {
            _PEER: ["-m", "onnxslim", str(model), "out.onnx"],
            **_ours(model),
            "onnxsim": ["-m", "onnxsim", str(model), "out.onnx"],
            "Polygraphy": ["-c", _POLYGRAPHY, "surgeon", "sanitize", "--fold-constants", str(model), "-o", "out.onnx"],
            _FLOOR: _script("import onnx_ir as ir; ir.save(ir.load(model), 'out.onnx')", model),
        }
        found.append(costs := medians(contenders, folder, rounds))
        times = (f"{costs[name].seconds / costs[_PEER].seconds:.2f}" for name in others)
        peaks = (f"{costs[name].mib / costs[_PEER].mib:.2f}" for name in (_UNVERIFIED, _OURS))
        _row(model.stem, f"{costs[_PEER].seconds:.1f}", *times, f"{costs[_PEER].mib:.0f}", *peaks)
    _head("Tool", "Time ratio", "Memory ratio")
    for name in (_PEER, *others):
        ratios = (statistics.geometric_mean(each[name][i] / each[_PEER][i] for each in found) for i in (0, 1))
        _row(name, *(f"{ratio:.2f}" for ratio in ratios))


def growth(sizes: Mapping[str, int], folder: Path, rounds: int) -> None:
    _head("Model", "Size", "Run", "Seconds at a tenth", "Seconds", "Time ratio", "Peak MiB")
    for kind, size in sizes.items():
        small, large = (medians(_ours(_generated(kind, each, folder)), folder, rounds) for each in (size // 10, size))
        for name, cost in large.items():
            times = (f"{each:.1f}" for each in (small[name].seconds, cost.seconds, cost.seconds / small[name].seconds))
            _row(kind, f"{size:,} {'MiB' if kind == 'weights' else 'nodes'}", name, *times, f"{cost.mib:.0f}")


def saving(mib: int, folder: Path, rounds: int) -> None:
    model = _generated("weights", mib, folder)
    costs = medians({name: _script(code, model) for name, code in _SAVERS.items()}, folder, rounds)
    base = costs["dla-surgery"]
    _head("Tool", "Seconds", "Time ratio", "Peak MiB", "Memory ratio")
    for name, (seconds, peak) in costs.items():
        _row(name, f"{seconds:.1f}", f"{seconds / base.seconds:.2f}", f"{peak:.0f}", f"{peak / base.mib:.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    tasks = parser.add_subparsers(dest="task", required=True)
    peers = tasks.add_parser("peers", help="convert these models, and compare with three simplifiers")
    peers.add_argument("models", nargs="+", type=lambda path: Path(path).absolute())
    scale = tasks.add_parser("scale", help="convert generated models, at one size and at a tenth of it")
    scale.add_argument("--nodes", type=int, default=50_000)
    save = tasks.add_parser("save", help="load a generated model with external data, and save it")
    for task in (scale, save):
        task.add_argument("--mib", type=int, default=2720, help="the size of the weights")
    for task in (peers, scale, save):
        task.add_argument("--rounds", type=lambda text: max(int(text), 1), default=3)
    given = parser.parse_args()
    compile_ours()
    with tempfile.TemporaryDirectory() as name:
        if given.task == "peers":
            if not all(map(importlib.util.find_spec, ("onnxslim", "onnxsim", "onnx_graphsurgeon"))):
                parser.error("the other tools are not installed. Run: pip install '.[peers]'")
            beside_the_simplifiers(given.models, Path(name), given.rounds)
        elif given.task == "scale":
            growth({"convolutions": given.nodes, "tokens": given.nodes, "weights": given.mib}, Path(name), given.rounds)
        else:
            saving(given.mib, Path(name), given.rounds)


if __name__ == "__main__":
    main()
