"""Time and peak memory, as ratios beside the tools that people use otherwise. Linux only.

Each contender is a process of its own, so start-up and imports count. The median round is shown.
"""

from __future__ import annotations

import argparse
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

# A child's peak memory starts from its parent's, so this process imports no library and makes no model.
_MAKE = """
import sys, numpy, onnx_ir as ir
from surgery import save_onnx_model
side, x = 2048, ir.val("x", ir.DataType.FLOAT, [1, 2048])
def weight(index):
    draw = lambda: ir.tensor(numpy.random.default_rng(index).random((side, side), numpy.float32))
    return ir.Value(name=f"w{index}", const_value=ir.LazyTensor(draw, ir.DataType.FLOAT, ir.Shape([side, side])))
weights, nodes = [weight(index) for index in range(int(sys.argv[2]) // 16)], []
for each in weights:
    nodes.append(ir.node("MatMul", [nodes[-1].outputs[0] if nodes else x, each]))
graph = ir.Graph([x], nodes[-1].outputs, nodes=nodes, initializers=weights, opset_imports={"": 17}, name="chain")
save_onnx_model(ir.Model(graph, ir_version=8), sys.argv[1], use_external_data=True)
"""
_SAVERS = {
    "dla-surgery": "import surgery; surgery.save_onnx_model(surgery.load_onnx_model(model), 'out.onnx', True)",
    "onnx": "import onnx; onnx.save(onnx.load(model), 'out.onnx', save_as_external_data=True, location='data')",
    "onnx-ir": "import onnx_ir as ir; ir.save(ir.load(model), 'out.onnx', external_data='data')",
}
_SIMPLIFY = """
import sys, surgery
settings = {"input": sys.argv[1], "output": "out.onnx", "passes": ["simplify"], "verify": False}
surgery.Pipeline.from_dict(settings).run()
"""
_POLYGRAPHY = "import sys; from polygraphy.tools import main; sys.exit(main())"


def measure(arguments: Sequence[str], folder: Path) -> tuple[float, float]:
    """The seconds and the peak MiB of Python with these arguments, in a folder that is emptied first."""
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    started = time.perf_counter()
    with subprocess.Popen([sys.executable, *arguments], cwd=folder, stdout=subprocess.DEVNULL) as process:
        _, status, usage = os.wait4(process.pid, 0)
    seconds = time.perf_counter() - started
    if status or not (folder / "out.onnx").exists():
        raise SystemExit(f"This wrote no model: python {' '.join(arguments)}")
    return seconds, usage.ru_maxrss / 1024


def compare(contenders: Mapping[str, Sequence[str]], folder: Path, rounds: int) -> None:
    """Print a table. The first contender is the base of the ratios."""
    runs = [{name: measure(each, folder / "run") for name, each in contenders.items()} for _ in range(rounds)]
    medians = {name: [statistics.median(run[name][index] for run in runs) for index in (0, 1)] for name in contenders}
    base_seconds, base_peak = next(iter(medians.values()))
    print("| Tool | Seconds | Time ratio | Peak MiB | Memory ratio |\n|---|---|---|---|---|")
    for name, (seconds, peak) in medians.items():
        print(f"| {name} | {seconds:.1f} | {seconds / base_seconds:.2f} | {peak:.0f} | {peak / base_peak:.2f} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    tasks = parser.add_subparsers(dest="task", required=True)
    save = tasks.add_parser("save", help="load a generated model with external data, and save it")
    save.add_argument("--mib", type=int, default=2560, help="the size of its weights")
    tasks.add_parser("simplify", help="simplify a model, unverified").add_argument("model", type=os.path.abspath)
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if given.task == "save":
            model = os.path.join(folder, "big.onnx")
            subprocess.run([sys.executable, "-c", _MAKE, model, str(max(given.mib, 16))], check=True)
            contenders = {name: ["-c", f"import sys; model = sys.argv[1]; {c}", model] for name, c in _SAVERS.items()}
        else:
            sanitize = ["surgeon", "sanitize", "--fold-constants", given.model, "-o", "out.onnx"]
            contenders = {"dla-surgery": ["-c", _SIMPLIFY, given.model], "Polygraphy": ["-c", _POLYGRAPHY, *sanitize]}
        compare(contenders, Path(folder), max(given.rounds, 1))


if __name__ == "__main__":
    main()
